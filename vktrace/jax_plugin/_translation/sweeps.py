"""The linear algebra that is one loop along a diagonal, and so needs no primitive."""

from vktrace import lax
from vktrace.core.tensor import Tensor
from vktrace.jax_plugin._translation.decompositions import in_32_bits_or_more
from vktrace.jax_plugin._translation.operation import Operation
from vktrace.jax_plugin._translation.pooling import in_turn
from vktrace.jax_plugin._translation.registry import custom_call
from vktrace.jax_plugin._translation.solves import factors_with
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.complex import size_of
from vktrace.ops.indexing import gather
from vktrace.ops.promotion import choose
from vktrace.ops.transcendental import sqrt


@custom_call("vktrace.lu_pivots_to_permutation")
def _permutation(op: Operation, pivots: Tensor) -> list[Tensor]:
    """Each place follows the swaps backwards by itself, so a short permutation is a formula."""
    places = views.iota(op.result_type.shape, -1)
    if not pivots.size:
        return [places]
    if (factors := factors_with(pivots, 1)) and factors[-1].shape == places.shape:
        return factors[-1:]

    def undo(state: list[Tensor], swap: list[Tensor]) -> list[Tensor]:
        (place,), row, other = state, swap[0], swap[1][..., None]
        return [choose(place == row, other, choose(place == other, row, place))]

    swaps = views.iota(pivots.shape[-1:]), pivots
    return in_turn(undo, [places], [views.reverse(x, [x.ndim - 1]) for x in swaps])


@custom_call("vktrace.cholesky_update")
@in_32_bits_or_more
def _cholesky_update(op: Operation, factor: Tensor, vector: Tensor) -> Tensor:
    """Each row of the upper factor is rotated with the vector, which clears one more of its elements."""

    def rotate(vector: Tensor, step: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        row, number = step
        x, y = gather(row, number), gather(vector, number)
        larger = ew.maximum(abs(x), abs(y))
        x, y, is_clear = x / larger, y / larger, y == 0
        length = sqrt(x * x + y * y)
        cosine, sine = choose(is_clear, 1, x / length), choose(is_clear, 0, y / length)
        return cosine * vector - sine * row, cosine * row + sine * vector

    return lax.scan(rotate, vector, (factor, views.iota(vector.shape)))[1]


@custom_call("vktrace.tridiagonal_solve")
@in_32_bits_or_more
def _tridiagonal_solve(op: Operation, below: Tensor, diagonal: Tensor, above: Tensor, b: Tensor) -> Tensor:
    """Elimination with partial pivoting, as on JAX's CPU. Its plain lowering has none, and fails on a zero.

    A row is its elements in three neighbouring columns, and its right side.
    """
    above = choose(views.iota(above.shape, -1) < above.shape[-1] - 1, above, 0)
    rows = [views.move_axis(x, -2, 0) for x in (below[..., None], diagonal[..., None], above[..., None], b)]

    def eliminate(held: list[Tensor], new: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        old, swaps = [*held[:2], views.zeros(held[0].type), held[2]], size_of(new[0]) > size_of(held[0])
        pivot = [choose(swaps, x, y) for x, y in zip(new, old, strict=True)]
        other = [choose(swaps, y, x) for x, y in zip(new, old, strict=True)]
        return [x - other[0] / pivot[0] * y for x, y in zip(other[1:], pivot[1:], strict=True)], pivot

    def substitute(known: list[Tensor], row: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        x = (row[3] - row[1] * known[0] - row[2] * known[1]) / row[0]
        return [x, known[0]], x

    held, triangle = lax.scan(eliminate, [x[0] for x in rows[1:]], [x[1:] for x in rows])
    last = held[2] / held[0]
    earlier = lax.scan(substitute, [last, views.zeros(last.type)], triangle, reverse=True)[1]
    return views.move_axis(views.concatenate([earlier, last[None]], 0), 0, -2)
