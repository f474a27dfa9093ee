"""Finds the first or the last few of an order, as `top_k` needs, in about one pass over the keys.

Cut a row into chunks, and order those by their least key. The k first keys all lie in the k first chunks,
because a key of any later chunk has k others before it. That leaves two far shorter problems.
"""

import math

from vktrace.compiler import sizes
from vktrace.compiler.passes.legalize import legal_form
from vktrace.compiler.primitives import order_end
from vktrace.compiler.target import Target
from vktrace.compiler.templates.rows.template import fold_rows
from vktrace.compiler.templates.sorting import radix
from vktrace.compiler.templates.sorting.keys import as_unsigned, bit_count, largest_like, settled
from vktrace.compiler.templates.sorting.whole import sorted_order
from vktrace.core import dtypes
from vktrace.core.graph import Node
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.indexing import take_along_last
from vktrace.ops.reductions import reduce_min

# With shorter chunks, the two problems together are no smaller than the whole.
SHORTEST_CHUNK = 4
# So many rounds of two reductions, over a row that stays in registers, still make one kernel.
# Each round works on every key, so many rows must be shorter by the number of rounds.
MAX_ROUNDS = 8
LONGEST_ROW_FOR_ROUNDS = 2048


@legal_form(order_end)
def _legal_form(target: Target, node: Node, keys: Tensor) -> Tensor:
    count, last = node.params["count"], [keys.ndim - 1]
    if not node.params["from_end"]:
        return _first(keys, count, False, target)
    # Of equal keys the later comes last, and so first in the mirror image.
    return keys.shape[-1] - 1 - views.reverse(_first(views.reverse(keys, last), count, True, target), last)


def _first(keys: Tensor, count: int, descending: bool, target: Target) -> Tensor:
    length, last = keys.shape[-1], keys.ndim - 1
    is_small = keys.size <= target.model.most_merged_keys
    if count <= MAX_ROUNDS and length * (1 if is_small else count) <= LONGEST_ROW_FOR_ROUNDS:
        return _one_by_one(as_unsigned(settled(keys), descending), count, target)
    chunk = sizes.power_of_two_above(math.isqrt(length // count) * 3 // 4 + 1)
    is_one_wave = length <= radix.longest_tile(target) and is_small
    if chunk < SHORTEST_CHUNK or is_one_wave:
        order = sorted_order(as_unsigned(keys, descending), bit_count(keys), target)
        return views.cut_axis(order, last, 0, count)

    keys, chunks = settled(keys), sizes.ceil_div(length, chunk)
    chosen = _first(_least_of_chunks(keys, chunk, descending, target), count, False, target)
    # In the order of the row, so that ties among the candidates still go to the earliest.
    chosen = take_along_last(
        chosen, sorted_order(ew.convert(chosen, dtypes.UINT32), chunks.bit_length(), target)
    )
    shape = (*chosen.shape, chunk)
    positions = views.restore_axes(chosen, [last + 1], shape) * chunk + views.iota(shape, -1)
    positions = views.reshape(positions, (*keys.shape[:-1], count * chunk))
    candidates = as_unsigned(take_along_last(keys, positions), descending)
    candidates = ew.select(positions < length, candidates, largest_like(candidates))
    return take_along_last(positions, _first(candidates, count, False, target))


def _least_of_chunks(keys: Tensor, chunk: int, descending: bool, target: Target) -> Tensor:
    """A short last chunk is folded apart. Filling it up would have the keys' formula stored."""
    length, minima = keys.shape[-1], []
    whole = length - length % chunk
    for start, stop, each in [(0, whole, chunk), (whole, length, length - whole)]:
        if each:
            part = views.reshape(
                views.cut_axis(keys, -1, start, stop), (*keys.shape[:-1], (stop - start) // each, each)
            )
            minima.append(fold_rows(reduce_min, as_unsigned(part, descending), (keys.ndim,), target))
    return views.concatenate(minima, keys.ndim - 1)


def _one_by_one(keys: Tensor, count: int, target: Target) -> Tensor:
    """Each round finds the least key that comes after the last one found, and then its position."""
    last, positions = keys.ndim - 1, views.iota(keys.shape, -1)
    is_left, found = views.full(keys.type.with_dtype(dtypes.BOOL), True), []

    def least(x: Tensor, among: Tensor) -> Tensor:
        return fold_rows(reduce_min, ew.select(among, x, largest_like(x)), (last,), target)

    for _ in range(count):
        key = views.restore_axes(least(keys, is_left), [last], keys.shape)
        found.append(least(positions, is_left & (keys == key)))
        position = views.restore_axes(found[-1], [last], keys.shape)
        is_left = (keys > key) | ((keys == key) & (positions > position))
    return views.concatenate([views.reshape(x, (*x.shape, 1)) for x in found], last)
