"""Functions of how numbers are laid out in bits."""

import math
import operator

import numpy as np

from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor, type_of
from vktrace.numpy._logic import signbit, where
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.checks import check_dtype, check_real
from vktrace.ops.options import check_choice
from vktrace.ops.promotion import (
    ArrayLike,
    align,
    as_index,
    cast,
    floating,
    like,
    one_axis,
    truth,
    widened,
)

__all__ = ["frexp", "ldexp", "nextafter", "packbits", "spacing", "unpackbits"]


def _power_of_two(exponent: Tensor, dtype: np.dtype) -> Tensor:
    limits = np.finfo(dtype)
    field = ew.convert(exponent, np.dtype(f"int{limits.bits}")) + (limits.maxexp - 1)
    return ew.bitcast(field << limits.nmant, dtype=dtype)


@fused("x1", "x2")
def ldexp(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 * 2**x2` for integers `x2`, exactly."""
    check_real("ldexp", type_of(x1))
    check_dtype("ldexp", type_of(x2), dtypes.INTEGERS)
    x = floating(x1)
    reach = 2200 if x.dtype == dtypes.FLOAT64 else 300
    exponent = as_index("ldexp", x2).clip(-reach, reach)
    # In three steps, because the whole factor may overflow where the result does not.
    third, scaled = ew.divide(exponent, views.full(exponent.type, 3)), widened(x)
    for step in (third, third, exponent - 2 * third):
        scaled = scaled * _power_of_two(step, scaled.dtype)
    return cast(scaled, x.dtype)


@fused("x")
def frexp(x: ArrayLike, /) -> tuple[Tensor, Tensor]:
    """A mantissa of magnitude from 0.5 up to 1, and the exponent of 2 that it is multiplied by."""
    check_real("frexp", type_of(x))
    x = floating(x)
    limits = np.finfo(dtypes.widened(x.dtype))
    is_tiny = abs(widened(x)) < 2.0**-100
    normal = where(is_tiny, widened(x) * 2.0**limits.bits, widened(x))
    highest, bias = 2 * limits.maxexp - 1, limits.maxexp - 2
    field = cast(
        (ew.bitcast(normal, dtype=np.dtype(f"int{limits.bits}")) >> limits.nmant) & highest, dtypes.INT32
    )
    exponent = where((field == 0) | (field == highest), 0, field - where(is_tiny, bias + limits.bits, bias))
    return ldexp(x, -exponent), exponent


@fused("x", "y")
def nextafter(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """The float next to `x`, on the side of `y`."""
    x, y = map(ew.stop_gradient, align("nextafter", x, y, to_float=True))
    check_real("nextafter", x.type)
    integer = np.dtype(f"int{8 * x.itemsize}")
    limits = np.iinfo(integer)

    def ranked(value: Tensor) -> Tensor:
        """Consecutive floats as consecutive integers, which a device cannot flush to zero."""
        bits = ew.bitcast(value, dtype=integer)
        return where(bits < 0, -(bits & limits.max), bits)

    start, goal = ranked(x), ranked(y)
    rank = where(start < goal, start + 1, start - 1)
    bits = where((rank < 0) | (start < 0), -rank | limits.min, rank)
    moved = where(start == goal, y, ew.bitcast(bits, dtype=x.dtype))
    return like(where(ew.is_nan(x) | ew.is_nan(y), math.nan, moved), x)


@fused("x")
def spacing(x: ArrayLike, /) -> Tensor:
    """The distance from `x` to the next float away from zero."""
    x = ew.stop_gradient(floating(x))
    return nextafter(x, like(where(signbit(x), -math.inf, math.inf), x)) - x


def _bit_places(operation: str, bitorder: str) -> Tensor:
    check_choice(operation, "bitorder", bitorder, ("big", "little"))
    places = cast(views.iota([8]), dtypes.UINT8)
    return 7 - places if bitorder == "big" else places


def _axis_last(x: Tensor, axis: int | None) -> Tensor:
    return x.ravel() if axis is None else views.move_axis(x, one_axis(axis, x.ndim), -1)


def _lengthened(x: Tensor, extra: int) -> Tensor:
    return views.pad(x, [(0, 0, 0)] * (x.ndim - 1) + [(0, extra, 0)])


@fused("a")
def packbits(a: ArrayLike, axis: int | None = None, bitorder: str = "big") -> Tensor:
    """Pack each run of eight truth values into one uint8."""
    check_dtype("packbits", type_of(a), dtypes.BITS)
    bits = _axis_last(cast(truth(a), dtypes.UINT8), axis)
    bits = _lengthened(bits, -bits.shape[-1] % 8)
    runs = views.reshape(bits, (*bits.shape[:-1], bits.shape[-1] // 8, 8))
    return views.move_axis((runs << _bit_places("packbits", bitorder)).sum(-1, dtypes.UINT8), -1, axis or 0)


@fused("a")
def unpackbits(
    a: ArrayLike, axis: int | None = None, count: int | None = None, bitorder: str = "big"
) -> Tensor:
    """The bits of each uint8. `count` is how many to keep, or if negative to drop."""
    check_dtype("unpackbits", type_of(a), frozenset({dtypes.UINT8}))
    packed = _axis_last(as_tensor(a), axis)
    runs = (packed[..., None] >> _bit_places("unpackbits", bitorder)) & 1
    bits = views.reshape(runs, (*packed.shape[:-1], packed.shape[-1] * 8))
    if count is not None:
        bits = _lengthened(bits, operator.index(count) - (bits.shape[-1] if count >= 0 else 0))
    return views.move_axis(bits, -1, axis or 0)
