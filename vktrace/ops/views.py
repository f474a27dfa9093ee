"""Views: operations that only move elements. They become index arithmetic in the kernels that read them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from vktrace.core import dtypes
from vktrace.core.errors import ShapeError
from vktrace.core.graph import Value
from vktrace.core.key_dtype import WORDS_PER_KEY
from vktrace.core.primitive import PRIMITIVES, Primitive, literal
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType, Shape
from vktrace.ops.checks import check_axes, check_same_dtype, listed, replaced
from vktrace.ops.view_family import Guide, Positions, View, view

# For each axis: how many elements to add before, after and between. The first two may be negative.
Padding = tuple[tuple[int, int, int], ...]


def _shifted(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)


def _reshape_type(x: ArrayType, shape: Shape) -> ArrayType:
    if math.prod(shape) != x.size:
        raise ShapeError(f"reshape cannot turn {x} ({x.size} elements) into {shape} ({math.prod(shape)}).")
    return x.with_shape(shape)


reshape_p: View = view(
    "reshape",
    infer=_reshape_type,
    numpy=lambda x, shape: x.reshape(shape),
    locate=None,
    is_plain=True,
    transpose=lambda cotangent, out, x, shape: reshape(cotangent, x.shape),
    batch=lambda x, shape: reshape(x, (len(x), *shape)),
    on_words=lambda x, shape: reshape(x, (*shape, WORDS_PER_KEY)),
)


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if x.shape == tuple(shape) else reshape_p(x, shape=tuple(shape))


def _transpose_type(x: ArrayType, order: tuple[int, ...]) -> ArrayType:
    if sorted(order) != list(range(x.ndim)):
        raise ShapeError(f"transpose needs each of the {x.ndim} axes of {x} once, but got {order}.")
    return x.with_shape(x.shape[axis] for axis in order)


def inverse_order(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


transpose_p: View = view(
    "transpose",
    infer=_transpose_type,
    numpy=lambda x, order: x.transpose(order),
    locate=lambda guide, at, x, order: [at[axis] for axis in inverse_order(order)],
    is_plain=True,
    is_strided=True,
    transpose=lambda cotangent, out, x, order: transpose(cotangent, inverse_order(order)),
    batch=lambda x, order: transpose(x, (0, *_shifted(order))),
    on_words=lambda x, order: transpose(x, (*order, len(order))),
)


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    return x if tuple(order) == tuple(range(x.ndim)) else transpose_p(x, order=tuple(order))


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    order.insert(destination % x.ndim, source % x.ndim)
    return transpose(x, order)


def _broadcast_type(x: ArrayType, shape: Shape) -> ArrayType:
    if x.ndim != len(shape) or any(old not in (1, new) for old, new in zip(x.shape, shape, strict=True)):
        raise ShapeError(f"broadcast cannot stretch {x} to {shape}: only axes of length 1 can grow.")
    return x.with_shape(shape)


def _broadcast_transpose(cotangent: Tensor, out: Tensor, x: Tensor, shape: Shape) -> Tensor:
    grown = tuple(axis for axis in range(x.ndim) if x.shape[axis] != shape[axis])
    # By name, because reductions are written in terms of views.
    return reshape(PRIMITIVES["reduce_sum"](cotangent, axes=grown), x.shape)


broadcast_p: View = view(
    "broadcast",
    infer=_broadcast_type,
    numpy=np.broadcast_to,
    # The position along an axis of length 1 is ignored.
    locate=lambda guide, at, x, shape: at,
    is_plain=True,
    is_strided=True,
    transpose=_broadcast_transpose,
    batch=lambda x, shape: broadcast_to(x, (len(x), *shape)),
    on_words=lambda x, shape: broadcast_to(x, (*shape, WORDS_PER_KEY)),
)


def broadcast_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Stretch `x` by NumPy's rule, which aligns the last axes."""
    shape = tuple(shape)
    if x.shape == shape:
        return x
    x = reshape(x, (1,) * (len(shape) - x.ndim) + x.shape)
    return x if x.shape == shape else broadcast_p(x, shape=shape)


def restore_axes(x: Tensor, axes: Sequence[int], shape: Shape) -> Tensor:
    """Stretch the result of a reduction over `axes` back to the operand's `shape`."""
    return broadcast_to(reshape(x, [1 if axis in axes else n for axis, n in enumerate(shape)]), shape)


def full(type: ArrayType, value: Any) -> Tensor:
    return broadcast_to(literal(np.asarray(value, type.dtype), type.weak_type), type.shape)


def zeros(type: ArrayType) -> Tensor:
    return full(type, 0)


iota_p = Primitive(
    "iota",
    infer=lambda length: ArrayType((length,), dtypes.INT32),
    numpy=lambda length: np.arange(length),
)


