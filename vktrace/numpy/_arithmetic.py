"""Elementwise arithmetic and rounding."""

import operator

import ml_dtypes
import numpy as np

from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.errors import DTypeError
from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor, type_of
from vktrace.numpy._logic import isnan, signbit, where
from vktrace.numpy._options import refuse_out
from vktrace.ops import complex, transcendental, views
from vktrace.ops import elementwise as ew
from vktrace.ops.checks import check_dtype, check_real
from vktrace.ops.promotion import ArrayLike, align, broadcast, cast, floating, like, numeric, widened

__all__ = [
    "abs", "absolute", "around", "ceil", "clip", "conj", "conjugate", "copysign", "divide", "divmod", "fabs",
    "float_power", "floor", "floor_divide", "fmax", "fmin", "fmod", "gcd", "heaviside", "imag", "lcm", "mod",
    "modf", "nan_to_num", "positive", "pow", "power", "real", "reciprocal", "remainder", "rint", "round",
    "sign", "square", "true_divide", "trunc",
]  # fmt: skip


@fused("x", "y")
def add(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """`x + y`."""
    x, y = align("add", x, y)
    return ew.bitwise_or(x, y) if x.dtype == dtypes.BOOL else ew.add(x, y)


@fused("x", "y")
def subtract(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """`x - y`."""
    return ew.subtract(*align("subtract", x, y))


@fused("x", "y")
def multiply(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """`x * y`."""
    x, y = align("multiply", x, y)
    return ew.bitwise_and(x, y) if x.dtype == dtypes.BOOL else ew.multiply(x, y)


@fused("x1", "x2")
def divide(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 / x2`, in floating point."""
    return ew.divide(*align("divide", x1, x2, to_float=True))


@fused("x1", "x2")
def fmod(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """The remainder with the sign of `x1`."""
    return ew.remainder(*broadcast("fmod", *numeric(x1, x2)))


def _wrong_side(rest: Tensor, divisor: Tensor) -> Tensor:
    """Where dividing towards zero differs from dividing towards minus infinity."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


@fused("x1", "x2")
def remainder(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 % x2`: the remainder with the sign of `x2`."""
    x, y = broadcast("remainder", *numeric(x1, x2))
    rest = ew.remainder(x, y)
    if x.dtype in dtypes.UNSIGNED:
        return rest
    if x.dtype in dtypes.FLOATS:
        # Even a zero takes the divisor's sign. The subtraction changes no value, and keeps the derivative.
        zero = like(where(y < 0, -0.0, 0.0), x) - (ew.stop_gradient(rest) - rest)
        rest = where(rest == 0, zero, rest)
    return where(_wrong_side(rest, y), rest + y, rest)


@fused("x1", "x2")
def floor_divide(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 // x2`. An integer divided by zero gives 0."""
    x, y = broadcast("floor_divide", *numeric(x1, x2))
    check_real("floor_divide", x.type)
    if x.dtype in dtypes.UNSIGNED:
        return ew.divide(x, y)
    if x.dtype in dtypes.SIGNED:
        return ew.divide(x, y) - _wrong_side(ew.remainder(x, y), y)
    dividend, divisor = widened(x), widened(y)
    # The rounded quotient may lie on the wrong side of an integer, but the remainder is exact.
    rest, rough = ew.remainder(dividend, divisor), dividend / divisor
    whole = ew.round_even((dividend - rest) / divisor) - _wrong_side(rest, divisor)
    return like(ew.stop_gradient(where(divisor == 0, rough, copysign(whole, rough))), x)


@fused("x1", "x2")
def divmod(x1: ArrayLike, x2: ArrayLike, /) -> tuple[Tensor, Tensor]:
    """`(x1 // x2, x1 % x2)`."""
    return floor_divide(x1, x2), remainder(x1, x2)


@fused("x")
def _repeated_product(x: ArrayLike, exponent: int, to_float: bool) -> Tensor:
    x = floating(x) if to_float else numeric(x)[0]
    if exponent < 0 and x.dtype in dtypes.INTEGERS:
        raise DTypeError(f"{x.type} cannot be raised to the negative power {exponent}.", "use a float base.")
    if exponent == 0:
        return views.full(x.type, 1)
    if exponent < -1:
        return transcendental.inverse_power(x, count=-exponent)
    return 1 / x if exponent < 0 else transcendental.repeated_product(x, exponent)


@fused("x", "y")
def _power(x: ArrayLike, y: ArrayLike) -> Tensor:
    return transcendental.power(*broadcast("power", *numeric(x, y)))


def power(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 ** x2`. A small Python integer as the exponent means repeated multiplication."""
    if isinstance(x2, int | np.integer):
        # The rounding errors of a long chain of float products would add up.
        if -64 <= x2 <= 64 or type_of(x1).dtype not in dtypes.FLOATS:
            return _repeated_product(x1, int(x2), False)
    elif type(x2) is float and x2 == 2:
        return _repeated_product(x1, 2, True)
    return _power(x1, x2)


@fused("x", "y")
def float_power(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """`x ** y`, in floating point."""
    return transcendental.power(*align("float_power", x, y, to_float=True))


@fused("x")
def square(x: ArrayLike, /) -> Tensor:
    """`x * x`."""
    return power(x, 2)


@fused("x")
def reciprocal(x: ArrayLike, /) -> Tensor:
    """`1 / x`."""
    return 1 / floating(x)


@fused("x")
def negative(x: ArrayLike, /) -> Tensor:
    """`-x`."""
    return ew.negative(x)


def positive(x: ArrayLike, /) -> Tensor:
    """`x` itself, as an array."""
    return as_tensor(x)


@fused("val")
def real(val: ArrayLike, /) -> Tensor:
    """The real part."""
    return complex.real(as_tensor(val))


@fused("x")
def conjugate(x: ArrayLike, /) -> Tensor:
    """The complex conjugate."""
    return complex.conj(as_tensor(x))


@fused("val")
def imag(val: ArrayLike, /) -> Tensor:
    """The imaginary part."""
    return complex.imag(as_tensor(val))


@fused("x")
def absolute(x: ArrayLike, /) -> Tensor:
    """The absolute value."""
    x = as_tensor(x)
    return x if x.dtype.kind in "bu" else complex.magnitude(x)


@fused("x")
def fabs(x: ArrayLike, /) -> Tensor:
    """The absolute value, in floating point."""
    return ew.absolute(floating(x))


@fused("x")
def sign(x: ArrayLike, /) -> Tensor:
    """-1, 0 or 1, or for a complex number `x / abs(x)`."""
    return ew.sign(x)


@fused("x1", "x2")
def copysign(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """The magnitude of `x1` with the sign of `x2`."""
    x, y = align("copysign", x1, x2, to_float=True)
    return where(signbit(y), -ew.absolute(x), ew.absolute(x))


@fused("x1", "x2")
def heaviside(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """0 where `x1` is negative, 1 where it is positive, and `x2` where it is zero."""
    x, at_zero = align("heaviside", x1, x2, to_float=True)
    check_real("heaviside", x.type)
    return where(x == 0, at_zero, where(x < 0, 0, ew.sign(x)))


@fused("x", "y")
def maximum(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """The larger of each pair, or NaN if either is."""
    return ew.maximum(*align("maximum", x, y))


@fused("x", "y")
def minimum(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """The smaller of each pair, or NaN if either is."""
    return ew.minimum(*align("minimum", x, y))


@fused("x1", "x2")
def fmax(x1: ArrayLike, x2: ArrayLike) -> Tensor:
    """The larger of each pair, ignoring a NaN."""
    x, y = align("fmax", x1, x2)
    return where((x > y) | isnan(y), x, y)


@fused("x1", "x2")
def fmin(x1: ArrayLike, x2: ArrayLike) -> Tensor:
    """The smaller of each pair, ignoring a NaN."""
    x, y = align("fmin", x1, x2)
    return where((x < y) | isnan(y), x, y)


@fused("arr", "min", "max")
def clip(arr: ArrayLike, /, min: ArrayLike = None, max: ArrayLike = None) -> Tensor:
    """`arr` limited to the range from `min` to `max`. Either may be None."""
    check_real("clip", *(type_of(x) for x in (arr, min, max) if x is not None))
    arr = as_tensor(arr) if min is None else maximum(arr, min)
    return arr if max is None else minimum(arr, max)


@fused("x")
def floor(x: ArrayLike, /) -> Tensor:
    """Round down. Integers keep their dtype."""
    check_real("floor", type_of(x))
    return ew.floor(x) if type_of(x).dtype in dtypes.FLOATS else as_tensor(x)


@fused("x")
def ceil(x: ArrayLike, /) -> Tensor:
    """Round up. Integers keep their dtype."""
    check_real("ceil", type_of(x))
    return ew.ceil(x) if type_of(x).dtype in dtypes.FLOATS else as_tensor(x)


@fused("x")
def trunc(x: ArrayLike) -> Tensor:
    """Round towards zero. Integers keep their dtype."""
    x = as_tensor(x)
    check_real("trunc", x.type)
    return where(x < 0, ew.ceil(x), ew.floor(x)) if x.dtype in dtypes.FLOATS else x


@fused("x")
def rint(x: ArrayLike, /) -> Tensor:
    """Round to the nearest whole float, with ties to even."""
    return complex.by_parts(ew.round_even, floating(x))


@fused("a")
def round(a: ArrayLike, decimals: int = 0, out: None = None) -> Tensor:
    """Round to this many decimal places, with ties to even."""
    refuse_out("round", out)
    a, decimals = as_tensor(a), operator.index(decimals)
    check_dtype("round", a.type, dtypes.NUMBERS)
    if complex.is_complex(a):
        return complex.by_parts(lambda part: round(part, decimals), a)
    if a.dtype in dtypes.INTEGERS:
        if decimals >= 0:
            return a
        unit = 10**-decimals
        if unit > np.iinfo(a.dtype).max:
            raise DTypeError(f"round cannot round {a.type} to multiples of {unit}, which it cannot hold.")
        whole, rest = divmod(a, unit)
        return (whole + ((rest > unit // 2) | ((rest == unit // 2) & (whole % 2 == 1)))) * unit
    if decimals < 0:
        return like(ew.round_even(widened(a) / 10.0**-decimals) * 10.0**-decimals, a)
    if decimals == 0:
        return ew.round_even(a)
    scaled = widened(a) * 10.0**decimals
    return where(ew.is_finite(scaled), like(ew.round_even(scaled) / 10.0**decimals, a), ew.stop_gradient(a))


@fused("x")
def modf(x: ArrayLike, /, out: None = None) -> tuple[Tensor, Tensor]:
    """The fractional and the whole part, both with the sign of `x`."""
    refuse_out("modf", out)
    x = floating(x)
    return where(ew.absolute(x) == np.inf, 0 * ew.sign(x), x - trunc(x)), trunc(x)


@fused("x", "nan", "posinf", "neginf")
def nan_to_num(
    x: ArrayLike, copy: bool = True, nan: ArrayLike = 0.0, posinf: ArrayLike = None, neginf: ArrayLike = None
) -> Tensor:
    """`x` with NaN and the infinities replaced, the latter by the largest finite values by default."""
    x = as_tensor(x)
    if complex.is_complex(x):
        return complex.by_parts(lambda part: nan_to_num(part, copy, nan, posinf, neginf), x)
    if x.dtype not in dtypes.FLOATS:
        return x
    largest = float(ml_dtypes.finfo(x.dtype).max)
    replacements = (
        (ew.is_nan(x), nan),
        (x == np.inf, largest if posinf is None else posinf),
        (x == -np.inf, -largest if neginf is None else neginf),
    )
    for found, value in replacements:
        x = where(found, cast(value, x.dtype, x.weak_type), x)
    return x


@fused("x1", "x2")
def gcd(x1: ArrayLike, x2: ArrayLike) -> Tensor:
    """The greatest common divisor."""
    x, y = align("gcd", x1, x2)
    check_dtype("gcd", x.type, dtypes.INTEGERS)
    # Euclid's algorithm is slowest on Fibonacci numbers, which take 1.45 steps for each bit.
    for _ in range(12 * x.itemsize):
        x, y = where(y == 0, x, y), ew.remainder(x, y)
    return absolute(x)


@fused("x1", "x2")
def lcm(x1: ArrayLike, x2: ArrayLike) -> Tensor:
    """The least common multiple."""
    x, y = align("lcm", x1, x2)
    return absolute(x * ew.divide(y, gcd(x, y)))


abs, around, mod, pow, true_divide = absolute, round, remainder, power, divide
conj = conjugate
