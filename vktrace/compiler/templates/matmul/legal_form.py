"""Gives every product one batch axis, aligned rows and a depth that occupies the device."""

import functools
import math
from collections.abc import Callable
from typing import Any

from vktrace.compiler.passes.legalize import legal_form
from vktrace.compiler.passes.simplify import without_widening
from vktrace.compiler.primitives import rearranged
from vktrace.compiler.sizes import MAX_DEPTH, ceil_div, round_up, split_length
from vktrace.compiler.target import Target
from vktrace.compiler.templates.matmul import scaled, scaling, tiles
from vktrace.compiler.templates.matmul.problem import Problem
from vktrace.compiler.templates.matrices import matrix_shape
from vktrace.compiler.templates.rows.template import fold_rows
from vktrace.core import dtypes
from vktrace.core.graph import Node
from vktrace.core.primitive import Primitive
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.matmul import matmul, matmul_p, swap_last
from vktrace.ops.reductions import reduce_sum

# The numbers of parts that are tried.
SPLITS = (*range(2, 9), 12, 16, 32, 64, 128, 256)


@legal_form(matmul_p)
def _legal_form(target: Target, node: Node, a: Tensor, b: Tensor) -> Tensor:
    if a.shape[-2] == b.shape[-1] == 1:
        return _dot(target, a, b, node.params["dtype"])
    if node.params["precision"] == "tensorfloat32":
        a, b = _narrowed(a, b)
    return _matmul(target, a, b, **node.params)


