"""Turns a part of a model graph into plain functions, for `jit` and `grad` to treat like any others."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import vktrace.numpy as jnp
from vktrace import lax, random, tree
from vktrace.calls.jit import jit
from vktrace.core import dtypes
from vktrace.layers import Layer
from vktrace.ops.promotion import wide_float
from vktrace.optim._base import Groups, apply_updates
from vktrace.stages._estimator_inputs import reads_on_host
from vktrace.stages._foreign import ForeignModel
from vktrace.stages._nodes import TOTAL, AppliedLoss, MergeNode, ModelNode
from vktrace.stages._routing import blaming, used_features, value_along, value_inputs
from vktrace.stages._topology import Topology
from vktrace.stages._weights import Weights
from vktrace.stages._wiring import Node, Reference
from vktrace.transforms.reverse import grad

# Owns the state of the graph's optimiser, where the others have a node's id.
GRAPH = "graph"


class Feed(NamedTuple):
    """The arguments of a step, by node id."""

    params: Groups
    states: Groups
    # Feature columns, and the outputs of foreign models.
    given: Groups
    targets: Groups
    # The step's number and the rank, which choose its random numbers.
    counters: Any


class Part:
    """Some nodes and their ancestors, in training or in evaluation."""

    def __init__(
        self,
        topology: Topology,
        ends: Sequence[Node],
        weights: Mapping[str, Weights],
        layers: Mapping[str, Layer],
        *,
        optimizer: Any,
        seed: int,
        training: bool,
    ) -> None:
        self.topology, self.optimizer, self.seed, self.training = topology, optimizer, seed, training
        self.ends, self.nodes = ends, topology.with_ancestors(ends)
        self.layers = layers
        self.features = used_features(topology, self.nodes)
        # Those that read on the device, and among them those that a missing value could harm.
        readers = [node for node in self.nodes if not reads_on_host(node, topology)]
        strict = self._refusing_missing()
        self.uploaded, self.complete = used_features(topology, readers), used_features(topology, strict)
        self.read_on_device, self.read_strictly = (
            {each.id for node in nodes for each in value_inputs(node)} for nodes in (readers, strict)
        )
        self.losses = [node for node in self.nodes if isinstance(node, AppliedLoss)]
        models = [node for node in self.nodes if isinstance(node, ModelNode)]
        self.native = [node for node in models if isinstance(node.model, Layer)]
        self.foreign = [node for node in models if not isinstance(node.model, Layer)]
        # Under a graph optimiser, the only unfrozen ones are transformers, which stay as first fitted.
        self.learning = [node for node in self.foreign if not node.frozen and optimizer is None]
        self.streams = {node.id: weights[node.id].stream for node in models}
        self.networks = [node for node in self.native if tree.leaves(weights[node.id].params)]
        self.learnable = [node for node in self.networks if not node.frozen]
        reached = self._reached_by_losses()
        self.learners = [node for node in self.learnable if node.id in reached]
        self.owners: dict[str, list[str]] = {}
        for node in self.learners:
            self.owners.setdefault(GRAPH if node.optimizer is None else node.id, []).append(node.id)

        self.values = jit(self._values)
        self.evaluate = jit(self._evaluate)
        self.gradients = jit(self._gradients)
        self.update = jit(self._update)
        self.step = jit(self._step)
        self.meets_nan = jit(self._meets_nan)
        self.input_of = jit(self._input_of, static_argnums=0)
        self.output_gradient = jit(self._output_gradient, static_argnums=0)

    def optimizer_of(self, owner: str) -> Any:
        return self.optimizer if owner == GRAPH else self.topology.require(owner, ModelNode).optimizer

    def losses_on(self, node: Node) -> list[AppliedLoss]:
        return [loss for loss in self.losses if loss.weight and loss.inputs[0].id == node.id]

    def _refusing_missing(self) -> list[Node]:
        """The networks and the losses, and the merges that lead to them."""
        found: list[Node] = []
        for node in reversed(self.nodes):
            if isinstance(node, MergeNode):
                refuses = any(each.id == node.id for later in found for each in value_inputs(later))
            elif isinstance(node, ModelNode):
                refuses = not isinstance(node.model, ForeignModel) or node.model.refuses_missing
            else:
                refuses = isinstance(node, AppliedLoss)
            if refuses:
                found.append(node)
        return found

    def _reached_by_losses(self) -> set[str | None]:
        if self.optimizer is None:
            return {node.id for node in self.native if self.losses_on(node)}
        reached: set[str | None] = {loss.id for loss in self.losses if loss.weight}
        for node in reversed(self.nodes):
            if node.id in reached and node not in self.foreign:
                reached.update(each.id for each in value_inputs(node))
        return reached

    def _run(self, nodes: Sequence[Node], feed: Feed) -> tuple[Groups, Groups]:
        """Each node's output, and the next state of the models that were in training."""
        values, states = Groups(feed.given), Groups()
        key = random.fold_in(random.fold_in(random.key(self.seed), feed.counters[0]), feed.counters[1])
        for node in nodes:
            if node.id in values or node in self.foreign:
                continue
            with blaming(node):
                inputs = [value_along(each, self.topology, values) for each in value_inputs(node)]
                if self.training and self.optimizer is None:
                    own = 1 if isinstance(node, AppliedLoss) else 0
                    inputs[own:] = tree.map(lax.stop_gradient, inputs[own:])
                if isinstance(node, AppliedLoss):
                    operands = inputs if len(inputs) == 2 else [*inputs, feed.targets[node.id]]
                    losses = jnp.asarray(node.loss(*operands))
                    values[node.id] = jnp.mean(losses, dtype=wide_float(losses.dtype))
                elif isinstance(node, MergeNode):
                    values[node.id] = node.merge(inputs)
                else:
                    assert isinstance(node, ModelNode)
                    training = self.training and not node.frozen
                    values[node.id], state = self.layers[node.id].apply(
                        feed.params[node.id],
                        feed.states[node.id],
                        inputs[0],
                        training=training,
                        key=random.fold_in(key, self.streams[node.id]) if training else None,
                    )
                    if training:
                        states[node.id] = state
        return values, states

    def _values(self, feed: Feed) -> Groups:
        values, _ = self._run(self.nodes, feed)
        return Groups({key: value for key, value in values.items() if key not in self.features})

    def _meets_nan(self, feed: Feed) -> Any:
        """Whether NaN enters a network, or comes out of a loss or its gradient."""
        values, _ = self._run(self.nodes, feed)
        watched = [value_along(node.inputs[0], self.topology, values) for node in self.networks]
        watched += [values[loss.id] for loss in self.losses]
        if self.training and self.learners:
            watched.append(self._gradients(feed)[0])
        return functools.reduce(jnp.logical_or, (jnp.isnan(x).any() for x in tree.leaves(watched)), False)

    def _input_of(self, reference: Reference, feed: Feed) -> Any:
        values, _ = self._run(self.topology.with_ancestors([self.topology[reference]]), feed)
        return value_along(reference, self.topology, values)

    def _report(self, values: Groups) -> Groups:
        report = Groups({loss.label: values[loss.id] for loss in self.losses})
        terms = [loss.weight * values[loss.id] for loss in self.losses if loss.weight]
        report[TOTAL] = functools.reduce(jnp.add, terms) if terms else jnp.zeros(())
        return report

    def _evaluate(self, feed: Feed) -> Groups:
        return self._report(self._run(self.nodes, feed)[0])

    def _output_gradient(self, key: str, output: Any, feed: Feed) -> Any:
        losses = self.losses_on(self.topology[key])

        def total(output: Any) -> Any:
            given = Groups({**feed.given, key: output})
            values, _ = self._run(self.topology.with_ancestors(losses), feed._replace(given=given))
            return sum(loss.weight * values[loss.id] for loss in losses)

        # A dict may also hold masks or labels, which get zeros.
        leaves, structure = tree.flatten(output)
        floating = {n: x for n, x in enumerate(leaves) if x.dtype in dtypes.INEXACT}

        def rebuilt(own: Mapping[int, Any], others: Sequence[Any]) -> Any:
            return tree.unflatten(structure, [own.get(n, x) for n, x in enumerate(others)])

        gradients = grad(lambda own: total(rebuilt(own, leaves)))(floating)
        return rebuilt(gradients, [jnp.zeros_like(x) for x in leaves])

    def _gradients(self, feed: Feed) -> tuple[Groups, Groups, Groups]:
        def total(learned: Groups) -> tuple[Any, tuple[Groups, Groups]]:
            values, states = self._run(self.nodes, feed._replace(params=Groups({**feed.params, **learned})))
            report = self._report(values)
            return report[TOTAL], (states, report)

        learned = Groups({node.id: feed.params[node.id] for node in self.learners})
        gradients, (states, report) = grad(total, has_aux=True)(learned)
        return gradients, states, report

    def _update(self, params: Groups, gradients: Groups, optimizer_states: Groups) -> tuple[Groups, Groups]:
        updated, next_states = Groups(), Groups()
        for owner, members in self.owners.items():
            own, own_gradients = (Groups({key: each[key] for key in members}) for each in (params, gradients))
            optimizer = self.optimizer_of(owner)
            updates, next_states[owner] = optimizer.update(own_gradients, optimizer_states[owner], own)
            updated.update(apply_updates(own, updates))
        return updated, next_states

    def _step(self, feed: Feed, optimizer_states: Groups) -> tuple[Groups, Groups, Groups, Groups]:
        gradients, states, report = self._gradients(feed)
        params, optimizer_states = self._update(feed.params, gradients, optimizer_states)
        return params, states, optimizer_states, report
