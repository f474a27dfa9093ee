"""`cross_validate`, and its table of results."""

from __future__ import annotations

import contextlib
import importlib
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vktrace import distributed
from vktrace.core.errors import ArgumentError, GraphError
from vktrace.core.source import warn_user
from vktrace.stages._data import FeatureSet, Sampler, require_natural
from vktrace.stages._epochs import Source
from vktrace.stages._foreign import ForeignModel
from vktrace.stages._graph import Callback, Links, ModelGraph, Views
from vktrace.stages._nodes import ModelNode
from vktrace.stages._wiring import Link, as_references


@dataclass(frozen=True, repr=False)
class CrossValidation:
    """What `cross_validate` found. It prints as a table, with a row for each fold."""

    # For each fold, the records of its `fit`.
    histories: Sequence[Sequence[dict[str, float]]]

    @property
    def scores(self) -> dict[str, np.ndarray]:
        """Each loss, and each "val_..." loss, after the last epoch of every fold."""
        last = [history[-1] for history in self.histories]
        names = [name for name in last[0] if name != "epoch" and all(name in record for record in last)]
        return {name: np.array([record[name] for record in last]) for name in names}

    def to_frame(self) -> Any:
        """A pandas frame with a row for each fold and epoch, for learning curves."""
        records = [{"fold": n, **record} for n, each in enumerate(self.histories, 1) for record in each]
        return importlib.import_module("pandas").DataFrame(records)

    def __repr__(self) -> str:
        columns = [["fold", *map(str, range(1, len(self.histories) + 1)), "mean", "std"]]
        for name, values in self.scores.items():
            spread = values.std(ddof=1) if len(values) > 1 else np.nan
            columns.append([name, *(f"{x:.4g}" for x in (*values, values.mean(), spread))])
        padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
        return "\n".join("  ".join(row) for row in zip(*padded, strict=True))


def _checked_folds(graph: ModelGraph, folds: Iterable[Views], samplers: Sequence[Sampler]) -> list[Views]:
    if not isinstance(folds, Iterable):
        raise ArgumentError(f"Expected a list of folds, but got {folds!r:.60}.", "use `data.folds(5)`.")
    listed: list[Views] = [x if x is None or isinstance(x, FeatureSet) else list(x) for x in folds]
    if not listed:
        raise ArgumentError("There are no folds to validate on.")
    for number, fold in enumerate(listed, 1):
        trained, validated = (Source(graph._topology, sampler, fold).rows() for sampler in samplers)
        if len(shared := np.intersect1d(trained, validated)):
            raise GraphError(f"Fold {number} would be validated on {len(shared)} rows that it trains on.")
    return listed


def cross_validate(
    graph: ModelGraph,
    sampler: Link,
    folds: Iterable[Views],
    epochs: int = 1,
    *,
    losses: Links = None,
    callbacks: Iterable[Callback] = (),
    progress: bool = True,
) -> CrossValidation:
    """Train on each fold's "train" split, and validate on its "validation" split after every epoch.

    Every fold starts from the state that the graph has now, in every stage of every back end, and the graph
    is left in that state. `sampler` gives the batch size and the order. Callbacks get the fold's own graph.

    >>> data = FeatureSet("data", {"x": np.ones((8, 3))}, {"y": np.ones((8, 1))})
    >>> nodes = [data, ModelNode("m", layers.Dense(1), data), AppliedLoss("error", optim.squared_error, "m")]
    >>> graph = ModelGraph(nodes, optimizer=optim.sgd(0.1))
    >>> cross_validate(graph, Sampler("s", data, 4), data.folds(2), progress=False).scores["val_error"].shape
    (2,)
    """
    require_natural("epochs", epochs, 1)
    engine = graph._built()
    drawing = sampler if isinstance(sampler, Sampler) else engine.topology.require(sampler, Sampler)
    training = drawing._changed(id=uuid.uuid4().hex, split="train")
    validation = training._changed(split="validation", shuffle=False, drop_last=False)
    listed = _checked_folds(graph, folds, (training, validation))
    callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    losses = None if losses is None else as_references(losses)
    models = engine.topology.of_type(ModelNode)
    if trained := [node.label for node in models if node.id in engine.trained]:
        warn_user(
            f"The graph has already trained {trained}, and every fold starts from there. "
            "If that was on rows of these folds, the scores will be too good."
        )
    foreign = {id(node.model): node.model for node in models if isinstance(node.model, ForeignModel)}
    histories = []
    with importlib.import_module("tqdm.auto").tqdm(
        total=len(listed) * epochs, unit="epoch", disable=not progress or distributed.rank() > 0
    ) as bar:

        def advance(graph: ModelGraph, record: dict[str, float]) -> None:
            bar.set_postfix({name: x for name, x in record.items() if name.endswith("total")}, refresh=False)
            bar.update()

        for number, fold in enumerate(listed, 1):
            bar.set_description(f"Fold {number}/{len(listed)}")
            with contextlib.ExitStack() as stack:
                for model in foreign.values():
                    stack.enter_context(model.borrowed())
                history = graph._fork().fit(
                    training,
                    epochs,
                    validation=validation,
                    losses=losses,
                    data=fold,
                    callbacks=[*callbacks, advance],
                    progress=False,
                )
            histories.append(history)
            bar.update(epochs - len(history))
    return CrossValidation(histories)
