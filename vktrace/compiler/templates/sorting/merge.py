"""The template for one round of a merge sort. Each key finds its new place by binary searches."""

from vktrace.compiler import sizes
from vktrace.compiler.codegen import scalars
from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.shader import Launch, Shader
from vktrace.compiler.index import variable
from vktrace.compiler.primitives import merge_runs
from vktrace.compiler.template import Template
from vktrace.compiler.templates.sorting.keys import load_key
from vktrace.core.graph import Node


def _write(shader: Shader, node: Node, plan: None) -> Launch:
    keys, move, threads = node.inputs[0].type, Block(shader), sizes.workgroup_size(shader.target)
    source, destination = variable("source", keys.size), variable("destination", keys.size)
    for operand, result in zip(node.inputs, node.outputs, strict=True):
        move.write(result, destination, move.element(operand, source))
    return shader.launch(
        sizes.ceil_div(keys.size, threads),
        type=scalars.glsl_type(keys.dtype),
        threads=threads,
        items=keys.size,
        length=keys.shape[-1],
        load=load_key(shader, node.inputs[0]),
        move=move.text(),
        **node.params,
    )


MERGE = Template("merge", (merge_runs,), _write)
