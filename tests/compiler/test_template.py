"""A template's record is all that the compiler knows of it."""

import re
from dataclasses import replace

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.paths import ROOT
from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.shader import shared_array
from vktrace.compiler.index import variable
from vktrace.compiler.pipeline import compile_graph
from vktrace.compiler.template import Epilogues, Operands, Template
from vktrace.core.errors import UnsupportedError
from vktrace.core.primitive import Primitive
from vktrace.ops.reductions import reduce_sum

GLSL = """#version 450
${preamble}
layout(local_size_x = 64) in;
${shared}
void load(uint row, uint column) {
    ${load}
}
void store(uint row, uint column) {
    ${store}
}
void main() {
    for (uint column = gl_LocalInvocationID.x; column < ${columns}u; column += 64u) load(GROUP, column);
    barrier();
    for (uint column = gl_LocalInvocationID.x; column < ${columns}u; column += 64u) store(GROUP, column);
}
"""

mirror = Primitive("mirror_rows", infer=lambda x: x, numpy=lambda x: x[:, ::-1])


def write(shader, node, plan):
    rows, columns = node.inputs[0].type.shape
    if rows == 13:
        return "it takes no thirteen rows"
    load, store = Block(shader), Block(shader)
    index = variable("row", rows) * columns + variable("column", columns)
    load.lines.append(f"line[column] = {load.element(node.inputs[0], index)};")
    store.finish(index, f"line[{columns - 1}u - column]")
    return shader.launch(rows, columns=columns, load=load.text(), store=store.text())


for name, capacity in (("mirror_long", 4096), ("mirror_short", 128)):
    Template(
        name,
        (mirror,),
        write,
        glsl=GLSL,
        describe=lambda node, orders: node.inputs[0].type,
        plans=lambda type, target, capacity=capacity: [capacity] if type.shape[1] <= capacity else [],
        shared=lambda type, capacity, target: [shared_array("line", type.dtype, capacity)],
        cost=lambda type, capacity, target: capacity,
        operands=Operands.FORMULAS,
        epilogues=Epilogues.FORMULAS,
    )


@pytest.mark.parametrize(("columns", "name"), [(100, "mirror_short"), (129, "mirror_long")])
def test_the_cheapest_template_runs_with_its_neighbours_fused(rng, columns, name):
    x = rng.integers(-9, 9, (5, columns)).astype(np.float32)
    function = vktrace.jit(lambda x: jnp.maximum(mirror(x * 2) + x, 0).T)
    np.testing.assert_array_equal(function(x), np.maximum(x[:, ::-1] * 2 + x, 0).T)
    assert [dispatch.kernel.name for dispatch in function.lower(x).dispatches] == [name]


def test_a_template_whose_shared_memory_does_not_fit_is_not_offered(device):
    graph = vktrace.make_graph(mirror)(np.zeros((2, 200), np.float32))
    with pytest.raises(UnsupportedError, match=r"mirror_rows has no kernel.*16,384 bytes of shared memory"):
        compile_graph(graph, replace(device.target, shared_bytes=16383))


def test_when_all_templates_decline_the_error_has_their_reasons():
    with pytest.raises(UnsupportedError, match=r"mirror_short declines.*mirror_long declines.*thirteen"):
        vktrace.jit(lambda x: mirror(x)).lower(np.zeros((13, 8), np.float32))


def test_a_template_for_one_reduction_stands_beside_those_for_all():
    total = replace(reduce_sum, name="sum_with_a_template")
    Template("declining", (total,), lambda *_: "it never works", describe=lambda *_: 1, cost=lambda *_: -1)
    function, x = vktrace.jit(lambda x: total(x, axes=(1,))), np.ones((3, 50), np.float32)
    np.testing.assert_array_equal(function(x), [50, 50, 50])
    assert "does not use declining, because it never works" in function.lower(x).remarks[0]


def test_no_template_declares_shared_memory_in_its_glsl():
    files = [file for file in (ROOT / "kernels").glob("*/*.[cg]*") if file.parent.name != "runtime"]
    declaring = [file for file in files if re.search(r"^\s*shared ", file.read_text(encoding="utf-8"), re.M)]
    assert files and not declaring