def _narrowed(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Operands that were both cast up from one 16-bit dtype need neither pieces nor scales."""
    for dtype in (dtypes.FLOAT16, dtypes.BFLOAT16):
        left, right = without_widening(a, dtype), without_widening(b, dtype)
        if left.dtype == right.dtype == dtype:
            return left, right
    return a, b


def _dot(target: Target, a: Tensor, b: Tensor, dtype: Any) -> Tensor:
    """A row times a column is a sum, which fuses with the work that makes them."""
    row, column = (ew.convert(views.reshape(x, a.shape), dtypes.widened(dtype)) for x in (a, b))
    total = fold_rows(reduce_sum, ew.multiply(row, column), (a.ndim - 1,), target)
    return views.reshape(ew.convert(total, dtype), (*a.shape[:-1], 1))


def _matmul(target: Target, a: Tensor, b: Tensor, dtype: Any, precision: str) -> Tensor:
    shape = (*a.shape[:-1], b.shape[-1])
    a, b = (views.reshape(x, (math.prod(shape[:-2]), *x.shape[-2:])) for x in (a, b))
    problem = Problem.of(a.type, b.type, precision)
    if _splits_into_halves(problem, target):
        return views.reshape(_matmul(target, *bfloat16_triples(a, b), dtype, "highest"), shape)
    if _is_worth_scaling(problem, target) and not any(map(scaling.repeats_elements, (a, b))):
        return views.reshape(_scaled_matmul(target, a, b, dtype, precision), shape)
    if min(problem.m, problem.n, problem.k) >= target.model.many_lines and matrix_shape(
        problem.dtype, target
    ):
        a, b = _with_aligned_rows(a, target), _with_aligned_rows(b, target)
        if (a.shape[1:], b.shape[1:]) != ((problem.m, problem.k), (problem.k, problem.n)):
            depth = max(a.shape[2], b.shape[1])
            a, b = views.split_axis(a, 2, 1, depth, 0), views.split_axis(b, 1, 1, depth, 0)
            a, b = views.reshape(a, (*a.shape[:2], depth)), views.reshape(b, (len(b), depth, b.shape[3]))
            product = _split_matmul(target, a, b, dtype, precision)
            return views.reshape(views.cut(product, (0, 0, 0), (problem.batch, problem.m, problem.n)), shape)
    return views.reshape(_split_matmul(target, a, b, dtype, precision), shape)


def _with_aligned_rows(x: Tensor, target: Target) -> Tensor:
    """`x`, or a zero-padded copy if its rows in memory are of a length that rules out vector loads."""
    stored, is_transposed = scaling.as_stored(x)  # So that products of `y` and `y.T` share one copy.
    columns = stored.shape[2]
    if columns % 8 == 0 or columns < target.model.shortest_realigned_row:
        return x
    padded = rearranged(views.pad(stored, [(0, 0, 0), (0, 0, 0), (0, -columns % 64, 0)]))
    return swap_last(padded) if is_transposed else padded


def _in_parts(a: Tensor, b: Tensor, parts: int, length: int) -> tuple[Tensor, Tensor]:
    """Parts of the depth become further matrices of the batch."""
    if parts == 1:
        return a, b
    count, rows, columns = parts * len(a), a.shape[1], b.shape[2]
    return (
        views.reshape(views.move_axis(views.split_axis(a, 2, parts, length, 0), 2, 0), (count, rows, length)),
        views.reshape(
            views.move_axis(views.split_axis(b, 1, parts, length, 0), 1, 0), (count, length, columns)
        ),
    )


def _sum_of_parts(product: Callable[..., Tensor], parts: int, dtype: Any, target: Target) -> Tensor:
    if parts == 1:
        return product(dtype=dtype)
    partial = product(dtype=dtypes.widened(dtype))
    partial = views.reshape(partial, (parts, len(partial) // parts, *partial.shape[1:]))
    return ew.convert(fold_rows(reduce_sum, partial, (0,), target), dtype)


def _split_matmul(target: Target, a: Tensor, b: Tensor, dtype: Any, precision: str) -> Tensor:
    """A deep product with few outputs is split along its depth."""
    parts, length = _parts(Problem.of(a.type, b.type, precision), target)
    product = functools.partial(matmul, *_in_parts(a, b, parts, length), precision=precision)
    return _sum_of_parts(product, parts, dtype, target)


def _scaled_matmul(target: Target, a: Tensor, b: Tensor, dtype: Any, precision: str) -> Tensor:
    parts, length = _parts(Problem.of(a.type, b.type, precision), target, scaled.scaled_matmul)
    left, right = scaling.scaled(a), scaling.scaled(b)
    operands = (
        *_in_parts(a, b, parts, length),
        *_in_parts(left.halves, right.halves, parts, length),
        *_in_parts(left.is_unfit, right.is_unfit, parts, length // scaling.BLOCK),
        *_in_parts(left.exponent, right.exponent, parts, length // scaling.BLOCK),
    )
    product = functools.partial(scaled.scaled_matmul, *operands, precision=precision)
    return _sum_of_parts(product, parts, dtype, target)


def _is_worth_scaling(problem: Problem, target: Target) -> bool:
    """Whether one product of float16 and the passes that prepare it beat two of bfloat16."""
    is_ruled_out = target.preferred_matmul in ("registers", "pieces")
    if is_ruled_out or not tiles.ranked(problem, target, scaled.scaled_matmul):
        return False
    model, elements = target.model, problem.batch * (problem.m + problem.n) * problem.k
    preparing = elements * model.bytes_to_scale / model.bytes_per_microsecond + model.dispatch_time
    with_copies, without = (
        _time(problem, _parts(problem, target, primitive), target, primitive)
        for primitive in (scaled.scaled_matmul, matmul_p)
    )
    return target.preferred_matmul == "scaled" or preparing + with_copies < without


def _time(problem: Problem, split: tuple[int, int], target: Target, primitive: Primitive) -> float:
    return min(
        tiles.estimate(problem, tile, target, *split) for tile in tiles.ranked(problem, target, primitive)
    )


def bfloat16_triples(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """bfloat16 operands of three times the depth, whose product is that of the float32 `a` and `b`.

    With `x = high + low`, only `low * low` is left out. The small terms come first, so they are not absorbed.
    """

    def split(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        largest, is_finite = views.full(x.type, 3.38e38), ew.is_finite(x)
        finite = ew.select(is_finite, x, views.zeros(x.type))
        high = ew.convert(ew.minimum(ew.maximum(finite, -largest), largest), dtypes.BFLOAT16)
        low = ew.convert(finite - ew.convert(high, x.dtype), dtypes.BFLOAT16)
        # An infinity takes part in one product only, since the others could multiply it by zero.
        return low, high, ew.select(is_finite, high, ew.convert(x, dtypes.BFLOAT16))

    (a_low, a_high, a_any), (b_low, b_high, b_any) = split(a), split(b)
    return views.concatenate([a_low, a_high, a_any], 2), views.concatenate([b_high, b_low, b_any], 1)


def _splits_into_halves(problem: Problem, target: Target) -> bool:
    """Whether a float32 product should run as three of bfloat16."""
    is_allowed = problem.precision == "high" and problem.dtype == dtypes.FLOAT32
    return (
        is_allowed
        and min(problem.m, problem.n) >= target.model.many_lines
        and matrix_shape(dtypes.BFLOAT16, target) is not None
    )


@functools.lru_cache(maxsize=1024)
def _parts(problem: Problem, target: Target, primitive: Primitive = matmul_p) -> tuple[int, int]:
    """Into how many parts of what length to split the depth."""
    model, depth = target.model, problem.k
    fewest = ceil_div(depth, MAX_DEPTH if primitive is matmul_p else scaled.MAX_DEPTH)
    if problem.is_thin(target):
        groups = problem.batch * ceil_div(problem.m, 4) * ceil_div(problem.n, 8)
        wanted = min(model.multiplying_groups_per_core * target.cores // groups, depth // model.shortest_part)
        return split_length(depth, max(wanted, fewest), 64)
    counts = [n for n in SPLITS if n >= fewest and depth >= max(model.many_lines * n, model.shallowest_split)]
    even = [split_length(depth, count, 64) for count in (1, *counts) if count >= fewest]
    lengths = [round_up(ceil_div(depth, count), 64) for count in counts]
    ragged = [(ceil_div(depth, length), length) for length in lengths]
    shortest = round_up(ceil_div(depth, fewest), 64)
    return min(
        dict.fromkeys(split for split in even + ragged if split[1] <= shortest)
        or [(ceil_div(depth, shortest), shortest)],
        key=lambda split: _time(problem, split, target, primitive),
    )
