"""Kernels in which invocations work alone: maps, short running totals, scatters and merges."""

import contextlib

from vktrace.compiler import tiling
from vktrace.compiler.codegen import scalars
from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.shader import Launch, Shader
from vktrace.compiler.index import variable
from vktrace.core import dtypes
from vktrace.core.graph import Node
from vktrace.ops.indexing import SCATTER_MODES
from vktrace.ops.reductions import Cumulative

# Below this many elements, more invocations beat wider loads.
MIN_VECTOR_SIZE = 1 << 14


def _launch(shader: Shader, template: str, items: int, **slots: object) -> Launch:
    threads = min(tiling.workgroup_size(shader.target), tiling.round_up(items, 32))
    return shader.launch(template, tiling.ceil_div(items, threads), threads=threads, items=items, **slots)  # type: ignore[arg-type]


def map_kernel(shader: Shader) -> Launch:
    """Sibling groups take consecutive ranges of the items, each of whole workgroups."""
    block, start = Block(shader), 0
    for group in shader.groups:
        width = (
            tiling.dividing_width(group.size, shader.vector_width(group))
            if group.size >= MIN_VECTOR_SIZE
            else 1
        )
        items, is_alone = group.size // width, len(shader.groups) == 1
        start = tiling.round_up(start, tiling.workgroup_size(shader.target))
        with contextlib.nullcontext() if is_alone else block.scope(f"if (item - {start}u < {items}u)"):
            # Some drivers load from uniform addresses even in a branch that is not taken.
            own = "item" if is_alone else block.let("uint", f"min(item - {start}u, {items - 1}u)")
            for part in range(width):
                block.run(group.members, variable(own, items) * width + part)
            block.flush()
        start += items
    return _launch(shader, "map", start, body=block.text())


def cumulative_kernel(shader: Shader, node: Node) -> Launch:
    """A map whose items are whole rows, which are short by now."""
    (x,), (result,) = node.inputs, node.outputs
    assert isinstance(node.primitive, Cumulative)
    length, dtype = x.type.shape[-1], x.type.dtype
    block, row = Block(shader), variable("item", x.type.size // length)
    total = None
    for column in range(length):
        name = block.element(x, row * length + column)
        total = (
            block.let(
                scalars.glsl_type(dtype),
                scalars.operation(node.primitive.combine, [total, name], dtype, dtype),
            )
            if total
            else name
        )
        block.write(result, row * length + column, total)
    return _launch(shader, "map", x.type.size // length, body=block.text())


def scatter_kernel(shader: Shader, node: Node) -> Launch:
    x, updates, places = node.inputs
    (count, columns), dtype, mode = updates.type.shape, x.type.dtype, node.params["mode"]
    block, item = Block(shader), variable("item", count * columns)
    conditions: list[str] = []
    place = variable(block.let("uint", f"uint({block.element(places, item // columns)})"), 1 << 32)
    index = block.confine(place, x.type.shape[0], conditions) * columns + item % columns
    update, combine = block.element(updates, item), SCATTER_MODES[mode]
    if combine is None:
        block.write(node.outputs[0], index, update)
        block.flush(conditions)
        return _launch(shader, "map", count * columns, body=block.text())

    block.lines.append(f"if ({conditions[0]}) join({index}, {update});")
    is_native = (
        mode != "multiply" if dtype in dtypes.INTEGERS else mode == "add" and shader.target.float_atomics
    )
    return _launch(
        shader,
        "scatter",
        count * columns,
        body=block.text(),
        type=scalars.glsl_type(dtype),
        result=shader.buffer(node.outputs[0], writes=True, reads=True),
        native=int(is_native),
        is_float=int(dtype in dtypes.FLOATS),
        atomic=f"atomic{mode[:3].title()}",
        joined=scalars.to_bits(
            [scalars.operation(combine, [scalars.from_bits("old", dtype), "update"], dtype, dtype)], dtype
        ),
    )


def merge_kernel(shader: Shader, node: Node) -> Launch:
    keys = node.inputs[0].type
    load, move = Block(shader), Block(shader)
    source, destination = variable("source", keys.size), variable("destination", keys.size)
    load.lines.append(f"return {load.element(node.inputs[0], source)};")
    for operand, result in zip(node.inputs, node.outputs, strict=True):
        move.write(result, destination, move.element(operand, source))
    slots = {"load": load.text(), "move": move.text(), "type": scalars.glsl_type(keys.dtype), **node.params}
    return _launch(shader, "merge", keys.size, length=keys.shape[-1], **slots)
