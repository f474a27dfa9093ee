"""The normal distribution with mean `loc` and standard deviation `scale`."""

import math

from vktrace import numpy as jnp
from vktrace.core.tensor import Tensor
from vktrace.ops.promotion import ArrayLike
from vktrace.scipy import special
from vktrace.scipy._precision import at_least_float32

__all__ = ["cdf", "isf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]


def _standardized(x: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
    return (x - loc) / scale


@at_least_float32
def logpdf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Tensor:
    """The logarithm of the density."""
    size = jnp.sqrt(scale * scale) if jnp.iscomplexobj(scale) else abs(scale)
    return -0.5 * _standardized(x, loc, scale) ** 2 - (jnp.log(size) + math.log(2 * math.pi) / 2)


@at_least_float32
def pdf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Tensor:
    """The density."""
    return jnp.exp(logpdf(x, loc, scale))


@at_least_float32
def cdf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Tensor:
    """The probability of a value below `x`."""
    return special.ndtr(_standardized(x, loc, scale))


@at_least_float32
def logcdf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Tensor:
    """`log(cdf(x))`, with no underflow."""
    return special.log_ndtr(_standardized(x, loc, scale))


@at_least_float32
def sf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Tensor:
    """The probability of a value above `x`."""
    return special.ndtr(-_standardized(x, loc, scale))


@at_least_float32
def logsf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Tensor:
    """`log(sf(x))`, with no underflow."""
    return special.log_ndtr(-_standardized(x, loc, scale))


@at_least_float32
def ppf(q: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Tensor:
    """The inverse of `cdf`."""
    return loc + special.ndtri(q) * scale


@at_least_float32
def isf(q: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Tensor:
    """The inverse of `sf`."""
    return loc - special.ndtri(q) * scale
