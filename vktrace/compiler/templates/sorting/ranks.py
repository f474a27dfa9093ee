"""Finds the key of a given rank, as a median needs, by counting digits from the highest down."""

import math

from vktrace.compiler import sizes
from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.shader import Launch, Shader, shared_array
from vktrace.compiler.index import variable
from vktrace.compiler.passes.legalize import legal_form
from vktrace.compiler.primitives import find_rank, order_at
from vktrace.compiler.target import Target
from vktrace.compiler.template import Operands, Template
from vktrace.compiler.templates.sorting.keys import as_unsigned, bit_count, load_key, settled
from vktrace.core.dtypes import INT32, UINT32
from vktrace.core.graph import Node
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.indexing import argsort, gather, scatter
from vktrace.ops.reductions import cumulative_sum, reduce_sum

# The bits that a round settles: within a kernel, and where each round is a pass over memory.
KERNEL_BITS = 4
PASS_BITS = 11


def _longest_held(target: Target) -> int:
    """The longest row that a workgroup keeps in registers."""
    model = target.model
    return sizes.workgroup_size(target, model.invocations_per_core) * model.usual_row_elements


@legal_form(order_at)
def _legal_form(target: Target, node: Node, keys: Tensor, rows: Tensor, ranks: Tensor) -> Tensor:
    bits, length = bit_count(keys), keys.shape[1]
    is_held = length <= _longest_held(target)
    if bits > 32 or (not is_held and keys.size <= target.model.most_merged_keys):
        return gather(argsort(keys), rows, ranks)
    if is_held:
        return find_rank(as_unsigned(gather(keys, rows)), ranks, bits=bits)
    keys = settled(keys)
    key, ties_before = _key_of_rank(keys, rows, ranks)
    return _position_of_match(as_unsigned(gather(keys, rows)) == _along(key, length), ties_before)


def _along(x: Tensor, length: int) -> Tensor:
    return views.restore_axes(x, [1], (len(x), length))


def _bucket_of_rank(counts: Tensor, ranks: Tensor) -> tuple[Tensor, Tensor]:
    """For rows of buckets of so many items: which bucket holds each rank, and the rank within it."""
    is_passed = ew.convert(cumulative_sum(counts) <= _along(ranks, counts.shape[1]), INT32)
    return reduce_sum.over(is_passed, [1]), ranks - reduce_sum.over(is_passed * counts, [1])


def _histograms(digits: Tensor, width: int) -> Tensor:
    digits, table = ew.convert(digits, INT32), views.zeros(ArrayType((len(digits), 1 << width), INT32))
    return scatter(table, views.full(digits.type, 1), views.iota(digits.shape), digits, mode="add")


def _key_of_rank(keys: Tensor, rows: Tensor, ranks: Tensor) -> tuple[Tensor, Tensor]:
    """The key, and its rank among those that equal it."""
    bits, known = bit_count(keys), views.zeros(ranks.type.with_dtype(UINT32))
    while bits:
        is_first, width = bits == bit_count(keys), sizes.ceil_div(bits, sizes.ceil_div(bits, PASS_BITS))
        bits, known = bits - width, known * (1 << width)
        lines = as_unsigned(keys if is_first else gather(keys, rows))
        digits = ew.shift_right(lines, views.full(lines.type, bits))
        if is_first:  # All ranks of a row share these counts.
            counts = gather(_histograms(digits, width), rows)
        else:  # The digit of a key with other leading bits is out of range, so the scatter drops it.
            counts = _histograms(digits - _along(known, lines.shape[1]), width)
        digit, ranks = _bucket_of_rank(counts, ranks)
        known = known + ew.convert(digit, UINT32)
    return known, ranks


def _position_of_match(matches: Tensor, number: Tensor) -> Tensor:
    """The position, in each row, of the match that has `number` matches before it."""
    length = sizes.power_of_two_above(math.isqrt(matches.shape[1]))
    parts = views.split_axis(
        ew.convert(matches, INT32), 1, sizes.ceil_div(matches.shape[1], length), length, 0
    )
    part, number = _bucket_of_rank(reduce_sum.over(parts, [2]), number)
    return part * length + _bucket_of_rank(gather(parts, views.iota(part.shape), part), number)[0]


def _rounds(node: Node) -> tuple[int, int]:
    """Those for the keys, and those for keys and positions together."""
    for_keys = sizes.ceil_div(node.params["bits"], KERNEL_BITS)
    return for_keys, for_keys + sizes.ceil_div(node.inputs[0].type.shape[1].bit_length(), KERNEL_BITS)


def _write(shader: Shader, node: Node, plan: None) -> Launch:
    (keys, ranks), store, model = node.inputs, Block(shader), shader.target.model
    (rows, length), (key_rounds, rounds) = keys.type.shape, _rounds(node)
    store.write(node.outputs[0], variable("row", rows), "position")
    threads = sizes.round_up(sizes.ceil_div(length, model.usual_row_elements), model.lanes)
    return shader.launch(
        rows,
        threads=sizes.workgroup_size(shader.target, threads),
        rows=rows,
        length=length,
        key_rounds=key_rounds,
        rounds=rounds,
        load_key=load_key(shader, keys),
        load_rank=load_key(shader, ranks),
        store=store.text(),
    )


RANK = Template(
    "find_rank",
    (find_rank,),
    _write,
    describe=lambda node, orders: _rounds(node)[1],
    shared=lambda rounds, plan, target: [shared_array("counts", UINT32, rounds << KERNEL_BITS)],
    operands=Operands.FORMULAS,
)
