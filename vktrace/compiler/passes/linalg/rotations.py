"""Eigenvalues and singular values of tiny matrices, by Jacobi's rotations of each pair of columns in turn."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from vktrace.compiler.passes.linalg import tiny
from vktrace.compiler.passes.linalg.steps import or_nan, phase_of, unit_for
from vktrace.compiler.passes.linalg.tiny import Matrix, Vector, total, transposed
from vktrace.core import dtypes
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops import transcendental as of
from vktrace.ops import views
from vktrace.ops.complex import conj, divided, real, scaled, squared_magnitude
from vktrace.ops.promotion import choose


class _Rotation(NamedTuple):
    tangent: Tensor
    cosine: Tensor
    sine: Tensor

    def of(self, first: Vector, second: Vector) -> tuple[Vector, Vector]:
        pairs = list(zip(first, second, strict=True))
        return (
            [scaled(x, self.cosine) - conj(self.sine) * y for x, y in pairs],
            [self.sine * x + scaled(y, self.cosine) for x, y in pairs],
        )


def _rotation(first: Tensor, second: Tensor, coupling: Tensor) -> _Rotation:
    """The smaller of the two that make `[[first, coupling], [conj(coupling), second]]` diagonal."""
    gap, least = 0.5 * (second - first), float(np.finfo(first.dtype).tiny) ** 0.5
    reach = abs(gap) + of.sqrt(gap * gap + squared_magnitude(coupling)) + least
    tangent = divided(coupling, choose(gap < 0, -reach, reach))
    cosine = 1 / of.sqrt(1 + squared_magnitude(tangent))
    return _Rotation(tangent, cosine, scaled(tangent, cosine))


def _pairs(order: int, dtype: np.dtype) -> Iterator[tuple[int, ...]]:
    """Convergence is quadratic, so a fixed number of sweeps is enough. float64 takes one more."""
    sweeps = 2 if order == 2 else order + 2 + (dtypes.real_of(dtype) == dtypes.FLOAT64)
    return itertools.chain(*(itertools.combinations(range(order), 2) for _ in range(sweeps)))


def _sorted(lines: Matrix) -> Matrix:
    """By their first elements."""
    for end in reversed(range(len(lines))):
        for k in range(end):
            lines[k], lines[k + 1] = tiny.swapped_if(lines[k + 1][0] < lines[k][0], lines[k], lines[k + 1])
    return lines


def _normalised(a: Matrix) -> tuple[Matrix, Tensor, Tensor]:
    """Also returns the unit, and whether all of the matrix is finite."""
    unit = unit_for(largest := tiny.largest_size(itertools.chain(*a)))
    return [[divided(x, unit) for x in line] for line in a], unit, ew.is_finite(largest)


def eigh(a: Matrix) -> list[Any]:
    order, like = len(a), a[0][0]
    a, unit, is_finite = _normalised([line[: i + 1] for i, line in enumerate(a)])
    values, vectors = [real(a[k][k]) for k in range(order)], tiny.identity(like, order, order)
    entries = {
        (i, j): a[i][j] if i > j else conj(a[j][i]) for i, j in itertools.permutations(range(order), 2)
    }
    for p, q in _pairs(order, like.dtype):
        rotation = _rotation(values[p], values[q], entries[p, q])
        shift = real(rotation.tangent * conj(entries[p, q]))
        values[p], values[q] = values[p] - shift, values[q] + shift
        entries[p, q] = entries[q, p] = views.zeros(like.type)
        for k in (k for k in range(order) if k not in (p, q)):
            (entries[k, p],), (entries[k, q],) = rotation.of([entries[k, p]], [entries[k, q]])
            entries[p, k], entries[q, k] = conj(entries[k, p]), conj(entries[k, q])
        vectors[p], vectors[q] = rotation.of(vectors[p], vectors[q])
    lines = _sorted([[value * unit, *vector] for value, vector in zip(values, vectors, strict=True)])
    values, *rows = transposed([[or_nan(is_finite, x) for x in line] for line in lines])
    return [values, rows]


def svd(a: Matrix, is_full: bool) -> list[Any]:
    """Rotations make the columns orthogonal. Reflections then give a direction even to those that vanish."""
    height, width, like = len(a), len(a[0]), a[0][0]
    a, unit, is_finite = _normalised(a)
    # Each line is a column of the matrix, and then the right vector that makes it.
    lines = [x + y for x, y in zip(transposed(a), tiny.identity(like, width, width), strict=True)]

    def squares(k: int) -> Tensor:
        return total(map(squared_magnitude, lines[k][:height]))

    for p, q in _pairs(width, like.dtype):
        coupling = total(conj(x) * y for x, y in zip(lines[p][:height], lines[q], strict=False))
        lines[p], lines[q] = _rotation(squares(p), squares(q), coupling).of(lines[p], lines[q])
    lines = _sorted([[-squares(k), *line] for k, line in enumerate(lines)])
    packed, taus = tiny.householder(transposed([line[1 : 1 + height] for line in lines]))
    signs = tiny.identity(like, height, height if is_full else width)
    for k in range(width):
        signs[k][k] = phase_of(packed[k][k])
    (left,) = tiny.reflect(packed, taus, signs, is_transposed=False)
    values, right = (
        [of.sqrt(-line[0]) * unit for line in lines],
        [list(map(conj, line[1 + height :])) for line in lines],
    )
    values, *rows = ([or_nan(is_finite, x) for x in line] for line in (values, *left, *right))
    return [values, rows[:height], rows[height:]]
