"""Padding's rules for the operations that move elements.

A rule takes the `Site`, the padded operands and the attributes, in which a `Length` may stand for an integer.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from vktrace.core.primitive import Primitive
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops import indexing, keys, ordering, views
from vktrace.ops.checks import replaced
from vktrace.ops.windows import window_count, windows_p
from vktrace.transforms.padding.arrays import (
    Padded,
    Parts,
    agreed,
    along,
    assembled,
    compact,
    extent,
    fitted,
    masked,
    regrouped,
    reversed_along,
    shifted,
    silent_along,
)
from vktrace.transforms.padding.lengths import Length, Room, Size, capacity_of, history_of, value_of, varies


class Site(NamedTuple):
    """The node that a rule is for."""

    primitive: Primitive
    # The true shape of each result.
    shapes: Sequence[tuple[Size, ...]]
    # Whether an attribute holds a number that varies, as a body may.
    has_varying_numbers: bool
    room: Room
    # (an outline among the attributes, its padded arguments) -> its padded results
    run: Callable[..., list[Padded]]

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.shapes[0]


Rule = Callable[..., Padded | list[Padded]]
RULES: dict[Primitive, Rule] = {}


def rule(*primitives: Primitive) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(primitives, function))
        return function

    return register


def _with_axis(site: Site, x: Padded, axis: int, tensor: Tensor) -> Padded:
    """`tensor`, which is `x` with the result's size along `axis`."""
    size = site.shape[axis]
    tensor = fitted(tensor, replaced(tensor.shape, axis, capacity_of(size)))
    return Padded(
        tensor,
        (*x.shape[:axis], size, *x.shape[axis + 1 :]),
        (*x.parts[:axis], (size,), *x.parts[axis + 1 :]),
    )


def _offset(size: Size) -> Any:
    return size.value if isinstance(size, Length) else size


@rule(ordering.after, ordering.placed)
def _identity(site: Site, x: Padded, *others: Padded, **params: Any) -> Padded:
    return x.holding(site.primitive(x.tensor, *(other.tensor for other in others), **params))


@rule(keys.keys_to_words, keys.words_to_keys)
def _retyping(site: Site, x: Padded) -> Padded:
    return Padded.plain(site.primitive(compact(x).tensor), site.shape)


@rule(views.iota_p)
def _iota(site: Site, length: Size) -> Padded:
    return Padded.plain(views.iota([site.room.reserve(site.shape[0])]), site.shape)


@rule(views.transpose_p)
def _transpose(site: Site, x: Padded, order: tuple[int, ...]) -> Padded:
    result = assembled(views.transpose(x.tensor, order), (x, order))
    return silent_along(result, None if x.silent_axis is None else order.index(x.silent_axis))


@rule(views.broadcast_p)
def _broadcast(site: Site, x: Padded, shape: Any) -> Padded:
    for size in site.shape:
        site.room.reserve(size)
    parts = tuple(
        (new,) if old == 1 else own for old, new, own in zip(x.shape, site.shape, x.parts, strict=True)
    )
    return Padded(views.broadcast_to(x.tensor, list(map(extent, parts))), site.shape, parts)


