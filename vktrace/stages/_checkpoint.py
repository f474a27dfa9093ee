"""A checkpoint is a folder: `graph.json`, and the safetensors file that it names.

Each save writes its arrays under a new name and replaces the JSON last, so the pair changes at once.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import vktrace.numpy as jnp
from vktrace import tree
from vktrace.core.errors import ArgumentError, FileFormatError, GraphError, ShapeError, VktraceError
from vktrace.core.files import replacing
from vktrace.io import _descriptions, _safetensors_format, load_checkpoint
from vktrace.layers._base import Function, Imported, Sequential
from vktrace.stages import _description as description
from vktrace.stages._data import FeatureSet
from vktrace.stages._engine import Engine
from vktrace.stages._epochs import Progress
from vktrace.stages._foreign import ForeignModel
from vktrace.stages._inference import infer
from vktrace.stages._nodes import ModelNode, estimator_of
from vktrace.stages._routing import blaming
from vktrace.stages._topology import Topology
from vktrace.stages._weights import OptimizerState, Weights, by_path, require_fit, restored, stored_name

FORMAT, VERSION = "vktrace.ModelGraph", 2
_INDEX = "graph.json"
_ARRAYS = re.compile(r"arrays-([0-9a-f]{32})\.safetensors")


def _collect(engine: Engine) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for node in engine.topology.of_type(ModelNode):
        model = node.model
        own = model.get_state() if isinstance(model, ForeignModel) else by_path(engine.weights[node.id][:2])
        yield f"weights/{node.id}/", own
    for owner, state in engine.optimizer_states.items():
        yield f"optimizer/{owner}/", state.leaves()
    for data in engine.topology.of_type(FeatureSet):
        yield f"splits/{data.id}/", data._figures()[1]


def save(folder: Path, engine: Engine, progress: Progress) -> None:
    arrays = {
        prefix + name: np.asarray(x, order="C")
        for prefix, group in _collect(engine)
        for name, x in group.items()
    }
    _safetensors_format.write(buffer := io.BytesIO(), _descriptions.describe(arrays))
    data = buffer.getvalue()
    name = f"arrays-{hashlib.sha256(data).hexdigest()[:32]}.safetensors"
    index = {
        "format": FORMAT,
        "version": VERSION,
        "arrays": name,
        "nodes": [description.describe(node) for node in engine.topology.nodes.values()],
        "optimizer": description.encode(engine.optimizer),
        "seed": engine.seed,
        "steps": engine.steps,
        "streams": {key: weights.stream for key, weights in engine.weights.items()},
        "trained": sorted(engine.trained),
        "estimators": {
            node.id: estimator.describe_output()
            for node in engine.topology.order
            if (estimator := estimator_of(node)) is not None
        },
        "progress": description.encode(progress.to_dict()),
    }
    if index["progress"] == description.OPAQUE:
        raise ArgumentError("The history can be saved only if it holds nothing but numbers and text.")
    text = json.dumps(index, indent=1, allow_nan=False)
    folder.mkdir(parents=True, exist_ok=True)
    for file_name, contents in ((name, data), (_INDEX, text.encode())):
        # Through a link, the JSON would part from its arrays and ruin the checkpoint that it points into.
        with replacing(folder / file_name, follow_links=False) as file:
            file.write(contents)
    for older in folder.iterdir():
        if _ARRAYS.fullmatch(older.name) and older.name != name:
            older.unlink(missing_ok=True)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileFormatError as error:
        raise FileFormatError(f"{path} cannot be loaded. {error}") from None
    except VktraceError:
        raise
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise FileFormatError(f"{path} is not a valid model graph: {error!r}") from error


def _read(folder: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    index = json.loads((folder / _INDEX).read_bytes())
    if index["format"] != FORMAT or index["version"] not in (1, VERSION):
        raise FileFormatError(
            f"It is version {index['version']!r} of {index['format']}, not 1 or {VERSION} of {FORMAT}."
        )
    if (match := _ARRAYS.fullmatch(index["arrays"])) is None:
        raise FileFormatError(
            f"It names {index['arrays']!r} as its arrays, which is no file of a checkpoint."
        )
    path = folder / index["arrays"]
    with path.open("rb") as file:
        if not hashlib.file_digest(file, "sha256").hexdigest().startswith(match[1]):
            raise FileFormatError(f"{path.name} is damaged: its checksum has changed.")
    return index, load_checkpoint(path, transform=lambda name, array: array)


def _under(arrays: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def _nodes(index: Mapping[str, Any], arrays: Mapping[str, np.ndarray], supply: Mapping[str, Any]) -> Topology:
    entries = {entry["label"]: entry for entry in index["nodes"]}
    if unknown := sorted(supply.keys() - entries.keys()):
        raise GraphError(f"The saved graph has no {unknown}, only {list(entries)}.")
    if missing := [
        k for k, entry in entries.items() if not description.is_complete(entry) and k not in supply
    ]:
        raise GraphError(
            f"JSON could not describe {missing}.", f"hand them in again, as `supply={{{missing[0]!r}: ...}}`."
        )
    nodes = []
    for label, entry in entries.items():
        node = description.restore(entry, supply.get(label))
        if isinstance(node, FeatureSet):
            splits = _under(arrays, f"splits/{node.id}/")
            splits = {name: splits[name] for name in entry.get("splits", splits)}
            if supply.get(label) is None:
                node = node._changed(_on_file=(entry["rows"], splits))
            elif not node.splits and node.rows == entry["rows"]:
                node = node.with_splits(**splits)
        elif isinstance(node, ModelNode) and index["version"] == 1:
            node = _as_in_version_1(node, has_params=bool(_under(arrays, f"weights/{node.id}/[0]")))
        nodes.append(node)
    return Topology(nodes)


def _as_in_version_1(node: ModelNode, has_params: bool) -> ModelNode:
    """An imported model was then a function, and a node without weights could have an optimiser."""

    def as_function(layer: Any) -> Any:
        if type(layer) is Sequential and any(as_function(each) is not each for each in layer.layers):
            return Sequential(*map(as_function, layer.layers))
        return Function(layer.model) if isinstance(layer, Imported) else layer

    if isinstance(node.model, ForeignModel):
        return node
    return node._changed(model=as_function(node.model), optimizer=node.optimizer if has_params else None)


def load(folder: Path, supply: Mapping[str, Any], optimizer: Any) -> tuple[Engine, Progress]:
    with _reading(folder / _INDEX):
        index, arrays = _read(folder)
        topology = _nodes(index, arrays, supply)
        if optimizer is None:
            if index["optimizer"] == description.OPAQUE:
                raise GraphError("JSON could not describe the graph's optimiser.", "pass it as `optimizer=`.")
            optimizer = description.decode(index["optimizer"])
        progress = Progress.from_dict(description.decode(index["progress"]))
        seed, steps = int(index["seed"]), int(index["steps"])
        streams = {node.id: int(index["streams"][node.id]) for node in topology.of_type(ModelNode)}
        # Version 1 does not say which models were trained.
        unfrozen = [node.id for node in topology.of_type(ModelNode) if not node.frozen]
        trained = set(index.get("trained", unfrozen if steps else ()))
        for key, described in index.get("estimators", {}).items():
            if described is not None and (estimator := estimator_of(topology.nodes[key])) is not None:
                estimator._recall_output(described)
    engine = Engine(topology, infer(topology, optimizer), optimizer, seed)
    engine.steps, engine.trained = steps, trained
    # Foreign models are changed in place, so they come last, once all else is known to fit.
    for node in sorted(topology.of_type(ModelNode), key=lambda each: isinstance(each.model, ForeignModel)):
        with blaming(node):
            pair = _restore_weights(engine, node, _under(arrays, f"weights/{node.id}/"))
        engine.weights[node.id] = Weights(pair[0], pair[1], streams[node.id])
    for owner in {name.split("/")[1] for name in arrays if name.startswith("optimizer/")}:
        leaves = {path: _on_device(x) for path, x in _under(arrays, f"optimizer/{owner}/").items()}
        engine.optimizer_states[owner] = OptimizerState(resting=leaves)
    engine.fill()
    return engine, progress


def _on_device(x: np.ndarray) -> Any:
    return jnp.asarray(x, x.dtype)


def _restore_weights(engine: Engine, node: ModelNode, saved: Mapping[str, np.ndarray]) -> Any:
    if isinstance(node.model, ForeignModel):
        try:
            node.model.set_state(saved)
        except KeyError as error:
            raise ShapeError(f"What was saved is not the state of a {node.model.backend} model.") from error
        return (), ()
    types = engine.shapes.weights[node.id]
    leaves = {path: _on_device(x) for path, x in saved.items()}
    require_fit(by_path(types), leaves, "supply the same model and columns as when it was saved.")
    return tree.map_with_path(lambda path, like: restored(leaves[stored_name(path, like)], like), types)