def iota(shape: Sequence[int], axis: int = 0) -> Tensor:
    """Each element's position along `axis`, as int32."""
    others = [other for other in range(len(shape)) if other != axis % len(shape)]
    return restore_axes(iota_p(length=shape[axis]), others, tuple(shape))


def _slice_type(x: ArrayType, starts: Shape, stops: Shape, strides: Shape) -> ArrayType:
    fits = len(starts) == len(stops) == len(strides) == x.ndim and all(
        0 <= start <= stop <= length and stride > 0
        for start, stop, stride, length in zip(starts, stops, strides, x.shape, strict=True)
    )
    if not fits:
        raise ShapeError(f"slice cannot take {starts} to {stops} with strides {strides} from {x}.")
    return x.with_shape(map(len, map(range, starts, stops, strides)))


def _slice_transpose(cotangent: Tensor, out: Tensor, x: Tensor, **params: Shape) -> Tensor:
    padding = [
        (start, length - start - _spread(count, stride - 1), stride - 1)
        for start, stride, count, length in zip(
            params["starts"], params["strides"], out.shape, x.shape, strict=True
        )
    ]
    return pad(cotangent, padding)


slice_p: View = view(
    "slice",
    infer=_slice_type,
    numpy=lambda x, starts, stops, strides: x[tuple(map(slice, starts, stops, strides))],
    locate=lambda guide, at, x, starts, stops, strides: [
        position * stride + start for position, start, stride in zip(at, starts, strides, strict=True)
    ],
    is_plain=True,
    is_strided=True,
    transpose=_slice_transpose,
    batch=lambda x, starts, stops, strides: cut(x, (0, *starts), (len(x), *stops), (1, *strides)),
    on_words=lambda x, starts, stops, strides: cut(x, (*starts, 0), (*stops, WORDS_PER_KEY), (*strides, 1)),
)


def cut(
    x: Tensor, starts: Sequence[int], stops: Sequence[int], strides: Sequence[int] | None = None
) -> Tensor:
    """A static slice of every axis."""
    starts, stops, strides = tuple(starts), tuple(stops), tuple(strides or (1,) * x.ndim)
    if (starts, stops, strides) == ((0,) * x.ndim, x.shape, (1,) * x.ndim):
        return x
    return slice_p(x, starts=starts, stops=stops, strides=strides)


def cut_axis(x: Tensor, axis: int, start: int, stop: int, stride: int = 1) -> Tensor:
    axis %= x.ndim
    starts, strides = replaced((0,) * x.ndim, axis, start), replaced((1,) * x.ndim, axis, stride)
    return cut(x, starts, replaced(x.shape, axis, stop), strides)


def _reverse_type(x: ArrayType, axes: tuple[int, ...]) -> ArrayType:
    check_axes("reverse", x, axes)
    return x


reverse_p: View = view(
    "reverse",
    infer=_reverse_type,
    numpy=lambda x, axes: np.flip(x, axes),
    locate=lambda guide, at, x, axes: [
        x.type.shape[axis] - 1 - position if axis in axes else position for axis, position in enumerate(at)
    ],
    is_plain=True,
    is_strided=True,
    transpose=lambda cotangent, out, x, axes: reverse(cotangent, axes),
    batch=lambda x, axes: reverse(x, _shifted(axes)),
    on_words=lambda x, axes: reverse(x, axes),
)


def reverse(x: Tensor, axes: Sequence[int]) -> Tensor:
    return reverse_p(x, axes=tuple(axes)) if axes else x


def _spread(length: int, between: int) -> int:
    return length + between * max(length - 1, 0)


def _pad_type(x: ArrayType, padding: Padding, fill: Any) -> ArrayType:
    if len(padding) == x.ndim and all(between >= 0 for _, _, between in padding):
        shape = [
            before + _spread(n, between) + after
            for n, (before, after, between) in zip(x.shape, padding, strict=True)
        ]
        if all(length >= 0 for length in shape):
            return x.with_shape(shape)
    raise ShapeError(f"pad cannot apply the (before, after, between) widths {padding} to {x}.")


def _pad_numpy(x: np.ndarray, padding: Padding, fill: Any) -> np.ndarray:
    for axis, (before, after, between) in enumerate(padding):
        length = before + _spread(x.shape[axis], between) + after
        places = before + np.arange(x.shape[axis]) * (between + 1)
        kept = (places >= 0) & (places < length)
        padded = np.full(replaced(x.shape, axis, length), fill, x.dtype)
        np.moveaxis(padded, axis, 0)[places[kept]] = np.moveaxis(x, axis, 0)[kept]
        x = padded
    return x


