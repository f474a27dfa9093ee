"""Solutions, inverses and determinants."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vktrace.calls.eager import fused
from vktrace.core.errors import ArgumentError, ShapeError
from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor
from vktrace.numpy._exponentials import log
from vktrace.numpy._logic import where
from vktrace.numpy._shapes import moveaxis
from vktrace.numpy.linalg._factors import svd
from vktrace.ops import elementwise as ew
from vktrace.ops import linalg, views
from vktrace.ops.complex import adjoint, divided, real, scaled, squared_magnitude
from vktrace.ops.linalg.matrices import diagonal, identity, product, upper, with_diagonal
from vktrace.ops.linalg.operands import as_matrices, solve_broadcast
from vktrace.ops.options import check_choice, check_rank
from vktrace.ops.promotion import ArrayLike, many_axes
from vktrace.transforms.custom import custom_jvp


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


@fused("a", "b")
def solve(a: ArrayLike, b: ArrayLike) -> Tensor:
    """The `x` for which `a @ x` is `b`, by LU with pivoting. A singular `a` gives infinities or NaN.

    >>> jnp.linalg.solve(jnp.array([[2.0, 0.0], [1.0, 4.0]]), jnp.array([2.0, 9.0])).tolist()
    [1.0, 2.0]
    """
    (a, b), rounded = as_matrices("solve", a, b, is_square=True)
    packed, _, order = linalg.lu(ew.stop_gradient(a))
    return rounded(solve_broadcast("solve", linalg.lu_solve, [a, packed, order], b, b.ndim == 1))


@fused("a")
def inv(a: ArrayLike) -> Tensor:
    """The inverse. To apply it to something, `solve` is quicker and more accurate."""
    (a,), rounded = as_matrices("inv", a, is_square=True)
    return rounded(solve(a, identity(a, a.shape[-1])))


def _sign_of_swaps(pivots: Tensor) -> Tensor:
    return where((pivots != views.iota(pivots.shape, -1)).sum(-1) % 2 == 1, -1, 1)


def _trace_of_solution(a: Tensor, tangent: Tensor) -> Tensor:
    return (inv(a).mT * tangent).sum((-2, -1))


@custom_jvp
def _det(a: Tensor) -> Tensor:
    packed, pivots, _ = linalg.lu(a)
    return diagonal(packed).prod(-1) * _sign_of_swaps(pivots)


def _without_zero_pivots(packed: Tensor) -> Tensor:
    """A zero becomes negligible beside every other pivot, or if there is none, beside the upper triangle."""
    sizes, limits = upper(abs(ew.stop_gradient(packed))), np.finfo(packed.dtype)
    largest = sizes.max((-2, -1), initial=0)[..., None]
    least = where(diagonal(sizes) == 0, largest, diagonal(sizes)).min(-1, initial=math.inf)
    nudge = (float(limits.eps) * least).clip(float(limits.tiny))[..., None, None]
    return with_diagonal(packed, where(packed == 0, packed + nudge, packed))


@_det.defjvp
def _det_jvp(primals: Sequence[Tensor], tangents: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """`det * inverse` is accurate even where the inverse is not, so a negligible pivot may replace a zero."""
    packed, pivots, order = linalg.lu(*primals)
    packed = _without_zero_pivots(packed)
    # The least pivot's size moves from one factor to the other, or both could be out of range.
    sizes = abs(ew.stop_gradient(diagonal(packed)))
    least = sizes.min(-1, keepdims=True, initial=math.inf)
    is_least = (sizes == least) & ((sizes == least).cumsum(-1) == 1)
    rest = divided(diagonal(packed), where(is_least, least, 1)).prod(-1) * _sign_of_swaps(pivots)
    sides = scaled(identity(packed, packed.shape[-1]), least[..., None])
    slopes = linalg.triangular.solve_factored(packed, order, sides).mT * rest[..., None, None]
    return _det(*primals), (slopes * tangents[0]).sum((-2, -1))


def _det_by_minors(a: Tensor, rows: Sequence[int]) -> Tensor:
    """Of these rows, and as many of the last columns."""
    if len(rows) == 1:
        return a[..., rows[0], -1]
    terms = [a[..., i, -len(rows)] * _det_by_minors(a, [j for j in rows if j != i]) for i in rows]
    return terms[0] - terms[1] + terms[2] if len(rows) == 3 else terms[0] - terms[1]


@fused("a")
def det(a: ArrayLike) -> Tensor:
    """The determinant. It has a gradient at singular matrices too."""
    (a,), rounded = as_matrices("det", a, is_square=True)
    return rounded(_det_by_minors(a, range(a.shape[-1])) if 0 < a.shape[-1] <= 3 else _det(a))


@custom_jvp
def _slogdet(a: Tensor) -> tuple[Tensor, Tensor]:
    packed, pivots, _ = linalg.lu(a)
    return ew.sign(diagonal(packed)).prod(-1) * _sign_of_swaps(pivots), log(abs(diagonal(packed))).sum(-1)


@_slogdet.defjvp
def _slogdet_jvp(primals: Sequence[Tensor], tangents: Sequence[Tensor]) -> Any:
    (sign, size), slope = _slogdet(*primals), _trace_of_solution(primals[0], tangents[0])
    turn = sign * (slope - real(slope)) if slope.dtype.kind == "c" else views.zeros(sign.type)
    return (sign, size), (turn, real(slope))


@fused("a")
def slogdet(a: ArrayLike, *, method: str | None = None) -> SlogdetResult:
    """The determinant's sign, and the logarithm of its magnitude. Every `method` uses LU."""
    check_choice("slogdet", "method", method, (None, "lu", "qr"))
    (a,), rounded = as_matrices("slogdet", a, is_square=True)
    return SlogdetResult(*map(rounded, _slogdet(a)))


