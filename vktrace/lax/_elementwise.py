"""Elementwise functions. Unlike `vktrace.numpy`'s, they promote nothing but Python scalars."""

import builtins
import enum
import operator
from collections.abc import Callable
from typing import Any

from vktrace.calls.eager import fused
from vktrace.core import dtypes, tree
from vktrace.core.errors import ArgumentError, DTypeError, ShapeError
from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor, type_of
from vktrace.core.tracer import Tracer
from vktrace.core.types import ArrayType
from vktrace.ops import complex as parts
from vktrace.ops import elementwise as ew
from vktrace.ops import transcendental, views
from vktrace.ops.checks import check_dtype, check_real, check_same_dtype
from vktrace.ops.promotion import ArrayLike, DTypeLike, broadcast, cast, promote
from vktrace.ops.reductions import reduce_or


def same_dtype(operation: str, *operands: ArrayLike) -> list[Tensor]:
    """The operands as tensors of one dtype, which all but the weakly typed ones must have already."""
    check_same_dtype(operation, [type for type in map(type_of, operands) if not type.weak_type])
    return promote(*operands)


def _public(function: Any, name: str, meaning: str, *parameters: str) -> Callable[..., Tensor]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Elementwise, {meaning}."
    return fused(*parameters)(function)


def _unary(name: str, operation: Callable[..., Tensor], meaning: str) -> Callable[..., Tensor]:
    return _public(lambda x: operation(as_tensor(x)), name, meaning, "x")


def _binary(name: str, operation: Callable[..., Tensor], meaning: str) -> Callable[..., Tensor]:
    return _public(lambda x, y: operation(*broadcast(name, *same_dtype(name, x, y))), name, meaning, "x", "y")


def _as_kind(x: Tensor, kind: str) -> Tensor:
    """The same bits as a signed ("i") or an unsigned ("u") integer."""
    return ew.bitcast(x, dtype=dtypes.canonical(f"{kind}{x.itemsize}"))


def _shift_right(kind: str) -> Callable[[Tensor, Tensor], Tensor]:
    def shift(x: Tensor, count: Tensor) -> Tensor:
        check_dtype("A shift", x.type, dtypes.INTEGERS)
        if x.dtype.kind == kind:
            return ew.shift_right(x, count)
        return ew.bitcast(ew.shift_right(_as_kind(x, kind), _as_kind(count, kind)), dtype=x.dtype)

    return shift


def _leading_zeros(x: Tensor) -> Tensor:
    check_dtype("clz", x.type, dtypes.INTEGERS)
    smeared, distance = _as_kind(x, "u"), 1
    while distance < 8 * x.itemsize:
        smeared, distance = smeared | (smeared >> distance), 2 * distance
    return ew.convert(ew.population_count(~smeared), x.dtype)


