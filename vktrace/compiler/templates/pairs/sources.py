"""Copies the set that runs along the columns into the order in which a kernel reads it best.

Neighbouring invocations take neighbouring columns. Where each column has many coordinates, each of them
would load from a cache line of its own, and the kernel would wait for loads and not for arithmetic.
"""

import math
from collections.abc import Sequence

from vktrace.compiler.device_model import DeviceModel
from vktrace.compiler.fusion.access import Survey
from vktrace.compiler.fusion.roots import RootSet
from vktrace.compiler.index import Index, ravel, variable
from vktrace.compiler.passes.simplify import beneath, producer, trace_simplified
from vktrace.compiler.primitives import rearranged
from vktrace.core.graph import Graph, Node, Value
from vktrace.core.tensor import Tensor
from vktrace.ops import views
from vktrace.ops.matmul import swap_last

# So many coordinates are one vector.
MAX_PLAIN_STRIDE = 4


class _FirstCoordinates(Survey):
    def fold(self, node: Node, index: Index) -> str:
        return self.fold_in(node, "start", index * node.inputs[0].type.shape[-1])


def _column_strides(graph: Graph) -> dict[Value, int]:
    """For each input that varies with the column and not the row, how far apart its columns lie."""
    sheets, rows, columns, _ = graph.output_types[0].shape
    survey = _FirstCoordinates(RootSet({node.outputs[0]: node for node in graph.nodes}, set(graph.inputs)))
    column = variable("column", columns)
    at = [variable("sheet", sheets), variable("row", rows), column, Index()]
    for value in graph.outputs:
        survey.element(value, ravel(at, value.type.shape))
    reads = (read for read in survey.reads if read.offset == read.offset.substitute({"row": Index()}))
    return {root: weight for root, offset in reads for atom, weight in offset.terms if atom == column.atom}


def with_columns_last(
    graph: Graph, sources: Sequence[Tensor], model: DeviceModel
) -> tuple[Graph, list[Tensor]]:
    """The same formulas, and their operands."""
    shape, operands = graph.output_types[0].shape, list(sources)
    if shape[1] < model.least_rows_to_transpose or math.prod(shape[:3]) < model.fewest_pairs:
        return graph, operands
    strides, flipped = _column_strides(graph), set()
    for number, (value, x) in enumerate(zip(graph.inputs, sources, strict=True)):
        stride = strides.get(value, 0)
        if stride > MAX_PLAIN_STRIDE and x.size % stride == 0:
            operands[number] = rearranged(swap_last(views.reshape(x, (x.size // stride, stride))))
            flipped.add(number)
        elif stride == 1 and x.size > MAX_PLAIN_STRIDE * shape[0] * shape[2]:
            is_transposed = producer(beneath(x, views.reshape_p), views.transpose_p) is not None
            operands[number] = rearranged(x) if is_transposed else x

    def formulas(*inputs: Tensor) -> list[Tensor]:
        restored = (swap_last(x) if number in flipped else x for number, x in enumerate(inputs))
        return graph.apply([views.reshape(x, old.shape) for x, old in zip(restored, sources, strict=True)])

    names = [value.name for value in graph.inputs]
    return trace_simplified(formulas, [x.type for x in operands], names) if flipped else graph, operands
