"""The template in which each invocation runs a whole graph of scalars, as for a tiny matrix."""

from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.shader import Launch, Shader
from vktrace.compiler.index import Index, variable
from vktrace.compiler.primitives import in_registers
from vktrace.compiler.template import Epilogues, Operands, Template
from vktrace.compiler.templates.map import launch_items
from vktrace.core.graph import Node, Value
from vktrace.core.primitive import constant
from vktrace.ops.elementwise import Elementwise


def _write(shader: Shader, node: Node, plan: None) -> Launch:
    block, rows = Block(shader), node.inputs[0].type.shape[0]

    def places(arrays: tuple[Value, ...]) -> list[tuple[Value, Index]]:
        return [
            (x, variable("item", rows) * x.type.shape[1] + n) for x in arrays for n in range(x.type.shape[1])
        ]

    def compute(step: Node, operands: list[str]) -> list[str]:
        return [block.evaluate(step, Index()) if step.primitive is constant else block.apply(step, operands)]

    results = node.params["body"].interpret([block.element(*place) for place in places(node.inputs)], compute)
    for (result, index), name in zip(places(node.outputs), results, strict=True):
        if result is node.outputs[0]:
            block.finish(index, name)
        else:
            block.define(result, index, name)
    steps = (step.primitive for step in node.params["body"].nodes)
    effort = rows * sum(1 + step.cost for step in steps if isinstance(step, Elementwise))
    return launch_items(shader, rows, body=block.text())._replace(effort=effort)


IN_REGISTERS = Template(
    "map",
    (in_registers,),
    _write,
    operands=Operands.FORMULAS,
    epilogues=Epilogues.FORMULAS,
    optional_results=lambda node: node.outputs[1:],
)
