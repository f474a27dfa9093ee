"""Passes over a whole split, by one rank or by all ranks of an MPI job together."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from vktrace import distributed, tree
from vktrace.core.errors import GraphError, UnsupportedError
from vktrace.distributed._world import world
from vktrace.stages._data import Batch, FeatureSet, Sampler
from vktrace.stages._engine import Engine, has_shape
from vktrace.stages._foreign import ForeignModel
from vktrace.stages._inference import sampled_sets, with_rows
from vktrace.stages._joining import batches_of, require_same_samples, require_same_splits
from vktrace.stages._nodes import TOTAL, ModelNode, estimator_of
from vktrace.stages._programs import Part
from vktrace.stages._routing import blaming, sole_target
from vktrace.stages._topology import Topology
from vktrace.stages._weights import Weights
from vktrace.stages._wiring import Link

# Reading a loss waits for the device, so the losses of this many steps are read together.
_STEPS_PER_READ = 32


def check_validation_names(part: Part) -> None:
    names = [*(loss.label for loss in part.losses), TOTAL]
    if clashes := [f"val_{name}" for name in names if f"val_{name}" in names]:
        raise GraphError(f"Validation would overwrite the losses {clashes} in the history.", "rename them.")


def check_samplers(topology: Topology) -> None:
    for sampler in topology.of_type(Sampler):
        sets = [each for each in sampled_sets(topology, sampler) if each.rows]
        with blaming(sampler):
            require_same_samples(sets)
            require_same_splits(sets)


@dataclass
class _Average:
    """The mean of each loss over all rows, so that a short last batch counts for less."""

    sums: dict[str, float] = field(default_factory=dict)
    rows: int = 0
    unread: list[tuple[Any, int]] = field(default_factory=list)

    def add(self, report: Any, rows: int) -> None:
        self.unread.append((report, rows))
        if len(self.unread) >= _STEPS_PER_READ:
            self.read()

    def read(self) -> dict[str, float]:
        # Ctrl-C mostly arrives during this wait, so nothing changes before it is over.
        sums, total = self.sums, self.rows
        for report, rows in self.unread:
            if report.keys() != sums.keys():  # An interrupted epoch may go on with other losses.
                sums, total = dict.fromkeys(report, 0.0), 0
            sums = {name: sums[name] + (float(x) * rows if rows else 0.0) for name, x in report.items()}
            total += rows
        self.sums, self.rows, self.unread = sums, total, []
        return {name: x / max(total, 1) for name, x in sums.items()}


@dataclass
class Progress:
    """How far `fit` has come, over all of its calls."""

    history: list[dict[str, float]] = field(default_factory=list)
    # For an epoch that was interrupted: a checksum of its batches, how many are done, and their losses.
    checksum: int = 0
    batches_done: int = 0
    average: _Average = field(default_factory=_Average)

    def to_dict(self) -> dict[str, Any]:
        saved = {"history": self.history, "checksum": self.checksum, "batches_done": self.batches_done}
        if self.batches_done:
            self.average.read()
            saved.update(sums=self.average.sums, rows=self.average.rows)
        return saved

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Progress:
        sums = {name: float(x) for name, x in saved.get("sums", {}).items()}
        average = _Average(sums, int(saved.get("rows", 0)))
        return cls(list(saved["history"]), int(saved["checksum"]), int(saved["batches_done"]), average)


class Source:
    """A sampler, with the feature sets that it draws from."""

    def __init__(
        self, topology: Topology, sampler: Link, data: FeatureSet | Iterable[FeatureSet] | None
    ) -> None:
        is_visitor = isinstance(sampler, Sampler) and sampler.id not in topology.nodes
        self.sampler: Sampler = sampler if is_visitor else topology.require(sampler, Sampler)  # type: ignore[assignment]
        own = sampled_sets(topology, self.sampler)
        views = {topology[x].id: x for x in ([data] if isinstance(data, FeatureSet) else data or ())}
        given = list(views.values())
        self.sets = {each.label: views.pop(each.id, each) for each in own}
        if views:
            raise GraphError(f"{self.sampler} does not draw from {list(views.values())}.")
        # A fold of one feature set decides for all of them.
        deciding = given or own
        with blaming(self.sampler):
            require_same_samples(list(self.sets.values()))
            require_same_splits(deciding)
        self.first = next((each for each in deciding if self.sampler.split in each.splits), None) or next(
            iter(self.sets.values())
        )

    def rows(self) -> np.ndarray:
        return self.first.indices(self.sampler.split)

    def batch(self, rows: np.ndarray) -> dict[str, Batch]:
        return dict(zip(self.sets, batches_of(list(self.sets.values()), rows), strict=True))

    def draw(self, epoch: int, ranks: int = 1) -> list[np.ndarray]:
        return self.sampler.draw(self.first, epoch, ranks)

    def checksum(self, draws: Sequence[np.ndarray]) -> int:
        """It also makes sure that all ranks are about to go through the same batches."""
        checksum = zlib.crc32(np.concatenate([*draws, [len(draws[0])]]).tobytes())
        if (job := world()) is not None:
            rows = sum(map(len, draws))
            job.agree("their batches", [f"{len(draws)} batches of {rows} rows, with the checksum {checksum}"])
        return checksum


def _own_rows(rows: np.ndarray) -> tuple[np.ndarray, int]:
    """This rank's rows of a batch, and how many count. A rank with none repeats one, to keep in step."""
    own = distributed.shard(rows, drop_remainder=False)
    return own if len(own) else rows[:1], len(own)


