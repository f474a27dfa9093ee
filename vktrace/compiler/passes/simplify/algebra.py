"""Identities, as a rule for each primitive.

A rule takes the primitive, the result's type, the operands and the params. It returns something simpler that
has the same value, or None.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from vktrace.compiler.passes.simplify.queries import (
    beneath,
    counted_axis,
    is_one_in_each_row,
    producer,
    uniform_value,
    without_widening,
)
from vktrace.compiler.primitives import copy
from vktrace.core import dtypes
from vktrace.core.graph import holds_graph
from vktrace.core.primitive import Primitive
from vktrace.core.tensor import Tensor
from vktrace.core.tracer import Tracer
from vktrace.core.types import ArrayType
from vktrace.ops import elementwise as ew
from vktrace.ops import indexing, views
from vktrace.ops.matmul import matmul_p
from vktrace.ops.reductions import Cumulative, Reduction
from vktrace.ops.threefry import threefry_first, threefry_mixed, threefry_second

# Up to this length, writing rows anew with their updates is preferred to the dispatches of a scatter.
LONGEST_REWRITTEN_ROW = 1024


def _is(x: Tensor, number: float) -> bool:
    known = uniform_value(x)
    return known is not None and known == number


def _reshape(primitive: Primitive, result: ArrayType, x: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    inner = producer(x, views.reshape_p)
    return inner and views.reshape(inner.operand, shape)


def _transpose(primitive: Primitive, result: ArrayType, x: Tensor, order: tuple[int, ...]) -> Tensor | None:
    long_axes = [axis for axis in order if x.shape[axis] > 1]
    if long_axes == sorted(long_axes):
        return views.reshape(x, result.shape)
    inner = producer(x, views.transpose_p)
    return inner and views.transpose(inner.operand, [inner.params["order"][axis] for axis in order])


def _reverse(primitive: Primitive, result: ArrayType, x: Tensor, axes: tuple[int, ...]) -> Tensor | None:
    inner = producer(x, views.reverse_p)
    return inner and views.reverse(inner.operand, sorted({*axes} ^ {*inner.params["axes"]}))


def _pad(
    primitive: Primitive, result: ArrayType, x: Tensor, padding: views.Padding, fill: Any
) -> Tensor | None:
    return None if x.size else views.full(result, fill)


def _concatenate(primitive: Primitive, result: ArrayType, *pieces: Tensor, axis: int) -> Tensor | None:
    filled = [piece for piece in pieces if piece.size]
    return views.concatenate(filled, axis) if len(filled) < len(pieces) else None


def _convert(primitive: Primitive, result: ArrayType, x: Tensor, **params: Any) -> Tensor | None:
    narrow = without_widening(x, result.dtype) if x.dtype == dtypes.FLOAT32 else x
    return narrow if narrow.dtype == result.dtype else None


def _multiply(primitive: Primitive, result: ArrayType, x: Tensor, y: Tensor) -> Tensor | None:
    return y if _is(x, 1) else x if _is(y, 1) else None


def _negative(primitive: Primitive, result: ArrayType, x: Tensor) -> Tensor | None:
    inner = producer(x, ew.negative)
    return inner and inner.operand


def _add(primitive: Primitive, result: ArrayType, x: Tensor, y: Tensor) -> Tensor | None:
    if x.dtype in dtypes.INEXACT:
        return None  # -0.0 + 0.0 is 0.0.
    return y if _is(x, 0) else x if _is(y, 0) else None


def _and(primitive: Primitive, result: ArrayType, x: Tensor, y: Tensor) -> Tensor | None:
    return _multiply(primitive, result, x, y) if x.dtype == dtypes.BOOL else None


def _xor(primitive: Primitive, result: ArrayType, x: Tracer, y: Tracer) -> Tensor | None:
    """Random bits are the exclusive or of a hash's two words, which one evaluation of it gives."""
    first, second, makers = producer(x, threefry_first), producer(y, threefry_second), x.recorder.producers
    is_one_hash = first and second and makers[x.value].inputs == makers[y.value].inputs
    return threefry_mixed(*first.operands) if first and is_one_hash else None


def _maximum(primitive: Primitive, result: ArrayType, x: Tensor, y: Tensor) -> Tensor | None:
    """A softmax may start its peak from minus infinity."""
    return y if _is(x, -math.inf) else x if _is(y, -math.inf) else None


def _subtract(primitive: Primitive, result: ArrayType, x: Tracer, y: Tracer) -> Tensor | None:
    """A driver that need not preserve infinities would fold `x - x` to 0."""
    if x.value is not y.value or x.dtype not in dtypes.FLOATS:
        return None
    return ew.select(ew.is_finite(x), views.zeros(result), views.full(result, np.nan))


