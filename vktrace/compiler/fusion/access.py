"""Which elements of which roots an operation reads, found by a walk that only takes notes."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from vktrace.compiler.fusion.roots import Roots, RootSet
from vktrace.compiler.fusion.walk import Walk
from vktrace.compiler.index import Index, variable
from vktrace.compiler.primitives import MAX_SHORT_PIECES, is_formula, overwritten
from vktrace.core import dtypes
from vktrace.core.graph import Node, Value
from vktrace.ops.elementwise import Elementwise, convert_p
from vktrace.ops.indexing import update_slice
from vktrace.ops.reductions import Reduction


class Read(NamedTuple):
    root: Value
    offset: Index


class Access(NamedTuple):
    # How many elements the operation visits; the variable `element` counts them.
    size: int
    # Roots, each with the offset that is read for `element`.
    reads: tuple[Read, ...]
    # Roots that must be complete, and in memory, beforehand.
    whole: tuple[Value, ...]
    # The steps for one element, reads among them, and how many additions its arithmetic is worth.
    nodes: int = 0
    cost: int = 0
    # Whether it folds a short axis, or joins more than two pieces along one.
    has_short_axis: bool = False
    # The flops in whose time the formulas are evaluated, for all elements.
    effort: int = 0

    @property
    def sources(self) -> set[Value]:
        return {*(root for root, _ in self.reads), *self.whole}


def element(size: int) -> Index:
    return variable("element", size)


class Survey(Walk):
    """Lists the reads, and counts the other steps."""

    def __init__(self, roots: RootSet) -> None:
        super().__init__(roots)
        self.reads: dict[Read, str] = {}
        self.awaited: list[Value] = []
        self.steps: dict[Hashable, str] = {}
        self.cost = 0
        self.has_short_axis = False

    @property
    def largest_read(self) -> Read | None:
        return max(self.reads, key=lambda read: read.root.type.nbytes, default=None)

    @property
    def effort(self) -> int:
        """For one element. An addition counts as a step and as a cost, since it is as slow as two flops."""
        return len(self.steps) + len(self.reads) + self.cost

    def _step(self, *description: Hashable) -> str:
        return self.steps.setdefault(description, f"step{len(self.steps)}")

    def read(self, root: Value, index: Index) -> str:
        return self.reads.setdefault(Read(root, index), f"read{len(self.reads)}")

    def visit(self, node: Node, index: Index) -> None:
        """Take the steps for one of the elements that a formula, a reduction or an update goes through."""
        if is_formula(node):
            self.evaluate(node, index)
        else:
            self.element(visited_by(node), index)

    def fold(self, node: Node, index: Index) -> str:
        self.has_short_axis = True
        return super().fold(node, index)

    def _concatenate(self, node: Node, positions: Sequence[Index]) -> str:
        length = node.outputs[0].type.shape[node.params["axis"]]
        self.has_short_axis |= len(node.inputs) > 2 and length <= MAX_SHORT_PIECES
        return super()._concatenate(node, positions)

    def wait_for(self, root: Value) -> None:
        self.awaited.append(root)

    def apply(self, node: Node, operands: Sequence[str]) -> str:
        primitive, source, result = node.primitive, node.inputs[-1].type.dtype, node.outputs[0].type.dtype
        assert isinstance(primitive, Elementwise)
        # Kernels hold 16-bit floats as float32 anyway.
        is_widening = primitive is convert_p and result == dtypes.widened(source)
        if is_widening or (primitive.cost == 0 and source == result and operands[0] not in self._integers):
            return operands[0]
        self.cost += primitive.cost
        return self._step(primitive, result, *operands)

    def constant(self, value: Any, dtype: np.dtype) -> str:
        return f"{dtype.char}{value}"

    def number(self, index: Index, dtype: np.dtype) -> str:
        return self._step(index, dtype)

    def choose(self, conditions: Sequence[str], chosen: str, other: str, dtype: np.dtype) -> str:
        return self._step(self._step(*conditions) if len(conditions) > 1 else conditions[0], chosen, other)

    def below(self, index: Index, bound: int) -> tuple[str, str]:
        condition = self._step("below", self.number(index, dtypes.UINT32), bound)
        return condition, self._step("inside", condition)

    def clamp(self, name: str, limit: int) -> str:
        return self._step("clamp", name, limit)


def visited_by(node: Node) -> Value:
    """The value whose elements a formula, a reduction or an update goes through."""
    return node.outputs[0] if is_formula(node) else node.inputs[len(overwritten(node))]


def accesses(roots: Roots, node: Node) -> Access:
    """What the kernel for a root's node reads, leaving aside the operands that it overwrites."""
    survey, size = Survey(roots), node.outputs[0].type.size
    if is_formula(node):
        if size:
            survey.evaluate(node, element(size))
    elif isinstance(node.primitive, Reduction) or node.primitive is update_slice:
        visited, *starts = node.inputs[len(overwritten(node)) :]
        size = visited.type.size
        survey.element(visited, element(size))
        for start in starts:
            survey.element(start, Index())
    else:
        effort = 0 if overwritten(node) else size
        for number, operand in enumerate(node.inputs):
            if number not in overwritten(node):
                before = survey.effort
                survey.element(operand, element(operand.type.size))
                effort += operand.type.size * (survey.effort - before)
        return Access(size, (), (*(root for root, _ in survey.reads), *survey.awaited), effort=effort)
    reads, nodes = tuple(survey.reads), len(survey.steps) + len(survey.reads)
    effort = size * (survey.effort + 1)
    return Access(size, reads, tuple(survey.awaited), nodes, survey.cost, survey.has_short_axis, effort)
