"""Drops the updates of a scatter that are known to be zero.

The gradient of `sort(x)[-k:]` pads k cotangents with zeros, and scatters them all by the sort's order.
Without the zeros it reads only k positions of that order, which can be selected.
"""

from collections.abc import Callable
from typing import NamedTuple

from vktrace.compiler.passes.simplify import producer, uniform_value
from vktrace.core.graph import Node
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops import indexing, views

# Each part becomes a scatter, so this bounds the dispatches.
MAX_DEPTH = 4
# The parts together may be this share of the updates.
LARGEST_SHARE = 1 / 4


class _Part(NamedTuple):
    updates: Tensor
    # From an array with the shape of all updates, to its elements in the places of these.
    cut: Callable[[Tensor], Tensor]


def without_zero_updates(node: Node, operands: list[Tensor]) -> Tensor | None:
    """A rewrite for `simplify`. Adding 0 would turn -0 into 0, so the scatter must start from zeros."""
    if node.primitive is not indexing.scatter or node.params["mode"] != "add":
        return None
    x, updates, *indices = operands
    parts = _parts(updates, MAX_DEPTH) if _is_zero(x) and updates.shape == indices[0].shape else None
    if parts is None or sum(part.updates.size for part in parts) > LARGEST_SHARE * updates.size:
        return None
    for part in parts:
        x = indexing.scatter(x, part.updates, *map(part.cut, indices), mode="add")
    return x


def _is_zero(x: Tensor) -> bool:
    known = uniform_value(x)
    return known is not None and not any(known.tobytes())


def _parts(x: Tensor, depth: int) -> list[_Part] | None:
    """Small arrays that add up to `x`, if it is made of such."""
    if (padded := producer(x, views.pad_p)) and padded.params["fill"] == 0:
        padding = padded.params["padding"]
        if all(before >= 0 and after >= 0 and not between for before, after, between in padding):
            starts, stops = [p[0] for p in padding], [n - p[1] for n, p in zip(x.shape, padding, strict=True)]
            return [_Part(padded.operand, lambda y: views.cut(y, starts, stops))]
    if (placed := producer(x, indexing.update_slice)) and _is_zero(placed.operand):
        _, window, *corner = placed.operands
        return [_Part(window, lambda y: indexing.dynamic_slice(y, *corner, shape=window.shape))]
    if (
        (spread := producer(x, indexing.scatter))
        and spread.params["mode"] == "add"
        and _is_zero(spread.operand)
    ):
        _, values, *places = spread.operands
        is_kept = views.restore_axes(
            indexing.in_range(x, places), range(places[0].ndim, values.ndim), values.shape
        )
        return [
            _Part(ew.select(is_kept, values, views.zeros(values.type)), lambda y: indexing.gather(y, *places))
        ]
    if depth and (added := producer(x, ew.add)):
        first, second = (_parts(term, depth - 1) for term in added.operands)
        return first and second and first + second
    if depth and (moved := producer(x, views.transpose_p)):
        back = views.inverse_order(moved.params["order"])
        inner = _parts(moved.operand, depth - 1)
        return inner and [_before(part, lambda y: views.transpose(y, back)) for part in inner]
    return None


def _before(part: _Part, view: Callable[[Tensor], Tensor]) -> _Part:
    return _Part(part.updates, lambda y: part.cut(view(y)))
