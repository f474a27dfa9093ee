"""Writes a reduction or a product within a loop's kernel."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from vktrace.compiler.codegen import scalars
from vktrace.compiler.fusion.access import Survey
from vktrace.compiler.fusion.strides import is_contiguous
from vktrace.compiler.index import Index, variable
from vktrace.compiler.sizes import ceil_div, dividing_width, power_of_two_above
from vktrace.compiler.whole_loops.code import Code, Held
from vktrace.compiler.whole_loops.plans import Place
from vktrace.compiler.whole_loops.stages import depth_of, term_of
from vktrace.core.graph import Node
from vktrace.ops.matmul import matmul_p
from vktrace.ops.reductions import Reduction, reduce_sum

# Each reader of a result adds up this many parts at most.
MAX_PARTS = 16
# Eight lanes of four floats read a whole cache line.
MIN_LANES_ALONG_DEPTH = 8
# The axis after those of the results.
DEPTH = 2


class Division(NamedTuple):
    """An example's results make a matrix. `lanes` invocations share a tile, and take turns at its depth."""

    shape: tuple[int, int]
    tile: tuple[int, int]
    lanes: int
    # The axis along which neighbouring invocations go, since neighbours in memory do.
    fastest: int

    @property
    def tiles(self) -> tuple[int, int]:
        return self.shape[0] // self.tile[0], self.shape[1] // self.tile[1]

    def work(self, item: Index) -> tuple[list[Index], Index]:
        """The results and the lane of an invocation."""
        (down, across), count = self.tiles, math.prod(self.tiles)
        own, lane = (
            (item // self.lanes, item % self.lanes)
            if self.fastest == DEPTH
            else (item % count, item // count)
        )
        line, column = (own % down, own // down) if self.fastest == 0 else (own // across, own % across)
        corner = line * (self.tile[0] * self.shape[1]) + column * self.tile[1]
        return [corner + (m * self.shape[1] + n) for m, n in itertools.product(*map(range, self.tile))], lane


class Fold:
    def __init__(self, code: Code, node: Node) -> None:
        self.code, self.node, (self.result,) = code, node, node.outputs
        self.share, self.depth = code.plan.shares[self.result], depth_of(node)
        self.dtype, self.type = self.result.type.dtype, scalars.glsl_type(self.result.type.dtype)
        reduction = node.primitive if isinstance(node.primitive, Reduction) else reduce_sum
        self.join, self.identity = reduction.combine, reduction.identity(self.dtype)
        self.is_product = node.primitive is matmul_p
        self.chunk = dividing_width(self.depth, 4) if self.is_product else 1

        columns = math.gcd(*self.result.type.shape[-1:], self.share.run)
        self.shape = self.share.length // columns, columns
        line, column, term = map(variable, ("line", "column", "term"), (*self.shape, self.depth))
        self.survey = Survey(code.plan.stages)
        for operand, index in term_of(node, self.share.place(line * columns + column), term):
            self.survey.element(operand, index)

    def write(self) -> None:
        code, length = self.code, self.share.length
        if code.plan.place(self.result) is Place.REGISTERS:
            for item, total in enumerate(self._totals(list(map(Index, range(length))), Index(), 1)):
                code.put(code.hold(self.result), Index(item), total)
            return
        code.held[self.result] = parts = self._in_parts(self._division())
        if parts.parts > 1 and length > 1 and self.result in code.plan.stages.often_read:
            code.meet()
            whole = code.declare(parts._replace(parts=1))
            code.fill(whole, functools.partial(code.read, self.result))
            code.held[self.result] = whole

    def _in_parts(self, division: Division) -> Held:
        """Lanes within a subgroup merge their totals at once, and the rest are left to the readers."""
        code, shuffled = (
            self.code,
            min(division.lanes, self._most_shuffled() if division.fastest == DEPTH else 1),
        )
        code.uses_subgroups |= shuffled > 1
        count = division.lanes // shuffled
        parts = code.declare(Held("", self.dtype, self.share, Place.SHARED, count, self.join))
        for item, conditions in code.sweep(math.prod(division.tiles) * division.lanes, is_shared=True):
            results, lane = division.work(item)
            is_first = [f"{lane % shuffled} == 0u"] if shuffled > 1 else []
            for result, total in zip(results, self._totals(results, lane, division.lanes), strict=True):
                for step in range(shuffled.bit_length() - 1):
                    other = code.let(self.type, f"subgroupShuffleXor({total}, {1 << step}u)")
                    total = code.joined(parts, total, other)
                code.put(parts, lane // shuffled * self.share.length + result, total, conditions + is_first)
        return parts

    def _most_shuffled(self) -> int:
        return (self.dtype.itemsize < 8 and self.code.target.subgroup_size) or 1

    def _fastest(self) -> int:
        """By the array of which an example reads most."""
        examples = self.code.plan.stages.examples
        sizes = {
            offset: root.type.size // (examples if "example" in offset.variables else 1)
            for root, offset in self.survey.reads
        }
        offset = max(sizes, key=sizes.__getitem__, default=Index())
        found = (axis for axis, name in ((1, "column"), (0, "line")) if is_contiguous(offset, name))
        is_narrow = self.share.length < MAX_PARTS and is_contiguous(offset, "term")
        return DEPTH if is_narrow else next(found, DEPTH)

    def _division(self) -> Division:
        team, fastest, chunks = self.code.plan.team, self._fastest(), self.depth // self.chunk
        most_lanes = MAX_PARTS * (self._most_shuffled() if fastest == DEPTH else 1)
        tile = self._tile(fastest, ceil_div(team, min(most_lanes, chunks)))
        lanes = min(max(team // (self.share.length // math.prod(tile)), 1), most_lanes)
        if fastest != DEPTH:
            return Division(self.shape, tile, ceil_div(chunks, ceil_div(chunks, lanes)), fastest)
        fewest = MIN_LANES_ALONG_DEPTH if chunks >= 4 * MIN_LANES_ALONG_DEPTH else 1
        lanes = max(1 << lanes.bit_length() - 1, fewest)
        return Division(self.shape, tile, min(lanes, power_of_two_above(chunks), team), fastest)

    def _tile(self, fastest: int, count: int) -> tuple[int, int]:
        """A larger one loads less, but there should be `count` of them."""
        if not self.is_product:
            return 1, 1
        tile = [
            dividing_width(n, 4) if axis == fastest else _divisor(n, 5) for axis, n in enumerate(self.shape)
        ]
        while self.share.length // math.prod(tile) < count and max(tile) > 1:
            axis = max((axis for axis in (0, 1) if tile[axis] > 1), key=lambda axis: self.shape[axis])
            tile[axis] = _divisor(tile[axis], tile[axis] - 1)
        return tile[0], tile[1]

    def _totals(self, results: Sequence[Index], lane: Index, lanes: int) -> list[str]:
        """One lane's part of some results."""
        code = self.code
        totals = [code.fresh("total") for _ in results]
        code.lines += [f"{self.type} {x} = {scalars.constant(self.identity, self.dtype)};" for x in totals]
        add_chunk = functools.partial(self._add_chunk, totals, list(map(self.share.place, results)))
        turns = ceil_div(self.depth // self.chunk, lanes)
        nodes = len(results) * self.chunk * (len(self.survey.steps) + len(self.survey.reads) + 1)
        most = self.code.target.model.most_unrolled_nodes
        if turns * nodes <= most:
            for turn in range(turns):
                add_chunk(lane + turn * lanes)
            return totals
        together = min(max(most // (4 * nodes), 1), 4)
        with code.rounds(ceil_div(turns, together)) as round:
            for turn in range(together):
                add_chunk((round * together + turn) * lanes + lane)
        return totals

    def _add_chunk(self, totals: Sequence[str], places: Sequence[Index], chunk: Index) -> None:
        code, conditions = self.code, list[str]()
        first = code.confine(chunk, self.depth // self.chunk, conditions) * self.chunk
        for part, (total, place) in itertools.product(range(self.chunk), zip(totals, places, strict=True)):
            names = [
                code.element(operand, index) for operand, index in term_of(self.node, place, first + part)
            ]
            if self.is_product:
                joined = scalars.multiply_add(names[0], names[1], total, self.dtype)
            else:
                joined = scalars.operation(self.join, [total, *names], self.dtype, self.dtype)
            code.statement(f"{total} = {joined};", conditions)


def _divisor(length: int, most: int) -> int:
    return max(n for n in range(1, most + 1) if length % n == 0)
