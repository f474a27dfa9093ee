"""Products of vectors, matrices and tensors."""

from collections.abc import Sequence
from typing import Any

from vktrace.calls.eager import fused
from vktrace.core.errors import ArgumentError, ShapeError
from vktrace.core.tensor import Tensor
from vktrace.numpy._contraction import contract
from vktrace.numpy._creation import diagonal
from vktrace.numpy._joining import stack
from vktrace.numpy._options import refuse_out
from vktrace.numpy._shapes import expand_dims, moveaxis, ravel, squeeze
from vktrace.ops import views
from vktrace.ops.complex import conj
from vktrace.ops.options import check_rank, count_of
from vktrace.ops.promotion import ArrayLike, DTypeLike, many_axes, promote

__all__ = [
    "cross", "dot", "inner", "kron", "matmul", "matvec", "outer", "tensordot", "trace", "vdot", "vecdot",
    "vecmat",
]  # fmt: skip


def _check_depths(operation: str, a: Tensor, b: Tensor) -> None:
    depth = b.shape[-min(b.ndim, 2)]
    if a.shape[-1] == depth:
        return
    hint = None
    if b.ndim > 1 and a.shape[-1] == b.shape[-1]:
        hint = f"the right operand fits when transposed; try `{'.T' if b.ndim == 2 else '.mT'}`."
    elif a.ndim > 1 and a.shape[-2] == depth:
        hint = f"the left operand fits when transposed; try `{'.T' if a.ndim == 2 else '.mT'}`."
    raise ShapeError(
        f"{operation} cannot multiply {a.type} by {b.type}.\n"
        f"The left operand's last axis ({a.shape[-1]}) must equal the right operand's\n"
        f"{'second-to-last' if b.ndim > 1 else 'only'} axis ({depth}).",
        hint,
    )


@fused("a", "b")
def matmul(
    a: ArrayLike, b: ArrayLike, *, precision: Any = None, preferred_element_type: DTypeLike = None
) -> Tensor:
    """`a @ b`: matrix products over the last two axes, with the others broadcast.

    >>> (jnp.ones((5, 2, 3)) @ jnp.ones((3, 4))).shape
    (5, 2, 4)
    """
    a, b = promote(a, b)
    if not a.ndim or not b.ndim:
        raise ShapeError(f"matmul cannot multiply {a.type} by {b.type}.", "scale by a scalar with `*`.")
    _check_depths("matmul", a, b)
    if a.ndim == 1 or b.ndim <= 2:
        return dot(a, b, precision=precision, preferred_element_type=preferred_element_type)
    rank = max(a.ndim, b.ndim)
    left, right = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    batch = range(rank - 2)
    shared = [axis for axis in batch if left[axis] == right[axis]]
    only_left = [axis for axis in batch if axis not in shared and right[axis] == 1]
    only_right = [axis for axis in batch if axis not in shared and left[axis] == 1]
    if len(shared + only_left + only_right) < len(batch):
        raise ShapeError(
            f"matmul cannot multiply {a.type} by {b.type}.\n"
            f"The leading axes, {a.shape[:-2]} and {b.shape[:-2]}, do not broadcast together."
        )
    # An axis that only one operand has joins its rows or columns, so the other operand is read once.
    a, b = squeeze(views.reshape(a, left), only_right), squeeze(views.reshape(b, right), only_left)
    kept_left, kept_right = sorted(shared + only_left), sorted(shared + only_right)
    pairs = ([kept_left.index(axis) for axis in shared], [kept_right.index(axis) for axis in shared])
    product = contract(a, b, ([a.ndim - 1], [b.ndim - 2]), pairs, preferred_element_type, precision)
    return views.transpose(
        product, views.inverse_order([*shared, *only_left, rank - 2, *only_right, rank - 1])
    )


@fused("a", "b")
def dot(
    a: ArrayLike, b: ArrayLike, *, precision: Any = None, preferred_element_type: DTypeLike = None
) -> Tensor:
    """Sum products over the last axis of `a` and the second-to-last, or only, axis of `b`."""
    a, b = promote(a, b)
    axes: tuple[list[int], list[int]] = ([], [])
    if a.ndim and b.ndim:
        _check_depths("dot", a, b)
        axes = ([a.ndim - 1], [max(b.ndim - 2, 0)])
    return contract(a, b, axes, ((), ()), preferred_element_type, precision)


