"""The fused loads and stores of a matrix product, which all of its templates share."""

from typing import NamedTuple

from vktrace.compiler.codegen import scalars
from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.early_reads import ReadingEarly
from vktrace.compiler.codegen.shader import Shader, fill
from vktrace.compiler.device_model import Tile
from vktrace.compiler.fusion.access import Survey
from vktrace.compiler.fusion.strides import is_contiguous
from vktrace.compiler.index import Index, ravel, variable
from vktrace.compiler.sizes import ceil_div, round_up
from vktrace.compiler.templates.matmul.problem import describe, is_swapped
from vktrace.core.graph import Node, Value


class Operand(NamedTuple):
    """An operand as `[batch, line, depth]`, whichever way round its last two axes are."""

    value: Value
    depth_is_last: bool
    # Whether neighbours in memory differ in their depth, and not in their line.
    along_depth: bool

    @property
    def lines(self) -> int:
        return self.value.type.shape[1 if self.depth_is_last else 2]

    @property
    def depth(self) -> int:
        return self.value.type.shape[2 if self.depth_is_last else 1]

    def offset(self, batch: Index, line: Index, depth: Index) -> Index:
        return ravel(
            [batch, line, depth] if self.depth_is_last else [batch, depth, line], self.value.type.shape
        )


class Product:
    """`a` supplies the rows and `b` the columns. They trade places if that makes the stores contiguous."""

    def __init__(self, shader: Shader, node: Node) -> None:
        self.shader, self.node = shader, node
        orders = shader.fusion.orders(shader.group)
        self.problem, self.is_swapped = describe(node, orders), is_swapped(node, orders)
        self.batch, self.type = variable("batch", self.problem.batch), scalars.glsl_type(self.problem.dtype)
        left, right = self._operand(node.inputs[0], True), self._operand(node.inputs[1], False)
        self.a, self.b = (right, left) if self.is_swapped else (left, right)

    def _operand(self, value: Value, depth_is_last: bool) -> Operand:
        operand = Operand(value, depth_is_last, True)
        if (offset := self.main_offset(operand)) is None:
            return operand
        return operand._replace(
            along_depth=is_contiguous(offset, "depth") or not is_contiguous(offset, "line")
        )

    def alongside(self, left: Value, right: Value) -> tuple[Operand, Operand]:
        """Further matrices that go with the first and the second operand, in the order of `a` and `b`."""
        a, b = (right, left) if self.is_swapped else (left, right)
        return self.a._replace(value=a), self.b._replace(value=b)

    def main_offset(self, operand: Operand) -> Index | None:
        """Where the operand's largest array is read, in terms of the variables `line` and `depth`."""
        survey = Survey(self.shader.fusion.roots)
        line, depth = variable("line", operand.lines), variable("depth", self.problem.k)
        survey.element(operand.value, operand.offset(self.batch, line, depth))
        return survey.largest_read.offset if survey.largest_read else None

    def padded(self, tile: Tile) -> tuple[int, int, int]:
        """The rows, columns and depth in whole tiles."""
        problem = self.problem
        return round_up(problem.m, tile.m), round_up(problem.n, tile.n), round_up(problem.k, tile.k)

    def place(self, block: Block, operand: Operand, line: Index, depth: Index) -> tuple[Index, list[str]]:
        """An index, and the conditions for it to be within the depth. Lines past the end do not matter."""
        conditions: list[str] = []
        line, depth = block.confine(line, operand.lines, []), block.confine(depth, operand.depth, conditions)
        return operand.offset(self.batch, line, depth), conditions

    def element(self, block: Block, operand: Operand, line: Index, depth: Index) -> str:
        """An element of an operand, or zero past its depth."""
        index, conditions = self.place(block, operand, line, depth)
        return block.unless_outside(conditions, block.element(operand.value, index), 0, self.problem.dtype)

    def result_index(self, row: Index, column: Index) -> Index:
        positions = [self.batch, column, row] if self.is_swapped else [self.batch, row, column]
        return ravel(positions, self.node.outputs[0].type.shape)

    def chunk(
        self, operand: Operand, width: int, line_count: int, depth_count: int
    ) -> list[tuple[Index, Index]]:
        """The (line, depth) of `width` neighbours in memory. The variable along them counts chunks."""
        if operand.along_depth:
            line, depth = variable("line", line_count), variable("depth", depth_count // width) * width
            return [(line, depth + part) for part in range(width)]
        line, depth = variable("line", line_count // width) * width, variable("depth", depth_count)
        return [(line + part, depth) for part in range(width)]

    def tiles(self, tile: Tile) -> str:
        """The GLSL that says how the product is tiled, and which tile a workgroup takes."""
        problem = self.problem
        return fill(
            "matmul/tiles.glsl",
            **tile._asdict(),
            batches=problem.batch,
            tiles_m=ceil_div(problem.m, tile.m),
            tiles_n=ceil_div(problem.n, tile.n),
            tiles_k=ceil_div(problem.k, tile.k),
            a_along_depth=int(self.a.along_depth),
            b_along_depth=int(self.b.along_depth),
        )

    def epilogue(
        self, totals: list[str], row_count: int, column_count: int, most_early: int = 0
    ) -> ReadingEarly:
        """Finishes and stores neighbouring results in `row`. The variable `column` counts such chunks."""
        block, problem = ReadingEarly(self.shader, most_early), self.problem
        width = len(totals)
        outside: list[str] = []
        row = block.confine(variable("row", row_count), problem.m, outside)
        first = variable("column", column_count // width) * width
        block.start_at([self.batch, row, block.confine(first, problem.n, [])])
        for part, total in enumerate(totals):
            conditions = list(outside)
            column = block.confine(first + part, problem.n, conditions)
            block.finish(self.result_index(row, column), total)
            if problem.n % width or part == width - 1:
                block.flush(conditions)
        return block
