"""The templates that eliminate one panel of a large matrix, a column at a time."""

import math
from typing import Any

from vktrace.compiler import sizes
from vktrace.compiler.codegen import scalars
from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.shader import Launch, Shader, shared_array
from vktrace.compiler.index import Index, ravel, variable
from vktrace.compiler.passes.linalg import panels
from vktrace.compiler.template import Epilogues, Operands, Template
from vktrace.core import dtypes
from vktrace.core.graph import Node, Value

# Every device allows this many. More would leave cores idle, since a panel has few rows.
_THREADS = 128


def _place(x: Value, *names: str) -> Index:
    axes = [variable(name, length) for name, length in zip(("sheet", *names), x.type.shape, strict=True)]
    return ravel(axes, x.type.shape)


def _load(shader: Shader, x: Value, *names: str) -> str:
    block = Block(shader)
    block.lines.append(f"return {block.element(x, _place(x, *names))};")
    return block.text()


def _store(shader: Shader, result: Value, *names: str) -> str:
    block = Block(shader)
    block.write(result, _place(result, *names), "value")
    return block.text()


def _common_slots(shader: Shader, node: Node, *names: str) -> dict[str, Any]:
    given, store = node.inputs[-1], Block(shader)
    store.finish(_place(given, *names), "value")
    return {
        "type": scalars.glsl_type(given.type.dtype),
        "matrices": given.type.shape[0],
        "width": given.type.shape[1],
        "flops": given.type.size * given.type.shape[1],
        "load": _load(shader, given, *names),
        "store": store.text(),
    }


def _write_substitute(shader: Shader, node: Node, plan: None) -> Launch:
    a, b = node.inputs
    matrices, width, sides = b.type.shape
    return shader.launch(
        matrices * sizes.ceil_div(sides, _THREADS),
        shared=[shared_array("columns", a.type.dtype, width, width)],
        threads=_THREADS,
        sides=sides,
        is_unit=int(node.params["is_unit"]),
        load_triangle=_load(shader, a, "row", "column"),
        **_common_slots(shader, node, "row", "column"),
    )


def _write_cholesky(shader: Shader, node: Node, plan: None) -> Launch:
    (matrices, width, height), dtype = node.inputs[0].type.shape, node.inputs[0].type.dtype
    groups = max(sizes.ceil_div(height - width, _THREADS - width), 1)
    return shader.launch(
        matrices * groups,
        shared=[shared_array("columns", dtype, 2, width)],
        threads=_THREADS,
        height=height,
        groups_per_matrix=groups,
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
        infinity=scalars.constant(math.inf, dtype),
        store_pivot=_store(shader, node.outputs[1], "column"),
        store_order=_store(shader, node.outputs[2], "row"),
        **_common_slots(shader, node, "column", "row"),
    )


SUBSTITUTE = Template(
    "substitute", (panels.substitute,), _write_substitute, operands=Operands.VIEWS, epilogues=Epilogues.VIEWS
)
CHOLESKY = Template("cholesky", (panels.cholesky,), _write_cholesky, operands=Operands.VIEWS)
# One core runs it, so all others should do whatever comes before and after.
LU = Template("lu", (panels.lu,), _write_lu)
