"""Special functions of statistics: the gamma and error functions and their kin, and entropies."""

# Where a function has several formulas, each gets a harmless argument outside its own range. Otherwise a NaN
# in the formula that is not chosen would reach the gradient.

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

from vktrace import lax
from vktrace import numpy as jnp
from vktrace.core.errors import UnsupportedError
from vktrace.core.tensor import Tensor
from vktrace.eager import fused
from vktrace.nn import _normalisation
from vktrace.nn._normalisation import logsumexp
from vktrace.numpy._options import count_of
from vktrace.numpy._promotion import ArrayLike, Axes, align, floating, like, widened
from vktrace.transforms.custom import custom_jvp

__all__ = [
    "beta", "betaln", "digamma", "entr", "erf", "erfc", "erfinv", "expit", "factorial", "gamma", "gammaln",
    "gammasgn", "kl_div", "log_ndtr", "log_softmax", "logit", "logsumexp", "multigammaln", "ndtr", "ndtri",
    "rel_entr", "softmax", "xlog1py", "xlogy",
]  # fmt: skip

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


def _elementwise(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Give the function float32 operands of one shape, and round its result to their promoted dtype."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def promoting(*args: Any, **kwargs: Any) -> Tensor:
        operands = align(function.__name__, *signature.bind(*args, **kwargs).args, to_float=True)
        return like(function(*map(widened, operands)), operands[0])

    return fused(*signature.parameters)(promoting)


@_elementwise
def erf(x: Tensor) -> Tensor:
    """The error function."""
    return lax.erf(x)


@_elementwise
def erfc(x: Tensor) -> Tensor:
    """`1 - erf(x)`, accurate for large `x`."""
    return lax.erfc(x)


@_elementwise
def erfinv(x: Tensor) -> Tensor:
    """The inverse of `erf`."""
    return lax.erf_inv(x)


@_elementwise
def ndtr(x: Tensor) -> Tensor:
    """The probability that a standard normal variable is below `x`."""
    return 0.5 * lax.erfc(-math.sqrt(0.5) * x)


@_elementwise
def log_ndtr(x: Tensor) -> Tensor:
    """`log(ndtr(x))`, with no underflow in either tail."""
    is_far, is_right = x < -8, x > 0
    tail = ndtr(jnp.where(is_far, 0, jnp.where(is_right, -x, x)))
    near = jnp.where(is_right, jnp.log1p(-tail), jnp.log(jnp.where(is_right, 1, tail)))
    far = jnp.where(is_far, x, -8)
    step = (1 / far) ** 2
    series = -step * (1 - 3 * step * (1 - 5 * step * (1 - 7 * step)))
    return jnp.where(is_far, -0.5 * far * far - jnp.log(-far) - _LOG_ROOT_TWO_PI + jnp.log1p(series), near)


@custom_jvp
def _normal_quantile(p: Tensor) -> Tensor:
    # `2 * p - 1` loses a small p, so the tails solve log_ndtr(x) = log(p) by Newton's method instead.
    tail = jnp.minimum(p, 1 - p)
    target = jnp.log(tail)
    x = -jnp.sqrt(-2 * target - jnp.log(-4 * math.pi * target))
    for _ in range(3):
        reached = log_ndtr(x)
        x -= (reached - target) * jnp.exp(reached + 0.5 * x * x + _LOG_ROOT_TWO_PI)
    x = jnp.where(tail == 0, -math.inf, x)
    return jnp.where(tail < 0.05, jnp.where(p < 0.5, x, -x), math.sqrt(2) * lax.erf_inv(2 * p - 1))


_normal_quantile.defjvps(lambda tangent, x, p: tangent * jnp.exp(0.5 * x * x + _LOG_ROOT_TWO_PI))


@_elementwise
def ndtri(p: Tensor) -> Tensor:
    """The inverse of `ndtr`."""
    return _normal_quantile(p)


@_elementwise
def expit(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return lax.logistic(x)


@_elementwise
def logit(x: Tensor) -> Tensor:
    """The inverse of `expit`."""
    return jnp.log(x / (1 - x))


@_elementwise
def gammaln(x: Tensor) -> Tensor:
    """The logarithm of the gamma function's magnitude.

    >>> float(vktrace.scipy.special.gammaln(2))
    0.0
    """
    return lax.lgamma(x)


@_elementwise
def digamma(x: Tensor) -> Tensor:
    """The derivative of `gammaln`."""
    return lax.digamma(x)


@_elementwise
def gammasgn(x: Tensor) -> Tensor:
    """The sign of the gamma function, and NaN at the negative integers."""
    whole = jnp.floor(x)
    sign = jnp.where(jnp.signbit(x) & ((x == 0) | (whole % 2 == 1)), -1.0, 1.0)
    return jnp.where(jnp.isnan(x) | ((x < 0) & (x == whole)), math.nan, sign)


@_elementwise
def gamma(x: Tensor) -> Tensor:
    """The gamma function, by way of its logarithm, so whole results are not exact."""
    return gammasgn(x) * jnp.exp(lax.lgamma(x))


@fused("n")
def factorial(n: ArrayLike, exact: bool = False) -> Tensor:
    """`gamma(n + 1)`, and 0 for a negative `n`."""
    if exact:
        raise UnsupportedError("factorial has no exact form.", "use `math.factorial` on Python integers.")
    n = floating(n)
    return jnp.where(n < 0, 0, gamma(jnp.where(n < 0, 0, n) + 1))


def _stirling_remainder(x: Tensor) -> Tensor:
    step = 1 / (x * x)
    return (1 / 12 - step * (1 / 360 - step / 1260)) / x


@_elementwise
def betaln(a: Tensor, b: Tensor) -> Tensor:
    """The logarithm of the beta function's magnitude."""
    small, large = jnp.where(a < b, a, b), jnp.where(a < b, b, a)
    # For a large argument two of the three log-gammas nearly cancel, so Stirling's series is subtracted
    # term by term.
    is_far = (large >= 8) & (small > 0)
    x, y = jnp.where(is_far, small, 1), jnp.where(is_far, large, 8)
    far = x - (y - 0.5) * jnp.log1p(x / y) - x * jnp.log(x + y)
    far += _stirling_remainder(y) - _stirling_remainder(x + y)
    return lax.lgamma(small) + jnp.where(is_far, far, lax.lgamma(large) - lax.lgamma(a + b))


@_elementwise
def beta(a: Tensor, b: Tensor) -> Tensor:
    """`gamma(a) * gamma(b) / gamma(a + b)`."""
    return gammasgn(a) * gammasgn(b) * gammasgn(a + b) * jnp.exp(betaln(a, b))


@fused("a")
def multigammaln(a: ArrayLike, d: int) -> Tensor:
    """The logarithm of the gamma function of dimension `d`."""
    a, d = floating(a), count_of("multigammaln", "d", d)
    terms = lax.lgamma(widened(a)[..., None] - jnp.arange(d) / 2)
    return like(terms.sum(-1) + d * (d - 1) / 4 * math.log(math.pi), a)


@_elementwise
def xlogy(x: Tensor, y: Tensor) -> Tensor:
    """`x * log(y)`, and 0 where `x` is 0."""
    return x * jnp.log(jnp.where((x != 0) | jnp.isfinite(jnp.log(y)), y, 1))


@_elementwise
def xlog1py(x: Tensor, y: Tensor) -> Tensor:
    """`x * log1p(y)`, and 0 where `x` is 0."""
    return x * jnp.log1p(jnp.where((x != 0) | jnp.isfinite(jnp.log1p(y)), y, 0))


@_elementwise
def entr(x: Tensor) -> Tensor:
    """`-x * log(x)`: 0 at 0, and minus infinity below."""
    return jnp.where(x < 0, -math.inf, -xlogy(x, abs(x)))


@_elementwise
def rel_entr(p: Tensor, q: Tensor) -> Tensor:
    """`p * log(p / q)`: 0 where `p` is 0 and `q` is not negative, and infinite outside that domain."""
    is_outside = (p <= 0) | (q <= 0)
    inside = p * (jnp.log(jnp.where(is_outside, 1, p)) - jnp.log(jnp.where(is_outside, 1, q)))
    return jnp.where(is_outside, jnp.where((p == 0) & (q >= 0), 0, math.inf), inside)


@_elementwise
def kl_div(p: Tensor, q: Tensor) -> Tensor:
    """`rel_entr(p, q) - p + q`."""
    return rel_entr(p, q) - p + q


def softmax(x: ArrayLike, /, *, axis: Axes = None) -> Tensor:
    """`nn.softmax`, by default over all axes."""
    return _normalisation.softmax(x, axis)


def log_softmax(x: ArrayLike, /, *, axis: Axes = None) -> Tensor:
    """`nn.log_softmax`, by default over all axes."""
    return _normalisation.log_softmax(x, axis)
