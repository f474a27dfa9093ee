"""`x[index]` and `x.at[index]`. Slices and scalars become views; only index arrays gather and scatter."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.errors import ConcretizationError, IndexingError, ShapeError
from vktrace.core.key_dtype import KEY
from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor, type_of
from vktrace.core.tracer import runs_eagerly
from vktrace.core.types import Shape
from vktrace.numpy import _arithmetic
from vktrace.numpy._bounds import check_bounds
from vktrace.numpy._conversion import asarray
from vktrace.numpy._index import Pick, Plan, Span, is_mask, parse
from vktrace.numpy._logic import where
from vktrace.numpy._shapes import broadcast_to
from vktrace.ops import views
from vktrace.ops.indexing import dynamic_slice, gather, scatter, scatter_mode, update_slice
from vktrace.ops.keys import words_to_keys
from vktrace.ops.options import check_rank, out_of_range_mode
from vktrace.ops.promotion import ArrayLike, as_fill, as_index, cast, common_dtype, like

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "set": lambda old, new: new,
    "add": _arithmetic.add,
    "multiply": _arithmetic.multiply,
    "minimum": _arithmetic.minimum,
    "maximum": _arithmetic.maximum,
}


class _Selection:
    """An index in steps: a box of the array, thinned out by the slices' steps, that arrays pick from."""

    def __init__(self, plan: Plan, data: Sequence[Any], mode: str, wrap: bool) -> None:
        self.plan = plan
        self.picked = [axis for axis, selector in enumerate(plan.selectors) if isinstance(selector, Pick)]
        positions = {axis: self._position(axis, data[axis], mode, wrap) for axis in self.picked}
        try:
            self.picks_shape: Shape = np.broadcast_shapes(*(type_of(x).shape for x in positions.values()))
        except ValueError:
            shapes = " and ".join(str(type_of(x).shape) for x in positions.values())
            raise IndexingError(f"Index arrays of the shapes {shapes} do not broadcast together.") from None
        self.inside: Any = True
        if mode == "drop":
            for axis, position in positions.items():
                holds = (position >= 0) & (position < plan.shape[axis])
                self.inside = holds if self.inside is True else self.inside & holds
        self.arrays = (
            [
                broadcast_to(cast(x, dtypes.INT32) if isinstance(x, int) else x, self.picks_shape)
                for x in positions.values()
            ]
            if self.picks_shape
            else []
        )
        self.starts: list[Any] = []
        self.spans: list[Span] = []
        for axis, (selector, length) in enumerate(zip(plan.selectors, plan.shape, strict=True)):
            if isinstance(selector, Span):
                start, span = data[axis] if selector.start is None else selector.start, selector
            elif self.arrays:
                start, span = 0, Span(0, length)
            else:
                start, span = positions[axis], Span(0, 1)
            self.starts.append(min(max(start, 0), length - span.extent) if isinstance(start, int) else start)
            self.spans.append(span)
        self.sliced = [axis for axis in range(len(plan.shape)) if axis not in self.picked]
        lengths = tuple(self.spans[axis].length for axis in self.sliced)
        self.shape = lengths[: plan.picks_at] + self.picks_shape + lengths[plan.picks_at :]

    def _position(self, axis: int, array: Any, mode: str, wrap: bool) -> Any:
        length, selector = self.plan.shape[axis], self.plan.selectors[axis]
        assert isinstance(selector, Pick)
        if selector.position is not None:
            position = selector.position + (length if wrap and selector.position < 0 else 0)
            return min(max(position, 0), length - 1) if mode == "clip" else position
        positions = as_index("Indexing", array)
        if wrap and type_of(array).dtype in dtypes.SIGNED:
            positions = where(positions < 0, positions + length, positions)
        return _arithmetic.clip(positions, 0, length - 1) if mode == "clip" else positions

    def picks_from_nothing(self) -> bool:
        return any(self.plan.shape[axis] == 0 for axis in self.picked)

    def _window_starts(self, fixed: bool) -> list[Tensor]:
        return [cast(x if fixed or not isinstance(x, int) else 0, dtypes.INT32) for x in self.starts]

    def box(self, x: Tensor) -> Tensor:
        extents = tuple(span.extent for span in self.spans)
        if runs_eagerly() and extents != x.shape and 0 not in extents:
            # Under a bare `grad`, a static slice would be a new program for each position.
            return dynamic_slice(x, *self._window_starts(True), shape=extents)
        bounds = [
            (start, start + extent) if isinstance(start, int) else (0, length)
            for start, extent, length in zip(self.starts, extents, x.shape, strict=True)
        ]
        x = views.cut(x, [start for start, _ in bounds], [stop for _, stop in bounds])
        return x if x.shape == extents else dynamic_slice(x, *self._window_starts(False), shape=extents)

    def with_box(self, x: Tensor, box: Tensor) -> Tensor:
        return box if box.shape == x.shape else update_slice(x, box, *self._window_starts(True))

    def _reversed(self, x: Tensor) -> Tensor:
        return views.reverse(x, [axis for axis, span in enumerate(self.spans) if span.step < 0])

    def thinned(self, box: Tensor) -> Tensor:
        return self._reversed(
            views.cut(box, [0] * box.ndim, box.shape, [abs(span.step) for span in self.spans])
        )

    def with_thinned(self, box: Tensor, part: Tensor) -> Tensor:
        part = self._reversed(part)
        if part.shape == box.shape:
            return part
        gaps = [(0, 0, abs(span.step) - 1) for span in self.spans]
        return where(views.pad(broadcast_to(True, part.shape), gaps, False), views.pad(part, gaps), box)

    def result_order(self) -> list[int]:
        """The result's axes, in terms of those of a gather."""
        count, before = len(self.picks_shape), self.plan.picks_at
        return [*range(count, count + before), *range(count), *range(count + before, len(self.shape))]