def _inverted(values: Tensor, is_kept: Tensor) -> Tensor:
    return where(is_kept, 1 / where(is_kept, values, 1), 0)


def _pinv(a: Tensor, rtol: Tensor, hermitian: bool) -> Tensor:
    u, s, vh = svd(a, full_matrices=False, hermitian=hermitian)
    return product(
        adjoint(vh), scaled(adjoint(u), _inverted(s, ~(s <= rtol[..., None] * s[..., :1]))[..., None])
    )


_smooth_pinv = custom_jvp(_pinv, nondiff_argnums=(2,))


@_smooth_pinv.defjvp
def _pinv_jvp(
    hermitian: bool, primals: Sequence[Tensor], tangents: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Golub and Pereyra's formula (1973). Unlike the SVD's, it holds where singular values are equal."""
    a, p, change = primals[0], _smooth_pinv(*primals, hermitian), tangents[0]
    change = linalg.operands.hermitian_part(change) if hermitian else change
    left, right = product(p, adjoint(p), adjoint(change)), product(adjoint(change), product(adjoint(p), p))
    return p, left + right - product(product(p, change) + product(left, a), p) - product(p, a, right)


@fused("a", "rtol", "rcond")
def pinv(a: ArrayLike, rtol: ArrayLike = None, hermitian: bool = False, *, rcond: ArrayLike = None) -> Tensor:
    """The pseudo-inverse. Singular values up to `rtol` times the largest count as zero."""
    if rtol is not None and rcond is not None:
        raise ArgumentError("`rtol` and `rcond` mean the same; give only one.")
    (a,), rounded = as_matrices("pinv", a, is_square=hermitian)
    rtol = next(
        x for x in (rtol, rcond, 10 * max(a.shape[-2:]) * float(np.finfo(a.dtype).eps)) if x is not None
    )
    return rounded(_smooth_pinv(a, as_tensor(rtol).astype(real(a).dtype), hermitian))


@fused("a", "b", "rcond")
def _lstsq(a: ArrayLike, b: ArrayLike, rcond: ArrayLike) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (a, b), rounded = as_matrices("lstsq", a, b)
    check_rank("lstsq", a, 2, 2)
    check_rank("The right side of lstsq", b, 1, 2)
    if len(a) != len(b):
        raise ShapeError(f"lstsq needs a row on the right for each row of {a.type}, but got {b.type}.")
    eps = float(np.finfo(a.dtype).eps)
    rcond = eps * max(a.shape) if rcond is None else where(rcond < 0, eps, rcond).astype(real(a).dtype)
    (u, s, vh), sides = svd(a, full_matrices=False), b[:, None] if b.ndim == 1 else b
    is_kept = ~((s == 0) | (s < rcond * s[:1]))
    shares = where(is_kept[:, None], divided(product(adjoint(u), sides), where(is_kept, s, 1)[:, None]), 0)
    x = product(adjoint(vh), shares)
    misses = squared_magnitude(sides - product(a, x)).sum(0)
    return rounded(x[:, 0] if b.ndim == 1 else x), rounded(misses), is_kept.sum(), rounded(s)


def lstsq(
    a: ArrayLike, b: ArrayLike, rcond: float | None = None, *, numpy_resid: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The shortest `x` with `a @ x` nearest to `b`, the squared misses, the rank and the singular values.

    With `numpy_resid`, which cannot be jitted, the misses are empty unless `a` is tall and has full rank.
    """
    x, misses, rank, s = _lstsq(a, b, rcond)
    is_left_out = numpy_resid and (np.shape(a)[0] <= len(x) or rank < len(x))
    return x, misses[:0] if is_left_out else misses, rank, s


@fused("a")
def tensorinv(a: ArrayLike, ind: int = 2) -> Tensor:
    """The inverse of `a` as a matrix whose rows are its first `ind` axes."""
    a = as_tensor(a)
    order = math.prod(a.shape[:ind])
    if ind <= 0 or order != math.prod(a.shape[ind:]):
        raise ShapeError(f"tensorinv cannot make a square matrix of {a.type} with ind={ind}.")
    return inv(a.reshape(order, order)).reshape(a.shape[ind:] + a.shape[:ind])


@fused("a", "b")
def tensorsolve(a: ArrayLike, b: ArrayLike, axes: tuple[int, ...] | None = None) -> Tensor:
    """The `x` for which `tensordot(a, x, x.ndim)` is `b`, after the `axes` of `a` have moved to its end."""
    a, b = as_tensor(a), as_tensor(b)
    moved = many_axes(axes or (), a.ndim)
    a = moveaxis(a, moved, range(a.ndim - len(moved), a.ndim))
    if a.shape[: b.ndim] != b.shape or a.size != b.size**2:
        raise ShapeError(f"tensorsolve cannot make a square system of {a.type} and {b.type}.")
    return solve(a.reshape(b.size, b.size), b.ravel()).reshape(a.shape[b.ndim :])
