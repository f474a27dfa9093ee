"""Writes the code with which a map or a reduction begins, if it folds totals for itself; see leads.py."""

from typing import Any

from vktrace.compiler.codegen import scalars
from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.memory import MemoryCode
from vktrace.compiler.codegen.shader import Shader, fill, shared_array
from vktrace.compiler.fusion.groups import Group, Role
from vktrace.compiler.fusion.leads import TOTAL_LANES
from vktrace.compiler.index import Index, variable
from vktrace.compiler.sizes import ceil_div, dividing_width
from vktrace.core.graph import Node
from vktrace.ops.reductions import Reduction


def total_slots(shader: Shader) -> dict[str, Any]:
    """The definition of `fold_totals`, and the call to it."""
    totals = shader.group.totals
    if not totals:
        return {"totals": "", "fold_totals": ""}
    folds = [member.node for total in totals for member in total.members if member.role is Role.FOLD]
    arrays = {node: f"shares{number}" for number, node in enumerate(folds)}
    shared = [shared_array(name, node.outputs[0].type.dtype, TOTAL_LANES) for node, name in arrays.items()]
    view = shader.view(totals)
    text = fill(
        "rows/totals.glsl",
        lanes=TOTAL_LANES,
        shared="\n".join(map(str, [*shared, *shader.held_arrays()])),
        shares=_shares(Block(view), arrays),
        merge=_merge(Block(view), arrays, shader.group),
    )
    return {"totals": text, "fold_totals": "fold_totals();\n    "}


def _folded(block: Block, node: Node, names: list[str]) -> str:
    """In pairs, so that few operations wait for each other."""
    assert isinstance(node.primitive, Reduction)
    dtype, combine = node.outputs[0].type.dtype, node.primitive.combine
    while len(names) > 1:
        pairs = zip(names[::2], names[1::2], strict=False)
        merged = [
            block.let(scalars.glsl_type(dtype), scalars.operation(combine, pair, dtype, dtype))
            for pair in pairs
        ]
        names = merged + names[2 * len(merged) :]
    return names[0]


def _shares(block: Block, arrays: dict[Node, str]) -> str:
    for node, array in arrays.items():
        assert isinstance(node.primitive, Reduction)
        (x,), dtype, names = node.inputs, node.outputs[0].type.dtype, []
        width = dividing_width(x.type.size, 4)
        chunks = x.type.size // width
        for turn in range(ceil_div(chunks, TOTAL_LANES)):
            conditions: list[str] = []
            chunk = block.confine(variable("lane", TOTAL_LANES) + turn * TOTAL_LANES, chunks, conditions)
            elements = (block.element(x, chunk * width + part) for part in range(width))
            names += [
                block.unless_outside(conditions, y, node.primitive.identity(dtype), dtype) for y in elements
            ]
        block.lines.append(f"{array}[lane] = {_folded(block, node, names)};")
    return block.text()


def _merge(block: Block, arrays: dict[Node, str], follower: Group) -> str:
    for member in (member for total in follower.totals for member in total.members):
        if member.role is Role.FOLD:
            (result,), array = member.node.outputs, arrays[member.node]
            total = _folded(block, member.node, [f"{array}[{lane}]" for lane in range(TOTAL_LANES)])
            block.define(result, Index(), block.mark_unrounded(total, result.type.dtype))
        else:
            block.run([member], Index())
    block.flush()
    for result in follower.publishes:
        MemoryCode.write(block, result, Index(), block.current[result])
    block.flush(["GROUP == 0u"])
    return block.text()
