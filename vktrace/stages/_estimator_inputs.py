"""What a scikit-learn stage reads on the host, where strings and column names survive."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import Any

import numpy as np

from vktrace import lax
from vktrace.core.errors import ShapeError
from vktrace.core.tensor import host_data, type_of
from vktrace.core.tracer import Tracer
from vktrace.core.types import ArrayType
from vktrace.stages._concat import side_by_side
from vktrace.stages._data import FeatureSet
from vktrace.stages._joining import batches_of
from vktrace.stages._nodes import ModelNode, estimator_of
from vktrace.stages._routing import feature_selector, pick, route, sole_target
from vktrace.stages._scikit import Example
from vktrace.stages._tables import as_frame, as_objects, is_numeric
from vktrace.stages._topology import Topology
from vktrace.stages._wiring import Node

# A trial fit takes at most this many rows. `fit` corrects a width that more rows would have changed.
_TRIAL_ROWS = 1000


def reads_on_host(node: Node, topology: Topology) -> bool:
    if estimator_of(node) is None:
        return False
    source = topology[node.inputs[0]]
    return isinstance(source, FeatureSet) or estimator_of(source) is not None


def host_input(node: Node, topology: Topology, values: Mapping[str, Any]) -> Any:
    """A pandas frame if all of its columns came from frames, and otherwise an array."""
    source = topology[node.inputs[0]]
    if not isinstance(source, FeatureSet):
        return values[source.id]
    selector = feature_selector(node.inputs[0], source)
    columns = pick(values[source.id], selector, "features")
    columns = {
        n: np.asarray(lax.stop_gradient(x)) if isinstance(x, Tracer) else x for n, x in columns.items()
    }
    if columns.keys() <= source._fields.keys() and importlib.util.find_spec("pandas"):
        return as_frame(columns, source._fields)
    arrays = list(columns.values())
    if numeric := all(map(is_numeric, arrays)):
        x = arrays[0] if isinstance(selector, str) else side_by_side(arrays, np)
    else:
        x = side_by_side(list(map(as_objects, arrays)), np)
    return host_data(x, type_of(x)) if numeric else x


def example(node: ModelNode, topology: Topology, types: Mapping[str, Any], most: int) -> Example | None:
    """At most that many rows as they would reach an estimator, or None if the graph has no data.

    `types` has each node's inputs. What a network will give is not known yet, so random numbers stand in.
    """
    ancestors = topology.with_ancestors([node])
    sets = [each for each in ancestors if isinstance(each, FeatureSet)]
    if not (count := min(each.rows for each in sets)):
        return None
    rows = np.linspace(0, count - 1, min(count, most, _TRIAL_ROWS)).astype(np.int64)
    batches = {each.id: batch for each, batch in zip(sets, batches_of(sets, rows), strict=True)}
    routes = route(ancestors, batches)

    def arriving(node: Node) -> Example:
        source, target = topology[node.inputs[0]], sole_target(routes[node.id])
        if isinstance(source, FeatureSet):
            return Example(host_input(node, topology, {source.id: batches[source.id].features}), target)
        if (before := estimator_of(source)) is not None:
            return Example(before.trial(arriving(source)), target)
        x: ArrayType = types[node.id][0]
        return Example(np.random.default_rng(0).random((len(rows), *x.shape[1:])).astype(x.dtype), target)

    return arriving(node)


def require_array(x: Any) -> None:
    if isinstance(x, dict):
        raise ShapeError("An estimator takes one table, and not a dict.", "select its columns in a list.")
