"""A built graph: its weights, its compiled parts, and single steps on them."""

from __future__ import annotations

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
from vktrace.core.tensor import host_data, type_of
from vktrace.optim._base import Groups
from vktrace.stages._data import Batch, FeatureSet, Output
from vktrace.stages._foreign import ForeignModel
from vktrace.stages._inference import Shapes, per_sample, with_rows
from vktrace.stages._nodes import AppliedLoss, ModelNode
from vktrace.stages._programs import GRAPH, Feed, Part
from vktrace.stages._routing import Routes, blaming, pick, route, sole_target, target_column
from vktrace.stages._topology import Topology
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
        self._parts: dict[tuple[Any, ...], Part] = {}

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
        gone = old.weights.keys() - self.weights.keys()
        for owner, state in old.optimizer_states.items():
            if owner in self.weights or (owner == GRAPH and not restart):
                self.optimizer_states[owner] = state.without(gone)

    def fill(self) -> None:
        """Make the parameters that are missing, and then the optimisers' states."""
        # They outlive any trace in which the graph happens to be first used.
        with tracer.suspended():
            for node in self.topology.of_type(ModelNode):
                if node.id not in self.weights:
                    x = self.shapes.inputs[node.id][0]
                    taken = {each.stream for each in self.weights.values()}
                    self.weights[node.id] = fresh_weights(node, x, self.seed, self.steps, taken)
            part = self.part(self.topology.of_type(AppliedLoss), training=True)
            if self.optimizer is not None or GRAPH not in part.owners:
                self.states_for(part)

    def part(self, ends: Sequence[Node], training: bool) -> Part:
        key = (training, frozenset(node.id for node in ends))
        if key not in self._parts:
            self._parts[key] = Part(
                self.topology, ends, self.weights, optimizer=self.optimizer, seed=self.seed, training=training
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
        if not part.learners and all(node.frozen for node in part.foreign):
            raise GraphError("Nothing would be trained: no loss reaches an unfrozen node that has weights.")
        if complete and (idle := [node.label for node in part.learnable if node not in part.learners]):
            warn_user(
                f"No gradient reaches {idle}, so their weights will not change. Gradients cross stages only "
                "under a graph optimiser, and never another back end. Freeze them to silence this."
            )

    def forward(self, part: Part, batch: Batches) -> dict[str, Output]:
        feed, routes = self.feed(part, batch)
        values = part.values(feed)
        return {
            node.label: routes[node.id]._replace(value=values.get(node.id, routes[node.id].value))
            for node in part.nodes
        }

    def evaluate(self, part: Part, batch: Batches) -> Groups:
        return part.evaluate(self.feed(part, batch)[0])

    def train(self, part: Part, batch: Batches, share: float | None = None) -> Groups:
        """`share` is this rank's fraction of the rows, if the step is taken by all ranks together."""
        optimizer_states = self.states_for(part)
        feed, _ = self.feed(part, batch, rank=0 if share is None else distributed.rank())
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
        self.steps += 1
        return report

    def feed(
        self, part: Part, batch: Batches, rank: int = 0, skipping: Node | None = None
    ) -> tuple[Feed, Routes]:
        """Gather a part's arguments. That runs its foreign models, and in training it trains them."""
        batches = self._by_feature_set(part, batch)
        routes = route(part.nodes, batches)
        columns = {loss.id: target_column(loss, routes) for loss in part.losses}
        feed = Feed(
            Groups({node.id: self.weights[node.id].params for node in part.native}),
            Groups({node.id: self.weights[node.id].state for node in part.native}),
            Groups({key: self._features(key, batches[key], names) for key, names in part.features.items()}),
            Groups({key: column for key, column in columns.items() if column is not None}),
            np.array([self.steps, rank], np.uint32),
        )
        for node in self._foreign_order(part):
            if node is skipping:
                continue
            x = np.asarray(lax.stop_gradient(part.input_of(node.inputs[0], feed)))
            with blaming(node):
                feed.given[node.id] = self._run_foreign(part, node, x, sole_target(routes[node.id]), feed)
        return feed, routes

    def _foreign_order(self, part: Part) -> list[ModelNode]:
        """A model's losses may compare it with another foreign model, which must then run first."""
        ordered: dict[str, ModelNode] = {}

        def visit(node: ModelNode, waiting: tuple[Node, ...]) -> None:
            if node in waiting:
                raise GraphError(f"The losses of {node} need the output of a model that waits for it.")
            if node.id not in ordered:
                losses = part.losses_on(node) if part.training and not node.frozen else []
                for other in self.topology.with_ancestors([node, *losses]):
                    if other is not node and isinstance(other, ModelNode) and other in part.foreign:
                        visit(other, (*waiting, node))
                ordered[node.id] = node

        for node in part.foreign:
            visit(node, ())
        return list(ordered.values())

    def _run_foreign(self, part: Part, node: ModelNode, x: np.ndarray, target: Any, feed: Feed) -> np.ndarray:
        model = node.model
        assert isinstance(model, ForeignModel)
        if part.training and not node.frozen and not model.needs_all_rows:
            gradient = functools.partial(_loss_gradient, part, node, feed) if part.losses_on(node) else None
            output = model.train(x, target, gradient, self.seed_for(node))
        else:
            output = model.predict(x)
        declared = with_rows(self.shapes.outputs[node.id], len(x))
        # Estimators differ on whether one target gives [n] or [n, 1].
        if np.shape(output) != declared.shape and (*np.shape(output), 1) != declared.shape:
            raise ShapeError(f"It gave the shape {np.shape(output)}, but was expected to give {declared}.")
        return host_data(np.reshape(output, declared.shape), declared)

    def seed_for(self, node: ModelNode) -> int:
        entropy = [self.seed, self.weights[node.id].stream, self.steps]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0])

    def _by_feature_set(self, part: Part, batch: Batches) -> dict[str, Batch]:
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
            columns = pick(batch.features, sorted(names), "batch's features")
            for name, column in columns.items():
                if column.shape[1:] != source.features[name].shape[1:]:
                    expected, found = (per_sample(type_of(x)) for x in (source.features[name], column))
                    raise ShapeError(f"The column {name!r} is {expected}, but the batch has {found}.")
        return columns


def _loss_gradient(part: Part, node: Node, feed: Feed, output: np.ndarray) -> np.ndarray:
    return np.asarray(part.output_gradient(node.id, output, feed))
