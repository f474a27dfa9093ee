"""Polynomials as vectors of coefficients, the highest power first."""

import math
from typing import Any

from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.errors import ShapeError
from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor
from vktrace.numpy import linalg
from vktrace.numpy._creation import arange, eye, ones, vander, zeros
from vktrace.numpy._dtypes import finfo
from vktrace.numpy._editing import trim_zeros
from vktrace.numpy._joining import concatenate
from vktrace.numpy._logic import where
from vktrace.numpy._shapes import atleast_1d, broadcast_shapes, broadcast_to
from vktrace.numpy._signals import convolve
from vktrace.ops import views
from vktrace.ops.complex import adjoint
from vktrace.ops.indexing import gather
from vktrace.ops.linalg.matrices import product
from vktrace.ops.options import check_choice, check_rank, count_of
from vktrace.ops.promotion import ArrayLike, floating, promote

__all__ = [
    "poly", "polyadd", "polyder", "polydiv", "polyfit", "polyint", "polymul", "polysub", "polyval", "roots",
]  # fmt: skip


def _padded(p: Tensor, before: int, after: int = 0) -> Tensor:
    return views.pad(p, [(before, after, 0)] + [(0, 0, 0)] * (p.ndim - 1))


@fused("seq_of_zeros")
def poly(seq_of_zeros: ArrayLike) -> Tensor:
    """The polynomial with these roots, or a matrix's eigenvalues, and the leading coefficient 1."""
    found = atleast_1d(floating(seq_of_zeros))
    if found.ndim == 2:
        found = linalg.eigvals(found)
    check_rank("poly", found, 1, 1)
    p = ones(len(found) + 1, found.dtype) * (arange(len(found) + 1) == 0)
    for root in found:
        p = p - root * _padded(p, 1, -1)
    return p if found.size else p[0]


@fused("p", "x")
def polyval(p: ArrayLike, x: ArrayLike, *, unroll: int = 16) -> Tensor:
    """The polynomial's value at `x`, by Horner's rule. It is always fully unrolled."""
    check_rank("polyval", p, 1)
    p, x = promote(p, x)
    value = zeros(broadcast_shapes(p.shape[1:], x.shape), x.dtype)
    for coefficient in p:
        value = value * x + coefficient
    return value


@fused("a1", "a2")
def polyadd(a1: ArrayLike, a2: ArrayLike) -> Tensor:
    """The sum of two polynomials."""
    p, q = map(atleast_1d, promote(a1, a2))
    return _padded(p, max(len(q) - len(p), 0)) + _padded(q, max(len(p) - len(q), 0))


@fused("a1", "a2")
def polysub(a1: ArrayLike, a2: ArrayLike) -> Tensor:
    """The difference of two polynomials."""
    p, q = promote(a1, a2)
    return polyadd(p, -q)


def polymul(a1: ArrayLike, a2: ArrayLike, *, trim_leading_zeros: bool = False) -> Tensor:
    """The product of two polynomials. `trim_leading_zeros` cannot be jitted."""
    factors = [trim_zeros(p, "f") if trim_leading_zeros else as_tensor(p) for p in (a1, a2)]
    first, second = (p if p.size else _padded(p, 1) for p in factors)
    return convolve(first, second)


@fused("u", "v")
def _long_division(u: ArrayLike, v: ArrayLike) -> tuple[Tensor, Tensor]:
    rest, divisor = promote(u, v, to_float=True)
    if rest.ndim != 1 or divisor.ndim != 1 or not divisor.size:
        raise ShapeError(f"polydiv needs two vectors, but got {rest.type} and {divisor.type}.")
    steps, digits = len(rest) - len(divisor) + 1, []
    for step in range(steps):
        digits.append(rest[step : step + 1] / divisor[0])
        rest = where(
            arange(len(rest)) == step, 0, rest - digits[-1] * _padded(divisor, step, steps - 1 - step)
        )
    return concatenate(digits) if digits else zeros(1, rest.dtype), rest


def polydiv(u: ArrayLike, v: ArrayLike, *, trim_leading_zeros: bool = False) -> tuple[Tensor, Tensor]:
    """The quotient and the remainder of two polynomials. `trim_leading_zeros` cannot be jitted."""
    quotient, rest = _long_division(u, v)
    return quotient, trim_zeros(rest, "f") if trim_leading_zeros else rest


