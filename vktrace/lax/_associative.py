"""Running totals of a user's operator."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vktrace.core import dtypes, tree
from vktrace.core.errors import ArgumentError, ConcretizationError, ShapeError
from vktrace.core.graph import Graph, remove_dead_nodes
from vktrace.core.tensor import Tensor
from vktrace.core.tracing import trace
from vktrace.lax._control_flow import check_callable
from vktrace.ops import views
from vktrace.ops.checks import listed, replaced
from vktrace.ops.promotion import one_axis
from vktrace.transforms.associative import (
    MAX_STATE_WORDS,
    Combine,
    associative_scan_p,
    scan_by_halving,
    words_each,
)
from vktrace.transforms.scalar_graphs import NotScalar, batch_shape, for_one_example
from vktrace.transforms.subgraphs import types_of

# The rounds of a shorter scan fuse with each other, and with their neighbours.
SHORTEST_FOR_KERNEL = 5


def associative_scan(fn: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0) -> Any:
    """Running totals of an associative `fn`, which gets many elements at once.

    It is one pass over memory if `fn` works element by element, or on small vectors and matrices in the last
    axes. Any other takes 2 log(n) parallel rounds.

    >>> lax.associative_scan(jnp.add, jnp.arange(4))
    Array([0, 1, 3, 6], dtype=int32)
    """
    check_callable("associative_scan", fn)
    leaves, structure = tree.flatten_tensors(elems)
    if not leaves:
        return elems
    axis = one_axis(axis, leaves[0].ndim)
    if any(x.shape[axis : axis + 1] != (leaves[0].shape[axis],) for x in leaves):
        raise ShapeError(
            f"associative_scan needs one length on axis {axis}, but got {listed(types_of(leaves))}."
        )

    def combine(earlier: list[Tensor], later: list[Tensor]) -> list[Tensor]:
        joined, found = tree.flatten_tensors(fn(structure.unflatten(earlier), structure.unflatten(later)))
        if len(joined) != len(leaves):
            raise ArgumentError(f"associative_scan's function must return {structure}, not {found}.")
        return joined

    if scalar_form := _scalar_form(combine, leaves, axis):
        return structure.unflatten(_scan_scalars(leaves, *scalar_form, axis, bool(reverse)))
    return structure.unflatten(scan_by_halving(combine, leaves, axis, reverse))


def _scalar_form(combine: Combine, leaves: Sequence[Tensor], axis: int) -> tuple[Graph, int] | None:
    """The operator on the scalars of one example, and how many leading axes make the batch."""
    length = leaves[0].shape[axis]
    if length < SHORTEST_FOR_KERNEL or not all(x.size and x.dtype in dtypes.ALL for x in leaves):
        return None
    types = [x.type.with_shape(replaced(x.shape, axis, length // 2)) for x in leaves]
    try:
        graph, captured = trace(
            lambda *xs: combine(list(xs[: len(types)]), list(xs[len(types) :])), types * 2
        )
    except ConcretizationError:  # Outside `jit`, the operator may look at its operands.
        return None
    if (
        captured
        or graph.has_effects
        or [(x.shape, x.dtype) for x in graph.output_types] != [(x.shape, x.dtype) for x in types]
    ):
        return None
    for rank in range(max(x.ndim for x in types), axis, -1):
        lengths = zip(*(batch_shape(x.shape, rank) for x in types), strict=True)
        count = sum(math.prod(x.shape[rank:]) for x in types)
        if count * words_each(types) > MAX_STATE_WORDS:
            break
        if all(len({*along} - {1}) <= 1 for along in lengths):
            try:
                return for_one_example(remove_dead_nodes(graph), rank), rank
            except NotScalar:
                continue
    return None


def _scan_scalars(
    leaves: Sequence[Tensor], operator: Graph, rank: int, axis: int, reverse: bool
) -> list[Tensor]:
    batch, scalars = np.broadcast_shapes(*(batch_shape(x.shape, rank) for x in leaves)), []
    for x in leaves:
        own, count = batch_shape(x.shape, rank), math.prod(x.shape[rank:])
        listing = views.reshape(x, (*own, count)) if count > 1 else x
        parts = [views.cut_axis(listing, -1, n, n + 1) for n in range(count)] if count > 1 else [x]
        scalars += [views.broadcast_to(views.reshape(part, own), batch) for part in parts]
    totals, results = (
        iter(associative_scan_p.bind(scalars, {"operator": operator, "axis": axis, "reverse": reverse})),
        [],
    )
    for x in leaves:
        own = batch_shape(x.shape, rank)
        parts = [views.cut(next(totals), (0,) * rank, own) for _ in range(math.prod(x.shape[rank:]))]
        joined = (
            views.concatenate([views.reshape(y, (*own, 1)) for y in parts], rank) if parts[1:] else parts[0]
        )
        results.append(views.reshape(joined, x.shape))
    return results
