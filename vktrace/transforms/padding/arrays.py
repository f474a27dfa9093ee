"""Padded arrays: where their true elements lie, and how to mask and move them. Padding may hold anything."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vktrace.core import dtypes
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.checks import replaced
from vktrace.ops.indexing import dynamic_slice, gather
from vktrace.transforms.padding.lengths import Length, Size, capacity_of, value_of, varies

# The sizes that an axis was merged from, outermost first. Each keeps its padding, so merging moves nothing.
Parts = tuple[Size, ...]


@dataclass(frozen=True)
class Padded:
    tensor: Tensor
    # The true shape.
    shape: tuple[Size, ...]
    parts: tuple[Parts, ...]
    # Along this axis the padding is zero, but for rows that are all NaN. A softmax leaves it so.
    silent_axis: int | None = None
    # Along this axis the padding is -inf, as a softmax wants its scores.
    hidden_axis: int | None = None

    @classmethod
    def plain(cls, tensor: Tensor, shape: Sequence[Size]) -> Padded:
        """Each axis has its true elements first. `tensor` is cut or grown to the capacities."""
        return cls(fitted(tensor, list(map(capacity_of, shape))), tuple(shape), tuple((n,) for n in shape))

    def holding(self, tensor: Tensor) -> Padded:
        return Padded(tensor, self.shape, self.parts)


def assembled(tensor: Tensor, *axes: tuple[Padded, Iterable[int]]) -> Padded:
    """A result whose axes are those of some operands."""
    chosen = [(x, axis) for x, own in axes for axis in own]
    return Padded(tensor, tuple(x.shape[n] for x, n in chosen), tuple(x.parts[n] for x, n in chosen))


def extent(parts: Iterable[Size]) -> int:
    return math.prod(map(capacity_of, parts))


def fitted(x: Tensor, shape: Sequence[int]) -> Tensor:
    x = views.cut(x, [0] * x.ndim, list(map(min, x.shape, shape)))
    return views.grow(x, *shape)


def along(line: Tensor, axis: int, shape: Sequence[int]) -> Tensor:
    """Stretch `line`, which runs along `axis`."""
    return views.restore_axes(line, [other for other in range(len(shape)) if other != axis], tuple(shape))


def is_true(parts: Parts) -> Tensor:
    """For each position along an axis, whether it holds an element and not padding."""
    shape = list(map(capacity_of, parts))
    tests = [views.iota(shape, n) < size.value for n, size in enumerate(parts) if isinstance(size, Length)]
    return views.reshape(functools.reduce(operator.and_, tests), [math.prod(shape)])


def masked(x: Padded, fill: Any, axes: Iterable[int] | None = None) -> Padded:
    """`x` with `fill` in the padding of `axes`, or of all."""
    chosen = [n for n in (range(len(x.shape)) if axes is None else axes) if varies(x.parts[n])]
    if not chosen:
        return x
    keep = functools.reduce(operator.and_, (along(is_true(x.parts[n]), n, x.tensor.shape) for n in chosen))
    return x.holding(ew.select(keep, x.tensor, views.full(x.tensor.type, fill)))


def shifted(x: Tensor, axis: int, start: int | Tensor, count: int) -> Tensor:
    """`count` elements along `axis` from `start` on. Those that lie outside `x` are padding."""
    before = max(-start, 0) if isinstance(start, int) else count
    after = max(start + count - x.shape[axis], 0) if isinstance(start, int) else count
    x = views.pad(x, [(before, after, 0) if other == axis else (0, 0, 0) for other in range(x.ndim)])
    if isinstance(start, int):
        return views.cut_axis(x, axis, start + before, start + before + count)
    starts = [start + before if other == axis else value_of(0) for other in range(x.ndim)]
    return dynamic_slice(x, *starts, shape=replaced(x.shape, axis, count))


def _flat_positions(sizes: Sequence[Size]) -> Tensor:
    """For each element of a padded array, its position among the true ones."""
    shape = list(map(capacity_of, sizes))
    flat = views.iota(shape, 0)
    for axis in range(1, len(sizes)):
        flat = flat * value_of(sizes[axis]) + views.iota(shape, axis)
    return views.reshape(flat, [math.prod(shape)])


def _padded_positions(flat: Tensor, sizes: Sequence[Size]) -> Tensor:
    """The inverse of `_flat_positions`."""
    found, stride = views.zeros(flat.type), 1
    for size in reversed(sizes[1:]):
        outer = ew.divide(flat, views.broadcast_to(value_of(size), flat.shape))
        found, flat = found + (flat - outer * value_of(size)) * stride, outer
        stride *= capacity_of(size)
    return found + flat * stride


def regrouped(x: Tensor, old: Sequence[Size], new: Sequence[Size]) -> Tensor:
    """The true elements of an array of the sizes `old`, in their order, in a flat one padded for `new`."""
    old, new = ([size for size in sizes if size != 1] for sizes in (old, new))
    outer = inner = 1
    while min(len(old), len(new)) > 1 and old[0] == new[0]:
        outer, old, new = outer * capacity_of(old[0]), old[1:], new[1:]
    while min(len(old), len(new)) > 1 and old[-1] == new[-1]:
        inner, old, new = inner * capacity_of(old[-1]), old[:-1], new[:-1]
    x = views.reshape(x, (outer, extent(old), inner))
    if varies(old[1:]) or varies(new[1:]):
        x = views.move_axis(
            gather(views.move_axis(x, 1, 0), _padded_positions(_flat_positions(new), old)), 0, 1
        )
    x = fitted(x, (outer, extent(new), inner))
    return views.reshape(x, [x.size])


def with_parts(x: Padded, parts: Sequence[Parts]) -> Padded:
    """`x` with its padding where `parts` has it."""
    for axis, (old, new) in enumerate(zip(x.parts, parts, strict=True)):
        if old != new:
            shape = x.tensor.shape
            outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
            flat = regrouped(x.tensor, [outer, *old, inner], [outer, *new, inner])
            tensor = views.reshape(flat, replaced(shape, axis, extent(new)))
            x = Padded(tensor, x.shape, (*x.parts[:axis], new, *x.parts[axis + 1 :]))
    return x


def compact(x: Padded, axes: Iterable[int] | None = None) -> Padded:
    """`x` with the true elements first along `axes`, or along all."""
    chosen = set(range(len(x.shape)) if axes is None else axes)
    return with_parts(x, [(x.shape[n],) if n in chosen else parts for n, parts in enumerate(x.parts)])


def reversed_along(x: Padded, axes: Sequence[int]) -> Padded:
    x = compact(x, axes)
    tensor = views.reverse(x.tensor, axes)
    for axis in axes:
        if isinstance(size := x.shape[axis], Length):
            tensor = shifted(tensor, axis, size.capacity - size.value, size.capacity)
    return x.holding(tensor)


def agreed(*operands: tuple[Padded, Sequence[int]]) -> list[Padded]:
    """The operands, padded alike along the axes that come with each."""
    choices = zip(*([x.parts[axis] for axis in axes] for x, axes in operands), strict=True)
    common = [max(each, key=len) for each in choices]
    wanted = [dict(zip(axes, common, strict=True)) for _, axes in operands]
    return [
        with_parts(x, [own.get(axis, parts) for axis, parts in enumerate(x.parts)])
        for (x, _), own in zip(operands, wanted, strict=True)
    ]


def _rows(sizes: Sequence[Size]) -> tuple[Sequence[Size], Length, int]:
    """The sizes up to the last that varies, their product, and that of the others."""
    count = max(n for n, size in enumerate(sizes) if isinstance(size, Length)) + 1
    rows = Length(np.zeros(0), capacity=extent(sizes[:count]))
    rows.value = functools.reduce(operator.mul, map(value_of, sizes[:count]))
    return sizes[:count], rows, extent(sizes[count:])


def packed(x: Padded) -> Tensor:
    """A flat array that starts with the true elements, so that its bytes serve as the exact array's."""
    leading, rows, width = _rows([size for parts in x.parts for size in parts])
    return regrouped(x.tensor, [*leading, width], [rows, width])


def unpacked(flat: Tensor, shape: Sequence[Size]) -> Padded:
    """The inverse of `packed`. It reads only the true elements, so the caller's memory may end with them."""
    leading, rows, width = _rows(shape)
    positions = _flat_positions(leading)
    positions = ew.minimum(positions, views.broadcast_to(rows.value - 1, positions.shape))
    picked = gather(views.reshape(flat, (rows.capacity, width)), positions)
    x = Padded.plain(views.reshape(picked, list(map(capacity_of, shape))), shape)
    # With NaN there, a rule that let padding through could not go unnoticed.
    return masked(x, np.nan) if flat.dtype in dtypes.FLOATS else x


def hidden_along(x: Padded, axis: int) -> Padded:
    return replace(masked(x, -math.inf, [axis]), hidden_axis=axis)


def silent_along(x: Padded, axis: int | None) -> Padded:
    return replace(x, silent_axis=axis)
