"""Eigenvalues of Hermitian matrices, and singular values, for [batch, row, column] arrays."""

from vktrace.compiler.passes.linalg import reflections, rotations, secular, tiny
from vktrace.compiler.passes.linalg.steps import joined, or_nan, phase_of, unit_for
from vktrace.compiler.target import Target
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops import linalg, views
from vktrace.ops.complex import adjoint, divided, real, size_of
from vktrace.ops.linalg import matrices
from vktrace.ops.promotion import choose


def _normalised(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Also returns each matrix's unit, and whether all of it is finite."""
    unit = unit_for(size_of(a).max((1, 2))[:, None])
    return divided(a, unit[..., None]), unit, ew.is_finite(a).all((1, 2))


def eigh(target: Target, a: Tensor) -> list[Tensor]:
    if a.shape[1] <= target.model.largest_rotated_matrix:
        return tiny.for_each(rotations.eigh, a)
    a, unit, is_finite = _normalised(matrices.with_diagonal(matrices.lower(a), real(a)))
    main, below, packed, taus = reflections.tridiagonal(target, matrices.with_diagonal(a + adjoint(a), a))
    values, vectors = secular.eigenpairs(main, below)
    vectors = ew.convert(vectors, a.dtype)
    vectors = joined([vectors[:, :1]], [linalg.reflect(packed, taus, vectors[:, 1:])])
    return [or_nan(is_finite, values * unit), or_nan(is_finite, vectors)]


def svd(target: Target, a: Tensor, is_full: bool, has_vectors: bool) -> list[Tensor]:
    height, width = a.shape[1:]
    if not width * height:  # Only full vectors are left, and any basis will do.
        shapes = (type.shape for type in linalg.spectral.svd_p.infer(a.type, is_full, True)[1:])
        bases = (matrices.identity(views.zeros(a.type.with_shape(shape)), shape[2]) for shape in shapes)
        return [real(matrices.diagonal(a)), *bases]
    if width > height:
        values, *vectors = linalg.svd(adjoint(a), is_full, has_vectors)
        return [values, *map(adjoint, reversed(vectors))]
    if width <= target.model.largest_rotated_matrix and tiny.fit(target, a):
        results = tiny.for_each(rotations.svd, a, is_full=is_full)
    else:
        results = _of_square(a) if height == width else _of_tall(a, is_full)
    return results if has_vectors else results[:1]


def _of_tall(a: Tensor, is_full: bool) -> list[Tensor]:
    (packed, taus), (height, width) = linalg.householder(a), a.shape[1:]
    values, left, right = linalg.svd(matrices.upper(packed[:, :width]))
    left = views.grow(left, height, height if is_full else width)
    left = choose(matrices.column_numbers(left) < width, left, matrices.identity(left, left.shape[2]))
    return [values, linalg.reflect(packed, taus, left), right]


def _of_square(a: Tensor) -> list[Tensor]:
    """The eigenvectors of `[[0, adjoint(a)], [a, 0]]` for its eigenvalues s are the pairs (v, u).

    Where s is small they mix with those for -s, so v and u are not quite orthogonal. Making them so, from the
    largest s down, moves each by the rounding error over its s. That leaves `u * s @ vh` as it was.
    """
    batch, order, _ = a.shape
    values, vectors = linalg.eigh(views.pad(a, [(0, 0, 0), (order, 0, 0), (0, order, 0)]))
    halves = views.reshape(vectors[:, :, : order - 1 : -1], (2 * batch, order, order))
    packed, taus = linalg.householder(halves)
    signs = matrices.with_diagonal(views.zeros(halves.type), phase_of(matrices.diagonal(packed))[..., None])
    both = views.reshape(linalg.reflect(packed, taus, signs), (batch, 2 * order, order))
    return [values[:, : order - 1 : -1].clip(0), both[:, order:], adjoint(both[:, :order])]
