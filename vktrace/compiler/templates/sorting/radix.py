"""The templates of a radix sort. A workgroup orders a *tile* of keys by one byte at a time."""

from typing import NamedTuple

from vktrace.compiler import sizes
from vktrace.compiler.codegen import scalars
from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.shader import Launch, Shader, shared_array
from vktrace.compiler.index import variable
from vktrace.compiler.primitives import count_digits, move_by_digit, sort_tiles
from vktrace.compiler.target import Target
from vktrace.compiler.template import Operands, Shared, Template, bytes_of
from vktrace.compiler.templates.sorting.keys import load_key
from vktrace.core.dtypes import UINT32
from vktrace.core.graph import Node

DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS
# The kernel holds a ballot in one word.
MAX_LANES = 32


class Share(NamedTuple):
    """How a workgroup holds a tile."""

    subgroups: int
    lanes: int
    held: int

    @property
    def places(self) -> int:
        return self.subgroups * self.lanes * self.held


def _shared(share: Share) -> list[Shared]:
    return [
        shared_array("counts", UINT32, share.subgroups, DIGITS),
        shared_array("exchanged", UINT32, share.places),
        shared_array("offsets", UINT32, DIGITS),
        shared_array("sums", UINT32, 2, share.subgroups),
    ]


def _largest_share(target: Target) -> Share:
    assert target.subgroup_size
    subgroups, held = target.model.radix_tile
    lanes = target.subgroup_size
    share = Share(sizes.workgroup_size(target, subgroups * lanes) // lanes, lanes, held)
    while bytes_of(_shared(share)) > target.shared_bytes:
        share = share._replace(subgroups=share.subgroups // 2)
    return share


def longest_tile(target: Target) -> int:
    """0 if the device cannot run these kernels."""
    return _largest_share(target).places if target.subgroup_size and target.subgroup_size <= MAX_LANES else 0


def _share(tile: int, target: Target) -> Share:
    """Every subgroup has a count for each digit, which repays about as many keys. More take registers."""
    most = _largest_share(target)
    subgroups = min(
        most.subgroups, sizes.power_of_two_above(sizes.ceil_div(2 * tile, most.lanes * most.held))
    )
    return Share(subgroups, most.lanes, sizes.ceil_div(tile, subgroups * most.lanes))


def _write(shader: Shader, node: Node, share: Share) -> Launch:
    is_one_pass, tile, type = node.primitive is move_by_digit, node.params["tile"], node.outputs[0].type
    order, keys, totals = node.inputs if is_one_pass else (None, node.inputs[0], None)
    stores = []
    for result in node.outputs:
        block = Block(shader)
        if result in shader.fusion.stored:
            element = block.let(
                scalars.glsl_type(result.type.dtype), scalars.from_bits("word", result.type.dtype)
            )
            block.write(result, variable("destination", type.size), element)
        stores.append(block.text())
    tiles = type.size // type.shape[-1] * sizes.ceil_div(type.shape[-1], tile)
    return shader.launch(
        tiles,
        subgroups=True,
        is_one_pass=int(is_one_pass),
        subgroup_count=share.subgroups,
        lanes=share.lanes,
        held=share.held,
        tile=tile,
        tiles=tiles,
        length=type.shape[-1],
        first_bit=node.params.get("shift", 0),
        end_bit=node.params["shift"] + DIGIT_BITS if is_one_pass else node.params["bits"],
        load_key=load_key(shader, keys),
        load_payload=load_key(shader, order) if order else "return int(source % LENGTH);",
        payload_type=scalars.glsl_type(type.dtype),
        payload_bits=scalars.to_bits(["payload"], type.dtype),
        load_total=load_key(shader, totals) if totals else "return 0u;",
        store_payload=stores[0],
        store_key=stores[1],
    )


def _write_counts(shader: Shader, node: Node, plan: None) -> Launch:
    (keys,), (counts,), store = node.inputs, node.outputs, Block(shader)
    store.write(counts, variable("destination", counts.type.size), "count")
    return shader.launch(
        counts.type.size // DIGITS,
        threads=sizes.workgroup_size(shader.target),
        tiles=counts.type.size // DIGITS,
        length=keys.type.shape[-1],
        load_key=load_key(shader, keys),
        store=store.text(),
        **node.params,
    )


RADIX = Template(
    "radix",
    (sort_tiles, move_by_digit),
    _write,
    describe=lambda node, orders: node.params["tile"],
    plans=lambda tile, target: [_share(tile, target)],
    shared=lambda tile, share, target: _shared(share),
    operands=Operands.FORMULAS,
    optional_results=lambda node: node.outputs[1:],
)
COUNTS = Template(
    "radix_counts",
    (count_digits,),
    _write_counts,
    shared=lambda problem, plan, target: [shared_array("counts", UINT32, DIGITS)],
    operands=Operands.FORMULAS,
)
