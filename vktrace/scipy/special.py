"""Special functions of statistics: the gamma and error functions and their kin, and entropies."""

# Where a function has several formulas, each gets a harmless argument outside its own range. Otherwise a NaN
# in the formula that is not chosen would reach the gradient.

import math
from collections.abc import Callable

from vktrace import lax
from vktrace import numpy as jnp
from vktrace.calls.eager import fused
from vktrace.core.dtypes import FLOAT64
from vktrace.core.errors import UnsupportedError
from vktrace.core.tensor import Tensor
from vktrace.nn import _normalisation
from vktrace.nn._normalisation import logsumexp
from vktrace.ops.checks import check_real
from vktrace.ops.options import count_of
from vktrace.ops.promotion import ArrayLike, Axes, floating, like, widened
from vktrace.scipy._precision import at_least_float32
from vktrace.transforms.custom import custom_jvp

__all__ = [
    "beta", "betaln", "digamma", "entr", "erf", "erfc", "erfinv", "expit", "factorial", "gamma", "gammaln",
    "gammasgn", "kl_div", "log_ndtr", "log_softmax", "logit", "logsumexp", "multigammaln", "ndtr", "ndtri",
    "rel_entr", "softmax", "xlog1py", "xlogy",
]  # fmt: skip

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
# Each Bernoulli number B(2k) over 2k (2k - 1).
_STIRLING_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156, -3617 / 122400)


@at_least_float32
def erf(x: Tensor) -> Tensor:
    """The error function."""
    return lax.erf(x)


@at_least_float32
def erfc(x: Tensor) -> Tensor:
    """`1 - erf(x)`, accurate for large `x`."""
    return lax.erfc(x)


@at_least_float32
def erfinv(x: Tensor) -> Tensor:
    """The inverse of `erf`."""
    return lax.erf_inv(x)


@at_least_float32
def ndtr(x: Tensor) -> Tensor:
    """The probability that a standard normal variable is below `x`."""
    return 0.5 * lax.erfc(-math.sqrt(0.5) * x)


@at_least_float32
def log_ndtr(x: Tensor) -> Tensor:
    """`log(ndtr(x))`, with no underflow in either tail."""
    border, last = (-20, 21) if x.dtype == FLOAT64 else (-8, 7)
    is_far, is_right = x < border, x > 0
    tail = ndtr(jnp.where(is_far, 0, jnp.where(is_right, -x, x)))
    near = jnp.where(is_right, jnp.log1p(-tail), jnp.log(jnp.where(is_right, 1, tail)))
    far = jnp.where(is_far, x, border)
    step = (1 / far) ** 2
    series = 1 - last * step
    for odd in range(last - 2, 1, -2):
        series = 1 - odd * step * series
    series = -step * series
    return jnp.where(is_far, -0.5 * far * far - jnp.log(-far) - _LOG_ROOT_TWO_PI + jnp.log1p(series), near)


@custom_jvp
def _normal_quantile(p: Tensor) -> Tensor:
    # `2 * p - 1` loses a small p, so the tails solve log_ndtr(x) = log(p) by Newton's method instead.
    tail = jnp.minimum(p, 1 - p)
    target = jnp.log(tail)
    x = -jnp.sqrt(-2 * target - jnp.log(-4 * math.pi * target))
    for _ in range(5 if p.dtype == FLOAT64 else 3):
        reached = log_ndtr(x)
        x -= (reached - target) * jnp.exp(reached + 0.5 * x * x + _LOG_ROOT_TWO_PI)
    x = jnp.where(tail == 0, -math.inf, x)
    return jnp.where(tail < 0.05, jnp.where(p < 0.5, x, -x), math.sqrt(2) * lax.erf_inv(2 * p - 1))


_normal_quantile.defjvps(lambda tangent, x, p: tangent * jnp.exp(0.5 * x * x + _LOG_ROOT_TWO_PI))


@at_least_float32
def ndtri(p: Tensor) -> Tensor:
    """The inverse of `ndtr`."""
    return _normal_quantile(p)