def _missing(dtype: np.dtype) -> Any:
    """What a read out of range gives when it has no `fill_value`."""
    lowest, highest = dtypes.extremes(dtypes.UINT32 if dtype is KEY else dtype)
    return np.nan if dtype in dtypes.INEXACT else lowest if dtype in dtypes.SIGNED else highest


@fused("x", "data", "fill_value")
def _read(x: Tensor, plan: Plan, data: Sequence[Any], mode: str, fill_value: Any, wrap: bool) -> Tensor:
    selection = _Selection(plan, data, mode, wrap)
    if 0 in selection.shape:
        return views.zeros(x.type.with_shape(selection.shape))
    if selection.picks_from_nothing():
        raise IndexingError(f"An axis of {x.type} is empty, so no index can pick an element of it.")
    part = selection.thinned(selection.box(views.reshape(x, plan.shape)))
    if selection.arrays:
        part = gather(views.transpose(part, selection.picked + selection.sliced), *selection.arrays)
    if selection.inside is not True:
        fill = views.full(x.type.with_shape(()), _missing(x.dtype)) if fill_value is None else fill_value
        inside = broadcast_to(selection.inside, selection.picks_shape)
        part = where(
            views.restore_axes(inside, range(inside.ndim, part.ndim), part.shape),
            part,
            cast(fill, x.dtype, x.weak_type),
        )
    if selection.arrays:
        return views.transpose(part, selection.result_order())
    return views.reshape(part, selection.shape)


def _stretched(values: Tensor, shape: Shape) -> Tensor:
    extra = max(values.ndim - len(shape), 0)
    lengths = values.shape[extra:]
    fits = all(old in (1, new) for old, new in zip(lengths[::-1], shape[::-1], strict=False))
    if not fits or values.shape[:extra] != (1,) * extra:
        raise ShapeError(
            f"The values {values.type} do not broadcast to {shape}, the shape that the index selects."
        )
    return views.broadcast_to(views.reshape(values, lengths), shape)


@fused("original", "data", "values")
def _write(
    original: Tensor,
    plan: Plan,
    data: Sequence[Any],
    values: ArrayLike,
    operation: str,
    mode: str,
    wrap: bool,
) -> Tensor:
    selection = _Selection(plan, data, mode, wrap)
    dtype = original.dtype if operation == "set" else common_dtype(original, values)[0]
    values = _stretched(cast(values, dtype), selection.shape)
    if not values.size or selection.picks_from_nothing() or selection.inside is False:
        return original
    x = views.reshape(original, plan.shape)
    box = selection.box(x)
    old = cast(selection.thinned(box), dtype)
    if selection.arrays:
        operation = scatter_mode(operation, dtype)
        order = selection.picked + selection.sliced
        values = views.transpose(values, views.inverse_order(selection.result_order()))
        new = scatter(views.transpose(old, order), values, *selection.arrays, mode=operation)
        new = views.transpose(new, views.inverse_order(order))
    else:
        new = _COMBINE[operation](old, views.reshape(values, old.shape))
        new = new if selection.inside is True else where(selection.inside, new, old)
    box = selection.with_thinned(box, like(new, original))
    return views.reshape(selection.with_box(x, box), original.shape)


@fused("x", "mask", "value")
def _write_masked(x: Tensor, mask: ArrayLike, value: ArrayLike, operation: str) -> Tensor:
    mask = views.restore_axes(as_tensor(mask), range(mask.ndim, x.ndim), x.shape)
    value = cast(value, x.dtype) if operation == "set" else as_tensor(value)
    return where(mask, like(_COMBINE[operation](x, value), x), x)


