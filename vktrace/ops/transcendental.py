"""Elementwise functions of real analysis. Their GLSL is in kernels/maths."""

import math
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from vktrace.core.dtypes import FLOAT64, FLOATS, INEXACT, NUMBERS
from vktrace.core.primitive import Primitive, Rule
from vktrace.core.tensor import Tensor
from vktrace.ops.elementwise import Elementwise, elementwise, round_even, select
from vktrace.ops.views import full, zeros

_ONLY_REAL = ("cbrt", "erf", "erfc", "erf_inv", "lgamma")
# Each Bernoulli number B(2k) over 2k.
_DIGAMMA_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)


def _function(name: str, numpy: Callable[..., Any], *jvp: Rule, cost: int = 8) -> Elementwise:
    operands = ", ".join(["{x}", "{y}"][: len(jvp)])
    dtypes = FLOATS if name in _ONLY_REAL else INEXACT
    return elementwise(name, dtypes=dtypes, numpy=numpy, glsl=f"np_{name}({operands})", jvp=jvp, cost=cost)


def _each(function: Callable[[float], float]) -> Callable[..., Any]:
    """For what Python's standard library has and NumPy lacks."""
    return np.vectorize(function, otypes=[np.float64])


def _erf_inv(x: float) -> float:
    if not abs(x) < 1:
        return x * math.inf if abs(x) == 1 else math.nan
    if abs(x) < 1e-5:  # Adding 1, below, would lose such an argument.
        return x * math.sqrt(math.pi) / 2 * (1 + math.pi / 12 * x * x)
    return math.copysign(statistics.NormalDist().inv_cdf((1 - abs(x)) / 2) / math.sqrt(2), x)


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


def _logistic(x: np.ndarray) -> np.ndarray:
    x = x.astype(np.result_type(x, np.float64))
    decay = np.exp(np.where(x.real < 0, x, -x))
    return np.where(x.real < 0, decay, 1) / (1 + decay)


def _arctan2(y: np.ndarray, x: np.ndarray) -> np.ndarray:
    return -1j * np.log((x + 1j * y) / np.sqrt(x * x + y * y)) if x.dtype.kind == "c" else np.arctan2(y, x)


def _arccosh_slope(x: Tensor) -> Tensor:
    # Left of the imaginary axis, the root of the product has the other sign.
    return rsqrt((x - 1) * (x + 1)) if x.dtype in FLOATS else rsqrt(x - 1) * rsqrt(x + 1)


_ERF_SLOPE = 2 / math.sqrt(math.pi)

exp = _function("exp", np.exp, lambda tangent, out, x: tangent * out)
exp2 = _function("exp2", np.exp2, lambda tangent, out, x: tangent * (out * math.log(2)))
expm1 = _function("expm1", np.expm1, lambda tangent, out, x: tangent * (out + 1))
log = _function("log", np.log, lambda tangent, out, x: tangent / x)
log2 = _function("log2", np.log2, lambda tangent, out, x: tangent / (x * math.log(2)))
log10 = _function("log10", np.log10, lambda tangent, out, x: tangent / (x * math.log(10)))
log1p = _function("log1p", np.log1p, lambda tangent, out, x: tangent / (x + 1))
sqrt = _function("sqrt", np.sqrt, lambda tangent, out, x: tangent * (0.5 / out))
rsqrt = _function("rsqrt", lambda x: 1 / np.sqrt(x), lambda tangent, out, x: tangent * (-0.5 * (out / x)))
cbrt = _function("cbrt", np.cbrt, lambda tangent, out, x: tangent / (3 * (out * out)))
logistic = _function(
    "logistic",
    _logistic,
    lambda tangent, out, x: tangent * (out * (1 - out)),
)

# These reduce their angle first.
sin = _function("sin", np.sin, lambda tangent, out, x: tangent * cos(x), cost=16)
cos: Elementwise = _function("cos", np.cos, lambda tangent, out, x: -tangent * sin(x), cost=16)
tan = _function("tan", np.tan, lambda tangent, out, x: tangent * (1 + out * out), cost=16)
arcsin = _function("arcsin", np.arcsin, lambda tangent, out, x: tangent * rsqrt((1 - x) * (1 + x)))
arccos = _function("arccos", np.arccos, lambda tangent, out, x: -tangent * rsqrt((1 - x) * (1 + x)))
arctan = _function("arctan", np.arctan, lambda tangent, out, x: tangent / (1 + x * x))
arctan2 = _function(
    "arctan2",
    _arctan2,
    lambda tangent, out, y, x: tangent * (x / (x * x + y * y)),
    lambda tangent, out, y, x: -tangent * (y / (x * x + y * y)),
)

