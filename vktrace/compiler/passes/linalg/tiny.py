"""Decompositions of matrices that are lists of scalars. `for_each` runs one in each invocation."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from vktrace.compiler.passes.linalg.steps import or_nan, reflection, unit_for
from vktrace.compiler.primitives import in_registers
from vktrace.compiler.target import Target
from vktrace.core import dtypes
from vktrace.core.graph import Graph
from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.ops import elementwise as ew
from vktrace.ops import transcendental as of
from vktrace.ops import views
from vktrace.ops.complex import conj, divided, real, scaled, size_of, squared_magnitude
from vktrace.ops.promotion import choose
from vktrace.transforms.scalar_graphs import scalar_graph

Vector = list[Tensor]
Matrix = list[Vector]


def fit(target: Target, *arrays: Tensor) -> bool:
    """Whether no axis of an example is longer than a tiny matrix's."""
    return all(max(x.shape[1:]) <= target.model.largest_tiny_matrix for x in arrays)


def for_each(algorithm: Callable[..., Sequence[Any]], *arrays: Tensor, **options: Any) -> list[Tensor]:
    """`algorithm` maps one example of each array, as nested lists, to a list of such."""
    examples = tuple(ArrayType(x.shape[1:], x.dtype) for x in arrays)
    body, shapes = _traced(algorithm, examples, *options.items())
    rows = [views.reshape(x, (len(x), x.size // len(x))) for x in arrays]
    results = in_registers.bind(rows, {"body": body, "counts": tuple(map(math.prod, shapes))})
    return [views.reshape(x, (len(x), *shape)) for x, shape in zip(results, shapes, strict=True)]


@functools.lru_cache(maxsize=256)
def _traced(
    algorithm: Callable[..., Sequence[Any]], examples: tuple[ArrayType, ...], *options: tuple[str, Any]
) -> tuple[Graph, list[tuple[int, ...]]]:
    shapes: list[tuple[int, ...]] = []

    def flat(*scalars: Tensor) -> Vector:
        remaining = iter(scalars)

        def nested(shape: tuple[int, ...]) -> Any:
            return [nested(shape[1:]) for _ in range(shape[0])] if shape else next(remaining)

        results = algorithm(*(nested(x.shape) for x in examples), **dict(options))
        shapes.extend((len(x), len(x[0])) if isinstance(x[0], list) else (len(x),) for x in results)
        return [
            x for result in results for item in result for x in (item if isinstance(item, list) else [item])
        ]

    return scalar_graph(flat, [x.dtype for x in examples for _ in range(x.size)]), shapes


def total(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, terms)


def transposed(a: Matrix) -> Matrix:
    return [list(line) for line in zip(*a, strict=True)]


def identity(like: Tensor, rows: int, columns: int) -> Matrix:
    return [[views.full(like.type, int(i == j)) for j in range(columns)] for i in range(rows)]


def largest_size(numbers: Iterable[Tensor]) -> Tensor:
    return functools.reduce(ew.maximum, map(size_of, numbers))


def swapped_if(condition: Tensor, first: Vector, second: Vector) -> tuple[Vector, Vector]:
    pairs = list(zip(first, second, strict=True))
    return [ew.select(condition, y, x) for x, y in pairs], [ew.select(condition, x, y) for x, y in pairs]


def _minus(line: Vector, factor: Tensor, other: Vector) -> Vector:
    return [x - factor * y for x, y in zip(line, other, strict=True)]


def solve_lower(a: Matrix, b: Vector, is_unit: bool) -> list[Vector]:
    x: Vector = []
    for line, rest in zip(a, b, strict=True):
        for coefficient, known in zip(line, x, strict=False):
            rest = rest - coefficient * known
        x.append(rest if is_unit else rest / line[len(x)])
    return [x]


def cholesky(a: Matrix) -> list[Matrix]:
    zero, is_definite = views.zeros(a[0][0].type), as_tensor(True)
    for k in range(len(a)):
        root = of.sqrt(real(a[k][k]))
        is_definite, a[k][k] = is_definite & (root > 0), ew.convert(root, zero.dtype)
        for i in range(k + 1, len(a)):
            a[i][k] = divided(a[i][k], root)
            for j in range(k + 1, i + 1):
                a[i][j] = a[i][j] - a[i][k] * conj(a[j][k])
    return [
        [[or_nan(is_definite, x) if j <= i else zero for j, x in enumerate(line)] for i, line in enumerate(a)]
    ]


def _eliminate(lines: Matrix, steps: int, width: int) -> Vector:
    """Eliminates in place, in the first `width` columns. Swaps move whole lines. Returns the pivots."""
    pivots = []
    for k in range(steps):
        best, pivot = size_of(lines[k][k]), as_tensor(np.int32(k))
        for i in range(k + 1, len(lines)):
            is_better = size_of(lines[i][k]) > best
            best, pivot = choose(is_better, size_of(lines[i][k]), best), choose(is_better, i, pivot)
        for i in range(k + 1, len(lines)):
            lines[k], lines[i] = swapped_if(pivot == i, lines[k], lines[i])
        divisor = choose(lines[k][k] == 0, 1, lines[k][k])
        for line in lines[k + 1 :]:
            line[k] = line[k] / divisor
            line[k + 1 : width] = _minus(line[k + 1 : width], line[k], lines[k][k + 1 : width])
        pivots.append(pivot)
    return pivots


def lu(a: Matrix) -> list[Any]:
    width, lines = len(a[0]), [[*line, as_tensor(np.int32(i))] for i, line in enumerate(a)]
    pivots = _eliminate(lines, min(len(a), width), width)
    return [[line[:width] for line in lines], pivots, [line[width] for line in lines]]


def solve(a: Matrix, b: Matrix) -> list[Matrix]:
    """The right side goes through the elimination with the matrix, which is then solved from its end."""
    order, lines = len(a), [left + right for left, right in zip(a, b, strict=True)]
    _eliminate(lines, order, len(lines[0]))
    mirrored = [line[order - 1 :: -1] for line in reversed(lines)]
    sides = transposed([line[order:] for line in reversed(lines)])
    return [transposed([solve_lower(mirrored, side, False)[0][::-1] for side in sides])]


def _reflected(line: Vector, k: int, tail: Vector, tau: Tensor) -> Vector:
    """By the reflection whose v is 1 at k, and then `tail`."""
    weight = tau * total([line[k], *(conj(v) * x for v, x in zip(tail, line[k + 1 :], strict=True))])
    return [*line[:k], line[k] - weight, *_minus(line[k + 1 :], weight, tail)]


def householder(a: Matrix) -> list[Any]:
    units, taus = [unit_for(largest_size(line)) for line in transposed(a)], []
    lines = [[divided(x, unit) for x in line] for line, unit in zip(transposed(a), units, strict=True)]
    zero = views.zeros(ArrayType((), dtypes.real_of(a[0][0].dtype)))
    for k in range(min(len(a), len(lines))):
        line = lines[k]
        beta, tau, scale = reflection(line[k], total(map(squared_magnitude, line[k + 1 :] or [zero])))
        line[k:] = [beta, *(x * scale for x in line[k + 1 :])]
        lines[k + 1 :] = [_reflected(other, k, line[k + 1 :], conj(tau)) for other in lines[k + 1 :]]
        taus.append(tau)
    for k, (line, unit) in enumerate(zip(lines, units, strict=True)):
        line[: k + 1] = [scaled(x, unit) for x in line[: k + 1]]
    return [transposed(lines), taus]


def reflect(packed: Matrix, taus: Vector, c: Matrix, is_transposed: bool) -> list[Matrix]:
    vectors, lines = transposed(packed), transposed(c)
    for k in range(len(taus)) if is_transposed else reversed(range(len(taus))):
        tau = conj(taus[k]) if is_transposed else taus[k]
        lines = [_reflected(line, k, vectors[k][k + 1 :], tau) for line in lines]
    return [transposed(lines)]
