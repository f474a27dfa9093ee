"""Writes the passes that a group with reductions makes over a row."""

import math
from collections.abc import Callable, Sequence

from vktrace.compiler.codegen import scalars
from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.shader import Shader, fill, shared_array
from vktrace.compiler.fusion.groups import Group, Member, Role
from vktrace.compiler.index import Index, variable
from vktrace.compiler.sizes import ceil_div, dividing_width, power_of_two_above
from vktrace.compiler.template import Shared
from vktrace.compiler.templates.rows.layout import MAX_WINDOW, Layout, shape_of
from vktrace.core.graph import Value
from vktrace.ops.reductions import Reduction

MAX_UNROLLED_NODES = 2400
MAX_WINDOW_SIDE = 15


class Passes:
    """One for each reduction, and one that stores the elements. A row too long to hold is read in each."""

    def __init__(self, shader: Shader, layout: Layout) -> None:
        self.shader, self.block, group = shader, Block(shader), shader.group
        self.rows, self.columns = shape_of(group)
        self.layout = lanes, height, width, *_ = layout
        self.lane, self.chunks = variable("lane", lanes), self.columns // width
        self.turns = ceil_div(self.chunks, lanes)
        held = self.turns * width * height
        self.is_held = (
            held <= max(shader.target.model.most_row_elements, MAX_WINDOW * height)
            and held * group.nodes <= MAX_UNROLLED_NODES
        )
        first = variable("band", self.rows // height) * height
        # For each of the invocation's rows: its index, and the names of its values so far.
        self.own_rows: list[tuple[Index, dict[Value, str]]] = [(first + n, {}) for n in range(height)]
        self.folds: dict[tuple[str, str], str] = {}
        subgroup = shader.target.subgroup_size
        self.shuffled = min(lanes, subgroup) if subgroup and not layout.is_across else 1

    def text(self) -> str:
        """rows.glsl, filled in."""
        body = self._passes()
        folds = (
            fill("rows/fold.glsl", name=name, type=kind, combine=combine, neighbour=_neighbour(kind))
            for (kind, combine), name in self.folds.items()
        )
        return fill(
            "rows/rows.glsl",
            lanes=self.layout.lanes,
            bands=self.rows // self.layout.height,
            strided=int(self.layout.is_across),
            shuffled=self.shuffled,
            folds="\n".join(folds),
            body=body,
        )

    def shared(self, threads: int) -> list[Shared]:
        """Where the lanes' totals meet: one array for each GLSL type."""
        nodes = (member.node for member in self.shader.group.members if member.role is Role.FOLD)
        kinds = {scalars.glsl_type(node.outputs[0].type.dtype): node.outputs[0].type.dtype for node in nodes}
        return [shared_array(f"partial_{kind}", kinds[kind], threads) for kind in sorted(kinds)]

    def _passes(self) -> str:
        elements: list[Member] = []
        for member in self.shader.group.members:
            if member.role is Role.FOLD:
                self._fold(member, elements)
            elif member.role is Role.ROW:
                for row, known in self.own_rows:
                    self.block.current = known
                    self.block.run([member], row)
            else:
                elements.append(member)
            self.block.flush(["is_real", "lane == 0u"])
        if elements:
            self._sweep(lambda number, index, conditions: self.block.run(elements, index))
        return self.block.text()

    def _sweep(self, visit: Callable[[int, Index, list[str]], None]) -> None:
        """Visit the invocation's elements, each with its row's number and the conditions for it to exist."""
        block, (lanes, _, width, *_) = self.block, self.layout

        def visit_chunk(chunk: Index, conditions: list[str]) -> None:
            for number, (row, known) in enumerate(self.own_rows):
                for part in range(width):
                    block.current = dict(known)
                    visit(number, row * self.columns + chunk * width + part, conditions)
            block.flush(["is_real", *conditions])

        if self.is_held:
            for turn in range(self.turns):
                conditions: list[str] = []
                visit_chunk(block.confine(self.lane + turn * lanes, self.chunks, conditions), conditions)
            return
        # Several chunks a round keep several loads in flight.
        affordable = MAX_UNROLLED_NODES // (width * len(self.own_rows) * self.shader.group.nodes or 1)
        together = max(1, min(4, affordable // 8))
        side = math.isqrt(self.turns)
        if lanes == 1 and side * side == self.turns and side <= min(affordable, MAX_WINDOW_SIDE):
            together = side  # One line of a square window, whose offsets are then constants.
        rounds = ceil_div(self.turns, together)
        with block.scope(f"[[dont_unroll]] for (uint round = 0u; round < {rounds}u; round++)"):
            for turn in range(together):
                conditions = []
                chunk = variable("round", rounds) * (together * lanes) + self.lane + turn * lanes
                visit_chunk(block.confine(chunk, self.chunks, conditions), conditions)

    def _fold(self, member: Member, elements: Sequence[Member]) -> None:
        block, node, reduction = self.block, member.node, member.node.primitive
        assert isinstance(reduction, Reduction)
        dtype = node.outputs[0].type.dtype
        kind, identity = scalars.glsl_type(dtype), reduction.identity(dtype)
        totals = [block.fresh("total") for _ in self.own_rows]
        block.lines += [f"{kind} {total} = {scalars.constant(identity, dtype)};" for total in totals]

        def accumulate(number: int, index: Index, conditions: list[str]) -> None:
            block.run(elements, index, store=False)
            name = block.unless_outside(conditions, block.element(node.inputs[0], index), identity, dtype)
            total = totals[number]
            block.lines.append(
                f"{total} = {scalars.operation(reduction.combine, [total, name], dtype, dtype)};"
            )

        self._sweep(accumulate)
        combine = scalars.operation(reduction.combine, ["a", "b"], dtype, dtype)
        function = self.folds.setdefault((kind, combine), f"fold{len(self.folds)}")
        for total, (row, known) in zip(totals, self.own_rows, strict=True):
            block.current = known
            block.define(
                node.outputs[0], row, block.mark_unrounded(block.let(kind, f"{function}({total})"), dtype)
            )


def _neighbour(kind: str) -> str:
    """Another lane's total. Shuffling 64 bits at once is a feature of its own."""
    if "64" not in kind:
        return "subgroupShuffleXor(total, distance)"
    if kind == "float64_t":
        return "packDouble2x32(subgroupShuffleXor(unpackDouble2x32(total), distance))"
    return f"{kind}(packUint2x32(subgroupShuffleXor(unpackUint2x32(uint64_t(total)), distance)))"


def lead_passes(shader: Shader, lead: Group, threads: int) -> Passes:
    """Those with which one workgroup computes all of a lead."""
    view, (count, columns) = shader.view([lead]), shape_of(lead)
    width = dividing_width(columns, view.vector_width(lead))
    lanes = threads // power_of_two_above(count)
    while width > 2 and 2 * columns <= width * lanes:
        width //= 2  # Waiting is what costs here, so as many invocations as possible take part.
    return Passes(view, Layout(lanes, 1, width, threads))
