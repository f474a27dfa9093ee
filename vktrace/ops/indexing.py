"""Reads and writes at positions that depend on data. Reads are clamped; writes out of range are dropped."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from vktrace.core import dtypes
from vktrace.core.errors import IndexingError, ShapeError
from vktrace.core.graph import Value
from vktrace.core.key_dtype import WORDS_PER_KEY
from vktrace.core.primitive import Primitive
from vktrace.core.reference import widened
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType, Shape
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.checks import check_dtype, check_same_dtype, check_same_shape
from vktrace.ops.reductions import reduce_or
from vktrace.ops.view_family import Guide, Positions, View, view
from vktrace.ops.views import or_zeros, with_batch_axis

_INDEX = frozenset({dtypes.INT32})


def _gather_type(x: ArrayType, *indices: ArrayType) -> ArrayType:
    if not 0 < len(indices) <= x.ndim:
        raise IndexingError(f"{x} cannot be indexed on {len(indices)} axes.")
    check_same_shape("gather", indices)
    for index in indices:
        check_dtype("gather", index, _INDEX)
    return x.with_shape(indices[0].shape + x.shape[len(indices) :])


def _nonempty_gather_type(x: ArrayType, *indices: ArrayType) -> ArrayType:
    gathered = _gather_type(x, *indices)
    if gathered.size and not x.size:
        raise IndexingError(f"{x} is empty, so no index can pick an element of it.")
    return gathered


def _gather_numpy(x: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    if not x.size:
        return np.zeros(indices[0].shape + x.shape[len(indices) :], x.dtype)
    return x[tuple(np.clip(index, 0, length - 1) for index, length in zip(indices, x.shape, strict=False))]


def _gather_locate(guide: Guide, at: Positions, x: Value, *indices: Value) -> Positions:
    rank = indices[0].type.ndim
    picked = [
        guide.pick(index, at[:rank], length - 1) for index, length in zip(indices, x.type.shape, strict=False)
    ]
    return [*picked, *at[rank:]]


def _gather_batch(operands: Sequence[Tensor], batched: Sequence[bool], size: int) -> Any:
    x, *indices = operands
    if not any(batched[1:]):
        gathered = gather(views.move_axis(x, 0, len(indices)), *indices)
        return [views.move_axis(gathered, indices[0].ndim, 0)], [True]
    indices = with_batch_axis(indices, batched[1:], size)
    own = [views.iota(indices[0].shape)] if batched[0] else []
    return [gather(x, *own, *indices)], [True]


# gather(x, i, j)[s] = x[i[s], j[s]]: int32 arrays of one shape index the leading axes.
gather: View = view(
    "gather",
    infer=_nonempty_gather_type,
    numpy=_gather_numpy,
    locate=_gather_locate,
    is_regular=False,
    transpose=lambda cotangent, out, x, *indices: scatter(
        views.zeros(x.type), cotangent, *indices, mode="add"
    ),
    joint_batch=_gather_batch,
    on_words=lambda *operands: gather(*operands),
)

# How each mode of `scatter` joins an update to the old element. Of two "set"s on one element, the last wins.
SCATTER_MODES: dict[str, ew.Elementwise | None] = {
    "set": None,
    "add": ew.add,
    "multiply": ew.multiply,
    "minimum": ew.minimum,
    "maximum": ew.maximum,
}


def scatter_mode(mode: str, dtype: np.dtype) -> str:
    """Booleans have no arithmetic, so their sum is a maximum and their product a minimum."""
    return {"add": "maximum", "multiply": "minimum"}.get(mode, mode) if dtype == dtypes.BOOL else mode


def _scatter_type(x: ArrayType, updates: ArrayType, *indices: ArrayType, mode: str) -> ArrayType:
    check_same_dtype("scatter", [x, updates])
    if (combine := SCATTER_MODES[mode]) is not None:
        combine.result_types([x, x], {})
    if updates.shape != (selected := _gather_type(x, *indices)).shape:
        raise ShapeError(f"scatter got the updates {updates}, but the indices select {selected} of {x}.")
    return x


def _scatter_numpy(x: np.ndarray, updates: np.ndarray, *indices: np.ndarray, mode: str) -> np.ndarray:
    inside = np.all([(index >= 0) & (index < n) for index, n in zip(indices, x.shape, strict=False)], axis=0)
    result, where = np.array(widened(x)), tuple(index[inside] for index in indices)
    if mode == "set":
        result[where] = updates[inside]
    else:
        getattr(np, mode).at(result, where, widened(updates)[inside])
    return result


def in_range(x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    inside = views.full(indices[0].type.with_dtype(dtypes.BOOL), True)
    for index, length in zip(indices, x.shape, strict=False):
        inside = inside & (index >= 0) & (index < length)
    return inside


def _masked(keep: Tensor, x: Tensor) -> Tensor:
    """Zero the parts of `x` where `keep`, which covers its leading axes, is false."""
    keep = views.restore_axes(keep, range(keep.ndim, x.ndim), x.shape)
    return ew.select(keep, x, views.zeros(x.type))


def _scatter_jvp(operands: Sequence[Tensor], tangents: Sequence[Tensor | None], mode: str) -> Any:
    x, updates, *indices = operands
    out = scatter(*operands, mode=mode)
    x_tangent, update_tangent = or_zeros(tangents[:2], operands[:2])

    def added(base: Tensor, extra: Tensor) -> Tensor:
        return scatter(base, extra, *indices, mode="add")

    if not x.size:
        return [out], [None]
    if mode in ("set", "add"):
        return [out], [scatter(x_tangent, update_tangent, *indices, mode=mode)]
    if mode == "multiply":
        # Dividing the product by one factor gives the others, once zeros are counted apart.
        is_zero, ones = updates == 0, views.full(x.type, 1)
        factors = ew.select(is_zero, views.full(updates.type, 1), updates)
        count, zero = (
            gather(added(views.zeros(x.type), own), *indices) - own
            for own in (ew.convert(is_zero, x.dtype), _masked(is_zero, updates))
        )
        # A single other zero stays a factor, for the sake of second derivatives.
        vanishing = ew.select(count == 0, views.full(zero.type, 1), _masked(count == 1, zero))
        others = vanishing * (gather(scatter(x, factors, *indices, mode=mode), *indices) / factors)
        return [out], [
            added(x_tangent * scatter(ones, updates, *indices, mode=mode), update_tangent * others)
        ]
    kept, won = ew.convert(x == out, x.dtype), ew.convert(updates == gather(out, *indices), x.dtype)
    return [out], [added(x_tangent * kept, update_tangent * won) / added(kept, won)]


def _scatter_x_transpose(
    cotangent: Tensor, out: Tensor, x: Tensor, updates: Tensor, *indices: Tensor, mode: str
) -> Tensor:
    return cotangent if mode == "add" else scatter(cotangent, views.zeros(updates.type), *indices, mode="set")


def is_repeated_later(indices: Sequence[Tensor]) -> Tensor:
    """It compares all pairs of positions, which for a few is cheaper than a table of all places."""
    count = indices[0].size
    pairs = views.iota((count, count), 0) < views.iota((count, count), 1)
    for index in indices:
        across = views.broadcast_to(views.reshape(index, (count,)), pairs.shape)
        pairs = pairs & (across == views.transpose(across, (1, 0)))
    return views.reshape(reduce_or.over(pairs, [1]), indices[0].shape)


def _scatter_updates_transpose(
    cotangent: Tensor, out: Tensor, x: Tensor, updates: Tensor, *indices: Tensor, mode: str
) -> Tensor:
    if not x.size:
        return views.zeros(updates.type)
    counts = in_range(x, indices)
    # Of several updates to one place, only the last reaches the result.
    if mode == "set" and indices[0].size ** 2 <= math.prod(x.shape[: len(indices)]):
        counts = counts & ~is_repeated_later(indices)
    elif mode == "set":
        order = views.reshape(views.iota([indices[0].size]), indices[0].shape)
        nobody = views.full(ArrayType(x.shape[: len(indices)], dtypes.INT32), -1)
        counts = counts & (gather(scatter(nobody, order, *indices, mode="maximum"), *indices) == order)
    return _masked(counts, gather(cotangent, *indices))


def _scatter_batch(operands: Sequence[Tensor], batched: Sequence[bool], size: int, mode: str) -> Any:
    x, updates, *indices = with_batch_axis(operands, batched, size)
    return [scatter(x, updates, views.iota(indices[0].shape), *indices, mode=mode)], [True]


# scatter(x, updates, i, j, mode) is `x` with updates[s] joined into x[i[s], j[s]].
scatter: Primitive = Primitive(
    "scatter",
    infer=_scatter_type,
    numpy=_scatter_numpy,
    joint_jvp=_scatter_jvp,
    transpose=(_scatter_x_transpose, _scatter_updates_transpose),
    is_linear=lambda mode: mode in ("set", "add"),
    joint_batch=_scatter_batch,
    on_words=lambda *operands, mode: scatter(*operands, mode=mode),
)


def _dynamic_slice_type(x: ArrayType, *starts: ArrayType, shape: Shape) -> ArrayType:
    if len(shape) != x.ndim or any(
        not 0 <= part <= whole for part, whole in zip(shape, x.shape, strict=True)
    ):
        raise ShapeError(f"A slice of shape {shape} does not fit in {x}.")
    if len(starts) != x.ndim or any(start.shape or start.dtype != dtypes.INT32 for start in starts):
        raise IndexingError(f"A dynamic slice of {x} needs {x.ndim} int32 scalars to start from.")
    return x.with_shape(shape)


def _window(whole: Shape, starts: Sequence[np.ndarray], part: Shape) -> tuple[slice, ...]:
    firsts = [
        min(max(int(start), 0), n - length) for start, n, length in zip(starts, whole, part, strict=True)
    ]
    return tuple(slice(first, first + length) for first, length in zip(firsts, part, strict=True))


def _window_indices(whole: Shape, starts: Sequence[Tensor], part: Shape) -> list[Tensor]:
    """The position of every element of a batch of windows, along each axis."""
    shape = (len(starts[0]), *part)
    indices = []
    for axis, start in enumerate(starts):
        first = ew.minimum(
            ew.maximum(start, views.zeros(start.type)), views.full(start.type, whole[axis] - part[axis])
        )
        indices.append(
            ew.add(views.restore_axes(first, range(1, len(shape)), shape), views.iota(shape, axis + 1))
        )
    return indices


def locate_in_window(guide: Guide, at: Positions, x: Value, *starts: Value, shape: Shape) -> Positions:
    """Positions within a window of `shape`, as positions in `x`."""
    return [
        guide.pick(start, (), length - part) + position
        for start, length, part, position in zip(starts, x.type.shape, shape, at, strict=True)
    ]


def _dynamic_slice_batch(operands: Sequence[Tensor], batched: Sequence[bool], size: int, shape: Shape) -> Any:
    x, *starts = operands
    if not any(batched[1:]):
        return [dynamic_slice(x, np.int32(0), *starts, shape=(size, *shape))], [True]
    indices = _window_indices(x.shape[batched[0] :], with_batch_axis(starts, batched[1:], size), shape)
    own = [views.iota(indices[0].shape)] if batched[0] else []
    return [gather(x, *own, *indices)], [True]


# Both of these move their window, if need be, so that it lies wholly inside the array.
dynamic_slice: View = view(
    "dynamic_slice",
    infer=_dynamic_slice_type,
    numpy=lambda x, *starts, shape: x[_window(x.shape, starts, shape)],
    locate=locate_in_window,
    transpose=lambda cotangent, out, x, *starts, shape: update_slice(views.zeros(x.type), cotangent, *starts),
    joint_batch=_dynamic_slice_batch,
    on_words=lambda *operands, shape: dynamic_slice(*operands, np.int32(0), shape=(*shape, WORDS_PER_KEY)),
)


def _update_slice_type(x: ArrayType, update: ArrayType, *starts: ArrayType) -> ArrayType:
    check_same_dtype("dynamic_update_slice", [x, update])
    _dynamic_slice_type(x, *starts, shape=update.shape)
    return x


def _update_slice_numpy(x: np.ndarray, update: np.ndarray, *starts: np.ndarray) -> np.ndarray:
    result = np.array(x)
    result[_window(x.shape, starts, update.shape)] = update
    return result


def _update_slice_jvp(operands: Sequence[Tensor], tangents: Sequence[Tensor | None]) -> Any:
    return [update_slice(*operands)], [update_slice(*or_zeros(tangents[:2], operands[:2]), *operands[2:])]


def _update_slice_batch(operands: Sequence[Tensor], batched: Sequence[bool], size: int) -> Any:
    x, update = with_batch_axis(operands[:2], batched[:2], size)
    if not any(batched[2:]):
        return [update_slice(x, update, np.int32(0), *operands[2:])], [True]
    indices = _window_indices(x.shape[1:], with_batch_axis(operands[2:], batched[2:], size), update.shape[1:])
    return [scatter(x, update, views.iota(update.shape), *indices, mode="set")], [True]


update_slice: Primitive = Primitive(
    "update_slice",
    infer=_update_slice_type,
    numpy=_update_slice_numpy,
    joint_jvp=_update_slice_jvp,
    transpose=(
        lambda cotangent, out, x, update, *starts: update_slice(cotangent, views.zeros(update.type), *starts),
        lambda cotangent, out, x, update, *starts: dynamic_slice(cotangent, *starts, shape=update.shape),
    ),
    joint_batch=_update_slice_batch,
    on_words=lambda *operands: update_slice(*operands, np.int32(0)),
)


def take_along_last(x: Tensor, positions: Tensor) -> Tensor:
    """x[..., positions[..., k]], for operands whose other axes agree."""
    return gather(x, *(views.iota(positions.shape, axis) for axis in range(x.ndim - 1)), positions)


def _argsort_type(keys: ArrayType) -> ArrayType:
    if not keys.ndim:
        raise ShapeError(f"The scalar {keys} has no axis to sort along.")
    return keys.with_dtype(dtypes.INT32)


def _argsort_numpy(keys: np.ndarray) -> np.ndarray:
    """As in JAX, a complex number's imaginary part only breaks ties, even if it is NaN."""
    if keys.dtype.kind == "c" and keys.size:
        return np.lexsort((keys.imag, keys.real))
    return np.argsort(widened(keys), axis=-1, kind="stable")


# The stable ascending order of the last axis. NaNs come last, and -0 equals 0.
argsort: Primitive = Primitive(
    "argsort",
    infer=_argsort_type,
    numpy=_argsort_numpy,
    batch=lambda keys: argsort(keys),
)