@fused("a", "b")
def tensordot(
    a: ArrayLike,
    b: ArrayLike,
    axes: int | Sequence[Any] = 2,
    *,
    precision: Any = None,
    preferred_element_type: DTypeLike = None,
) -> Tensor:
    """Sum products over pairs of axes: two lists of them, or a count of `a`'s last and `b`'s first."""
    a, b = promote(a, b)
    if not isinstance(axes, Sequence):
        count = count_of("tensordot", "axes", axes)
        axes = (range(-count, 0), range(count))
    if len(axes) != 2:
        raise ArgumentError(f"tensordot needs a count or a pair for `axes`, not {axes}.")
    pairs = (many_axes(axes[0], a.ndim), many_axes(axes[1], b.ndim))
    return contract(a, b, pairs, ((), ()), preferred_element_type, precision)


@fused("a", "b")
def inner(
    a: ArrayLike, b: ArrayLike, *, precision: Any = None, preferred_element_type: DTypeLike = None
) -> Tensor:
    """Sum products over the last axis of both."""
    a, b = promote(a, b)
    axes = (-1, -1) if a.ndim and b.ndim else 0
    return tensordot(a, b, axes, precision=precision, preferred_element_type=preferred_element_type)


@fused("a", "b")
def vdot(
    a: ArrayLike, b: ArrayLike, *, precision: Any = None, preferred_element_type: DTypeLike = None
) -> Tensor:
    """The dot product of the flattened arrays, of which the first is conjugated."""
    return dot(conj(ravel(a)), ravel(b), precision=precision, preferred_element_type=preferred_element_type)


@fused("x1", "x2")
def vecdot(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    *,
    axis: int = -1,
    precision: Any = None,
    preferred_element_type: DTypeLike = None,
) -> Tensor:
    """Dot products along `axis`, with `x1` conjugated and the other axes broadcast."""
    rows, columns = conj(moveaxis(x1, axis, -1))[..., None, :], moveaxis(x2, axis, -1)[..., None]
    if rows.shape[-1] != columns.shape[-2]:
        raise ShapeError(f"vecdot needs one length along axis {axis}, but got {x1.shape} and {x2.shape}.")
    return matmul(rows, columns, precision=precision, preferred_element_type=preferred_element_type)[
        ..., 0, 0
    ]


@fused("x1", "x2")
def matvec(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Matrices times vectors, with the leading axes broadcast."""
    check_rank("matvec", x1, 2)
    check_rank("matvec", x2, 1)
    return matmul(x1, expand_dims(x2, -1))[..., 0]


@fused("x1", "x2")
def vecmat(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Conjugated vectors times matrices, with the leading axes broadcast."""
    check_rank("vecmat", x1, 1)
    check_rank("vecmat", x2, 2)
    return matmul(conj(expand_dims(x1, -2)), x2)[..., 0, :]


@fused("a", "b")
def outer(a: ArrayLike, b: ArrayLike, out: None = None) -> Tensor:
    """The product of every element of `a` with every element of `b`, as a matrix."""
    refuse_out("outer", out)
    return ravel(a)[:, None] * ravel(b)


@fused("a", "b")
def kron(a: ArrayLike, b: ArrayLike) -> Tensor:
    """The Kronecker product."""
    a, b = promote(a, b)
    rank = max(a.ndim, b.ndim)
    left, right = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    a = views.reshape(a, [n for length in left for n in (length, 1)])
    b = views.reshape(b, [n for length in right for n in (1, length)])
    return views.reshape(a * b, [m * n for m, n in zip(left, right, strict=True)])


@fused("a", "b")
def cross(
    a: ArrayLike, b: ArrayLike, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Tensor:
    """The cross product of vectors with 2 or 3 components. Two plane vectors give a scalar."""
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = promote(moveaxis(a, axisa, -1), moveaxis(b, axisb, -1))
    if not {a.shape[-1], b.shape[-1]} <= {2, 3}:
        raise ShapeError(f"cross needs vectors of 2 or 3 components, not {a.shape[-1]} and {b.shape[-1]}.")

    def minor(i: int, j: int) -> Tensor:
        return a[..., i] * b[..., j] - a[..., j] * b[..., i]

    if a.shape[-1] == b.shape[-1] == 2:
        return minor(0, 1)
    a, b = (views.pad(x, [(0, 0, 0)] * (x.ndim - 1) + [(0, 3 - x.shape[-1], 0)]) for x in (a, b))
    return stack([minor(1, 2), minor(2, 0), minor(0, 1)], axisc)


@fused("a")
def trace(
    a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike = None, out: None = None
) -> Tensor:
    """The sum of a diagonal."""
    refuse_out("trace", out)
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype)