sinh = _function("sinh", np.sinh, lambda tangent, out, x: tangent * cosh(x))
cosh: Elementwise = _function("cosh", np.cosh, lambda tangent, out, x: tangent * sinh(x))
tanh = _function("tanh", np.tanh, lambda tangent, out, x: tangent * ((1 - out) * (1 + out)))
arcsinh = _function("arcsinh", np.arcsinh, lambda tangent, out, x: tangent * rsqrt(x * x + 1))
arccosh = _function("arccosh", np.arccosh, lambda tangent, out, x: tangent * _arccosh_slope(x))
arctanh = _function("arctanh", np.arctanh, lambda tangent, out, x: tangent / ((1 - x) * (1 + x)))

erf = _function("erf", _each(math.erf), lambda tangent, out, x: tangent * (_ERF_SLOPE * exp(-(x * x))))
erfc = _function("erfc", _each(math.erfc), lambda tangent, out, x: tangent * (-_ERF_SLOPE * exp(-(x * x))))
erf_inv = _function(
    "erf_inv", _each(_erf_inv), lambda tangent, out, x: tangent * (exp(out * out) / _ERF_SLOPE)
)


def digamma(x: Tensor) -> Tensor:
    """The slope of lgamma: reflect to the right, step up to where the asymptotic series holds, and sum it."""
    is_left = x < 0.5
    right = select(is_left, 1 - x, x)
    steps, terms = (12, 7) if x.dtype == FLOAT64 else (6, 3)
    far = right + steps
    inverse_square, series = 1 / (far * far), zeros(x.type)
    for coefficient in reversed(_DIGAMMA_SERIES[:terms]):
        series = inverse_square * (coefficient + series)
    value = log(far) - 0.5 / far - series - sum(1 / (right + step) for step in range(steps))
    # The cotangent has the period 1, and taking that out first keeps its poles on the integers.
    angle = math.pi * select(is_left, x - round_even(x), full(x.type, 0.25))
    left = select(angle == 0, full(x.type, math.nan), value - math.pi * cos(angle) / sin(angle))
    return select(is_left, left, value)


lgamma = _function("lgamma", _each(_lgamma), lambda tangent, out, x: tangent * digamma(x))


def _power_numpy(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if x.dtype.kind in "fc":
        return np.power(x, y)
    # NumPy refuses negative integer exponents. Rounding towards zero leaves only the bases 1 and -1.
    return np.where(y < 0, np.where(np.abs(x) == 1, np.power(x, y & 1), 0), np.power(x, np.maximum(y, 0)))


def _power_base_jvp(tangent: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Tensor:
    # x ** 0 is flat even at x = 0, where the formula would give 0 * inf.
    return tangent * (y * power(x, select((y == 0) & (x == 0), zeros(y.type), y - 1)))


power: Elementwise = elementwise(
    "power",
    dtypes=NUMBERS,
    numpy=_power_numpy,
    glsl="np_power({x}, {y})",
    jvp=(
        _power_base_jvp,
        lambda tangent, out, x, y: tangent * (out * log(select(x == 0, full(x.type, 1), x))),
    ),
    cost=24,
)


def repeated_product(x: Tensor, count: int) -> Tensor:
    """`x ** count` for a positive count, by squaring."""
    product = x
    for bit in f"{count:b}"[1:]:
        product = product * product * x if bit == "1" else product * product
    return product


# `x ** -count` of floats. The slope of the quotient would take `x ** (-2 * count)`, which overflows sooner.
inverse_power: Primitive = Primitive(
    "inverse_power",
    infer=lambda x, count: x,
    expand=lambda x, count: 1 / repeated_product(x, count),
    jvp=(lambda tangent, out, x, count: tangent * (-count * inverse_power(x, count=count + 1)),),
    batch=lambda x, count: inverse_power(x, count=count),
)
