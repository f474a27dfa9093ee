"""Nodes as JSON, and back. A file can name only our own layers and functions, so it cannot run code."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from vktrace import layers, nn, optim
from vktrace.core.errors import ArgumentError, FileFormatError, GraphError
from vktrace.layers._base import Function
from vktrace.optim._base import recipe_of
from vktrace.stages._concat import ConcatNode
from vktrace.stages._data import FeatureSet, Sampler
from vktrace.stages._foreign import ForeignModel
from vktrace.stages._nodes import AppliedLoss, MergeNode, ModelNode
from vktrace.stages._tables import Field
from vktrace.stages._wiring import ROLES, Node, Reference

_KNOWN: dict[str, Any] = {
    f"{module.__name__.removeprefix('vktrace.')}.{name}": getattr(module, name)
    for module in (layers, nn, optim)
    for name in module.__all__
} | {"layers.Function": Function}
_NAMES = {id(known): name for name, known in _KNOWN.items()}
# Stands for something that JSON cannot describe.
OPAQUE = {"opaque": True}
_SETTINGS: dict[type, tuple[str, ...]] = {
    ModelNode: ("model", "optimizer", "frozen"),
    ConcatNode: ("axis", "pad", "pad_value", "strategies"),
    AppliedLoss: ("loss", "weight", "column"),
    Sampler: ("batch_size", "split", "shuffle", "drop_last", "seed"),
}


class _OpaqueError(Exception):
    pass


def _encode(x: Any) -> Any:
    x = x.item() if isinstance(x, np.generic) else x
    if isinstance(x, float) and not math.isfinite(x):
        return {"float": str(x)}
    if x is None or isinstance(x, bool | int | float | str):
        return x
    if id(x) in _NAMES:
        return {"name": _NAMES[id(x)]}
    if (recipe := recipe_of(x)) is not None:
        maker, args, kwargs = recipe
    elif type(x) is layers.Sequential:
        maker, args, kwargs = type(x), x.layers, {}
    elif id(type(x)) in _NAMES and dataclasses.is_dataclass(x):
        maker, args, kwargs = type(x), (), {f.name: getattr(x, f.name) for f in dataclasses.fields(x)}
    elif type(x) in (tuple, list):
        return list(map(_encode, x))
    elif type(x) is dict:
        return {"items": [_encode(item) for item in x.items()]}
    else:
        raise _OpaqueError
    described = {name: _encode(value) for name, value in kwargs.items()}
    return {"call": _NAMES[id(maker)], "args": list(map(_encode, args)), "kwargs": described}


def encode(x: Any) -> Any:
    try:
        return _encode(x)
    except _OpaqueError:
        return OPAQUE


def decode(x: Any) -> Any:
    if isinstance(x, list):
        return tuple(map(decode, x))
    if not isinstance(x, dict):
        return x
    if "float" in x:
        return float(x["float"])
    if "items" in x:
        return dict(map(decode, x["items"]))
    name = x["call"] if "call" in x else x["name"]
    if name not in _KNOWN:
        raise FileFormatError(f"It names {name!r}, which this version of vktrace does not have.")
    if "call" not in x:
        return _KNOWN[name]
    return _KNOWN[name](*decode(x["args"]), **{key: decode(value) for key, value in x["kwargs"].items()})


def describe(node: Node) -> dict[str, Any]:
    kind = next(k for k in (FeatureSet, *_SETTINGS, MergeNode) if isinstance(node, k))
    entry: dict[str, Any] = {"id": node.id, "label": node.label, "type": kind.__name__}
    entry["inputs"] = [dataclasses.asdict(each) for each in node.inputs]
    if isinstance(node, FeatureSet):
        entry["rows"] = node._figures()[0]
        entry["splits"] = list(node._figures()[1])
        entry["fields"] = node._fields
        for role in ROLES:
            columns = getattr(node, role).items()
            entry[role] = {name: {"shape": x.shape[1:], "dtype": _dtype_name(x)} for name, x in columns}
    else:
        entry["settings"] = {name: encode(getattr(node, name)) for name in _SETTINGS.get(kind, ())}
        entry["custom"] = type(node) is not kind
    return entry


def _dtype_name(x: np.ndarray) -> str:
    return "str" if x.dtype.kind in "OSUT" else x.dtype.name


def is_complete(entry: Mapping[str, Any]) -> bool:
    return not entry.get("custom") and OPAQUE not in entry.get("settings", {}).values()


def restore(entry: Mapping[str, Any], supplied: Any) -> Node:
    """The node, with its saved id, label and wiring. `supplied` is None, a node, a model or a loss."""
    label, inputs = entry["label"], tuple(Reference(**each) for each in entry["inputs"])
    kind: type[Node] = {k.__name__: k for k in (FeatureSet, *_SETTINGS, MergeNode)}[entry["type"]]
    saved = {name: decode(x) for name, x in entry.get("settings", {}).items() if x != OPAQUE}
    node: Node
    if isinstance(supplied, kind):
        node = _in_saved_order(supplied, entry) if isinstance(supplied, FeatureSet) else supplied
        # These may have changed since the node was constructed.
        changes = {name: saved[name] for name in ("frozen", "strategies") if name in saved}
    elif supplied is not None and (
        isinstance(supplied, Node) or entry.get("custom") or kind not in (ModelNode, AppliedLoss)
    ):
        raise ArgumentError(f"{label!r} was saved as a {kind.__name__}, but {supplied!r:.60} was supplied.")
    else:
        node, changes = _construct(kind, label, inputs, entry, saved, supplied), {}
    return node._changed(id=entry["id"], label=label, inputs=inputs, **changes)


def _fields(entry: Mapping[str, Any]) -> dict[str, tuple[Field, ...]]:
    return {name: tuple(Field(*x) for x in fields) for name, fields in entry.get("fields", {}).items()}


def _in_saved_order(data: FeatureSet, entry: Mapping[str, Any]) -> FeatureSet:
    """Weights know columns only by their positions, so those must be as they were."""
    for name, fields in _fields(entry).items():
        saved = [each.name for each in fields]
        if (given := data.column_names.get(name, saved)) != saved:
            raise GraphError(f"The frame {name!r} of {data} had the columns {saved}, but now has {given}.")
    if data.features.keys() != entry["features"].keys():
        return data
    return data._changed(features=MappingProxyType({name: data.features[name] for name in entry["features"]}))


def _construct(
    kind: type,
    label: str,
    inputs: tuple[Reference, ...],
    entry: Mapping[str, Any],
    saved: dict[str, Any],
    supplied: Any,
) -> Node:
    if kind is FeatureSet:
        empty = (
            {n: np.empty((0, *x["shape"]), x["dtype"]) for n, x in entry[role].items()} for role in ROLES
        )
        return FeatureSet(label, *empty)._changed(_fields=_fields(entry))
    if kind is Sampler:
        return Sampler(label, inputs, **saved)
    if kind is ConcatNode:
        strategies = saved.pop("strategies")
        return ConcatNode(label, inputs, **saved)._changed(strategies=strategies)
    if kind is AppliedLoss:
        loss = saved["loss"] if supplied is None else supplied
        return AppliedLoss(label, loss, inputs[0], saved["column"], weight=saved["weight"])
    model = saved["model"] if supplied is None else supplied
    node = ModelNode(label, model, optimizer=saved.get("optimizer"), frozen=saved["frozen"])
    has_own = isinstance(node.model, ForeignModel) and node.model.optimizer is not None
    if "optimizer" not in saved and not has_own:
        raise ArgumentError(
            f"The optimiser of {label!r} could not be saved.",
            f"supply a whole `ModelNode({label!r}, model, optimizer=...)`.",
        )
    return node
