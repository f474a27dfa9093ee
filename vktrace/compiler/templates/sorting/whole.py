"""Chooses how to sort whole rows: by a network, by radix in a workgroup, by merging, or in radix passes."""

from vktrace.compiler import sizes
from vktrace.compiler.passes.legalize import legal_form
from vktrace.compiler.primitives import (
    count_digits,
    merge_runs,
    move_by_digit,
    sort_runs,
    sort_tiles,
    sorted_by,
)
from vktrace.compiler.target import Target
from vktrace.compiler.templates.scan import running_totals
from vktrace.compiler.templates.sorting import network, radix
from vktrace.compiler.templates.sorting.keys import Function, as_function_of, as_unsigned, bit_count, settled
from vktrace.core import dtypes
from vktrace.core.graph import Node
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops import indexing, views
from vktrace.transforms.scalar_graphs import scalar_graph

MERGE_WAYS = 4


@legal_form(indexing.argsort)
def _legal_form(target: Target, node: Node, keys: Tensor) -> Tensor:
    return sorted_order(as_unsigned(keys), bit_count(keys), target)


@legal_form(sorted_by)
def _with_payload(target: Target, node: Node, keys: Tensor, x: Tensor) -> Tensor:
    if 8 in (x.itemsize, keys.itemsize) or not _takes_passes(keys, target):
        return indexing.take_along_last(x, _legal_form(target, node, keys))
    key_of = as_function_of(keys, x)
    return _by_digits(as_unsigned(keys), x, bit_count(keys), target, key_of)[0]


def _takes_passes(keys: Tensor, target: Target) -> bool:
    return (
        0 < MERGE_WAYS * radix.longest_tile(target) < keys.shape[-1]
        and keys.size > target.model.most_merged_keys
    )


def sorted_order(keys: Tensor, bits: int, target: Target) -> Tensor:
    return order_and_keys(keys, bits, target)[0]


def order_and_keys(keys: Tensor, bits: int, target: Target) -> tuple[Tensor, Tensor]:
    """Sorts the last axis stably, for unsigned keys of which only the lowest `bits` are used."""
    length, model, longest = keys.shape[-1], target.model, radix.longest_tile(target)
    if length < 2:
        return views.iota(keys.shape, -1), keys
    if not longest or length <= (network.LONGEST_RUN if bits > 32 else model.longest_network_sort):
        run = min(sizes.power_of_two_above(length), network.LONGEST_RUN)
        keys, order = sort_runs.bind([keys], {"run": run})
        return _merged(keys, order, run)
    if bits > 32:
        words = keys, ew.shift_right(keys, views.full(keys.type, 32))
        low, high = (ew.convert(word, dtypes.UINT32) for word in words)
        order = sorted_order(low, 32, target)
        order = indexing.take_along_last(
            order, sorted_order(indexing.take_along_last(high, order), 32, target)
        )
        return order, indexing.take_along_last(keys, order)
    if _takes_passes(keys, target):
        return _by_digits(keys, views.iota(keys.shape, -1), bits, target)
    # Tiles of one length leave the least padding.
    tile = sizes.ceil_div(length, sizes.ceil_div(length, longest))
    order, keys = sort_tiles.bind([keys], {"tile": tile, "bits": bits})
    return _merged(keys, order, tile)


def _merged(keys: Tensor, order: Tensor, run: int) -> tuple[Tensor, Tensor]:
    while run < keys.shape[-1]:
        ways = min(MERGE_WAYS, sizes.ceil_div(keys.shape[-1], run))
        keys, order = merge_runs.bind([keys, order], {"run": run, "ways": ways})
        run *= ways
    return order, keys


def _by_digits(
    keys: Tensor, payload: Tensor, bits: int, target: Target, key_of: Function | None = None
) -> tuple[Tensor, Tensor]:
    """A pass for each byte, from the lowest. Workgroups cannot wait for each other, so they count first.

    If `key_of` computes the keys from the payload, they are never stored, which halves the traffic.
    """
    payload = settled(payload) if key_of else payload
    # With half the registers, more workgroups hide the scattered stores.
    tile = radix.longest_tile(target) // 2
    add = scalar_graph(lambda *pair: [ew.add(*pair)], [keys.dtype] * 2)
    for shift in range(0, bits, radix.DIGIT_BITS):
        keys, params = (
            as_unsigned(key_of(payload)) if key_of else settled(keys),
            {"tile": tile, "shift": shift},
        )
        totals = running_totals([count_digits(keys, **params)], add, 1, False, target)
        payload, keys = move_by_digit.bind([payload, keys, *totals], params)
    return payload, keys