def _divide(primitive: Primitive, result: ArrayType, x: Tensor, y: Tensor) -> Tensor | None:
    """Only a power of two has an exact reciprocal."""
    known = uniform_value(y)
    if x.dtype not in dtypes.FLOATS or known is None:
        return None
    mantissa, exponent = math.frexp(float(known))
    return (
        ew.multiply(x, views.full(x.type, 1 / float(known)))
        if mantissa == 0.5 and abs(exponent) < 14
        else None
    )


def _select(
    primitive: Primitive, result: ArrayType, condition: Tensor, x: Tensor, y: Tensor
) -> Tensor | None:
    known = uniform_value(condition)
    if known is None:
        return condition if x.dtype == dtypes.BOOL and _is(x, True) and _is(y, False) else None
    return x if known else y


def _reduce(primitive: Reduction, result: ArrayType, x: Tensor, axes: tuple[int, ...]) -> Tensor | None:
    if not x.size:
        return views.full(result, primitive.identity(x.dtype))
    return views.reshape(x, result.shape) if x.size == result.size else None


def _matmul(primitive: Primitive, result: ArrayType, a: Tensor, b: Tensor, **params: Any) -> Tensor | None:
    if a.shape[-1] > 1:
        return None
    if not a.size:
        return views.zeros(result)
    wide = dtypes.widened(a.dtype)
    outer = ew.multiply(*(views.broadcast_to(ew.convert(x, wide), result.shape) for x in (a, b)))
    return ew.convert(outer, result.dtype)


def _dynamic_slice(
    primitive: Primitive, result: ArrayType, x: Tensor, *starts: Tensor, shape: tuple[int, ...]
) -> Tensor | None:
    return x if shape == x.shape else None


def _update_slice(
    primitive: Primitive, result: ArrayType, x: Tensor, update: Tensor, *starts: Tensor
) -> Tensor | None:
    return update if update.shape == x.shape else None if update.size else x


def _less(primitive: Primitive, result: ArrayType, x: Tensor, y: Tensor) -> Tensor | None:
    """Settles the range checks that indexing makes on an `arange`."""

    def bounds(z: Tensor) -> tuple[int, int] | None:
        if (axis := counted_axis(z)) is not None:
            return 0, z.shape[axis] - 1
        return None if (known := uniform_value(z)) is None else (int(known), int(known))

    if x.dtype != dtypes.INT32 or (left := bounds(x)) is None or (right := bounds(y)) is None:
        return None
    slack = primitive is ew.less_equal
    is_always, is_never = left[1] < right[0] + slack, left[0] >= right[1] + slack
    return views.full(result, is_always) if is_always or is_never else None


def _scatter(
    primitive: Primitive, result: ArrayType, x: Tensor, updates: Tensor, *indices: Tensor, mode: str
) -> Tensor | None:
    """One update in each row, as in the gradient of a cross-entropy, is a formula and needs no kernel.

    But long rows that lie in memory may be a loop's buffer, and each step would then write all of it.
    """
    if not updates.size:
        return x
    if len(indices) != x.ndim or not is_one_in_each_row(x, indices):
        return None
    if x.shape[-1] > LONGEST_REWRITTEN_ROW and _lies_in_memory(x):
        return None
    column, updates = (views.restore_axes(y, [x.ndim - 1], x.shape) for y in (indices[-1], updates))
    combine = indexing.SCATTER_MODES[mode]
    return ew.select(
        ew.equal(views.iota(x.shape, -1), column), combine(x, updates) if combine else updates, x
    )


def _lies_in_memory(x: Tensor) -> bool:
    """Whether it is an input, or the result of an update, a loop or a branch."""
    whole = beneath(x, views.reshape_p)
    assert isinstance(whole, Tracer)
    if (node := whole.recorder.producers.get(whole.value)) is None:
        return True
    is_update = node.primitive in (copy, indexing.scatter, indexing.update_slice)
    return is_update or any(map(holds_graph, node.params.values()))


RULES: dict[Any, Callable[..., Tensor | None]] = {
    views.reshape_p: _reshape,
    views.transpose_p: _transpose,
    views.reverse_p: _reverse,
    views.pad_p: _pad,
    views.iota_p: lambda primitive, result, length: views.zeros(result) if length == 1 else None,
    views.concatenate_p: _concatenate,
    ew.stop_gradient: lambda primitive, result, x: x,
    ew.convert_p: _convert,
    ew.multiply: _multiply,
    ew.negative: _negative,
    ew.add: _add,
    ew.subtract: _subtract,
    ew.divide: _divide,
    ew.select: _select,
    ew.bitwise_and: _and,
    ew.bitwise_xor: _xor,
    ew.maximum: _maximum,
    Reduction: _reduce,
    Cumulative: lambda primitive, result, x: x if x.shape[-1] == 1 else None,
    matmul_p: _matmul,
    indexing.dynamic_slice: _dynamic_slice,
    indexing.update_slice: _update_slice,
    indexing.scatter: _scatter,
    ew.less: _less,
    ew.less_equal: _less,
}
