"""Decides which values of a nest the kernel holds, which it is handed, and which are formulas.

A *stage* is a value that is computed once in a step, and held: a reduction, a product, or a formula whose
elements would otherwise be computed many times.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator

from vktrace.compiler.fusion.roots import RootSet
from vktrace.compiler.index import Index, ravel, unravel
from vktrace.compiler.primitives import is_formula, rearranged
from vktrace.compiler.whole_loops.nest import Branches, Carry, Loop, Nest
from vktrace.core import dtypes
from vktrace.core.graph import Node, Value
from vktrace.ops import views
from vktrace.ops.elementwise import Elementwise, convert_p
from vktrace.ops.matmul import matmul_p
from vktrace.ops.view_family import View, is_regular_view

# Every invocation of a workgroup computes an array this short for itself, which spares a barrier.
MAX_REPEATED = 4
MAX_REPEATED_TERMS = 32
# A smaller carry is computed anew, and not updated in part, so that it can stay in registers.
SMALLEST_PATCHED = 17
# Walks recurse, so a longer chain of formulas is cut: early at a small value, and at last at any.
LONG_CHAIN, LONGEST_CHAIN = 40, 90
# Each concatenation in a chain may double a walk's paths.
MAX_CONCATENATIONS = 6
# A formula from outside is taken in only up to this depth, and a chain of views up to this length.
MAX_IMPORTED_DEPTH, MAX_IMPORTED_VIEWS = 8, 24

# How often each element of a value is computed, by the way on which it is reached.
Readings = dict[Hashable, float]


def depth_of(fold: Node) -> int:
    """How many terms make one result of a reduction or a product."""
    operand = fold.inputs[0].type
    return operand.shape[-1] if fold.primitive is matmul_p else operand.size // fold.outputs[0].type.size


def term_of(fold: Node, result: Index, number: Index) -> list[tuple[Value, Index]]:
    """The elements that make one such term."""
    at = list(unravel(result, fold.outputs[0].type.shape))
    if fold.primitive is matmul_p:
        a, b = fold.inputs
        return [
            (a, ravel([*at[:-1], number], a.type.shape)),
            (b, ravel([*at[:-2], number, at[-1]], b.type.shape)),
        ]
    (x,), axes = fold.inputs, fold.params["axes"]
    for axis, position in zip(axes, unravel(number, tuple(x.type.shape[axis] for axis in axes)), strict=True):
        at.insert(axis, position)
    return [(x, ravel(at, x.type.shape))]


class Stages(RootSet):
    """The roots of a nest that is shared out among so many `examples`."""

    def __init__(self, nest: Nest, examples: int) -> None:
        super().__init__(nest.producers, set(nest.owners))
        self.nest, self.examples = nest, examples
        self.carries = {
            x: each for loop in nest.loops for each in loop.carries for x in (each.old, each.last)
        }
        # The arrays that other kernels make.
        self.operands: set[Value] = set()
        # The reductions and products whose results are read several times.
        self.often_read: set[Value] = set()
        self._readings: dict[Value, Readings] = defaultdict(dict)
        for value in self._outputs():
            self._readings[value][None] = 1
        for value in reversed(list(nest.changing)):
            if value in self._readings and value not in nest.owners:
                self._weigh(value)
        # The nodes that the kernel evaluates in its steps.
        self.nodes = [
            self.producers[x] for x in nest.changing if x in self._readings and x not in nest.owners
        ]
        for value in [x for x in self._readings if nest.home(x) is None]:
            self._import(value)
        self._cut_long_chains()

    def each(self, size: int) -> int:
        """How many of so many elements one example is likely to have."""
        return size if size % self.examples else size // self.examples

    def terms(self, value: Value) -> int:
        """For each element."""
        node = self.producers[value]
        return 1 if value in self.nest.owners or is_formula(node) else depth_of(node)

    def is_patched(self, carry: Carry) -> bool:
        return bool(carry.patches) and self.each(carry.old.type.size) >= SMALLEST_PATCHED

    def is_read(self, carry: Carry) -> bool:
        return carry.old in self._readings

    def _outputs(self) -> Iterator[Value]:
        for control in self.nest.controls:
            if isinstance(control, Branches):
                yield from (control.selector, *(x for outputs in control.outputs for x in outputs))
            for carry in control.carries if isinstance(control, Loop) else ():
                yield carry.first
                if self.is_patched(carry):
                    yield from (x for patch in carry.patches for x in patch.sources)
                else:
                    yield carry.new

    def _weigh(self, value: Value) -> None:
        node, readings = self.producers[value], self._readings[value]
        is_repeated = sum(readings.values()) > 1.25
        if not is_formula(node):
            self._roots.add(value)
            self.often_read.update([value] * is_repeated)
            terms = self.each(value.type.size) * depth_of(node)
            for operand in node.inputs:
                self._readings[operand][node, len(self._readings[operand])] = terms / self.each(
                    operand.type.size
                )
            return
        if not _is_free(node) and (is_repeated or self.each(value.type.size) == 1):
            # An example's only element has one index, so it is computed once whoever asks.
            self._roots.update([value] * (self.each(value.type.size) > 1))
            readings = {None: 1}
        for number, operand in enumerate(node.inputs):
            if isinstance(node.primitive, Elementwise) or node.primitive is views.reshape_p:
                self._readings[operand] |= readings
            else:
                # A concatenation evaluates every piece for every element, but only one of them counts.
                ratio = self.each(value.type.size) / self.each(operand.type.size)
                ratio = 1 if node.primitive is views.concatenate_p else ratio
                # A gather reads its array in other places than its indices, which may come from that array.
                way = node, isinstance(node.primitive, View) and number > 0
                self._readings[operand][way] = ratio * sum(readings.values())

    def _import(self, value: Value, depth: int = 0) -> None:
        """Views and light formulas come along. Whatever else does not change is computed beforehand."""
        node = self.producers.get(value)
        is_cheap = self._is_light(value, MAX_IMPORTED_DEPTH) or self._is_table(value, MAX_IMPORTED_DEPTH)
        if node and depth < MAX_IMPORTED_VIEWS and (is_cheap or _is_read_through(node)):
            for operand in node.inputs:
                self._import(operand, depth + 1)
        else:
            self._roots.add(value)
            self.operands.add(value)

    def _is_light(self, value: Value, depth: int) -> bool:
        """Whether it is a short formula of positions and single numbers."""
        node = self.producers.get(value)
        if node is None or not depth or not is_formula(node) or node.primitive is rearranged:
            return False
        is_cheap = not isinstance(node.primitive, Elementwise) or node.primitive.cost <= 1
        is_array = value.type.size > 1
        return is_cheap and all(
            (is_array and x.type.size == 1) or self._is_light(x, depth - 1) for x in node.inputs
        )

    def _is_table(self, value: Value, depth: int) -> bool:
        """Whether it only compares stretched arrays, as a scatter does its indices with every place."""
        node = self.producers.get(value)
        if node is None or not depth or not isinstance(node.primitive, Elementwise):
            return node is not None and node.primitive is views.broadcast_p
        return value.type.dtype == dtypes.BOOL and all(self._is_table(x, depth - 1) for x in node.inputs)

    def _cut_long_chains(self) -> None:
        lengths, concatenations = dict[Value, int](), dict[Value, int]()
        for node in self.nodes:
            (value,) = node.outputs
            length = 1 + max(lengths.get(x, 0) for x in node.inputs)
            joins = (node.primitive is views.concatenate_p) + max(
                concatenations.get(x, 0) for x in node.inputs
            )
            is_small = self.each(value.type.size) < SMALLEST_PATCHED and not _is_free(node)
            if length > (LONG_CHAIN if is_small else LONGEST_CHAIN) or joins > MAX_CONCATENATIONS:
                self._roots.add(value)
            lengths[value], concatenations[value] = (0, 0) if value in self._roots else (length, joins)


def _is_free(node: Node) -> bool:
    """Whether it costs no arithmetic on values."""
    if node.primitive is convert_p:
        return node.outputs[0].type.nbytes >= node.inputs[0].type.nbytes
    return isinstance(node.primitive, View) and node.primitive.is_regular


def _is_read_through(node: Node) -> bool:
    """A transpose that tears neighbours apart is better made by a kernel of its own."""
    if node.primitive is views.transpose_p:
        order, shape = node.params["order"], node.outputs[0].type.shape
        first = max(axis + 1 for axis, source in enumerate(order) if source != axis)
        return math.prod(shape[first:]) >= 8 or math.prod(shape) < 1 << 16
    return is_regular_view(node.primitive) or (node.primitive is convert_p and _is_free(node))