def _pad_locate(guide: Guide, at: Positions, x: Value, padding: Padding, fill: Any) -> Positions:
    found = []
    for position, length, (before, _, between) in zip(at, x.type.shape, padding, strict=True):
        step = between + 1
        inside = guide.confine(position - before, (length - 1) * step + 1)
        guide.confine(inside % step, 1)
        found.append(inside // step)
    return found


def _pad_transpose(cotangent: Tensor, out: Tensor, x: Tensor, padding: Padding, fill: Any) -> Tensor:
    trimmed = pad(cotangent, [(-before, -after, 0) for before, after, _ in padding])
    return cut(trimmed, (0,) * x.ndim, trimmed.shape, [between + 1 for _, _, between in padding])


pad_p: View = view(
    "pad",
    infer=_pad_type,
    numpy=_pad_numpy,
    locate=_pad_locate,
    # The filler is a constant, so the tangent's is zero.
    jvp=(lambda tangent, out, x, padding, fill: pad(tangent, padding),),
    transpose=_pad_transpose,
    batch=lambda x, padding, fill: pad(x, ((0, 0, 0), *padding), fill),
    on_words=lambda x, padding, fill: pad(x, (*padding, (0, 0, 0)), fill),
)


def pad(x: Tensor, padding: Sequence[tuple[int, int, int]], fill: complex = 0) -> Tensor:
    """Surround and interleave `x` with the Python scalar `fill`."""
    if len(padding) == x.ndim and not any(map(any, padding)):
        return x
    return pad_p(x, padding=tuple(map(tuple, padding)), fill=fill)


def grow(x: Tensor, *lengths: int, fill: float = 0) -> Tensor:
    """`x` with its last axes padded to `lengths`."""
    wanted = (*x.shape[: x.ndim - len(lengths)], *lengths)
    return pad(x, [(0, new - old, 0) for old, new in zip(x.shape, wanted, strict=True)], fill)


def split_axis(x: Tensor, axis: int, parts: int, length: int, fill: Any) -> Tensor:
    """Turn `axis` into the two axes `(parts, length)`, filling up its end."""
    padding = [(0, parts * length - n if other == axis else 0, 0) for other, n in enumerate(x.shape)]
    return reshape(pad(x, padding, fill), replaced(x.shape, axis, parts, length))


def _concatenate_type(*pieces: ArrayType, axis: int) -> ArrayType:
    check_axes("concatenate", pieces[0], [axis])
    check_same_dtype("concatenate", pieces)
    if len({(piece.ndim, replaced(piece.shape, axis)) for piece in pieces}) > 1:
        distinct = listed(list(dict.fromkeys(pieces)))
        raise ShapeError(f"concatenate cannot join {distinct} along axis {axis}: all other axes must agree.")
    shape = replaced(pieces[0].shape, axis, sum(piece.shape[axis] for piece in pieces))
    return ArrayType(shape, pieces[0].dtype, all(piece.weak_type for piece in pieces))


def _concatenate_jvp(pieces: Sequence[Tensor], tangents: Sequence[Tensor | None], axis: int) -> Any:
    return [concatenate(pieces, axis)], [concatenate(or_zeros(tangents, pieces), axis)]


def _concatenate_vjp(pieces: Sequence[Tensor], active: Sequence[bool], axis: int) -> Any:
    edges = list(itertools.accumulate((piece.shape[axis] for piece in pieces), initial=0))

    def pullback(cotangents: Sequence[Tensor]) -> list[Tensor | None]:
        spans = zip(itertools.pairwise(edges), active, strict=True)
        return [cut_axis(cotangents[0], axis, *span) if wanted else None for span, wanted in spans]

    return [concatenate(pieces, axis)], pullback


concatenate_p = Primitive(
    "concatenate",
    infer=_concatenate_type,
    numpy=lambda *pieces, axis: np.concatenate(pieces, axis),
    joint_jvp=_concatenate_jvp,
    joint_vjp=_concatenate_vjp,
    batch=lambda *pieces, axis: concatenate(pieces, axis + 1),
    on_words=lambda *pieces, axis: concatenate(pieces, axis),
)


def concatenate(pieces: Sequence[Tensor], axis: int) -> Tensor:
    return pieces[0] if len(pieces) == 1 else concatenate_p(*pieces, axis=axis)


def or_zeros(tangents: Sequence[Tensor | None], like: Sequence[Any]) -> list[Tensor]:
    """`tangents`, with zeros in the place of each None. `like` holds tensors or values of the right types."""
    return [zeros(x.type) if tangent is None else tangent for tangent, x in zip(tangents, like, strict=True)]


def with_batch_axis(operands: Sequence[Tensor], batched: Sequence[bool], size: int) -> list[Tensor]:
    """`operands`, with a leading axis of length `size` added to those that lack it."""
    return [x if has else broadcast_to(x, (size, *x.shape)) for x, has in zip(operands, batched, strict=True)]
