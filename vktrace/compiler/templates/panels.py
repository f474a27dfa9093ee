"""The templates that eliminate one panel of a large matrix, a few columns at a time."""

import math
from typing import Any

from vktrace.compiler import sizes
from vktrace.compiler.codegen import scalars
from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.shader import Launch, Shader, shared_array
from vktrace.compiler.index import Index, ravel, variable
from vktrace.compiler.passes.linalg import panels
from vktrace.compiler.passes.linalg.steps import least_squares
from vktrace.compiler.template import Epilogues, Operands, Shared, Template
from vktrace.core import dtypes
from vktrace.core.dtype_records import RECORDS
from vktrace.core.graph import Node, Value

# A workgroup's rows in a step towards three diagonals.
_ROWS = 4


def _place(x: Value, *names: str) -> Index:
    axes = [variable(name, length) for name, length in zip(("sheet", *names), x.type.shape, strict=False)]
    return ravel(axes, x.type.shape)


def _load(shader: Shader, x: Value, *names: str) -> str:
    block = Block(shader)
    block.lines.append(f"return {block.element(x, _place(x, *names))};")
    return block.text()


def _store(shader: Shader, result: Value, *names: str) -> str:
    block = Block(shader)
    block.write(result, _place(result, *names), "value")
    return block.text()


def _load_four(shader: Shader, x: Value, fours: int, lines_are_last: bool) -> str:
    """Neighbours along one of the last two axes. Those past its end repeat others."""
    block, (matrices, *lengths) = Block(shader), x.type.shape
    lines, width = reversed(lengths) if lines_are_last else lengths
    sheet, line, names = variable("sheet", matrices), variable("line", lines), []
    for part in range(4):
        along = block.confine(variable("four", fours) * 4 + part, width, [])
        place = [sheet, along, line] if lines_are_last else [sheet, line, along]
        names.append(block.element(x, ravel(place, x.type.shape)))
    block.lines.append(f"return Vector({', '.join(names)});")
    return block.text()


def _common_slots(shader: Shader, node: Node, *names: str) -> dict[str, Any]:
    given, store = node.inputs[-1], Block(shader)
    store.finish(_place(given, *names), "value")
    matrices, width, _ = given.type.shape
    return {
        "type": scalars.glsl_type(given.type.dtype),
        "vector": RECORDS[given.type.dtype].vector,
        "matrices": matrices,
        "width": width,
        "flops": given.type.size * width,
        "store": store.text(),
    }


def _shared_vectors(name: str, x: Value, *shape: int) -> Shared:
    return Shared(name, RECORDS[x.type.dtype].vector, 4 * max(x.type.dtype.itemsize, 4), shape)


def _write_substitute(shader: Shader, node: Node, plan: None) -> Launch:
    a, b = node.inputs
    matrices, width, sides = b.type.shape
    runs, threads = sizes.ceil_div(width, 8), sizes.workgroup_size(shader.target)
    # Whole subgroups take a run, so that no others wait while it is solved.
    group_sides = min(shader.target.model.lanes, threads // sizes.power_of_two_above(runs))
    return shader.launch(
        matrices * sizes.ceil_div(sides, group_sides),
        shared=[
            _shared_vectors("triangle", a, 8 * runs, 2 * runs),
            _shared_vectors("found", a, 2, 2, group_sides),
        ],
        sides=sides,
        group_sides=group_sides,
        is_unit=int(node.params["is_unit"]),
        load_triangle=_load_four(shader, a, 2 * runs, lines_are_last=False),
        load=_load_four(shader, b, 2 * runs, lines_are_last=True),
        **_common_slots(shader, node, "row", "column"),
    )


def _write_cholesky(shader: Shader, node: Node, plan: None) -> Launch:
    (columns,) = node.inputs
    matrices, width, height = columns.type.shape
    top, threads = sizes.ceil_div(width, 4), sizes.workgroup_size(shader.target, 512)
    per_strip = min(shader.target.model.lanes, threads // sizes.power_of_two_above(top))
    held = top // per_strip + 1
    groups = max(sizes.ceil_div(sizes.ceil_div(height, 4) - top, held * per_strip - top), 1)
    return shader.launch(
        matrices * groups,
        shared=[
            _shared_vectors("corner", columns, 4),
            _shared_vectors("finished", columns, 4, held * per_strip),
        ],
        height=height,
        groups_per_matrix=groups,
        per_strip=per_strip,
        held=held,
        load=_load_four(shader, columns, top, lines_are_last=True),
        **_common_slots(shader, node, "column", "row"),
    )


def _write_lu(shader: Shader, node: Node, plan: None) -> Launch:
    (matrices, width, height), dtype = node.inputs[0].type.shape, node.inputs[0].type.dtype
    lanes = shader.target.subgroup_size
    assert lanes
    subgroups = panels.lu_invocations(height, shader.target) // lanes
    return shader.launch(
        matrices,
        subgroups=True,
        shared=[
            shared_array("pivot_row", dtype, width),
            shared_array("sizes", dtype, subgroups),
            shared_array("places", dtypes.UINT32, subgroups),
            shared_array("origin", dtypes.UINT32, 1),
        ],
        subgroup_count=subgroups,
        lanes=lanes,
        height=height,
        load=_load(shader, node.inputs[0], "column", "row"),
        infinity=scalars.constant(math.inf, dtype),
        store_pivot=_store(shader, node.outputs[1], "column"),
        store_order=_store(shader, node.outputs[2], "row"),
        **_common_slots(shader, node, "column", "row"),
    )


def _write_tridiagonal(shader: Shader, node: Node, plan: None) -> Launch:
    (step, *state), target = node.inputs, shader.target
    (matrices, order, _), dtype = state[0].type.shape, state[0].type.dtype
    assert target.subgroup_size
    subgroups = sizes.ceil_div(min(order, sizes.workgroup_size(target)), target.subgroup_size)
    accessors = {"load_step": _load(shader, step)}
    for name, old, new in zip(("matrix", "v", "image", "numbers"), state, node.outputs, strict=True):
        axes = ("row", "column")[: len(old.type.shape) - 1]
        accessors |= {f"load_{name}": _load(shader, old, *axes), f"store_{name}": _store(shader, new, *axes)}
    return shader.launch(
        matrices * sizes.ceil_div(order, _ROWS),
        flops=6 * state[0].type.size,
        subgroups=True,
        shared=[shared_array("sums", dtype, _ROWS + 2, subgroups)],
        subgroup_count=subgroups,
        lanes=target.subgroup_size,
        type=scalars.glsl_type(dtype),
        matrices=matrices,
        order=order,
        rows=_ROWS,
        together=max(2 * target.model.usual_totals // (_ROWS * dtype.itemsize), 1),
        least_squares=scalars.constant(least_squares(dtype), dtype),
        **accessors,
    )


SUBSTITUTE = Template(
    "substitute", (panels.substitute,), _write_substitute, operands=Operands.VIEWS, epilogues=Epilogues.VIEWS
)
CHOLESKY = Template("cholesky", (panels.cholesky,), _write_cholesky, operands=Operands.VIEWS)
# One core runs it, so all others should do whatever comes before and after.
LU = Template("lu", (panels.lu,), _write_lu)
TRIDIAGONAL = Template("tridiagonal", (panels.tridiagonal_step,), _write_tridiagonal)