def _shared_out(sizes: Sequence[Size], shape: Sequence[Size]) -> list[Parts] | None:
    """The `sizes` in order, as the parts of each axis of `shape`. None if a length would have to be split."""
    pending, found = [size for size in reversed(sizes) if size != 1], []
    for wanted in shape:
        rest, parts = history_of(wanted), list[Size]()
        while (rest != 1).any():
            if not pending:
                return None
            size = pending.pop()
            if isinstance(size, int):
                while pending and isinstance(inner := pending[-1], int):
                    size *= inner
                    pending.pop()
                common = math.gcd(size, *np.ravel(rest).tolist())
                if common < size:
                    if (rest != common).any():
                        return None
                    pending.append(size // common)
                size = common
            if (rest % history_of(size)).any():
                return None
            rest = rest // history_of(size)
            parts.append(size)
        if varies(parts) and not varies([wanted]):
            return None
        found.append(tuple(parts) if varies(parts) else (wanted,))
    return found


@rule(views.reshape_p)
def _reshape(site: Site, x: Padded, shape: Any) -> Padded:
    if not x.tensor.size:
        return Padded.plain(views.reshape(x.tensor, list(map(site.room.reserve, site.shape))), site.shape)
    sizes = [size for parts in x.parts for size in parts]
    if (parts := _shared_out(sizes, site.shape)) is None:
        known = math.prod(site.room.estimate(size) or 1 for size in site.shape)
        unknown = [size for size in site.shape if site.room.estimate(size) is None]
        needed = -(-x.tensor.size // known) if len(unknown) == 1 else None
        capacities = [site.room.reserve(size, needed if size in unknown else None) for size in site.shape]
        return Padded.plain(views.reshape(regrouped(x.tensor, sizes, site.shape), capacities), site.shape)
    for size, own in zip(site.shape, parts, strict=True):
        site.room.reserve(size, extent(own))
        site.room.assume_product(size, own)
    result = Padded(views.reshape(x.tensor, list(map(extent, parts))), site.shape, tuple(parts))
    keeps_rows = x.silent_axis == len(x.shape) - 1 and x.parts[-1] == result.parts[-1]
    return silent_along(result, len(parts) - 1 if keeps_rows else None)


@rule(views.slice_p)
def _slice(site: Site, x: Padded, starts: Sequence[Size], stops: Any, strides: Sequence[int]) -> Padded:
    for axis, (start, stride, size) in enumerate(zip(starts, strides, site.shape, strict=True)):
        if (start, stride, size) != (0, 1, x.shape[axis]):
            x = compact(x, [axis])
            most = -(-x.tensor.shape[axis] // stride) if varies([x.shape[axis]]) else None
            span = (site.room.reserve(size, site.room.estimate(size) or most) - 1) * stride + 1
            taken = shifted(x.tensor, axis, _offset(start), max(span, 0))
            x = _with_axis(site, x, axis, views.cut_axis(taken, axis, 0, taken.shape[axis], stride))
    return x


@rule(views.reverse_p)
def _reverse(site: Site, x: Padded, axes: tuple[int, ...]) -> Padded:
    return reversed_along(x, axes)


@rule(views.pad_p)
def _pad(site: Site, x: Padded, padding: Sequence[tuple[Size, Size, Size]], fill: Any) -> Padded:
    for axis, (before, after, between) in enumerate(padding):
        if (before, after, between) == (0, 0, 0):
            continue
        x, step = compact(x, [axis]), _offset(between) + 1
        held = (x.tensor.shape[axis] - 1) * (site.room.estimate(between) or 0) + x.tensor.shape[axis]
        ends = [site.room.estimate(end) for end in (before, after)]
        count = site.room.reserve(site.shape[axis], None if None in ends else held + sum(filter(None, ends)))
        if not varies([x.shape[axis], before, after, between]):
            widths = [padding[axis] if other == axis else (0, 0, 0) for other in range(len(padding))]
            x = _with_axis(site, x, axis, views.pad_p(x.tensor, padding=tuple(widths), fill=fill))
            continue
        places = views.iota([count]) - _offset(before)
        keep = (places >= 0) & (places <= (value_of(x.shape[axis]) - 1) * step)
        if between == 0 or not x.tensor.shape[axis]:
            moved = shifted(x.tensor, axis, -_offset(before), count)
        else:
            moved = views.move_axis(
                indexing.gather(views.move_axis(x.tensor, axis, 0), places // step), 0, axis
            )
            keep &= places % step == 0
        filled = ew.select(along(keep, axis, moved.shape), moved, views.full(moved.type, fill))
        x = _with_axis(site, x, axis, filled)
    return x


@rule(views.concatenate_p)
def _concatenate(site: Site, *operands: Padded, axis: int) -> Padded:
    others = [other for other in range(len(site.shape)) if other != axis]
    pieces = agreed(*((compact(x, [axis]), others) for x in operands))
    count = site.room.reserve(site.shape[axis], sum(x.tensor.shape[axis] for x in pieces))
    if not varies(x.shape[axis] for x in pieces[:-1]):
        return _with_axis(site, pieces[0], axis, views.concatenate([x.tensor for x in pieces], axis))
    joined, start = shifted(pieces[0].tensor, axis, 0, count), _offset(pieces[0].shape[axis])
    for x in pieces[1:]:
        is_reached = along(views.iota([count]) >= start, axis, joined.shape)
        joined = ew.select(is_reached, shifted(x.tensor, axis, -start, count), joined)
        start = start + _offset(x.shape[axis])
    return _with_axis(site, pieces[0], axis, joined)


@rule(windows_p)
def _windows(site: Site, x: Padded, axis: int, size: int, stride: int, dilation: int) -> Padded:
    x = compact(x)
    site.room.reserve(site.shape[axis], window_count(x.tensor.shape[axis], size, stride, dilation))
    return Padded.plain(
        windows_p(x.tensor, axis=axis, size=size, stride=stride, dilation=dilation), site.shape
    )


def _at_most(x: Tensor, most: Tensor) -> Tensor:
    return ew.minimum(x, views.broadcast_to(ew.convert(most, x.dtype, x.weak_type), x.shape))


@rule(indexing.gather)
def _gather(site: Site, x: Padded, *operands: Padded) -> Padded:
    own = range(len(operands[0].shape))
    x, indices = compact(x, range(len(operands))), agreed(*((index, own) for index in operands))
    clamped = [
        _at_most(index.tensor, size.value - 1) if isinstance(size, Length) else index.tensor
        for index, size in zip(indices, x.shape, strict=False)
    ]
    return assembled(
        indexing.gather(x.tensor, *clamped), (indices[0], own), (x, range(len(indices), len(x.shape)))
    )


@rule(indexing.scatter)
def _scatter(site: Site, x: Padded, updates: Padded, *operands: Padded, mode: str) -> Padded:
    """Padded updates are dropped. Those past a true length may land in the padding."""
    count, own = len(operands), range(len(operands[0].shape))
    updates, first, *others = agreed(*((each, own) for each in (updates, *operands)))
    x, updates = agreed(
        (compact(x, range(count)), range(count, len(x.shape))), (updates, range(len(own), len(updates.shape)))
    )
    indices = [masked(first, -1).tensor, *(index.tensor for index in others)]
    return x.holding(indexing.scatter(x.tensor, updates.tensor, *indices, mode=mode))


def _window_starts(whole: Sequence[Size], starts: Sequence[Padded], part: Sequence[Size]) -> list[Tensor]:
    """Moved so that the window lies among the true elements."""
    return [
        _at_most(ew.maximum(start.tensor, views.zeros(start.tensor.type)), value_of(outer) - value_of(inner))
        for outer, start, inner in zip(whole, starts, part, strict=True)
    ]


@rule(indexing.dynamic_slice)
def _dynamic_slice(site: Site, x: Padded, *starts: Padded, shape: Any) -> Padded:
    tensor = compact(x).tensor
    for axis, start in enumerate(_window_starts(x.shape, starts, site.shape)):
        if site.shape[axis] != x.shape[axis]:
            tensor = shifted(tensor, axis, start, site.room.reserve(site.shape[axis]))
    return Padded.plain(tensor, site.shape)


@rule(indexing.update_slice)
def _update_slice(site: Site, x: Padded, update: Padded, *starts: Padded) -> Padded:
    x, moved = compact(x), compact(update).tensor
    firsts = _window_starts(x.shape, starts, update.shape)
    if all(size == whole or isinstance(size, int) for size, whole in zip(update.shape, x.shape, strict=True)):
        return x.holding(indexing.update_slice(x.tensor, moved, *firsts))
    is_inside = views.full(x.tensor.type.with_dtype(np.dtype(bool)), True)
    for axis, (first, size) in enumerate(zip(firsts, update.shape, strict=True)):
        places = views.iota(x.tensor.shape, axis) - first
        moved = shifted(moved, axis, -first, x.tensor.shape[axis])
        is_inside &= (places >= 0) & (places < value_of(size))
    return x.holding(ew.select(is_inside, moved, x.tensor))