def get_item(x: Tensor, index: Any) -> Tensor:
    """`x[index]`. An integer out of range reads the nearest element."""
    plan, data = parse(x.type, index)
    check_bounds(x.type, plan, data, True)
    return _read(x, plan, data, "promise_in_bounds", None, True)


class Indexer:
    """The value of `x.at`."""

    def __init__(self, array: Tensor) -> None:
        self._array = array

    def __getitem__(self, index: Any) -> "Indexed":
        return Indexed(self._array, index)


def _update(operation: str, summary: str) -> Callable[..., Tensor]:
    def update(
        self: "Indexed",
        values: ArrayLike,
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: Any = None,
        wrap_negative_indices: bool = True,
    ) -> Tensor:
        x, index, chosen = self._array, self._index, out_of_range_mode(mode, "drop")
        values = asarray(values) if isinstance(values, (list, tuple)) else values
        if x.dtype is KEY and type_of(values).dtype == dtypes.UINT32:
            values = words_to_keys(values)  # A raw key may replace a typed one.
        covers = is_mask(index) and type_of(index).ndim and index.shape == x.shape[: index.ndim]
        if covers and not type_of(values).ndim:  # One value needs no count, so this works under jit too.
            return _write_masked(x, index, values, operation)
        plan, data = parse(x.type, index)
        if mode is None:
            check_bounds(x.type, plan, data, wrap_negative_indices)
        return _write(x, plan, data, values, operation, chosen, wrap_negative_indices)

    update.__doc__ = summary
    return update


class Indexed:
    """The value of `x.at[index]`. Each update returns a new array.

    Out of range, `mode="clip"` takes the nearest element, and `"drop"` or `"fill"` skips a write and
    fills a read. By default reads clip and writes drop. `indices_are_sorted` and `unique_indices` are
    promises that no result depends on.

    >>> jnp.zeros(3).at[1].set(5).tolist()
    [0.0, 5.0, 0.0]
    """

    def __init__(self, array: Tensor, index: Any) -> None:
        self._array, self._index = array, index

    def get(
        self,
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: Any = None,
        fill_value: ArrayLike = None,
        wrap_negative_indices: bool = True,
    ) -> Tensor:
        """`x[index]`. A filled read gives `fill_value`: by default NaN, or an integer dtype's far end."""
        if fill_value is not None:
            check_rank("`fill_value`", fill_value, 0, 0)
            fill_value = as_fill(fill_value, KEY) if self._array.dtype is KEY else fill_value
        plan, data = parse(self._array.type, self._index)
        if out_of_range_mode(mode, "promise_in_bounds") == "promise_in_bounds":
            check_bounds(self._array.type, plan, data, wrap_negative_indices)
        return _read(
            self._array,
            plan,
            data,
            out_of_range_mode(mode, "promise_in_bounds"),
            fill_value,
            wrap_negative_indices,
        )

    set = _update("set", "`x[index] = values`. Of several writes to one element, the last wins.")
    add = _update("add", "`x[index] += values`, with every repeat of an index counted.")
    multiply = mul = _update("multiply", "`x[index] *= values`, with every repeat of an index counted.")
    min = _update("minimum", "`x[index] = minimum(x[index], values)`.")
    max = _update("maximum", "`x[index] = maximum(x[index], values)`.")

    def subtract(self, values: ArrayLike, **options: Any) -> Tensor:
        """`x[index] -= values`, with every repeat of an index counted."""
        return self.add(-cast(values, *common_dtype(self._array, values)), **options)

    def _factors(self, values: ArrayLike, options: dict[str, Any]) -> Tensor:
        return Indexed(views.full(self._array.type, 1), self._index).multiply(values, **options)

    def divide(self, values: ArrayLike, **options: Any) -> Tensor:
        """`x[index] /= values`, with every repeat of an index counted."""
        return self._array / self._factors(values, options)

    def power(self, values: ArrayLike, **options: Any) -> Tensor:
        """`x[index] **= values`, with every repeat of an index counted."""
        return self._array ** self._factors(values, options)

    def apply(self, func: Callable[[Tensor], Tensor], **options: Any) -> Tensor:
        """`x[index] = func(x[index])` for an elementwise `func`, once for every repeat of an index."""
        x = self._array
        counts = Indexed(views.zeros(x.type.with_dtype(dtypes.INT32)), self._index).add(1, **options)
        arrays = [item for item in parse(x.type, self._index)[1] if item is not None and type_of(item).ndim]
        try:
            rounds = int(counts.max(initial=0)) if arrays and not options.get("unique_indices") else 1
        except ConcretizationError:
            raise ConcretizationError(
                "`.at[...].apply` cannot count the repeats of a traced index.",
                "if there are none, pass `unique_indices=True`.",
            ) from None
        for done in range(rounds):
            x = where(counts > done, like(func(x), x), x)
        return x
