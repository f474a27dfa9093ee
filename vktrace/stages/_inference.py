"""Checks a whole graph and finds every shape, from abstract values: no weight is made.

Only scikit-learn's estimators see real rows, where their settings do not tell their output's shape.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import vktrace.numpy as jnp
from vktrace import random, tree
from vktrace.calls.jit import eval_shape
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, GraphError, ShapeError
from vktrace.core.types import ArrayType
from vktrace.layers import Layer
from vktrace.optim._base import is_optimizer
from vktrace.stages._data import FeatureSet, Sampler
from vktrace.stages._estimator_inputs import example, require_array
from vktrace.stages._foreign import ForeignModel
from vktrace.stages._nodes import AppliedLoss, MergeNode, ModelNode, estimator_of
from vktrace.stages._routing import (
    Routes,
    blaming,
    computed_target,
    pick,
    route,
    sole_target,
    target_column,
    value_along,
    value_inputs,
)
from vktrace.stages._topology import Topology
from vktrace.stages._values import device_type
from vktrace.stages._widths import sized
from vktrace.stages._wiring import Node, Reference

# Two batch sizes, so that an axis which is as long as the batch by chance is not taken for it.
_ROWS, _OTHER_ROWS = 2, 3


@dataclass
class Shapes:
    """By node id. A value is an array or a dict of them. The length of its first axis means nothing."""

    inputs: dict[str, list[Any]] = field(default_factory=dict)
    outputs: dict[str, Any] = field(default_factory=dict)
    # The types of `(params, state)`, for the models that vktrace runs.
    weights: dict[str, Any] = field(default_factory=dict)
    # Those models, with every width filled in.
    layers: dict[str, Layer] = field(default_factory=dict)


def per_sample(x: Any) -> str:
    """Such as `f32[batch,28,28]`."""
    if isinstance(x, dict):
        return "{" + ", ".join(f"{name}: {per_sample(each)}" for name, each in x.items()) + "}"
    return f"{dtypes.short_name(x.dtype)}[{','.join(['batch', *map(str, x.shape[1:])])}]"


def with_rows(x: Any, rows: int) -> Any:
    return tree.map(lambda each: ArrayType((rows, *each.shape[1:]), device_type(each).dtype), x)


def sampled_sets(topology: Topology, sampler: Sampler) -> list[FeatureSet]:
    with blaming(sampler):
        return [topology.require(each, FeatureSet) for each in sampler.inputs]


def infer(topology: Topology, optimizer: Any) -> Shapes:
    shapes = Shapes()
    _check_back_ends(topology, optimizer)
    routes = route(topology.order, {each.id: each.batch([]) for each in topology.of_type(FeatureSet)})
    for node in topology.order:
        if isinstance(node, FeatureSet):
            shapes.outputs[node.id] = node.features
            continue
        if isinstance(node, Sampler):
            sampled_sets(topology, node)
            continue
        with blaming(node):
            for each in node.inputs:
                pick(routes[str(each.id)].targets, each.targets, "targets")
                pick(routes[str(each.id)].tags, each.tags, "tags")
            inputs = shapes.inputs[node.id] = [_arriving(x, topology, shapes) for x in value_inputs(node)]
        column = target_column(node, routes) if isinstance(node, AppliedLoss) else None
        origins = (
            f"{per_sample(x)} from {each.label!r}" for x, each in zip(inputs, node.inputs, strict=False)
        )
        with blaming(node, f", which gets {' and '.join(origins)}"), _explaining_dicts(inputs):
            if isinstance(node, AppliedLoss):
                _check_loss(node, inputs if column is None else [*inputs, with_rows(column[1], _ROWS)])
            else:
                shapes.outputs[node.id] = _output(node, inputs, topology, routes, shapes)
    return shapes


@contextlib.contextmanager
def _explaining_dicts(inputs: Sequence[Any]) -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        if error.hint is None and any(isinstance(x, dict) for x in inputs):
            error.hint = "if it takes one array, pick it from the dict with `node.select('name')`."
        raise


def _arriving(reference: Reference, topology: Topology, shapes: Shapes) -> Any:
    key = str(reference.id)
    given = shapes.outputs[key]
    if isinstance(topology[reference], FeatureSet):
        chosen = pick(given, reference.features, "features")
        given = {name: with_rows(column, _ROWS) for name, column in chosen.items()}
    return eval_shape(lambda value: value_along(reference, topology, {key: value}), given)


def _output(node: Node, inputs: Sequence[Any], topology: Topology, routes: Routes, shapes: Shapes) -> Any:
    run: Any
    if isinstance(node, MergeNode):
        run = functools.partial(eval_shape, node.merge)
    else:
        assert isinstance(node, ModelNode)
        model = node.model
        if (estimator := estimator_of(node)) is not None:
            require_array(inputs[0])
            rows = functools.partial(example, node, topology, shapes.inputs)
            return estimator.output_type(inputs[0], _whole_target(node, topology, routes), rows)
        if isinstance(model, ForeignModel):
            target = _whole_target(node, topology, routes)
            run = lambda xs: model.output_type(xs[0], target)  # noqa: E731
        else:
            layer = sized(model, lambda: _target_type(node, topology, routes, shapes))
            made = eval_shape(lambda: layer.init(random.key(0), inputs[0]))
            weights = tree.map(lambda x: x.with_dtype(x.dtype), made)
            shapes.layers[node.id], shapes.weights[node.id] = layer, weights
            if node.optimizer is not None and not tree.leaves(weights[0]):
                raise GraphError(
                    "It has an optimiser, but no weights to train.",
                    "leave the optimiser out, or use a layer: what a function closes over is not trained.",
                )
            run = lambda xs: _layer_output(layer, weights, xs[0])  # noqa: E731
    found = [run([with_rows(x, rows) for x in inputs]) for rows in (_ROWS, _OTHER_ROWS)]
    for each in found[0].values() if type(found[0]) is dict and found[0] else found[:1]:
        if not isinstance(each, ArrayType):
            raise ShapeError(f"A node must give one array or a dict of them, not a {type(each).__name__}.")
    for few, more in zip(*map(tree.leaves, found), strict=True):
        if [few.shape, more.shape] != [(rows, *few.shape[1:]) for rows in (_ROWS, _OTHER_ROWS)]:
            raise ShapeError(
                f"A node must keep the batch as its first axis, but {_ROWS} rows give {few} "
                f"and {_OTHER_ROWS} give {more}."
            )
    return found[0]


def _target_type(node: Node, topology: Topology, routes: Routes, shapes: Shapes) -> ArrayType:
    """What the node's losses compare it with, or else the one target that travels with it."""
    losses = [loss for loss in topology.of_type(AppliedLoss) if loss.inputs[0].id == node.id]
    found = []
    # A loss that only reports, such as an accuracy, may well have another kind of target.
    for loss in [loss for loss in losses if loss.weight] or losses:
        if (column := target_column(loss, routes)) is not None:
            found.append(with_rows(column[1], _ROWS))
        elif (other := computed_target(loss)) is not None and isinstance(topology[other], FeatureSet):
            shapes.outputs[str(other.id)] = topology.require(other, FeatureSet).features
            found.append(_arriving(other, topology, shapes))
    if not losses and (alone := sole_target(routes[node.id])) is not None:
        found.append(with_rows(alone, _ROWS))
    if not all(isinstance(x, ArrayType) for x in found) or len({x.shape for x in found}) != 1:
        targets = " and ".join(map(per_sample, found)) or "no column"
        raise GraphError(f"Its Dense takes its width from a target, but it has {targets}.", "give the width.")
    return found[0]


