"""How data moves along references. Targets, tags and sample ids never leave the host to do so."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import vktrace.numpy as jnp
from vktrace.core.errors import GraphError, ShapeError, UsageError, suggestion
from vktrace.core.tracer import Tracer
from vktrace.stages._concat import side_by_side
from vktrace.stages._data import Batch, Columns, FeatureSet, Output
from vktrace.stages._nodes import AppliedLoss, MergeNode, ModelNode
from vktrace.stages._topology import Topology
from vktrace.stages._wiring import FeatureSelector, Node, Reference

# Everything here is keyed by the id of a node.
Routes = dict[str, Output]


@contextlib.contextmanager
def blaming(node: Node, context: str = "") -> Iterator[None]:
    """Say in which node a mistake was found."""
    try:
        yield
    except UsageError as error:
        error.args = (f"In {node}{context}: {error.args[0]}",)
        raise


def _names(selector: FeatureSelector) -> list[str]:
    if isinstance(selector, str):
        return [selector]
    return [each if isinstance(each, str) else each[1] for each in selector or ()]


def pick(columns: Columns, selector: FeatureSelector, role: str) -> dict[str, Any]:
    names = list(columns) if selector is None else _names(selector)
    for name in names:
        if name not in columns:
            raise GraphError(
                f"There is no {name!r} among the {role} {list(columns)}.", suggestion(name, columns)
            )
    return {name: columns[name] for name in names}


def feature_selector(reference: Reference, source: FeatureSet) -> FeatureSelector:
    """The reference's choice of features, spelled out by the graph's columns and not by a batch's."""
    if reference.features is not None:
        return reference.features
    return next(iter(source.features)) if len(source.features) == 1 else tuple(source.features)


def value_along(reference: Reference, topology: Topology, values: Mapping[str, Any]) -> Any:
    """The array, or the dict of them, that arrives through a reference."""
    source = topology[reference]
    value, selector = values[source.id], reference.features
    if isinstance(source, FeatureSet):
        selector = feature_selector(reference, source)
    elif selector is None:
        return value
    elif not isinstance(value, dict):
        raise GraphError(f"{source} gives one array, and has no features to select.")
    columns = pick(value, selector, "features" if isinstance(source, FeatureSet) else "outputs")
    if isinstance(selector, str):
        return columns[selector]
    if keyed := [each for each in selector or () if not isinstance(each, str)]:
        return {key: columns[name] for key, name in keyed}
    return side_by_side(list(columns.values()), jnp)


def columns_along(reference: Reference, routes: Routes) -> Output:
    """The columns that arrive through a reference. New data may lack targets and tags."""
    _, targets, tags, sample_ids = routes[str(reference.id)]
    targets = targets and pick(targets, reference.targets, "targets")
    return Output(None, targets, tags and pick(tags, reference.tags, "tags"), sample_ids)


def route(nodes: Sequence[Node], batches: Mapping[str, Batch]) -> Routes:
    """The columns that leave each node. The nodes are in order, and include their ancestors."""
    routes: Routes = {}
    for node in nodes:
        if isinstance(node, FeatureSet):
            batch = batches[node.id]
            routes[node.id] = Output(batch.features, batch.targets, batch.tags, batch.sample_ids)
        elif isinstance(node, ModelNode | MergeNode | AppliedLoss):
            with blaming(node):
                arriving = [columns_along(each, routes) for each in node.inputs]
                if len(counts := {len(each.sample_ids) for each in arriving}) > 1:
                    raise ShapeError(f"Its inputs have different numbers of rows: {sorted(counts)}.")
                _require_same_ids(node, arriving)
                routes[node.id] = _merged(node, arriving) if isinstance(node, MergeNode) else arriving[0]
    return routes


def _require_same_ids(node: Node, arriving: Sequence[Output]) -> None:
    first = arriving[0].sample_ids
    for reference, ids in zip(node.inputs, (each.sample_ids for each in arriving), strict=True):
        if ids is first or isinstance(ids, Tracer) or isinstance(first, Tracer):
            continue
        if not np.array_equal(np.asarray(first, object), np.asarray(ids, object)):
            raise GraphError(
                f"The sample ids from {node.inputs[0].label!r} and {reference.label!r} disagree.",
                "if these rows do belong together, give both batches the same `sample_ids`.",
            )


def _merged(node: MergeNode, arriving: Sequence[Output]) -> Output:
    targets = node.merge_columns("targets", [each.targets for each in arriving])
    tags = node.merge_columns("tags", [each.tags for each in arriving])
    return Output(None, targets, tags, arriving[0].sample_ids)


def computed_target(loss: AppliedLoss) -> Reference | None:
    """The reference to the features or the output that a loss compares with, unless it is a column."""
    if len(loss.inputs) == 2 and (loss.inputs[1].targets is None or loss.inputs[1].features is not None):
        return loss.inputs[1]
    return None


def target_column(loss: AppliedLoss, routes: Routes) -> tuple[str, Any] | None:
    """The name and the values of the column that a loss compares with, or None if its target is computed."""
    if computed_target(loss) is not None:
        return None
    with blaming(loss):
        columns = pick(columns_along(loss.inputs[-1], routes).targets, loss.column, "targets")
        if len(columns) != 1:
            hint = "name one with `target=`." if columns else None
            raise GraphError(f"It needs one target column, but {list(columns) or 'none'} arrive.", hint)
    return next(iter(columns.items()))


def value_inputs(node: Node) -> Sequence[Reference]:
    """The references through which a node reads arrays, and not only columns."""
    return node.inputs[:1] if isinstance(node, AppliedLoss) and computed_target(node) is None else node.inputs


def sole_target(output: Output) -> Any:
    return next(iter(output.targets.values())) if len(output.targets) == 1 else None


def used_features(topology: Topology, nodes: Sequence[Node]) -> dict[str, set[str]]:
    """For each feature set that the nodes read or include, the columns that they read."""
    used: dict[str, set[str]] = {node.id: set() for node in nodes if isinstance(node, FeatureSet)}
    for node in nodes:
        for each in value_inputs(node):
            if isinstance(source := topology[each], FeatureSet):
                used.setdefault(source.id, set()).update(_names(feature_selector(each, source)))
    return used
