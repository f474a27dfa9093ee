"""Triangular solves, Cholesky's decomposition and LU, for [batch, row, column] arrays."""

from vktrace.compiler.passes.linalg import panels, tiny
from vktrace.compiler.passes.linalg.steps import (
    column,
    in_steps,
    joined,
    numbers,
    or_nan,
    panel_width,
    row,
    split_point,
)
from vktrace.compiler.target import Target
from vktrace.core.tensor import Tensor
from vktrace.ops import transcendental as of
from vktrace.ops import views
from vktrace.ops.complex import adjoint, conj, divided, real, size_of
from vktrace.ops.indexing import take_along_last
from vktrace.ops.linalg import matrices, triangular
from vktrace.ops.linalg.matrices import product, take_rows
from vktrace.ops.promotion import choose
from vktrace.ops.reductions import position_of, reduce_max


def solve_lower(target: Target, a: Tensor, b: Tensor, is_unit: bool) -> Tensor:
    return _solve_lower(target, a, b, is_unit, panels.serve(target, a))


def _solve_lower(target: Target, a: Tensor, b: Tensor, is_unit: bool, by_kernels: bool) -> Tensor:
    if (half := split_point(a.shape[1], panel_width(a, target))) is None:
        if by_kernels:
            return panels.substitute(a, b, is_unit=is_unit)
        return _substitute(target, a, b.mT, is_unit).mT
    top = _solve_lower(target, a[:, :half, :half], b[:, :half], is_unit, by_kernels)
    rest = b[:, half:] - product(a[:, half:, :half], top)
    return joined([top], [_solve_lower(target, a[:, half:, half:], rest, is_unit, by_kernels)])


def _substitute(target: Target, a: Tensor, sides: Tensor, is_unit: bool) -> Tensor:
    """Each right side is a row here, and an example of its own."""
    (batch, count, order), (_, places) = sides.shape, numbers(sides)
    if tiny.fit(target, a):
        each = views.reshape(
            views.restore_axes(a, [1], (batch, count, order, order)), (batch * count, order, order)
        )
        (x,) = tiny.for_each(
            tiny.solve_lower, each, views.reshape(sides, (batch * count, order)), is_unit=is_unit
        )
        return views.reshape(x, sides.shape)

    def step(k: Tensor, x: Tensor) -> list[Tensor]:
        known = column(x, k) if is_unit else column(x, k) / row(column(a, k), k)
        return [choose(places > k, x - known * row(a.mT, k), choose(places == k, known, x))]

    return in_steps(order, step, sides)[0]


def cholesky(target: Target, a: Tensor) -> Tensor:
    if tiny.fit(target, a):
        return tiny.for_each(tiny.cholesky, a)[0]
    factor = _cholesky_of_columns(target, a, panels.serve(target, a))
    return matrices.lower(or_nan((real(matrices.diagonal(factor)) > 0).all(-1), factor))


def _cholesky_of_columns(target: Target, a: Tensor, by_kernels: bool) -> Tensor:
    """The first columns of the factor, from those of the matrix. Nothing above the diagonal has a meaning."""
    height, width = a.shape[1:]
    if half := split_point(width, panel_width(a, target)):
        left = _cholesky_of_columns(target, a[:, :, :half], by_kernels)
        rest = a[:, half:, half:] - product(left[:, half:], adjoint(left[:, half:width]))
        right = _cholesky_of_columns(target, rest, by_kernels)
        return joined([left, views.pad(right, [(0, 0, 0), (half, 0, 0), (0, 0, 0)])])
    if by_kernels:
        return panels.cholesky(a.mT).mT
    rows, columns = numbers(square := a[:, :width])

    def step(k: Tensor, a: Tensor) -> list[Tensor]:
        root = of.sqrt(real(row(column(a, k), k)))
        new = choose(rows == k, root, divided(column(a, k), root))
        return [choose(columns > k, a - new * adjoint(new), choose(columns == k, new, a))]

    (top,) = in_steps(width, step, square)
    return top if height == width else joined([top], [_substitute(target, conj(top), a[:, width:], False)])


def lu(target: Target, a: Tensor) -> list[Tensor]:
    return _lu(target, a, panels.serve(target, a))


def _lu(target: Target, a: Tensor, by_kernels: bool) -> list[Tensor]:
    height, width = a.shape[1:]
    if not width:
        return [a, views.iota((len(a), 0), 1), views.iota((len(a), height), 1)]
    if tiny.fit(target, a):
        return tiny.for_each(tiny.lu, a)
    held = panels.widest_for_lu(target, a) if by_kernels else None
    if (half := height if width > height else split_point(width, held or panel_width(a, target))) is None:
        return _lu_by_kernel(a) if held else _lu_of_panel(a)
    left, pivots, order = _lu(target, a[:, :, :half], by_kernels)
    right = take_rows(a[:, :, half:], order)
    top = _solve_lower(target, left[:, :half], right[:, :half], is_unit=True, by_kernels=by_kernels)
    if half == height:
        return [joined([left, top]), pivots, order]
    rest, later_pivots, later = _lu(target, right[:, half:] - product(left[:, half:], top), by_kernels)
    return [
        joined([left[:, :half], top], [take_rows(left[:, half:], later), rest]),
        views.concatenate([pivots, later_pivots + half], 1),
        views.concatenate([order[:, :half], take_along_last(order[:, half:], later)], 1),
    ]


def _lu_by_kernel(a: Tensor) -> list[Tensor]:
    columns, pivots, order = panels.lu.bind([a.mT], {})
    return [take_rows(columns.mT, order), pivots, order]


def _lu_of_panel(a: Tensor) -> list[Tensor]:
    (batch, height, width), (rows, columns) = a.shape, numbers(a)

    def step(k: Tensor, a: Tensor, pivots: Tensor, order: Tensor) -> list[Tensor]:
        best = position_of(reduce_max, choose(rows >= k, size_of(column(a, k)), -1), 1)
        is_best = rows == best[..., None]

        def swapped(x: Tensor) -> Tensor:
            return choose(rows == k, take_rows(x, best), choose(is_best, row(x, k), x))

        pivot = take_rows(column(a, k), best)
        factors = swapped(column(a, k)) / choose(pivot == 0, 1, pivot)
        below = choose(columns == k, factors, swapped(a) - factors * take_rows(a, best))
        a = choose((rows > k) & (columns >= k), below, swapped(a))
        return [a, choose(columns == k, best[..., None], pivots), swapped(order)]

    a, pivots, order = in_steps(
        width, step, a, views.iota((batch, 1, width), 2), views.iota((batch, height, 1), 1)
    )
    return [a, views.reshape(pivots, (batch, width)), views.reshape(order, (batch, height))]


def lu_solve(
    target: Target, a: Tensor, packed: Tensor, order: Tensor, b: Tensor, is_transposed: bool
) -> Tensor:
    if tiny.fit(target, a, b):  # Eliminating again is quicker than storing and loading the factors.
        return tiny.for_each(tiny.solve, a.mT if is_transposed else a, b)[0]
    return triangular.solve_factored(packed, order, b, is_transposed)