def _layer_output(layer: Layer, weights: Any, x: Any) -> Any:
    def run(params: Any, state: Any, x: Any) -> Any:
        return layer.apply(params, state, x, training=False, key=None)[0]

    try:
        return eval_shape(run, *weights, x)
    except ShapeError as error:
        if isinstance(x, ArrayType) and x.ndim == 1 and error.hint is None:
            error.hint = "select a column in a list, as in `select(['x'])`, to get it as [batch, 1]."
        raise


def _whole_target(node: Node, topology: Topology, routes: Routes) -> np.ndarray | None:
    """The feature set's column that arrives as the node's one target, for a classifier to list classes."""
    arriving = sole_target(routes[node.id])
    if arriving is None:
        return None
    (name,) = routes[node.id].targets
    for source in topology.with_ancestors([node]):
        if isinstance(source, FeatureSet) and routes[source.id].targets.get(name) is arriving:
            return source.targets[name]
    return arriving


def _check_loss(node: AppliedLoss, operands: Sequence[Any]) -> None:
    for rows in (_ROWS, _OTHER_ROWS):
        eval_shape(lambda *xs: jnp.mean(node.loss(*xs)), *(with_rows(x, rows) for x in operands))


def _check_back_ends(topology: Topology, optimizer: Any) -> None:
    for node in topology.of_type(ModelNode):
        model, own = node.model, node.optimizer
        if isinstance(model, ForeignModel):
            transforms = (estimator := estimator_of(node)) is not None and estimator.method == "transform"
            if optimizer is not None and not node.frozen and not transforms:
                raise GraphError(
                    f"The graph's optimiser would mix back ends: {node} runs on {model.backend}.",
                    "freeze that node, or give each node its own optimiser and the graph none.",
                )
            backend, fits = model.backend, own is model.optimizer
        else:
            backend, fits = "vktrace", is_optimizer(own)
        if own is not None and not fits:
            raise GraphError(
                f"{node} would mix back ends: it runs on {backend}, but its optimiser is a "
                f"{type(own).__module__}.{type(own).__name__}."
            )
