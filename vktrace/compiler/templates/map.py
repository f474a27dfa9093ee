"""The template for groups in which each invocation works alone on a few elements."""

import contextlib
import itertools
import math
from typing import Any

from vktrace.compiler import sizes
from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.shader import Launch, Shader
from vktrace.compiler.fusion.access import element
from vktrace.compiler.fusion.bundles import best_bundling
from vktrace.compiler.fusion.groups import Group
from vktrace.compiler.fusion.strides import Crossing, crossing
from vktrace.compiler.index import Index, unravel, variable
from vktrace.compiler.primitives import serial_fold
from vktrace.compiler.template import Operands, Template
from vktrace.compiler.templates.bundles import write_bundles
from vktrace.compiler.templates.rows.totals import total_slots
from vktrace.core.graph import Node
from vktrace.core.primitive import constant
from vktrace.ops.elementwise import Elementwise
from vktrace.ops.indexing import update_slice
from vktrace.ops.view_family import View
from vktrace.ops.views import concatenate_p, iota_p

# In a transpose, this many vectors lie side by side in the result, and the next ones do so in the source.
SIDE_BY_SIDE = 8
MAX_PATCH_NODES = 1200


def launch_items(shader: Shader, items: int, **slots: Any) -> Launch:
    """One invocation for each item."""
    threads = min(sizes.workgroup_size(shader.target), sizes.round_up(items, shader.target.model.lanes))
    return shader.launch(
        sizes.ceil_div(items, threads), threads=threads, items=items, **slots, **total_slots(shader)
    )


def group_crossing(shader: Shader) -> Crossing | None:
    if shader.group.size < shader.target.model.small_size:
        return None
    fusion, nodes = shader.fusion, (member.node for member in shader.group.members)
    found = (crossing(fusion.roots, node, fusion.accesses[node], shader.group.size) for node in nodes)
    return next(filter(None, found), None)


def _elements_in_hand(shader: Shader, group: Group) -> int:
    """As many as make a vector. Longer runs than a sector are better read one for each invocation."""
    model, own = shader.target.model, element(group.size).atom
    if group.size < model.smallest_vector_map:
        return 1
    folds = (member.node for member in group.members if member.node.primitive is serial_fold)
    reads = (read for node in folds for read in shader.fusion.accesses[node].reads)
    runs = (step * root.type.dtype.itemsize for root, at in reads for atom, step in at.terms if atom == own)
    run = max(runs, default=0)
    most = shader.vector_width(group) if run < model.sector_bytes else 1
    return sizes.dividing_width(group.size, most)


def _write(shader: Shader, node: Node, plan: None) -> Launch:
    """Sibling groups take consecutive ranges of the items, each of whole workgroups."""
    fusion = shader.fusion
    may_own = len(shader.groups) == 1 and not (shader.in_place or shader.group.totals)
    if may_own and (bundling := best_bundling(shader.group, fusion.accesses, fusion.roots)):
        return write_bundles(shader, bundling)
    if len(shader.groups) == 1 and (across := group_crossing(shader)):
        return _transposing_kernel(shader, across)
    block, start = Block(shader), 0
    for group in shader.groups:
        width = _elements_in_hand(shader, group)
        items, is_alone = group.size // width, len(shader.groups) == 1
        start = sizes.round_up(start, sizes.workgroup_size(shader.target))
        with contextlib.nullcontext() if is_alone else block.scope(f"if (item - {start}u < {items}u)"):
            # Some drivers load from uniform addresses even in a branch that is not taken.
            own = "item" if is_alone else block.let("uint", f"min(item - {start}u, {items - 1}u)")
            for part in range(width):
                block.run(group.members, variable(own, items) * width + part)
            block.flush()
        start += items
    return launch_items(shader, start, body=block.text())


def crosswise(size: int, across: Crossing, side: int) -> tuple[int, Index, Index]:
    """Cover `size` places by going down strips of `side` columns, of which the last may overhang.

    Returns the number of items, and the line and the column of each.
    """
    strips = sizes.ceil_div(across.columns, side)
    shape = size // (across.lines * across.columns), strips, across.lines, side
    sheet, strip, line, column = unravel(variable("item", math.prod(shape)), shape)
    return math.prod(shape), sheet * across.lines + line, strip * side + column


def _transposing_kernel(shader: Shader, across: Crossing) -> Launch:
    """A map whose items are square patches, so that its loads are vectors as well as its stores."""
    block, group = Block(shader), shader.group
    most = shader.vector_width(group)
    while most > 1 and most * most * group.nodes > MAX_PATCH_NODES:
        most //= 2
    height, width = (sizes.dividing_width(length, most) for length in across)
    patches = Crossing(across.lines // height, across.columns // width)
    side = min(SIDE_BY_SIDE * (2 if width == 1 else 1), patches.columns)
    items, line, column = crosswise(group.size // (height * width), patches, side)
    conditions: list[str] = []
    corner = line * (height * across.columns) + block.confine(column, patches.columns, conditions) * width
    for down, along in itertools.product(range(height), range(width)):
        block.run(group.members, corner + (down * across.columns + along))
    block.flush(conditions)
    return launch_items(shader, items, body=block.text())


MAP = Template(
    "map",
    (Elementwise, View, concatenate_p, iota_p, constant, serial_fold, update_slice),
    _write,
    operands=Operands.FORMULAS,
)
