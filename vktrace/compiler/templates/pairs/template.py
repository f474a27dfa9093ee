"""Fills in pairs.comp, for totals over all pairs or for a result that has them all."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vktrace.compiler.codegen import scalars
from vktrace.compiler.codegen.shader import Launch, Shader, shared_array
from vktrace.compiler.index import Index, ravel, variable
from vktrace.compiler.template import Epilogues, Operands, Shared, Template
from vktrace.compiler.templates.pairs.patches import Element, PatchBlock
from vktrace.compiler.templates.pairs.plan import (
    COLUMNS,
    THREADS,
    Plan,
    Total,
    fold_pairs,
    map_pairs,
)
from vktrace.core.graph import Graph, Node, Value

# How many totals of each invocation meet in shared memory at a time.
MERGED_AT_ONCE = 4


class _Line(NamedTuple):
    """A row or a column of the patch, and the conditions for it to exist."""

    position: Index
    conditions: list[str]


class _Writer:
    def __init__(self, shader: Shader, node: Node) -> None:
        self.shader, self.node = shader, node
        self.graph: Graph = node.params["formulas"].graph
        self.plan: Plan = node.params["plan"]
        self.block, plan = PatchBlock(shader, node, self.graph), self.plan
        self.sheets, self.row_count, self.column_count, _ = self.graph.output_types[0].shape
        self.sheet, self.strip = variable("sheet", self.sheets), variable("strip", plan.strips)
        self.part = variable("part", plan.parts)
        # The numbers of the workgroup's first patch, downwards and in the turn at hand.
        self.top = self.strip * plan.down
        self.left = (self.part * plan.turns + variable("turn", plan.turns)) * plan.across
        self.rows = self._lines(self.top + variable("down", plan.down), plan.height, self.row_count)
        self.loop = f"[[dont_unroll]] for (uint turn = 0u; turn < {plan.turns}u; turn++)"
        self.shared: dict[str, Shared] = {}
        ahead = [_Line(variable("column", self.column_count), [])]
        fixed = [self.sheet, *(row.position for row in self.rows)]
        self.block.preload(self._elements(ahead), fixed)

    def _lines(self, patch: Index, count: int, length: int) -> list[_Line]:
        conditions: list[list[str]] = [[] for _ in range(count)]
        return [
            _Line(self.block.confine(patch * count + n, length, own), own) for n, own in enumerate(conditions)
        ]

    def _columns(self) -> list[_Line]:
        return self._lines(
            self.left + variable("across", self.plan.across), self.plan.width, self.column_count
        )

    def _elements(self, columns: Sequence[_Line]) -> list[Element]:
        """By output, row, column and place among the few."""
        return [
            (value, ravel([self.sheet, row.position, column.position, Index(place)], value.type.shape))
            for value in self.graph.outputs
            for row, column, place in itertools.product(self.rows, columns, range(value.type.shape[-1]))
        ]

    def every_pair(self) -> Launch:
        block = self.block
        with block.scope(self.loop):
            elements = self._elements(columns := self._columns())
            lines = itertools.product(self.rows, columns)
            for (_, index), name, (row, column) in zip(elements, block.compute(elements), lines, strict=True):
                block.finish(index, name)
                if column is columns[-1] or column.conditions != columns[-1].conditions:
                    block.flush([*row.conditions, *column.conditions])
        return self._launch()

    def totals(self) -> Launch:
        block, plan = self.block, self.plan
        folds: list[tuple[Value, Total]] = list(
            zip(self.node.outputs, self.node.params["totals"], strict=True)
        )
        running = {
            result: self._start(result, total, plan.height)
            for result, total in folds
            if total.axis == COLUMNS
        }
        with block.scope(self.loop):
            names = iter(block.compute(self._elements(columns := self._columns())))
            for result, total in folds:
                dtype, few = result.type.dtype, result.type.shape[-1]
                sums = running.get(result) or self._start(result, total, plan.width)
                patch = itertools.product(enumerate(self.rows), enumerate(columns), range(few))
                for (down, row), (along, column), place in patch:
                    kept, folded = (down, column) if total.axis == COLUMNS else (along, row)
                    name = block.unless_outside(
                        folded.conditions, next(names), total.reduction.identity(dtype), dtype
                    )
                    self._add(sums[kept * few + place], name, total, dtype)
                if total.axis != COLUMNS:
                    self._merge(result, total, sums)
        for result, total in folds:
            if total.axis == COLUMNS:
                self._merge(result, total, running[result])
        return self._launch()

    def _start(self, result: Value, total: Total, lines: int) -> list[str]:
        dtype = result.type.dtype
        names = [self.block.fresh("total") for _ in range(lines * result.type.shape[-1])]
        identity = scalars.constant(total.reduction.identity(dtype), dtype)
        self.block.lines += [f"{scalars.glsl_type(dtype)} {name} = {identity};" for name in names]
        return names

    def _add(self, running: str, name: str, total: Total, dtype: np.dtype) -> None:
        self.block.lines.append(
            f"{running} = {scalars.operation(total.reduction.combine, [running, name], dtype, dtype)};"
        )

    def _merge(self, result: Value, total: Total, names: Sequence[str]) -> None:
        """Fold the totals of invocations that share rows, or columns, in a fixed order, and store them."""
        block, plan, dtype = self.block, self.plan, result.type.dtype
        array = f"partial_{scalars.glsl_type(dtype)}"
        self.shared[array] = shared_array(array, dtype, MERGED_AT_ONCE, THREADS + 1)
        if total.axis == COLUMNS:
            lines, sharers, first, slab = plan.down, plan.across, self.top, self.part
            line_step, sharer_step = plan.across, 1
        else:
            lines, sharers, first, slab = plan.across, plan.down, self.left, self.strip
            line_step, sharer_step = 1, plan.across
        length = result.type.size // (result.type.shape[0] * self.sheets)
        for start in range(0, len(names), MERGED_AT_ONCE):
            some = names[start : start + MERGED_AT_ONCE]
            block.lines += [
                "barrier();",
                *(f"{array}[{n}][THREAD] = {x};" for n, x in enumerate(some)),
                "barrier();",
            ]
            jobs = lines * len(some)
            with block.scope(f"for (uint job = THREAD; job < {jobs}u; job += THREADS)"):
                line, which = variable("job", jobs) // len(some), variable("job", jobs) % len(some)
                place = line * line_step + variable("other", sharers) * sharer_step
                merged = block.fresh("merged")
                block.lines.append(
                    f"{scalars.glsl_type(dtype)} {merged} = {array}[{which}][{line * line_step}];"
                )
                with block.scope(f"for (uint other = 1u; other < {sharers}u; other++)"):
                    self._add(merged, f"{array}[{which}][{place}]", total, dtype)
                conditions: list[str] = []
                within = block.confine((first + line) * len(names) + start + which, length, conditions)
                block.write(result, (slab * self.sheets + self.sheet) * length + within, merged)
                block.flush(conditions)

    def _launch(self) -> Launch:
        plan, pairs = self.plan, self.sheets * self.row_count * self.column_count
        return self.shader.launch(
            self.sheets * plan.strips * plan.parts,
            flops=pairs * plan.cost,
            shared=list(self.shared.values()),
            threads=THREADS,
            across=plan.across,
            sheets=self.sheets,
            strips=plan.strips,
            parts=plan.parts,
            body=self.block.text(),
        )


Template(
    "pairs", (fold_pairs,), lambda shader, node, plan: _Writer(shader, node).totals(), operands=Operands.VIEWS
)
Template(
    "pairs",
    (map_pairs,),
    lambda shader, node, plan: _Writer(shader, node).every_pair(),
    operands=Operands.VIEWS,
    epilogues=Epilogues.FORMULAS,
    why_not_epilogue=lambda node, member: None if member.stripe is None else "that kernel stores no stripes",
)