@at_least_float32
def expit(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return lax.logistic(x)


@custom_jvp
def _log_odds(x: Tensor) -> Tensor:
    return jnp.log(x / (1 - x))


_log_odds.defjvps(lambda tangent, _, x: tangent / (x * (1 - x)))


@at_least_float32
def logit(x: Tensor) -> Tensor:
    """The inverse of `expit`."""
    return _log_odds(x)


@at_least_float32
def gammaln(x: Tensor) -> Tensor:
    """The logarithm of the gamma function's magnitude.

    >>> float(vktrace.scipy.special.gammaln(2))
    0.0
    """
    return lax.lgamma(x)


@at_least_float32
def digamma(x: Tensor) -> Tensor:
    """The derivative of `gammaln`."""
    return lax.digamma(x)


@at_least_float32
def gammasgn(x: Tensor) -> Tensor:
    """The sign of the gamma function, and NaN at the negative integers."""
    whole = jnp.floor(x)
    sign = jnp.where(jnp.signbit(x) & ((x == 0) | (whole % 2 == 1)), -1.0, 1.0)
    return jnp.where(jnp.isnan(x) | ((x < 0) & (x == whole)), math.nan, sign)


def _complex_gamma(z: Tensor) -> Tensor:
    """Reflect to the right, step up to where Stirling's series holds, and sum it."""
    is_left = z.real < 0.5
    right = jnp.where(is_left, 1 - z, z)
    far = right + 8
    log = (far - 0.5) * jnp.log(far) - far + _LOG_ROOT_TWO_PI + _stirling_remainder(far)
    log -= sum(jnp.log(right + step) for step in range(8))
    # The reflection's sine, as exponentials that shrink away from the real axis and so cannot overflow.
    turn = jnp.where(z.imag < 0, -1j * math.pi, 1j * math.pi)
    whole = jnp.round(z.real)
    angle = turn * jnp.where(is_left, z - whole, 0.5)
    sign = jnp.where(whole % 2 == 0, 1, -1)
    reflected = 2 * sign * turn * jnp.exp(angle - jnp.where(is_left, log, 0)) / jnp.expm1(2 * angle)
    return jnp.where(is_left, reflected, jnp.exp(jnp.where(is_left, 0, log)))


@at_least_float32
def gamma(x: Tensor) -> Tensor:
    """The gamma function, by way of its logarithm, so whole results are not exact."""
    return _complex_gamma(x) if jnp.iscomplexobj(x) else gammasgn(x) * jnp.exp(lax.lgamma(x))


@fused("n")
def factorial(n: ArrayLike, exact: bool = False) -> Tensor:
    """`gamma(n + 1)`, and 0 for a negative `n`."""
    if exact:
        raise UnsupportedError("factorial has no exact form.", "use `math.factorial` on Python integers.")
    n = floating(n)
    check_real("factorial", n.type)
    return like(jnp.where(n < 0, 0, gamma(jnp.where(n < 0, 0, widened(n)) + 1)), n)


def _stirling_remainder(x: Tensor) -> Tensor:
    step = 1 / (x * x)
    if x.real.dtype != FLOAT64:
        return (1 / 12 - step * (1 / 360 - step / 1260)) / x
    series = jnp.zeros_like(x)
    for coefficient in reversed(_STIRLING_SERIES):
        series = coefficient + step * series
    return series / x


@at_least_float32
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


@at_least_float32
def beta(a: Tensor, b: Tensor) -> Tensor:
    """`gamma(a) * gamma(b) / gamma(a + b)`."""
    return gammasgn(a) * gammasgn(b) * gammasgn(a + b) * jnp.exp(betaln(a, b))


@fused("a")
def multigammaln(a: ArrayLike, d: int) -> Tensor:
    """The logarithm of the gamma function of dimension `d`."""
    a, d = floating(a), count_of("multigammaln", "d", d)
    terms = lax.lgamma(widened(a)[..., None] - jnp.arange(d) / 2)
    return like(terms.sum(-1) + d * (d - 1) / 4 * math.log(math.pi), a)


@custom_jvp
def _zero_with_slope(x: Tensor, slope: Tensor) -> Tensor:
    return jnp.zeros_like(x)


_zero_with_slope.defjvps(lambda tangent, _, x, slope: tangent * slope, None)


def _weighted_log(x: Tensor, y: Tensor, log: Callable[[Tensor], Tensor], root: float) -> Tensor:
    """`x * log(y)`, where 0 times a logarithm that is not finite is 0. `log(root)` is 0."""
    plain = log(lax.stop_gradient(y))
    is_edge = (x == 0) & ~jnp.isfinite(plain) & ~jnp.isnan(y)
    # At the edge the result does not depend on y, but its slope in x is still the logarithm.
    edge = _zero_with_slope(x, jnp.where(is_edge, plain, 0))
    return jnp.where(is_edge, edge, x * log(jnp.where(is_edge, root, y)))


@at_least_float32
def xlogy(x: Tensor, y: Tensor) -> Tensor:
    """`x * log(y)`, and 0 where `x` is 0 and `y` is not NaN."""
    return _weighted_log(x, y, jnp.log, 1)


@at_least_float32
def xlog1py(x: Tensor, y: Tensor) -> Tensor:
    """`x * log1p(y)`, and 0 where `x` is 0 and `y` is not NaN."""
    return _weighted_log(x, y, jnp.log1p, 0)


@custom_jvp
def _entropy(x: Tensor) -> Tensor:
    return jnp.where(x == 0, 0, -x * jnp.log(x))


_entropy.defjvps(lambda tangent, _, x: tangent * (-1 - jnp.log(x)))


@at_least_float32
def entr(x: Tensor) -> Tensor:
    """`-x * log(x)`: 0 at 0, where its slope is infinite, and minus infinity below."""
    check_real("entr", x.type)
    return jnp.where(x < 0, -math.inf, _entropy(jnp.where(x < 0, 1, x)))


@at_least_float32
def rel_entr(p: Tensor, q: Tensor) -> Tensor:
    """`p * log(p / q)`: 0 where `p` is 0 and `q` is not negative, and infinite outside that domain."""
    check_real("rel_entr", p.type)
    is_outside = ((p <= 0) | (q <= 0)) & ~(jnp.isnan(p) | jnp.isnan(q))
    x, y = jnp.where(is_outside, 1, p), jnp.where(is_outside, 1, q)
    # The logarithms of close numbers cancel, and the quotient of distant ones may overflow.
    is_close = abs(x - y) < y / 2
    close = jnp.log1p(jnp.where(is_close, x - y, 0) / jnp.where(is_close, y, 1))
    inside = x * jnp.where(is_close, close, jnp.log(x) - jnp.log(y))
    return jnp.where(is_outside, jnp.where((p == 0) & (q >= 0), 0, math.inf), inside)


@at_least_float32
def kl_div(p: Tensor, q: Tensor) -> Tensor:
    """`rel_entr(p, q) - p + q`."""
    return rel_entr(p, q) - p + q


def softmax(x: ArrayLike, /, *, axis: Axes = None) -> Tensor:
    """`nn.softmax`, by default over all axes."""
    return _normalisation.softmax(x, axis)


def log_softmax(x: ArrayLike, /, *, axis: Axes = None) -> Tensor:
    """`nn.log_softmax`, by default over all axes."""
    return _normalisation.log_softmax(x, axis)