def evaluate(engine: Engine, part: Part, source: Source) -> dict[str, float]:
    draws, average = source.draw(0, distributed.size()), _Average()
    source.checksum(draws)
    for rows in draws:
        own, count = _own_rows(rows)
        average.add(engine.evaluate(part, source.batch(own)), count)
    means = average.read()
    if (job := world()) is None:
        return means
    job.agree("their losses", list(means))
    sums = job.gather(np.array(list(average.sums.values()))).sum(axis=0)
    return dict(zip(means, (sums / sum(map(len, draws))).tolist(), strict=True))


def train_epoch(engine: Engine, part: Part, source: Source, progress: Progress, bar: Any) -> dict[str, float]:
    ranks = distributed.size()
    draws = source.draw(len(progress.history), ranks)
    checksum = source.checksum(draws)
    if checksum != progress.checksum:
        progress.checksum, progress.batches_done = checksum, 0
    if not progress.batches_done:
        progress.average = _Average()
    average = progress.average
    bar.update(progress.batches_done)
    for rows in draws[progress.batches_done :]:
        own, count = _own_rows(rows)
        report = engine.train(part, source.batch(own), count / len(rows) if ranks > 1 else None)
        progress.batches_done += 1
        average.add(report, len(rows))
        if not average.unread:
            bar.set_postfix({TOTAL: f"{average.read()[TOTAL]:.4g}"}, refresh=False)
        bar.update()
    means = average.read()
    progress.batches_done = 0
    return means


def any_rank(wish: bool) -> bool:
    return bool(distributed.all_sum(wish)) if distributed.size() > 1 else wish


def synchronise(engine: Engine, part: Part) -> None:
    """Give every rank the weights and the optimiser states of rank 0."""
    if (job := world()) is None:
        return
    if learning := [node.label for node in part.foreign if node in part.learning or _awaits_fit(part, node)]:
        raise UnsupportedError(
            f"Models of other back ends cannot train under MPI: {learning}.", "freeze them."
        )
    roles = [f"{node}{', frozen' if getattr(node, 'frozen', False) else ''}" for node in part.nodes]
    job.agree("their graphs", [*roles, f"{engine.steps} steps taken"])
    weights = [engine.weights[node.id] for node in part.native]
    leaves, structure = tree.flatten(([each[:2] for each in weights], engine.states_for(part)))
    pairs, optimizer_states = tree.unflatten(structure, distributed.broadcast(leaves))
    for node, own, (params, state) in zip(part.native, weights, pairs, strict=True):
        engine.weights[node.id] = Weights(params, state, own.stream)
    for owner, live in optimizer_states.items():
        engine.optimizer_states[owner] = replace(engine.optimizer_states[owner], live=live)


def _awaits_fit(part: Part, node: ModelNode) -> bool:
    """A transformer under a graph optimiser is fitted once, if it was not when it came."""
    estimator = estimator_of(node)
    return (
        part.optimizer is not None
        and not node.frozen
        and estimator is not None
        and not estimator._is_fitted()
    )


def _needs_all_rows(node: ModelNode) -> bool:
    return isinstance(node.model, ForeignModel) and node.model.needs_all_rows


def fit_whole_split_models(engine: Engine, part: Part, source: Source, again: bool) -> Engine:
    """Fit the models that cannot learn from batches. `again` spares those whose inputs cannot change.

    The result is another engine if a width has turned out otherwise than `build` foresaw.
    """
    for node in part.foreign:
        if not (node in part.learning and _needs_all_rows(node)) and not _awaits_fit(part, node):
            continue
        reader = engine.part([node], training=False)
        learning = [other for other in reader.learning if not _needs_all_rows(other)]
        if again and not learning and not reader.learnable:
            continue
        if learning and not engine.steps:
            # An estimator upstream can give no output until it has seen a batch.
            first = source.rows()[: source.sampler.batch_size]
            engine.feed(engine.part(learning, training=True), source.batch(first))
        x, target = _whole_input(engine, reader, node, source)
        engine.trained.add(node.id)
        with blaming(node):
            if (estimator := estimator_of(node)) is None:
                assert isinstance(node.model, ForeignModel)
                node.model.train(x, target, None, engine.seed_for(node))
                continue
            output = estimator.fit(x, target)
        if estimator.output_shape is None and not has_shape(
            output, with_rows(engine.shapes.outputs[node.id], len(output))
        ):
            engine = engine.reshaped(node)
    return engine


def _whole_input(engine: Engine, reader: Part, node: ModelNode, source: Source) -> tuple[Any, Any]:
    rows, inputs, targets = source.rows(), [], []
    is_direct = estimator_of(node) is not None and isinstance(engine.topology[node.inputs[0]], FeatureSet)
    size = len(rows) if is_direct else source.sampler.batch_size
    for start in range(0, len(rows), size):
        feed, routes, on_host = engine.feed(reader, source.batch(rows[start : start + size]), skipping=node)
        inputs.append(engine.foreign_input(reader, node, feed, on_host))
        targets.append(sole_target(routes[node.id]))
    x = inputs[0] if is_direct else tree.map(lambda *xs: np.concatenate(xs), *inputs)
    return x, None if targets[0] is None else np.concatenate(targets)
