"""The eigenvalues and eigenvectors of a real tridiagonal matrix, by Cuppen's divide and conquer.

The matrix is torn into single elements. Each round joins neighbouring blocks, whose eigenvalues become the
*poles* p of `diag(p) + rho z z^T`. That has one eigenvalue between every two poles, where
`1 / rho + sum(z^2 / (p - x))` is zero. Gu and Eisenstat's new z (1994) keeps the vectors orthogonal.

LAPACK sets equal poles and vanishing z aside, one at a time. Here they are moved apart and away from zero
instead, by far less than a rounding error. So all elements take the same steps, and a fixed number of them.
"""

from typing import NamedTuple

import numpy as np

from vktrace.compiler.passes.linalg.steps import in_steps, numbers
from vktrace.core.tensor import Tensor
from vktrace.ops import transcendental as of
from vktrace.ops import views
from vktrace.ops.indexing import take_along_last
from vktrace.ops.linalg import matrices
from vktrace.ops.promotion import choose
from vktrace.ops.reductions import cumulative_max

# A root may lie 2^-130 of the matrix's size from its pole. At this size, float32 still holds that.
SIZE = 2.0**40


class _Problem(NamedTuple):
    """Rows stand for the roots and columns for the poles, so `z` is [batch, 1, n] and `rho` [batch, n, 1]."""

    poles: Tensor
    z: Tensor
    rho: Tensor
    # Whether a row and a column are in one block, and whether a row is its block's last.
    is_mate: Tensor
    is_last: Tensor
    # Each pole counts as this much further from the one before it.
    spacing: float

    def distances(self, origins: Tensor) -> Tensor:
        """Of all poles from the one that each row names. Both terms have one sign, so nothing cancels."""
        steps = (numbers(self.poles)[1] - origins).astype(self.z.dtype)
        return self.poles - self.pole(origins) + steps * self.spacing

    def pole(self, places: Tensor) -> Tensor:
        return _take(self.poles, views.broadcast_to(places, self.rho.shape).mT).mT

    def secular(self, distances: Tensor) -> Tensor:
        return 1 / self.rho + choose(self.is_mate, self.z * self.z / distances, 0).sum(2, keepdims=True)


def _take(x: Tensor, places: Tensor) -> Tensor:
    return take_along_last(x, views.broadcast_to(places, (*x.shape[:-1], places.shape[-1])))


def eigenpairs(main: Tensor, below: Tensor) -> list[Tensor]:
    """For a matrix whose elements are about 1 at most."""
    batch, order = main.shape
    links = views.pad(below * SIZE, [(0, 0, 0), (0, 1, 0)])[:, None]
    values = main[:, None] * SIZE - abs(links) - views.pad(abs(links), [(0, 0, 0), (0, 0, 0), (1, -1, 0)])
    vectors = matrices.identity(views.zeros(main.type.with_shape((batch, order, 1))), order)

    def join(round: Tensor, values: Tensor, vectors: Tensor) -> list[Tensor]:
        problem, places = _joined_blocks(1 << round, values, vectors, links)
        values, mixing = _solve(problem)
        return [values, matrices.product(_take(vectors, places), mixing)]

    values, vectors = in_steps((order - 1).bit_length(), join, values, vectors)
    # Without their spacing, equal eigenvalues may be out of order by less than that.
    return [cumulative_max(views.reshape(values, main.shape) / SIZE), vectors]


def _joined_blocks(half: Tensor, values: Tensor, vectors: Tensor, links: Tensor) -> tuple[_Problem, Tensor]:
    """Also returns the places that sort the values of each block."""
    (rows, columns), order = numbers(vectors), vectors.shape[1]
    negligible = float(np.finfo(values.dtype).eps) / (16 * order)
    start, is_mate = columns & (-2 * half), (rows ^ columns) < 2 * half
    is_before = (values.mT < values) | ((values.mT == values) & (rows < columns))
    ranks = start + (is_mate & is_before).sum(1, keepdims=True)
    places = choose(ranks.mT == columns, rows, 0).sum(1, keepdims=True)
    # z is the last row of the first half's vectors, and the first row of the second half's.
    link, is_second = _take(links, start + half - 1), (columns & half) != 0
    edge = _take(vectors.mT, (start + half - 1 + is_second).mT).mT
    z = _take(choose(is_second & (link < 0), -edge, edge), places)
    problem = _Problem(
        poles=_take(values, places),
        z=choose(abs(z) < negligible, negligible, z),
        rho=abs(link).mT.clip(SIZE * negligible * float(np.finfo(values.dtype).eps) / 16),
        is_mate=is_mate,
        is_last=(((rows + 1) & (2 * half - 1)) == 0) | (rows == order - 1),
        spacing=SIZE * negligible,
    )
    return problem, places


def _roots(problem: _Problem) -> tuple[Tensor, Tensor]:
    """The pole nearest to each root, and the way from there, which bisection finds to its last digit."""
    limits, (rows, _) = np.finfo(problem.z.dtype), numbers(problem.rho)
    gap = problem.pole(rows + 1) - problem.poles.mT + problem.spacing
    halfway = choose(problem.is_last, 4 * problem.rho, 0.5 * gap)
    is_right = problem.secular(problem.distances(rows) - halfway) < 0
    origins, direction = rows + is_right, choose(is_right, -1, views.full(halfway.type, 1))

    def middle(low: Tensor, high: Tensor) -> Tensor:
        return choose(high > 2 * low, of.sqrt(low) * of.sqrt(high), 0.5 * (low + high))

    def bisect(_: Tensor, low: Tensor, high: Tensor) -> list[Tensor]:
        trial = middle(low, high)
        is_past = direction * problem.secular(problem.distances(origins) - direction * trial) >= 0
        return [choose(is_past, low, trial), choose(is_past, trial, high)]

    nearest = views.full(halfway.type, 16 * float(limits.tiny))
    return origins, direction * middle(*in_steps(limits.nexp + limits.nmant + 1, bisect, nearest, halfway))


def _solve(problem: _Problem) -> list[Tensor]:
    """The eigenvalues, and the eigenvectors as columns."""
    origins, offsets = _roots(problem)
    (rows, columns), distances = numbers(problem.is_mate), problem.distances(origins) - offsets
    # The z for which these roots are exact. Roots of the factors keep every partial product in range.
    factors = abs(distances / choose(rows == columns, problem.rho, problem.distances(rows)))
    sizes = choose(problem.is_mate, of.sqrt(factors), 1).prod(1, keepdims=True)
    # Each vector is positive at its nearest pole, so one that does not mix stays as it was.
    agrees = (problem.z < 0) == (_take(problem.z, origins.mT).mT < 0)
    vectors = choose(problem.is_mate, choose(agrees, -sizes, sizes) * (offsets / distances), 0)
    vectors = vectors / of.sqrt((vectors * vectors).sum(2, keepdims=True))
    return [(problem.pole(origins) + offsets).mT, vectors.mT]
