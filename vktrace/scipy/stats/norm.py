"""The normal distribution with mean `loc` and standard deviation `scale`."""

import math

from vktrace import numpy as jnp
from vktrace.core.tensor import Tensor
from vktrace.eager import fused
from vktrace.numpy._promotion import ArrayLike, promote
from vktrace.scipy import special

__all__ = ["cdf", "isf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]


def _standardized(x: ArrayLike, loc: ArrayLike, scale: ArrayLike) -> Tensor:
    x, loc, scale = promote(x, loc, scale, to_float=True)
    return (x - loc) / scale


@fused("x", "loc", "scale")
def logpdf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Tensor:
    """The logarithm of the density."""
    x, loc, scale = promote(x, loc, scale, to_float=True)
    return -0.5 * _standardized(x, loc, scale) ** 2 - (jnp.log(abs(scale)) + math.log(2 * math.pi) / 2)


@fused("x", "loc", "scale")
def pdf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Tensor:
    """The density."""
    return jnp.exp(logpdf(x, loc, scale))


@fused("x", "loc", "scale")
def cdf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Tensor:
    """The probability of a value below `x`."""
    return special.ndtr(_standardized(x, loc, scale))


@fused("x", "loc", "scale")
def logcdf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Tensor:
    """`log(cdf(x))`, with no underflow."""
    return special.log_ndtr(_standardized(x, loc, scale))


@fused("x", "loc", "scale")
def sf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Tensor:
    """The probability of a value above `x`."""
    return special.ndtr(-_standardized(x, loc, scale))


@fused("x", "loc", "scale")
def logsf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Tensor:
    """`log(sf(x))`, with no underflow."""
    return special.log_ndtr(-_standardized(x, loc, scale))


@fused("q", "loc", "scale")
def ppf(q: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Tensor:
    """The inverse of `cdf`."""
    return loc + special.ndtri(q) * scale


@fused("q", "loc", "scale")
def isf(q: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Tensor:
    """The inverse of `sf`."""
    return loc - special.ndtri(q) * scale
