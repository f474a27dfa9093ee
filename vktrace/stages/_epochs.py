"""Passes over a whole split, by one rank or by all ranks of an MPI job together."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from vktrace import distributed, tree
from vktrace.core.errors import GraphError, UnsupportedError
from vktrace.distributed._world import world
from vktrace.stages._data import Batch, FeatureSet, Sampler
from vktrace.stages._engine import Engine
from vktrace.stages._foreign import ForeignModel
from vktrace.stages._inference import sampled_sets
from vktrace.stages._nodes import TOTAL, ModelNode
from vktrace.stages._programs import Part
from vktrace.stages._routing import blaming, sole_target
from vktrace.stages._topology import Topology
from vktrace.stages._weights import Weights
from vktrace.stages._wiring import Link

# Reading a loss waits for the device, so the losses of this many steps are read together.
_STEPS_PER_READ = 32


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
        self.sets = {each.label: views.pop(each.id, each) for each in own}
        if views:
            raise GraphError(f"{self.sampler} does not draw from {list(views.values())}.")
        if len({each.rows for each in self.sets.values()}) != 1:
            rows = {label: each.rows for label, each in self.sets.items()}
            raise GraphError(
                f"{self.sampler} needs feature sets with equally many rows, but they have {rows}."
            )
        self.first = next(iter(self.sets.values()))

    def batch(self, rows: np.ndarray) -> dict[str, Batch]:
        return {label: each.batch(rows) for label, each in self.sets.items()}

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
    if learning := [node.label for node in part.foreign if not node.frozen]:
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


def _unfrozen_foreign(part: Part) -> Iterator[tuple[ModelNode, ForeignModel]]:
    for node in part.foreign:
        if isinstance(node.model, ForeignModel) and not node.frozen:
            yield node, node.model


def fit_whole_split_models(engine: Engine, part: Part, source: Source, again: bool) -> None:
    """Fit the models that cannot learn from batches. `again` spares those whose inputs cannot change."""
    rows, size = source.first.indices(source.sampler.split), source.sampler.batch_size
    chunks = [rows[start : start + size] for start in range(0, len(rows), size)]
    for node, model in _unfrozen_foreign(part):
        if not model.needs_all_rows:
            continue
        reader = engine.part([node], training=False)
        learning = [other for other, each in _unfrozen_foreign(reader) if not each.needs_all_rows]
        if again and not learning and not reader.learnable:
            continue
        if learning and not engine.steps:
            # An estimator upstream can give no output until it has seen a batch.
            engine.feed(engine.part(learning, training=True), source.batch(chunks[0]))
        inputs, targets = [], []
        for chunk in chunks:
            feed, routes = engine.feed(reader, source.batch(chunk), skipping=node)
            inputs.append(np.asarray(reader.input_of(node.inputs[0], feed)))
            targets.append(sole_target(routes[node.id]))
        target = None if targets[0] is None else np.concatenate(targets)
        with blaming(node):
            model.train(np.concatenate(inputs), target, None, engine.seed_for(node))
