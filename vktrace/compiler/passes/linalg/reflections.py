"""Householder's reflections: QR, and the reduction of a Hermitian matrix to three diagonals."""

from vktrace.compiler.passes.linalg import panels, tiny
from vktrace.compiler.passes.linalg.steps import (
    column,
    in_steps,
    joined,
    numbers,
    panel_width,
    reflection,
    row,
    split_point,
    unit_for,
)
from vktrace.compiler.target import Target
from vktrace.core.tensor import Tensor
from vktrace.ops import views
from vktrace.ops.complex import adjoint, conj, divided, real, scaled, size_of, squared_magnitude
from vktrace.ops.linalg import matrices, orthogonal
from vktrace.ops.promotion import choose


def reflect(target: Target, packed: Tensor, taus: Tensor, c: Tensor, is_transposed: bool) -> Tensor:
    if tiny.fit(target, packed, c):
        return tiny.for_each(tiny.reflect, packed, taus, c, is_transposed=is_transposed)[0]
    return orthogonal.reflect_at_once(packed, taus, c, is_transposed)


def householder(target: Target, a: Tensor) -> list[Tensor]:
    if tiny.fit(target, a):
        return tiny.for_each(tiny.householder, a)
    # Scaling a column scales that column of r, and leaves the reflections alone.
    units, (rows, columns) = unit_for(size_of(a).max(1, keepdims=True)), numbers(a)
    packed, taus = _factor(target, divided(a, units))
    return [choose(rows <= columns, scaled(packed, units), packed), taus]


def _factor(target: Target, a: Tensor) -> list[Tensor]:
    height, width = a.shape[1:]
    if (half := height if width > height else split_point(width, panel_width(a, target))) is None:
        return _factor_panel(a)
    left, taus = _factor(target, a[:, :, :half])
    right = orthogonal.reflect(left, taus, a[:, :, half:], is_transposed=True)
    if half == height:
        return [joined([left, right]), taus]
    rest, later_taus = _factor(target, right[:, half:])
    return [joined([left, joined([right[:, :half]], [rest])]), views.concatenate([taus, later_taus], 1)]


def _factor_panel(a: Tensor) -> list[Tensor]:
    (batch, _, width), (rows, columns) = a.shape, numbers(a)

    def step(k: Tensor, a: Tensor, taus: Tensor) -> list[Tensor]:
        # One pass gives the tail's own length, and its products with all other columns.
        dots = choose(rows > k, conj(column(a, k)) * a, 0).sum(1, keepdims=True)
        beta, tau, scale = reflection(row(column(a, k), k), real(column(dots, k)))
        v = choose(rows == k, 1, column(a, k) * scale)
        weights = conj(tau) * (row(a, k) + conj(scale) * dots)
        new = choose(columns == k, choose(rows == k, beta, v), a - v * weights)
        return [choose((rows >= k) & (columns >= k), new, a), choose(columns == k, tau, taus)]

    a, taus = in_steps(width, step, a, views.zeros(a.type.with_shape((batch, 1, width))))
    return [a, views.reshape(taus, (batch, width))]


def tridiagonal(target: Target, a: Tensor) -> list[Tensor]:
    """The real diagonal, the one below it, and the reflections that lead there. They skip the first row."""
    if panels.serve(target, a) and target.subgroup_size:
        return _tridiagonal_by_kernel(a)
    (batch, order, _), (rows, columns) = a.shape, numbers(a)

    def step(k: Tensor, a: Tensor, taus: Tensor) -> list[Tensor]:
        tail = choose(rows > k + 1, column(a, k), 0)
        beta, tau, scale = reflection(row(column(a, k), k + 1), squared_magnitude(tail).sum(1, keepdims=True))
        v = choose(rows == k + 1, 1, tail * scale)
        image = tau * (a * v.mT).sum(2, keepdims=True)
        w = image - scaled(v, 0.5 * real(tau * (conj(image) * v).sum(1, keepdims=True)))
        new = choose(columns == k, choose(rows == k + 1, beta, v), a - (v * adjoint(w) + w * adjoint(v)))
        return [choose((rows > k) & (columns >= k), new, a), choose(columns == k, tau, taus)]

    a, taus = in_steps(order - 1, step, a, views.zeros(a.type.with_shape((batch, 1, order))))
    main, below = (real(matrices.diagonal(a, n)) for n in (0, 1))
    return [main, below, a[:, 1:, :-1], views.reshape(taus, (batch, order))[:, :-1]]


def _tridiagonal_by_kernel(a: Tensor) -> list[Tensor]:
    batch, order, _ = a.shape

    def step(k: Tensor, a: Tensor, v: Tensor, image: Tensor, found: Tensor) -> list[Tensor]:
        # The results of the step before are stacked beside the kernel, with no barrier of their own.
        return [*panels.tridiagonal_step.bind([k, a, v, image, found], {}), v, found]

    first = (views.zeros(a.type.with_shape((batch, length))) for length in (order, order, 3))
    *_, last, vectors, found = in_steps(order, step, a, *first)
    taus, below, main = (found[1:, :, number].mT for number in range(3))
    return [views.concatenate([main, last[:, 2:]], 1), below, views.move_axis(vectors[1:, :, 1:], 0, 2), taus]
