"""The template that sums down the columns of several arrays at once, or finds the moments of one."""

from collections.abc import Sequence

from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.shader import Launch, Shader, shared_array
from vktrace.compiler.fusion.access import Survey, element
from vktrace.compiler.index import ravel, unravel, variable
from vktrace.compiler.passes.column_sums import band_count
from vktrace.compiler.primitives import column_moments, column_sums
from vktrace.compiler.sizes import ceil_div, dividing_width, workgroup_size
from vktrace.compiler.template import Operands, Template
from vktrace.core.dtypes import FLOAT32
from vktrace.core.graph import Node, Value

# The steps of the formulas that one round evaluates for each column, and the most rows that it takes.
STEPS_OF_A_ROUND, MAX_TOGETHER = 96, 4
# One invocation adds up a column's lanes.
MAX_LANES = 64


def _width_and_steps(shader: Shader, operands: Sequence[Value]) -> tuple[int, int]:
    """How many columns fill a vector of the widest large array, and the steps for one of them."""
    survey, size = Survey(shader.fusion.roots), operands[0].type.size
    for operand in operands:
        survey.element(operand, element(size))
    widest = max((x.type.dtype.itemsize for x, _ in survey.reads if 4 * x.type.size > size), default=4)
    return dividing_width(operands[0].type.shape[2], min(16 // widest, 8)), len(survey.steps) + len(
        survey.reads
    )


def _write(shader: Shader, node: Node, plan: None) -> Launch:
    (sheets, rows, columns), result = node.inputs[0].type.shape, node.outputs[0].type
    (width, steps), length, parts = (
        _width_and_steps(shader, node.inputs),
        node.params["length"],
        result.shape[2],
    )
    side = min(ceil_div(columns // width, band_count(columns)), 64)
    bands = ceil_div(columns // width, side)
    lanes = min(workgroup_size(shader.target, 256) // side, length, MAX_LANES)
    lanes = lanes if length % lanes == 0 else 1 << lanes.bit_length() - 1
    fitting = min(STEPS_OF_A_ROUND // max(steps, 1), shader.target.model.most_row_elements // width)
    together = min(max(fitting, 1), MAX_TOGETHER, ceil_div(length, lanes))
    rounds, groups = ceil_div(length, lanes * together), sheets * parts * bands
    sheet, part, band = unravel(variable("group", groups), (sheets, parts, bands))

    load, conditions = Block(shader), list[str]()
    within = load.confine(variable("row", rounds * together * lanes), length, conditions)
    row = load.confine(part * length + within, rows, conditions)
    chunk = load.confine(band * side + variable("chunk", side), columns // width, [])
    for number, operand in enumerate(node.inputs):
        for n in range(width):
            name = load.element(operand, ravel([sheet, row, chunk * width + n], operand.type.shape))
            load.lines.append(f"values[{number}][{n}] = {name};")
    load.lines.append(f"return {' && '.join(conditions) or 'true'};")

    store, conditions = Block(shader), list[str]()
    column = store.confine(band * (side * width) + variable("column", side * width), columns, conditions)
    for number, value in enumerate(node.outputs):
        store.write(value, ravel([sheet, column, part], result.shape), f"results[{number}]", conditions)
    return shader.launch(
        groups,
        shared=[
            shared_array("shares", FLOAT32, lanes, side * width),
            shared_array("merged", FLOAT32, len(node.outputs), side * width),
        ],
        moments=int(node.primitive is column_moments),
        part_rows=f"min({length}u, {rows}u - GROUP / {bands}u % {parts}u * {length}u)",
        groups=groups,
        rounds=rounds,
        together=together,
        side=side,
        lanes=lanes,
        width=width,
        operands=len(node.inputs),
        results=len(node.outputs),
        load=load.text(),
        store=store.text(),
    )


COLUMNS = Template("columns", (column_sums, column_moments), _write, operands=Operands.FORMULAS)
