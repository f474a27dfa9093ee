"""Short running totals are a map whose items are whole rows. Longer ones go to `scan.py`."""

from vktrace.compiler.codegen import scalars
from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.shader import Launch, Shader
from vktrace.compiler.fusion.strides import Crossing
from vktrace.compiler.index import variable
from vktrace.compiler.passes.legalize import legal_form
from vktrace.compiler.passes.simplify import producer
from vktrace.compiler.target import Target
from vktrace.compiler.template import Operands, Template
from vktrace.compiler.templates.map import crosswise, group_crossing, launch_items
from vktrace.compiler.templates.scan import running_totals
from vktrace.core.graph import Node
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.promotion import widened_if_half
from vktrace.ops.reductions import Cumulative
from vktrace.transforms.scalar_graphs import scalar_graph

# One invocation runs through this many elements.
LONGEST_UNROLLED = 16


@legal_form(Cumulative)
def _legal_form(target: Target, node: Node, x: Tensor) -> Tensor:
    primitive = node.primitive
    assert isinstance(primitive, Cumulative)
    if x.shape[-1] <= LONGEST_UNROLLED:
        return primitive(x)
    # The views that brought the axis to the end are undone, so that the kernel follows the order of memory.
    flipped = producer(x, views.reverse_p)
    is_reversed = flipped is not None and flipped.params["axes"] == (x.ndim - 1,)
    x = flipped.operand if flipped and is_reversed else x
    moved = producer(x, views.transpose_p)
    source, order = (moved.operand, moved.params["order"]) if moved else (x, range(x.ndim))
    source = widened_if_half(source)
    operator = scalar_graph(lambda *pair: [primitive.combine(*pair)], [source.dtype] * 2)
    (totals,) = running_totals([source], operator, order[-1], is_reversed, target)
    return views.reverse(views.transpose(ew.convert(totals, x.dtype), order), [x.ndim - 1] * is_reversed)


def _write(shader: Shader, node: Node, plan: None) -> Launch:
    (x,), (result,) = node.inputs, node.outputs
    assert isinstance(node.primitive, Cumulative)
    length, dtype = x.type.shape[-1], x.type.dtype
    block, row = Block(shader), variable("item", x.type.size // length)
    if (across := group_crossing(shader)) and across.columns % length == 0:
        # A total down the columns of a matrix: neighbouring invocations take neighbouring columns.
        blocks = across.columns // length
        _, line, column = crosswise(x.type.size // length, Crossing(across.lines, blocks), 1)
        row = line * blocks + column
    total = None
    for position in range(length):
        name = block.element(x, row * length + position)
        total = (
            block.let(
                scalars.glsl_type(dtype),
                scalars.operation(node.primitive.combine, [total, name], dtype, dtype),
            )
            if total
            else name
        )
        block.write(result, row * length + position, total)
    return launch_items(shader, x.type.size // length, body=block.text())


CUMULATIVE = Template("map", (Cumulative,), _write, operands=Operands.FORMULAS)