@fused("p")
def polyder(p: ArrayLike, m: int = 1) -> Tensor:
    """The `m`-th derivative of a polynomial."""
    check_rank("polyder", p, 1, 1)
    p = floating(p)
    for _ in range(count_of("polyder", "m", m)):
        p = p[:-1] * arange(len(p) - 1, 0, -1)
    return p


@fused("p", "k")
def polyint(p: ArrayLike, m: int = 1, k: Any = None) -> Tensor:
    """The `m`-th antiderivative of a polynomial, with the constants `k`."""
    check_rank("polyint", p, 1, 1)
    p, constants = promote(p, 0 if k is None else k, to_float=True)
    for constant in broadcast_to(constants, count_of("polyint", "m", m)):
        p = concatenate([p / arange(len(p), 0, -1), constant[None]])
    return p


@fused("x", "y", "w")
def polyfit(
    x: ArrayLike,
    y: ArrayLike,
    deg: int,
    rcond: float | None = None,
    full: bool = False,
    w: ArrayLike = None,
    cov: Any = False,
) -> Any:
    """The polynomial of degree `deg` that is nearest to the points, with each miss weighted by `w`.

    `full` adds the rest of `lstsq`'s results and `rcond`. `cov`, True or "unscaled", adds the covariance.
    """
    check_choice("polyfit", "cov", cov, (False, True, "unscaled"))
    x, y, weights = promote(x, y, 1 if w is None else w, to_float=True)
    if (
        x.ndim != 1
        or not x.size
        or y.ndim > 2
        or x.shape != y.shape[:1]
        or weights.shape not in (x.shape, ())
    ):
        raise ShapeError(
            f"polyfit needs a y and a weight for each x, but got {x.type}, {y.type} and {weights.type}."
        )
    count, per_row = count_of("polyfit", "deg", deg) + 1, (slice(None), None)[: y.ndim]
    weights = broadcast_to(weights, x.shape)
    powers = vander(x, count) * weights[:, None]
    # Columns of one length make the problem as well conditioned as it can be.
    lengths = linalg.vector_norm(powers, axis=0)
    powers, rcond = powers / lengths, len(x) * float(finfo(x.dtype).eps) if rcond is None else rcond
    found, misses, rank, values = linalg.lstsq(powers, y * weights[per_row], rcond)
    found = found / lengths[per_row]
    if full:
        return found, misses, rank, values, as_tensor(rcond)
    if not cov:
        return found
    if cov is True and len(x) <= count:
        raise ShapeError(f"A covariance needs more than {count} points, but polyfit got {len(x)}.")
    spread = linalg.inv(product(adjoint(powers), powers)) / lengths / lengths[:, None]
    spread = spread[..., None] * (misses / (len(x) - count) if cov is True else 1)
    return found, spread if y.ndim > 1 else spread[..., 0]


@fused("p")
def _roots(p: Tensor) -> Tensor:
    """Leading zeros move to the end, where each adds a root of 0. Those then make way for NaN."""
    count = len(p) - 1
    leading = where((p != 0).any(), (p != 0).argmax(), count).astype(dtypes.INT32)
    p = gather(_padded(p, 0, count), views.iota(p.shape) + leading)
    companion = where(
        views.iota((count, 1)) == 0, -p[1:] / where(p[0] == 0, 1, p[0]), eye(count, k=-1, dtype=p.dtype)
    )
    found = linalg.eigvals(companion)
    found = found[(found == 0).argsort()]
    return where(views.iota(found.shape) < count - leading, found, complex(math.nan, math.nan))


def roots(p: ArrayLike, *, strip_zeros: bool = True) -> Tensor:
    """The complex roots, found on the host. `jit` needs `strip_zeros=False`: leading zeros then give NaN."""
    p = atleast_1d(floating(p))
    check_rank("roots", p, 1, 1)
    p = trim_zeros(p, "f") if strip_zeros else p
    return _roots(p) if len(p) > 1 else zeros(0, dtypes.complex_of(p.dtype))
