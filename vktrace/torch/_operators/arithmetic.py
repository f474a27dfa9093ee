"""Elementwise arithmetic, comparisons and logic. At kinks, derivatives are the ones that PyTorch takes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from vktrace import lax
from vktrace import numpy as jnp
from vktrace.core import dtypes
from vktrace.core.tensor import Tensor
from vktrace.ops.promotion import truth, widened_if_half
from vktrace.torch._operators.promotion import as_dtype, compared, working
from vktrace.torch._registry import operator


def elementwise(names: str, function: Callable[..., Any]) -> None:
    """Register a function whose operands all take the result's dtype."""
    operator(names)(lambda *operands, dtype: function(*working(dtype, *operands)))


def _comparison(name: str, function: Callable[..., Any]) -> None:
    operator(f"{name}.Tensor {name}.Scalar")(lambda x, y: function(*compared(x, y)))


def _logical(name: str, function: Callable[..., Any]) -> None:
    operator(name)(lambda *operands: function(*map(truth, operands)))


def _rounding(name: str, function: Callable[..., Any]) -> None:
    elementwise(name, lambda x: function(x) if x.dtype in dtypes.FLOATS else x)


_AS_IN_NUMPY = "acos acosh asin asinh atan atan2 atanh cos cosh exp exp2 expm1 log log10 log1p log2 sin sinh "
_AS_IN_NUMPY += "sqrt tan tanh reciprocal maximum minimum fmax fmin hypot logaddexp bitwise_not gcd lcm"
for _name in _AS_IN_NUMPY.split():
    elementwise(_name, getattr(jnp, _name))
for _name in ("erf", "erfc", "rsqrt", "lgamma", "digamma", "neg"):
    elementwise(_name, getattr(lax, _name))
for _name in ("bitwise_and", "bitwise_or", "bitwise_xor", "fmod", "remainder", "copysign"):
    elementwise(f"{_name}.Tensor {_name}.Scalar", getattr(jnp, _name))
for _name in ("ceil", "floor", "round", "trunc"):
    _rounding(_name, getattr(jnp, _name))
for _name in ("logical_and", "logical_or", "logical_xor", "logical_not"):
    _logical(_name, getattr(jnp, _name))
elementwise("erfinv", lax.erf_inv)
elementwise("remainder.Scalar_Tensor", jnp.remainder)
elementwise("mul.Tensor mul.Scalar", jnp.multiply)
elementwise("div.Tensor div.Scalar", jnp.divide)
elementwise("bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar", jnp.left_shift)
elementwise("__lshift__.Tensor __lshift__.Scalar", jnp.left_shift)
elementwise("bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar", jnp.right_shift)
elementwise("__rshift__.Tensor __rshift__.Scalar", jnp.right_shift)
_comparison("eq", jnp.equal)
_comparison("ne", jnp.not_equal)
_comparison("lt", jnp.less)
_comparison("le", jnp.less_equal)
_comparison("gt", jnp.greater)
_comparison("ge", jnp.greater_equal)
operator("isnan")(lambda x: jnp.isnan(x))
operator("isinf")(lambda x: jnp.isinf(x))
operator("signbit")(lambda x: jnp.signbit(x))


@operator("add.Tensor add.Scalar")
def add(x: Any, y: Any, factor: Any = 1, *, alpha: Any = 1, dtype: np.dtype) -> Tensor:
    """One overload takes its factor by position, and the other by name."""
    x, y, scale = working(dtype, x, y, factor * alpha)
    return x + (y if factor * alpha == 1 else y * scale)


@operator("sub.Tensor sub.Scalar")
def subtract(x: Any, y: Any, factor: Any = 1, *, alpha: Any = 1, dtype: np.dtype) -> Tensor:
    x, y, scale = working(dtype, x, y, factor * alpha)
    return x - (y if factor * alpha == 1 else y * scale)


@operator("div.Tensor_mode div.Scalar_mode")
def divide(x: Any, y: Any, *, rounding_mode: str | None, dtype: np.dtype) -> Tensor:
    x, y = jnp.broadcast_arrays(*working(dtype, x, y))
    if rounding_mode == "floor":
        return jnp.where(y == 0, x / y, x // y) if dtype in dtypes.FLOATS else x // y
    return jnp.trunc(x / y) if rounding_mode and dtype in dtypes.FLOATS else lax.div(x, y)


@operator("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar")
def power(x: Any, y: Any, *, dtype: np.dtype) -> Tensor:
    base, exponent = working(dtype, x, y)
    if isinstance(y, int | float) and abs(y) <= 64 and y == int(y) and (y >= 0 or dtype in dtypes.INEXACT):
        return lax.integer_pow(base, int(y))
    if isinstance(y, float) and abs(y) == 0.5:
        return jnp.sqrt(base) if y > 0 else lax.rsqrt(base)
    if dtype not in dtypes.SIGNED:
        return jnp.power(base, exponent)
    magnitude = jnp.power(base, abs(exponent))
    return jnp.where((exponent < 0) & (abs(base) != 1), 0, magnitude)


@operator("abs")
def absolute(x: Tensor) -> Tensor:
    x = widened_if_half(x)
    return jnp.where(x == 0, 0, abs(x)) if x.dtype in dtypes.FLOATS else abs(x)


@operator("sign")
def sign(x: Tensor) -> Tensor:
    """Unlike NumPy's, it is 0 for NaN."""
    return x if x.dtype == dtypes.BOOL else jnp.where(jnp.isnan(x), 0, jnp.sign(x))


@operator("round.decimals")
def round_to_decimals(x: Tensor, *, decimals: int) -> Tensor:
    return jnp.round(widened_if_half(x), decimals)


@operator("clamp clamp.Tensor")
def clamp(x: Tensor, low: Any, high: Any, *, dtype: np.dtype) -> Tensor:
    """An element that equals a bound keeps its whole derivative."""
    x = as_dtype(x, dtype)
    for bound, is_beyond in ((low, jnp.less), (high, jnp.greater)):
        if bound is not None:
            bound = as_dtype(bound, dtype)
            x = jnp.where(is_beyond(x, bound) | jnp.isnan(bound), bound, x)
    return x


@operator("where.self")
def where(condition: Tensor, x: Any, y: Any, *, dtype: np.dtype) -> Tensor:
    return jnp.where(condition, as_dtype(x, dtype), as_dtype(y, dtype))