def _of_reals(name: str, operation: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def checked(*operands: Tensor) -> Tensor:
        check_real(name, operands[0].type)
        return operation(*operands)

    return checked


def _conjugate(x: Tensor) -> Tensor:
    return parts.conj(x) if parts.is_complex(x) else parts.from_parts(x, views.zeros(x.type))


complex = _binary("complex", parts.from_parts, "`x + 1j * y`, for float32 or float64")
real = _unary("real", parts.real_p, "the real part of a complex number")
imag = _unary("imag", parts.imag_p, "the imaginary part of a complex number")
conj = _unary("conj", _conjugate, "the conjugate, which is complex even if `x` is real")
abs = _unary("abs", parts.magnitude, "the magnitude")
neg = _unary("neg", ew.negative, "`-x`")
sign = _unary("sign", ew.sign, "-1, 0 or 1")
floor = _unary("floor", ew.floor, "rounding down")
ceil = _unary("ceil", ew.ceil, "rounding up")
square = _unary("square", lambda x: ew.multiply(x, x), "`x * x`")
reciprocal = _unary("reciprocal", lambda x: ew.divide(views.full(x.type, 1), x), "`1 / x`")
is_finite = _unary(
    "is_finite", _of_reals("is_finite", ew.is_finite), "whether `x` is neither infinite nor NaN"
)
bitwise_not = _unary("bitwise_not", ew.bitwise_not, "`~x`")
population_count = _unary("population_count", ew.population_count, "the number of set bits")
clz = _unary("clz", _leading_zeros, "the number of leading zero bits")
exp = _unary("exp", transcendental.exp, "`e ** x`")
exp2 = _unary("exp2", transcendental.exp2, "`2 ** x`")
expm1 = _unary("expm1", transcendental.expm1, "`exp(x) - 1`, accurate near 0")
log = _unary("log", transcendental.log, "the natural logarithm")
log1p = _unary("log1p", transcendental.log1p, "`log(1 + x)`, accurate near 0")
logistic = _unary("logistic", transcendental.logistic, "`1 / (1 + exp(-x))`")
sqrt = _unary("sqrt", transcendental.sqrt, "the square root")
rsqrt = _unary("rsqrt", transcendental.rsqrt, "`1 / sqrt(x)`")
cbrt = _unary("cbrt", transcendental.cbrt, "the cube root")
sin = _unary("sin", transcendental.sin, "the sine")
cos = _unary("cos", transcendental.cos, "the cosine")
tan = _unary("tan", transcendental.tan, "the tangent")
asin = _unary("asin", transcendental.arcsin, "the inverse sine")
acos = _unary("acos", transcendental.arccos, "the inverse cosine")
atan = _unary("atan", transcendental.arctan, "the inverse tangent")
sinh = _unary("sinh", transcendental.sinh, "the hyperbolic sine")
cosh = _unary("cosh", transcendental.cosh, "the hyperbolic cosine")
tanh = _unary("tanh", transcendental.tanh, "the hyperbolic tangent")
asinh = _unary("asinh", transcendental.arcsinh, "the inverse hyperbolic sine")
acosh = _unary("acosh", transcendental.arccosh, "the inverse hyperbolic cosine")
atanh = _unary("atanh", transcendental.arctanh, "the inverse hyperbolic tangent")
erf = _unary("erf", transcendental.erf, "the error function")
erfc = _unary("erfc", transcendental.erfc, "`1 - erf(x)`, accurate for large `x`")
erf_inv = _unary("erf_inv", transcendental.erf_inv, "the inverse of `erf`")
lgamma = _unary("lgamma", transcendental.lgamma, "the logarithm of the gamma function's magnitude")
digamma = _unary("digamma", transcendental.digamma, "the derivative of `lgamma`")

add = _binary("add", ew.add, "`x + y`")
sub = _binary("sub", ew.subtract, "`x - y`")
mul = _binary("mul", ew.multiply, "`x * y`")
div = _binary("div", ew.divide, "`x / y`, which for integers rounds towards zero")
rem = _binary("rem", ew.remainder, "the remainder of `div`, with the sign of `x`")
max = _binary("max", ew.maximum, "the larger operand")
min = _binary("min", ew.minimum, "the smaller operand")
atan2 = _binary("atan2", transcendental.arctan2, "the angle whose tangent is `x / y`")
eq = _binary("eq", ew.equal, "`x == y`")
ne = _binary("ne", ew.not_equal, "`x != y`")
lt = _binary("lt", _of_reals("lt", ew.less), "`x < y`")
le = _binary("le", _of_reals("le", ew.less_equal), "`x <= y`")
gt = _binary("gt", _of_reals("gt", lambda x, y: ew.less(y, x)), "`x > y`")
ge = _binary("ge", _of_reals("ge", lambda x, y: ew.less_equal(y, x)), "`x >= y`")
bitwise_and = _binary("bitwise_and", ew.bitwise_and, "`x & y`")
bitwise_or = _binary("bitwise_or", ew.bitwise_or, "`x | y`")
bitwise_xor = _binary("bitwise_xor", ew.bitwise_xor, "`x ^ y`")
shift_left = _binary("shift_left", ew.shift_left, "`x << y`")
shift_right_logical = _binary("shift_right_logical", _shift_right("u"), "a right shift that brings in zeros")
shift_right_arithmetic = _binary(
    "shift_right_arithmetic", _shift_right("i"), "a right shift that repeats the top bit"
)


@fused("x", "y")
def pow(x: ArrayLike, y: ArrayLike) -> Tensor:
    """Elementwise, `x ** y`. A floating-point base may have an integer exponent."""
    if type_of(y).dtype in dtypes.INTEGERS:
        y = cast(y, type_of(x).dtype, weak_type=True) if type_of(x).dtype in dtypes.INEXACT else y
    return transcendental.power(*broadcast("pow", *same_dtype("pow", x, y)))


@fused("x")
def integer_pow(x: ArrayLike, y: int) -> Tensor:
    """Elementwise, `x ** y` for a Python integer `y`, by repeated multiplication."""
    x, y = as_tensor(x), operator.index(y)
    if y < 0:
        check_dtype("A negative power", x.type, dtypes.INEXACT)
        return reciprocal(x) if y == -1 else transcendental.inverse_power(x, count=-y)
    if y < 2:
        return x if y else views.full(x.type, 1)
    even = square(integer_pow(x, y // 2))
    return ew.multiply(even, x) if y % 2 else even


class RoundingMethod(enum.IntEnum):
    """Where `round` takes a value that lies halfway between two integers."""

    AWAY_FROM_ZERO = 0
    TO_NEAREST_EVEN = 1


@fused("x")
def round(x: ArrayLike, rounding_method: RoundingMethod = RoundingMethod.AWAY_FROM_ZERO) -> Tensor:
    """Elementwise, the nearest integer."""
    x = ew.stop_gradient(as_tensor(x))
    even = ew.round_even(x)
    if RoundingMethod(rounding_method) is RoundingMethod.TO_NEAREST_EVEN:
        return even
    return ew.select(ew.absolute(x - even) == 0.5, x + 0.5 * ew.sign(x), even)


@fused("min", "x", "max")
def clamp(min: ArrayLike, x: ArrayLike, max: ArrayLike) -> Tensor:
    """Elementwise, `x` moved into the range from `min` to `max`. At either end its derivative is zero."""
    low, x, high = broadcast("clamp", *same_dtype("clamp", min, x, max))
    inside = ew.select((low < x) & (x < high), x, ew.stop_gradient(x))
    raised = ew.select(x < low, low, inside)
    value = ew.select(high < raised, high, raised)
    if x.dtype not in dtypes.FLOATS:
        return value
    return ew.select(ew.is_nan(low), low, ew.select(ew.is_nan(high), high, value))


@fused("pred", "on_true", "on_false")
def select(pred: ArrayLike, on_true: ArrayLike, on_false: ArrayLike) -> Tensor:
    """Elementwise, `on_true if pred else on_false`. `pred` is a scalar or has the others' shape."""
    check_dtype("select", type_of(pred), ew.BOOLS)
    return select_n(pred, on_false, on_true)


def select_n(which: ArrayLike, *cases: ArrayLike) -> Tensor:
    """Elementwise, `cases[which]`, with `which` clamped into range."""
    which = as_tensor(which)
    check_dtype("select_n", which.type, dtypes.BITS)
    if not cases or (which.dtype == dtypes.BOOL and len(cases) > 2):
        raise ArgumentError(f"select_n cannot choose among {len(cases)} cases with {which.type}.")
    result, *others = same_dtype("select", *cases)
    which = which if which.ndim else views.broadcast_to(which, result.shape)
    for number, case in enumerate(others):
        result = ew.select(which if which.dtype == dtypes.BOOL else which > number, case, result)
    return result


def convert_element_type(operand: ArrayLike, new_dtype: DTypeLike) -> Tensor:
    """`operand` in another dtype. Floats round towards zero, and saturate, when they become integers."""
    is_weak = isinstance(new_dtype, type) and new_dtype in (int, float, builtins.complex)
    return cast(operand, dtypes.canonical(new_dtype), is_weak)


@fused("operand")
def bitcast_convert_type(operand: ArrayLike, new_dtype: DTypeLike) -> Tensor:
    """The same bits as another dtype. A narrower one adds a last axis, and a wider one consumes it."""
    x, dtype = as_tensor(operand), dtypes.canonical(new_dtype)
    if x.dtype != dtype:
        check_real("bitcast_convert_type", x.type, x.type.with_dtype(dtype))
    if dtypes.BOOL in (x.dtype, dtype) and x.dtype != dtype:
        raise DTypeError(
            f"bitcast_convert_type cannot turn {x.type} into {dtype}: a boolean has no fixed layout."
        )
    if x.itemsize == dtype.itemsize:
        return ew.stop_gradient(x) if x.dtype == dtype else ew.bitcast(x, dtype=dtype)
    bits, new_bits = _as_kind(x, "u"), dtypes.canonical(f"u{dtype.itemsize}")
    if dtype.itemsize < x.itemsize:
        shifts = ew.convert(views.iota([x.itemsize // dtype.itemsize]) * (8 * dtype.itemsize), bits.dtype)
        return ew.bitcast(ew.convert(views.reshape(bits, (*x.shape, 1)) >> shifts, new_bits), dtype=dtype)
    count = dtype.itemsize // x.itemsize
    if x.shape[-1:] != (count,):
        wanted = ArrayType((*x.shape[:-1], count), x.dtype)
        raise ShapeError(f"bitcast_convert_type needs {wanted} to make {dtype}, but got {x.type}.")
    shifted = ew.convert(bits, new_bits) << ew.convert(views.iota([count]) * (8 * x.itemsize), new_bits)
    return ew.bitcast(reduce_or.over(shifted, [x.ndim - 1]), dtype=dtype)


def stop_gradient(x: Any) -> Any:
    """The pytree `x`, with every derivative through it set to zero.

    >>> vktrace.grad(lambda x: x * lax.stop_gradient(x))(3.0)
    Array(3., dtype=float32, weak_type=True)
    """
    leaves, structure = tree.flatten(x)
    return structure.unflatten(
        ew.stop_gradient(leaf) if isinstance(leaf, Tracer) else leaf for leaf in leaves
    )
