"""A built graph: its weights, its compiled parts, and single steps on them."""

from __future__ import annotations

import copy
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from vktrace import distributed, lax, tree
from vktrace.calls.jit import jit
from vktrace.core import dtypes, tracer
from vktrace.core.errors import ArgumentError, GraphError, ShapeError
from vktrace.core.source import warn_user
from vktrace.core.tensor import host_data
from vktrace.optim._base import Groups
from vktrace.stages._data import Batch, FeatureSet, Output
from vktrace.stages._estimator_inputs import host_input, reads_on_host
from vktrace.stages._foreign import ForeignModel
from vktrace.stages._gaps import Gaps
from vktrace.stages._inference import Shapes, infer, per_sample, with_rows
from vktrace.stages._nodes import AppliedLoss, ModelNode, estimator_of
from vktrace.stages._programs import GRAPH, Feed, Part
from vktrace.stages._routing import Routes, blaming, pick, route, sole_target, target_column
from vktrace.stages._tables import in_order, is_numeric, stacked
from vktrace.stages._topology import Topology
from vktrace.stages._values import as_numbers, device_type
from vktrace.stages._weights import OptimizerState, Weights, by_path, fresh_weights, require_fit
from vktrace.stages._wiring import Node

# One batch, or one for each feature set by node, reference or label.
Batches = Batch | Mapping[Any, Batch]


@jit
def _scaled(leaves: Sequence[Any], share: Any) -> list[Any]:
    return [leaf * share.astype(leaf.dtype) for leaf in leaves]


def weighted_sum_over_ranks(x: Any, share: float) -> Any:
    """Only floating leaves are exchanged, and bare, since each rank has node ids of its own."""
    leaves, structure = tree.flatten(x)
    floating = [n for n, leaf in enumerate(leaves) if leaf.dtype in dtypes.INEXACT]
    sums = distributed.all_sum(_scaled([leaves[n] for n in floating], np.float64(share)))
    for n, total in zip(floating, sums, strict=True):
        leaves[n] = total
    return tree.unflatten(structure, leaves)


