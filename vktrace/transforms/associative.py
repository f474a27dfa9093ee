"""`associative_scan` as one primitive, for an operator whose state is a few scalars.

Each total is `y[t] = operator(y[t - 1], x[t])`, so tangents obey a linear recurrence, and cotangents obey its
transpose from the other end. Composing linear maps is associative too, so each derivative is one more scan.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vktrace.core import dtypes
from vktrace.core.errors import ShapeError
from vktrace.core.graph import Graph, has_dtypes
from vktrace.core.primitive import Primitive, constant
from vktrace.core.tensor import Tensor
from vktrace.core.tracing import trace
from vktrace.core.types import ArrayType
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.checks import check_axes, check_same_shape, listed, replaced
from vktrace.ops.promotion import common_dtype, promote, wide_float
from vktrace.transforms.forward import Tangent, jvp_graph
from vktrace.transforms.reverse import vjp_graph
from vktrace.transforms.scalar_graphs import apply_to_arrays, scalar_graph

# A larger state fits neither registers nor, for a subgroup's worth of invocations, the least shared memory.
MAX_STATE_WORDS = 48

Combine = Callable[[list[Tensor], list[Tensor]], list[Tensor]]
# The entries of a sparse matrix, by row and column.
Matrix = Mapping[tuple[int, int], Tensor]


def scan_by_halving(combine: Combine, xs: Sequence[Tensor], axis: int, reverse: bool) -> list[Tensor]:
    """Running totals in 2 log(n) rounds of whole arrays, which suits any operator."""

    def part(xs: list[Tensor], start: int, stop: int, stride: int = 1) -> list[Tensor]:
        return [views.cut_axis(x, axis, start, stop, stride) for x in xs]

    def totals(xs: list[Tensor]) -> list[Tensor]:
        """Totals at the odd positions come from a problem of half the size, and give the even ones."""
        length = xs[0].shape[axis]
        if length < 2:
            return xs
        odd = totals(combine(part(xs, 0, length - 1, 2), part(xs, 1, length, 2)))
        even = part(xs, 0, 1)
        if length > 2:
            rest = combine(part(odd, 0, (length - 1) // 2), part(xs, 2, length, 2))
            even = [views.concatenate(promote(*pair), axis) for pair in zip(even, rest, strict=True)]
        return [_interleave(axis, *promote(*pair)) for pair in zip(even, odd, strict=True)]

    flipped = [axis] if reverse else []
    return [views.reverse(x, flipped) for x in totals([views.reverse(x, flipped) for x in xs])]


def _interleave(axis: int, even: Tensor, odd: Tensor) -> Tensor:
    """`even` has as many elements along `axis` as `odd`, or one more."""
    pairs, length = even.shape[axis], even.shape[axis] + odd.shape[axis]
    odd = views.pad(odd, [(0, 2 * pairs - length if other == axis else 0, 0) for other in range(odd.ndim)])
    columns = [views.reshape(x, replaced(x.shape, axis, pairs, 1)) for x in (even, odd)]
    merged = views.reshape(views.concatenate(columns, axis + 1), replaced(even.shape, axis, 2 * pairs))
    return views.cut_axis(merged, axis, 0, length)


def words_each(types: Sequence[ArrayType]) -> int:
    """The room for each scalar of a state, with the padding that a 64-bit one may bring."""
    return max(1, *(type.dtype.itemsize // 4 for type in types))


def _infer(*xs: ArrayType, operator: Graph, axis: int, reverse: bool) -> Sequence[ArrayType]:
    state = [ArrayType((), x.dtype) for x in xs]
    found = [ArrayType(x.shape, x.dtype) for x in (*operator.input_types, *operator.output_types)]
    is_scalar = all(
        (isinstance(node.primitive, ew.Elementwise) or node.primitive is constant)
        and not node.outputs[0].type.shape
        for node in operator.nodes
    )
    if (
        not xs
        or found != state * 3
        or len(operator.outputs) != len(xs)
        or not is_scalar
        or len(xs) * words_each(xs) > MAX_STATE_WORDS
    ):
        raise ShapeError(
            f"The operator of associative_scan must combine two states of scalars like {listed(xs)}."
        )
    check_same_shape("associative_scan", xs)
    check_axes("associative_scan", xs[0], [axis])
    return xs


def _expand(*xs: Tensor, operator: Graph, axis: int, reverse: bool) -> list[Tensor]:
    return scan_by_halving(
        lambda earlier, later: apply_to_arrays(operator, earlier + later), xs, axis, reverse
    )


class _Steps:
    """The steps `y[t] = operator(y[t - 1], x[t])` of a scan, all at once."""

    def __init__(self, xs: Sequence[Tensor], operator: Graph, axis: int, reverse: bool) -> None:
        self._axis, self._reverse, self._count = axis, reverse, len(xs)
        self.totals = associative_scan_p.bind(xs, {"operator": operator, "axis": axis, "reverse": reverse})
        self.is_first = views.iota(xs[0].shape, axis) == (xs[0].shape[axis] - 1 if reverse else 0)
        # The first step has no total before it. Any valid operand will do, since its result is discarded.
        pairs = zip(xs, self.totals, strict=True)
        self.operands = [*(ew.select(self.is_first, x, self.shifted(y, 1)) for x, y in pairs), *xs]
        self.graph = trace(
            lambda *arrays: apply_to_arrays(operator, arrays), [x.type for x in self.operands]
        ).graph

    def shifted(self, x: Tensor, steps: int) -> Tensor:
        """`x` as it was so many steps earlier, with zeros where there were none."""
        before = -steps if self._reverse else steps
        return views.pad(
            x, [(before, -before, 0) if axis == self._axis else (0, 0, 0) for axis in range(x.ndim)]
        )

    def slopes(self) -> Matrix:
        """The derivative of each scalar of `y[t]` by each of `y[t - 1]`, where it is not plainly zero."""
        slopes: dict[tuple[int, int], Tensor] = {}
        for column, x in enumerate(self.operands[: self._count]):
            if x.dtype in dtypes.DIFFERENTIABLE:
                seeds = [views.full(x.type, 1) if n == column else None for n in range(2 * self._count)]
                tangents = jvp_graph(self.graph, self.operands, seeds)[1]
                slopes |= {(row, column): slope for row, slope in enumerate(tangents) if slope is not None}
        return slopes


def _recurrence(matrix: Matrix, terms: Sequence[Tangent], axis: int, reverse: bool) -> list[Tangent]:
    """Solves `z[t] = matrix[t] @ z[t - 1] + terms[t]` in 32 bits or more, without what is plainly zero."""
    # The product of many steps has an entry wherever a path leads from the column to the row.
    entries = set(matrix)
    for middle in range(len(terms)):
        rows, columns = [i for i, j in entries if j == middle], [j for i, j in entries if i == middle]
        entries.update(itertools.product(rows, columns))
    given = {n: term for n, term in enumerate(terms) if term is not None}
    live = sorted(given.keys() | {row for row, column in entries if column in given})
    if not live:
        return list(terms)
    # A state is an affine map, whose constant terms make the column -1.
    fields = [*((row, -1) for row in live), *sorted(entry for entry in entries if entry[1] in live)]

    def compose(*scalars: Tensor) -> list[Tensor]:
        earlier, later = (dict(zip(fields, scalars[n:], strict=False)) for n in (0, len(fields)))
        results = []
        for row, column in fields:
            products = [
                later[row, n] * earlier[n, column]
                for n in live
                if (row, n) in later and (n, column) in earlier
            ]
            summands = [*products, later[row, -1]] if column < 0 else products
            results.append(functools.reduce(ew.add, summands or [views.zeros(scalars[0].type)]))
        return results

    known = {**matrix, **{(row, -1): term for row, term in given.items()}}
    dtype = wide_float(common_dtype(*known.values())[0])
    zeros = views.zeros(known[min(given), -1].type.with_dtype(dtype))
    state = [ew.convert(known.get(field, zeros), dtype) for field in fields]
    params: dict[str, Any] = {
        "operator": scalar_graph(compose, [dtype] * 2 * len(fields)),
        "axis": axis,
        "reverse": reverse,
    }
    fits = len(state) * words_each([zeros.type]) <= MAX_STATE_WORDS
    solved = associative_scan_p.bind(state, params) if fits else _expand(*state, **params)
    return [dict(zip(live, solved, strict=False)).get(n) for n in range(len(terms))]


def _like(tangents: Sequence[Tangent], xs: Sequence[Tensor]) -> list[Tangent]:
    return [None if t is None else ew.convert(t, x.dtype) for t, x in zip(tangents, xs, strict=True)]


def _where_first(steps: _Steps, firsts: Sequence[Tangent], others: Sequence[Tangent]) -> list[Tangent]:
    def choose(first: Tangent, other: Tangent, x: Tensor) -> Tangent:
        is_zero = first is None and other is None
        return None if is_zero else ew.select(steps.is_first, *views.or_zeros([first, other], [x, x]))

    return list(itertools.starmap(choose, zip(firsts, others, steps.totals, strict=True)))


def _rounds_if_complex(xs: Sequence[Tensor], operator: Graph, **params: Any) -> Graph | None:
    """A step that takes conjugates has no single slope, so a complex scan is differentiated in rounds."""
    if not has_dtypes(operator, dtypes.COMPLEX):
        return None
    return trace(lambda *own: _expand(*own, operator=operator, **params), [x.type for x in xs]).graph


def _jvp(xs: Sequence[Tensor], tangents: Sequence[Tangent], operator: Graph, axis: int, reverse: bool) -> Any:
    if rounds := _rounds_if_complex(xs, operator, axis=axis, reverse=reverse):
        return jvp_graph(rounds, xs, tangents)
    steps = _Steps(xs, operator, axis, reverse)
    direct = jvp_graph(steps.graph, steps.operands, [*[None] * len(xs), *tangents])[1]
    terms = _where_first(steps, tangents, direct)
    return steps.totals, _like(_recurrence(steps.slopes(), terms, axis, reverse), xs)


def _vjp(xs: Sequence[Tensor], active: Sequence[bool], operator: Graph, axis: int, reverse: bool) -> Any:
    if rounds := _rounds_if_complex(xs, operator, axis=axis, reverse=reverse):
        return vjp_graph(rounds, xs, active)
    steps = _Steps(xs, operator, axis, reverse)

    def pullback(cotangents: Sequence[Tangent]) -> list[Tangent]:
        transposed = {(column, row): steps.shifted(x, -1) for (row, column), x in steps.slopes().items()}
        totals = _like(_recurrence(transposed, cotangents, axis, not reverse), xs)
        direct = vjp_graph(steps.graph, steps.operands, [*[False] * len(xs), *active])[1](totals)
        return _where_first(steps, totals, direct[len(xs) :])

    return steps.totals, pullback


# The running totals along `axis` of states whose scalars are the elements of arrays of one shape.
# `operator` is a graph of scalars, from an earlier state and a later one to their total.
associative_scan_p: Primitive = Primitive(
    "associative_scan",
    infer=_infer,
    expand=_expand,
    has_kernel=True,
    joint_jvp=_jvp,
    joint_vjp=_vjp,
    joint_batch=lambda xs, batched, size, operator, axis, reverse: (
        associative_scan_p.bind(
            views.with_batch_axis(xs, batched, size),
            {"operator": operator, "axis": axis + 1, "reverse": reverse},
        ),
        [True] * len(xs),
    ),
)
