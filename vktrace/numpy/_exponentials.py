"""Elementwise exponentials, logarithms, roots and trigonometry."""

import math
from collections.abc import Callable

from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.primitive import Primitive
from vktrace.core.tensor import Tensor
from vktrace.numpy._logic import where
from vktrace.ops import complex, transcendental, views
from vktrace.ops import elementwise as ew
from vktrace.ops.checks import check_real
from vktrace.ops.promotion import ArrayLike, align, floating, like, strong, widened

__all__ = [
    "acos", "acosh", "angle", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh",
    "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cos", "cosh", "deg2rad", "degrees", "exp", "exp2",
    "expm1", "hypot", "i0", "log", "log1p", "log2", "log10", "rad2deg", "radians", "sin", "sinc", "sinh",
    "sqrt", "tan", "tanh",
]  # fmt: skip


def _unary(primitive: Primitive, summary: str, keeps_weak: bool = True) -> Callable[[ArrayLike], Tensor]:
    def function(x: ArrayLike, /) -> Tensor:
        return primitive(floating(x if keeps_weak else strong(x)))

    function.__name__, function.__qualname__, function.__doc__ = primitive.name, primitive.name, summary
    return fused("x")(function)


exp = _unary(transcendental.exp, "e to the power `x`.")
exp2 = _unary(transcendental.exp2, "2 to the power `x`.")
expm1 = _unary(transcendental.expm1, "`exp(x) - 1`, accurate near 0.")
log = _unary(transcendental.log, "The natural logarithm.")
log2 = _unary(transcendental.log2, "The logarithm to base 2.", keeps_weak=False)
log10 = _unary(transcendental.log10, "The logarithm to base 10.", keeps_weak=False)
log1p = _unary(transcendental.log1p, "`log(1 + x)`, accurate near 0.")
sqrt = _unary(transcendental.sqrt, "The square root.")
cbrt = _unary(transcendental.cbrt, "The cube root.")
sin = _unary(transcendental.sin, "The sine.")
cos = _unary(transcendental.cos, "The cosine.")
tan = _unary(transcendental.tan, "The tangent.")
sinh = _unary(transcendental.sinh, "The hyperbolic sine.")
cosh = _unary(transcendental.cosh, "The hyperbolic cosine.")
tanh = _unary(transcendental.tanh, "The hyperbolic tangent.")
arcsin = asin = _unary(transcendental.arcsin, "The inverse sine.")
arccos = acos = _unary(transcendental.arccos, "The inverse cosine.")
arctan = atan = _unary(transcendental.arctan, "The inverse tangent.")
arcsinh = asinh = _unary(transcendental.arcsinh, "The inverse hyperbolic sine.")
arccosh = acosh = _unary(transcendental.arccosh, "The inverse hyperbolic cosine.")
arctanh = atanh = _unary(transcendental.arctanh, "The inverse hyperbolic tangent.")


@fused("x1", "x2")
def arctan2(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """The angle of the point whose height is `x1` and whose horizontal position is `x2`."""
    return transcendental.arctan2(*align("arctan2", x1, x2, to_float=True))


@fused("x")
def deg2rad(x: ArrayLike, /) -> Tensor:
    """Degrees as radians."""
    return floating(x) * (math.pi / 180)


@fused("x")
def rad2deg(x: ArrayLike, /) -> Tensor:
    """Radians as degrees."""
    return floating(x) * (180 / math.pi)


@fused("z")
def angle(z: ArrayLike, deg: bool = False) -> Tensor:
    """The angle from the positive real axis, from minus to plus half a turn."""
    z = floating(z)
    radians = arctan2(complex.imag(z), complex.real(z))
    radians = radians if complex.is_complex(z) else ew.stop_gradient(radians)
    return rad2deg(radians) if deg else radians


def _ordered(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The smaller and the larger. Unlike with `minimum` and `maximum`, a tie keeps them apart."""
    return where(x < y, x, y), where(x < y, y, x)


@fused("x1", "x2")
def hypot(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`sqrt(x1**2 + x2**2)`, with no overflow on the way."""
    x, y = map(ew.absolute, align("hypot", x1, x2, to_float=True))
    small, large = _ordered(widened(x), widened(y))
    ratio = small / where(large == 0, 1, large)
    length = where((x == 0) & (y == 0), 0, large * sqrt(1 + ratio * ratio))
    return like(where((x == math.inf) | (y == math.inf), math.inf, length), x)


def _log_of_sum(x: Tensor, y: Tensor, correction: Callable[[Tensor], Tensor], turn: float) -> Tensor:
    small, large = _ordered(widened(x), widened(y))
    # Two equal infinities have no difference, and need no correction.
    gap = where((small == large) & ~ew.is_finite(large), 0, small - large)
    total = large + correction(gap)
    if complex.is_complex(total):  # Back onto the logarithm's principal branch.
        phase = complex.imag(total)
        total = complex.from_parts(complex.real(total), phase - turn * ew.round_even(phase / turn))
    return like(total, x)


@fused("x1", "x2")
def logaddexp(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`log(exp(x1) + exp(x2))`, with no overflow on the way."""
    x, y = align("logaddexp", x1, x2, to_float=True)
    return _log_of_sum(x, y, lambda gap: log1p(exp(gap)), math.tau)


@fused("x1", "x2")
def logaddexp2(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`log2(2**x1 + 2**x2)`, with no overflow on the way."""
    x, y = align("logaddexp2", x1, x2, to_float=True)
    return _log_of_sum(x, y, lambda gap: log1p(exp2(gap)) / math.log(2), math.tau / math.log(2))


@fused("x")
def sinc(x: ArrayLike, /) -> Tensor:
    """`sin(pi x) / (pi x)`, and 1 at 0."""
    x = floating(x)
    turned = math.pi * widened(x)
    # Near 0 the quotient's derivatives cancel, so the series takes over.
    is_near = abs(turned) < 0.25
    near, far = where(is_near, turned, 0), where(is_near, 1, turned)
    squared = near * near
    last, *others = (
        (210, 156, 110, 72, 42, 20, 6) if dtypes.real_of(x.dtype) == dtypes.FLOAT64 else (72, 42, 20, 6)
    )
    series = 1 - squared / last
    for divisor in others:
        series = 1 - squared / divisor * series
    return like(where(is_near, series, sin(far) / far), x)


@fused("x")
def i0(x: ArrayLike) -> Tensor:
    """The modified Bessel function of the first kind and order 0."""
    x = floating(x)
    check_real("i0", x.type)
    border, near_terms, far_terms = (25, 45, 20) if x.dtype == dtypes.FLOAT64 else (12, 20, 8)
    size = abs(widened(x))
    is_near = size < border
    quarter_square, far = where(is_near, size, 0) ** 2 / 4, where(is_near | (size == math.inf), border, size)
    series = asymptotic = views.full(size.type, 1)
    for k in range(near_terms, 0, -1):
        series = 1 + series * quarter_square * (1 / k**2)
    for k in range(far_terms, 0, -1):
        asymptotic = 1 + asymptotic * ((2 * k - 1) ** 2 / (8 * k)) / far
    root = exp(far / 2)  # In two halves, because exp(far) overflows before the result does.
    value = where(is_near, series, root * (asymptotic / sqrt(2 * math.pi * far)) * root)
    return like(where(size == math.inf, math.inf, value), x)


atan2, radians, degrees = arctan2, deg2rad, rad2deg