class Engine:
    """Made again after every change to the graph, from the one before, which it leaves as it was."""

    def __init__(self, topology: Topology, shapes: Shapes, optimizer: Any, seed: int) -> None:
        self.topology, self.shapes, self.optimizer, self.seed = topology, shapes, optimizer, seed
        self.weights: dict[str, Weights] = {}
        self.optimizer_states: dict[str, OptimizerState] = {}
        self.steps = 0
        # The ids of the models that have learned from this graph's data.
        self.trained: set[str] = set()
        self._parts: dict[tuple[Any, ...], Part] = {}

    def fork(self) -> Engine:
        """One that trains on by itself, with the same compiled steps. Foreign models stay shared."""
        made = copy.copy(self)
        made.weights, made.optimizer_states = dict(self.weights), dict(self.optimizer_states)
        made.trained = set(self.trained)
        return made

    def reshaped(self, estimator: Node) -> Engine:
        """The one for an estimator whose output has turned out to have another width."""
        made = Engine(self.topology, infer(self.topology, self.optimizer), self.optimizer, self.seed)
        misfits = [key for key, types in made.shapes.weights.items() if types != self.shapes.weights[key]]
        if used := [self.topology[key].label for key in misfits if not self.weights[key].untouched]:
            before, now = (per_sample(each.shapes.outputs[estimator.id]) for each in (self, made))
            raise ShapeError(
                f"On these rows {estimator} gives {now}, but {used} have weights for {before}.",
                "fix its width, as OneHotEncoder's `categories` does, or freeze it once it is fitted.",
            )
        made.inherit(self, misfits, restart=False)
        made.fill()
        return made

    def inherit(self, old: Engine, fresh: Collection[str], restart: bool) -> None:
        """Take over all that belongs to the models which are still here, except those in `fresh`.

        `restart` leaves the state of the graph's optimiser behind.
        """
        self.steps = old.steps
        for node in self.topology.of_type(ModelNode):
            before = old.topology.nodes.get(node.id)
            if isinstance(before, ModelNode) and before.model is node.model and node.id not in fresh:
                kept = self.weights[node.id] = old.weights[node.id]
                with blaming(node, f", which now gets {per_sample(self.shapes.inputs[node.id][0])}"):
                    hint = f"pass `reinitialize=[{node.label!r}]` to give it new ones."
                    require_fit(by_path(self.shapes.weights.get(node.id)), by_path(kept[:2]), hint)
        self.trained = old.trained & self.weights.keys()
        gone = old.weights.keys() - self.weights.keys()
        for owner, state in old.optimizer_states.items():
            if owner in self.weights or (owner == GRAPH and not restart):
                self.optimizer_states[owner] = state.without(gone)

    def spare(self, old: Engine) -> None:
        """Take over what a reset leaves as it is: frozen models, and those of other back ends."""
        kept = [x for x in self.topology.of_type(ModelNode) if x.frozen or isinstance(x.model, ForeignModel)]
        for node in kept:
            with blaming(node):
                require_fit(by_path(self.shapes.weights.get(node.id)), by_path(old.weights[node.id][:2]))
            self.weights[node.id] = old.weights[node.id]
        self.trained = old.trained & self.weights.keys()
        if left := [node.label for node in kept if node.id in self.trained]:
            warn_user(
                f"The reset leaves {left} trained, as they are frozen or of another back end. They remember "
                "the rows that they have seen. `cross_validate` starts every fold from the same state."
            )

    def fill(self) -> None:
        """Make the parameters that are missing, and then the optimisers' states."""
        # They outlive any trace in which the graph happens to be first used.
        with tracer.suspended():
            for node in self.topology.of_type(ModelNode):
                if node.id not in self.weights:
                    x = self.shapes.inputs[node.id][0]
                    taken = {each.stream for each in self.weights.values()}
                    self.weights[node.id] = fresh_weights(
                        node, self.shapes.layers.get(node.id), x, self.seed, self.steps, taken
                    )
            part = self.part(self.topology.of_type(AppliedLoss), training=True)
            if self.optimizer is not None or GRAPH not in part.owners:
                self.states_for(part)

    def part(self, ends: Sequence[Node], training: bool) -> Part:
        key = (training, frozenset(node.id for node in ends))
        if key not in self._parts:
            self._parts[key] = Part(
                self.topology,
                ends,
                self.weights,
                self.shapes.layers,
                optimizer=self.optimizer,
                seed=self.seed,
                training=training,
            )
        return self._parts[key]

    def states_for(self, part: Part) -> Groups:
        for owner, members in part.owners.items():
            params = Groups({key: self.weights[key].params for key in members})
            state = self.optimizer_states.get(owner, OptimizerState())
            self.optimizer_states[owner] = state.serving(part.optimizer_of(owner), params)
        return Groups({owner: self.optimizer_states[owner].live for owner in part.owners})

    def check_trainable(self, part: Part, complete: bool) -> None:
        """`complete` says that the part has all of the graph's losses."""
        if self.optimizer is None and GRAPH in part.owners:
            raise GraphError(
                f"{self.topology[part.owners[GRAPH][0]]} has a loss, but no optimiser.",
                "give the node or the graph an optimiser, or freeze the node.",
            )
        if not part.learners and not part.learning:
            raise GraphError("Nothing would be trained: no loss reaches an unfrozen node that has weights.")
        if complete and (idle := [node.label for node in part.learnable if node not in part.learners]):
            warn_user(
                f"No gradient reaches {idle}, so their weights will not change. Gradients cross stages only "
                "under a graph optimiser, and never another back end. Freeze them to silence this."
            )

    def forward(self, part: Part, batch: Batches) -> dict[str, Output]:
        feed, routes, on_host = self.feed(part, batch)
        values = {**on_host, **part.values(feed)}
        return {
            node.label: routes[node.id]._replace(value=values[node.id])
            if routes[node.id].value is None
            else routes[node.id]
            for node in part.nodes
        }

    def evaluate(self, part: Part, batch: Batches) -> Groups:
        return part.evaluate(self.feed(part, batch)[0])

    def train(self, part: Part, batch: Batches, share: float | None = None) -> Groups:
        """`share` is this rank's fraction of the rows, if the step is taken by all ranks together."""
        optimizer_states = self.states_for(part)
        feed = self.feed(part, batch, rank=0 if share is None else distributed.rank())[0]
        if share is None:
            params, states, optimizer_states, report = part.step(feed, optimizer_states)
        else:
            gradients, states, report = weighted_sum_over_ranks(part.gradients(feed), share)
            params, optimizer_states = part.update(feed.params, gradients, optimizer_states)
        for key, state in states.items():
            kept = self.weights[key]
            self.weights[key] = Weights(params.get(key, kept.params), state, kept.stream)
        for owner, live in optimizer_states.items():
            self.optimizer_states[owner] = replace(self.optimizer_states[owner], live=live)
        self.trained.update(key for key, state in states.items() if key in params or tree.leaves(state))
        self.steps += 1
        return report

    def feed(
        self, part: Part, batch: Batches, rank: int = 0, skipping: Node | None = None
    ) -> tuple[Feed, Routes, dict[str, Any]]:
        """Gather a part's arguments. That runs its foreign models, and in training it trains them.

        The last result has the features and the foreign models' outputs as they are on the host.
        """
        batches = self.by_feature_set(part, batch)
        routes, gaps = route(part.nodes, batches), Gaps()
        on_host = {key: self._features(key, batches[key], names) for key, names in part.features.items()}
        feed = Feed(
            Groups({node.id: self.weights[node.id].params for node in part.native}),
            Groups({node.id: self.weights[node.id].state for node in part.native}),
            Groups(
                {
                    key: self._uploaded(part, key, x, batches[key].sample_ids, gaps)
                    for key, x in on_host.items()
                }
            ),
            self._targets(part, routes, gaps),
            np.array([self.steps, rank], np.uint32),
        )
        for node in self._foreign_order(part):
            if node is skipping:
                continue
            x, arriving = self.foreign_input(part, node, feed, on_host), routes[node.id]
            if isinstance(node.model, ForeignModel) and node.model.refuses_missing:
                gaps.keep_out_of(x)
            with blaming(node):
                output = self._run_foreign(part, node, x, sole_target(arriving), feed, gaps)
                on_host[node.id] = output
                if (estimator := estimator_of(node)) is None:
                    feed.given[node.id] = output
                elif node.id in part.read_on_device or is_numeric(output):
                    feed.given[node.id] = as_numbers(
                        output,
                        "its output",
                        arriving.sample_ids,
                        on_gap=gaps.in_node(node) if node.id in part.read_strictly else None,
                        inner_names=estimator._output_names,
                    )
        gaps.raise_if(lambda: skipping is None and part.meets_nan(feed))
        return feed, routes, on_host

    def foreign_input(self, part: Part, node: Node, feed: Feed, on_host: Mapping[str, Any]) -> Any:
        if reads_on_host(node, self.topology):
            return host_input(node, self.topology, on_host)
        return tree.map(lambda x: np.asarray(lax.stop_gradient(x)), part.input_of(node.inputs[0], feed))

    def _uploaded(
        self, part: Part, key: str, columns: Mapping[str, Any], sample_ids: Any, gaps: Gaps
    ) -> dict[str, Any]:
        source, found = self.topology.require(key, FeatureSet), {}
        with blaming(source):
            for name in sorted(part.uploaded[key]):
                found[name] = as_numbers(
                    columns[name],
                    f"the feature {name!r}",
                    sample_ids,
                    on_gap=gaps.in_node(source) if name in part.complete.get(key, ()) else None,
                    inner_names=functools.partial(_inner_names, source, name),
                )
        return found

    def _targets(self, part: Part, routes: Routes, gaps: Gaps) -> Groups:
        found = Groups()
        for loss in part.losses:
            if (named := target_column(loss, routes)) is not None:
                with blaming(loss):
                    ids = routes[loss.id].sample_ids
                    found[loss.id] = as_numbers(
                        named[1], f"the target {named[0]!r}", ids, on_gap=gaps.in_node(loss)
                    )
        return found

    def _foreign_order(self, part: Part) -> list[ModelNode]:
        """A model's losses may compare it with another foreign model, which must then run first."""
        ordered: dict[str, ModelNode] = {}

        def visit(node: ModelNode, waiting: tuple[Node, ...]) -> None:
            if node in waiting:
                raise GraphError(f"The losses of {node} need the output of a model that waits for it.")
            if node.id not in ordered:
                losses = part.losses_on(node) if part.training and node in part.learning else []
                for other in self.topology.with_ancestors([node, *losses]):
                    if other is not node and isinstance(other, ModelNode) and other in part.foreign:
                        visit(other, (*waiting, node))
                ordered[node.id] = node

        for node in part.foreign:
            visit(node, ())
        return list(ordered.values())

    def _run_foreign(self, part: Part, node: ModelNode, x: Any, target: Any, feed: Feed, gaps: Gaps) -> Any:
        model = node.model
        assert isinstance(model, ForeignModel)
        if part.training and node in part.learning and not model.needs_all_rows:
            gradient = (
                functools.partial(_loss_gradient, part, node, feed, gaps) if part.losses_on(node) else None
            )
            output = model.train(x, target, gradient, self.seed_for(node))
            if gradient is not None or model.optimizer is None:
                self.trained.add(node.id)
        else:
            output = model.predict(x)
        declared = with_rows(self.shapes.outputs[node.id], len(tree.leaves(x)[0]))
        return tree.map(_as_declared, declared, output)

    def seed_for(self, node: ModelNode) -> int:
        entropy = [self.seed, self.weights[node.id].stream, self.steps]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0])

    def by_feature_set(self, part: Part, batch: Batches) -> dict[str, Batch]:
        if isinstance(batch, Batch) and len(part.features) == 1:
            batches = dict.fromkeys(part.features, batch)
        elif isinstance(batch, Mapping) and all(isinstance(each, Batch) for each in batch.values()):
            batches = {self.topology.require(link, FeatureSet).id: each for link, each in batch.items()}
        elif isinstance(batch, Batch):
            batches = {}
        else:
            raise ArgumentError(
                f"Expected a Batch, or a dict of them by feature set, but got {type(batch).__name__}.",
                'use `data.batch(rows)`, or `Batch({"column": array})` for new data.',
            )
        if missing := [self.topology[key].label for key in part.features if key not in batches]:
            raise GraphError(f"A batch is needed for each of {missing}.", "pass a dict of batches by label.")
        if not all(len(batches[key]) for key in part.features):
            raise ShapeError("A batch must have at least one row.")
        return batches

    def _features(self, key: str, batch: Batch, names: Collection[str]) -> dict[str, Any]:
        source = self.topology.require(key, FeatureSet)
        with blaming(source):
            given = dict(batch.features)
            for name in source._fields.keys() & names:
                fields = source._fields[name]
                if name in given and name in batch._fields:
                    given[name] = in_order(name, given[name], batch._fields[name], fields)
                elif name not in given and all(each.name in given for each in fields):
                    # New rows came as one frame, of which this feature is a part.
                    given[name] = stacked([given[each.name] for each in fields])
            columns = pick(given, sorted(names), "batch's features")
            for name, column in columns.items():
                if column.shape[1:] != source.features[name].shape[1:]:
                    expected, found = (per_sample(device_type(x)) for x in (source.features[name], column))
                    raise ShapeError(f"The column {name!r} is {expected}, but the batch has {found}.")
        return columns


def _inner_names(source: FeatureSet, feature: str) -> list[str]:
    return source.column_names.get(feature, [])


def has_shape(output: Any, declared: Any) -> bool:
    # Estimators differ on whether one target gives [n] or [n, 1].
    return declared.shape in (np.shape(output), (*np.shape(output), 1))


def _as_declared(declared: Any, output: Any) -> np.ndarray:
    if not has_shape(output, declared):
        raise ShapeError(f"It gave the shape {np.shape(output)}, but was expected to give {declared}.")
    output = np.reshape(output, declared.shape)
    if not is_numeric(output):
        return output
    # Rows with gaps or fractions may follow the whole numbers that the type was found from.
    truncates = output.dtype.kind == "f" and declared.dtype.kind in "biu"
    return host_data(output, device_type(output) if truncates else declared)


def _loss_gradient(part: Part, node: Node, feed: Feed, gaps: Gaps, output: Any) -> Any:
    return gaps.keep_out_of(tree.map(np.asarray, part.output_gradient(node.id, output, feed)))
