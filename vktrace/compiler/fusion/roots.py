"""Decides which values kernels exchange, and which are formulas that their readers evaluate.

A value of the first kind is a *root*. Roots that end up in one kernel may never reach memory.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from vktrace.compiler.primitives import (
    LEAST_INEXACT_COST,
    copy,
    fourier_lines,
    is_formula,
    overwritten,
    serial_fold,
)
from vktrace.compiler.remarks import Refusal
from vktrace.compiler.target import Target
from vktrace.compiler.template import Epilogues, Operands, Template, template_for
from vktrace.core import dtypes
from vktrace.core.dtypes import FLOATS
from vktrace.core.graph import Graph, Node, Value
from vktrace.ops import views
from vktrace.ops.elementwise import Elementwise, convert_p, divide, maximum, minimum
from vktrace.ops.ordering import after, unstored
from vktrace.ops.reductions import reduce_max, reduce_min, reduce_sum
from vktrace.ops.view_family import is_regular_view

# Bounds on a formula, so that kernels stay small and compile time stays linear.
MAX_NODES = 96
MAX_SOURCES = 12
# For all operands of one node together. A kernel has only so many bindings.
MAX_JOINT_SOURCES = 40
# A float32 that is stored and loaded again.
ROUND_TRIP_BYTES = 8


class Formula(NamedTuple):
    """What it takes to evaluate one element from roots."""

    cost: int = 0
    # The values that it evaluates at its own index, each once, with the nodes that each stands for.
    terms: frozenset[tuple[Value, int]] = frozenset()
    sources: frozenset[Value] = frozenset()
    # Whether every kernel that evaluates it gets the same digits, whatever it costs.
    is_repeatable: bool = True

    @property
    def nodes(self) -> int:
        return sum(count for _, count in self.terms)


class RootSet:
    """Some roots, and the way from any value down to them."""

    def __init__(self, producers: dict[Value, Node], roots: set[Value]) -> None:
        self.producers, self._roots = producers, roots

    def __contains__(self, value: object) -> bool:
        return value in self._roots

    def with_formulas(self, nodes: Iterable[Node]) -> "RootSet":
        """The same roots, with the way down from some more values."""
        return RootSet(self.producers | {node.outputs[0]: node for node in nodes}, self._roots)

    def unreshaped(self, value: Value) -> Value:
        """The value that has the same bytes, under any reshapes. A reshape that is a root has its own."""
        while value not in self._roots and (node := self.producers[value]).primitive is views.reshape_p:
            value = node.inputs[0]
        return value


class Roots(RootSet):
    """The roots of a graph."""

    def __init__(self, graph: Graph, target: Target) -> None:
        super().__init__({value: node for node in graph.nodes for value in node.outputs}, set(graph.inputs))
        # The best template for each node that is no formula. Loops and branches have none.
        self.templates: dict[Node, Template] = {
            node: template
            for node in graph.nodes
            if not is_formula(node) and (template := template_for(node, target))
        }
        self.remarks: list[Refusal] = []
        self.target, self.model = target, target.model
        self._formulas: dict[Value, Formula] = {}
        self._uses = Counter(value for node in graph.nodes for value in set(node.inputs))
        self._in_one_load = _loaded_by_one_transform(graph)
        self._roots.update(map(self.unreshaped, graph.outputs))
        # Demands first, so that the estimates below know about them.
        for node in graph.nodes:
            self._meet_demands(node)
        for node in graph.nodes:
            self._weigh(node)
        for node, template in self.templates.items():
            if template.store_operands:
                template.store_operands(self, node)

    def add(self, value: Value, reason: str | None = None) -> None:
        """Make a root of a formula. A `reason` becomes a remark."""
        if reason and value not in self._roots:
            self.remarks.append(Refusal(self.producers[value], "is stored", reason))
        self._roots.add(value)

    def remove(self, value: Value) -> None:
        self._roots.remove(value)

    def _operands_of(self, node: Node) -> Operands:
        return self.templates[node].operands if node in self.templates else Operands.ARRAYS

    def _meet_demands(self, node: Node) -> None:
        if is_formula(node):
            if node.primitive in (copy, serial_fold):
                self._roots.update(node.outputs)
            elif node.primitive is after:
                self._roots.update(map(self.unreshaped, node.inputs[1:]))
            return
        self._roots.update(node.outputs)
        operands = self._operands_of(node)
        if operands is Operands.ARRAYS:
            self._roots.update(map(self.unreshaped, node.inputs))
        elif operands is not Operands.FORMULAS:
            for operand in node.inputs:
                self._store_under_views(operand, None, through_casts=operands is Operands.VIEWS_AND_CASTS)

    def _store_under_views(self, value: Value, reason: str | None, through_casts: bool = False) -> None:
        """Make reading `value` cost no arithmetic. Its views stay formulas, so its maker keeps its layout."""
        while value not in self._roots:
            node = self.producers[value]
            if node.primitive is unstored or not node.inputs:
                return
            is_free_cast = node.primitive is convert_p and (
                through_casts or value.type.nbytes > node.inputs[0].type.nbytes
            )
            if not is_regular_view(node.primitive) and not is_free_cast:
                self.add(value, reason)
                return
            self._formulas.pop(value, None)
            value = node.inputs[0]

    def _formula(self, value: Value) -> Formula:
        if value in self._roots:
            return Formula(sources=frozenset({value}))
        if value not in self._formulas:
            node = self.producers[value]
            parts = [self._formula(operand) for operand in dict.fromkeys(node.inputs)]
            cost = sum(part.cost for part in parts)
            if isinstance(node.primitive, Elementwise):
                cost = 0 if node.primitive is unstored else cost + node.primitive.cost
                terms = frozenset({(value, 1)}).union(*(part.terms for part in parts))
            else:
                terms = frozenset({(value, 1 + sum(part.nodes for part in parts))})
            sources = frozenset().union(*(part.sources for part in parts))
            is_repeatable = all(part.is_repeatable for part in parts) and self._is_repeatable(node)
            self._formulas[value] = Formula(cost, terms, sources, is_repeatable)
        return self._formulas[value]

    @staticmethod
    def _is_repeatable(node: Node) -> bool:
        """Even a quotient is, unless a kernel that unrolls its positions may know an operand."""
        if not isinstance(node.primitive, Elementwise):
            return node.primitive not in (views.iota_p, views.concatenate_p, views.pad_p)
        is_single = node.outputs[0].type.dtype not in dtypes.HALVES
        return is_single and (node.primitive.cost < LEAST_INEXACT_COST or node.primitive is divide)

    def _weigh(self, node: Node) -> None:
        """Store those of the node's operands, and its result, that cannot or should not be formulas."""
        self._bound_bindings(node)
        self._spare_overwritten(node)
        if node.primitive in (reduce_max, reduce_min) or _is_serial_extreme(node):
            self._fix_candidates(node.inputs[0])
        if is_formula(node):
            self._store_stretched_operands(node)
            self._store_if_long_or_shared(node)

    def _bound_bindings(self, node: Node) -> None:
        sources = {operand: self._formula(operand).sources for operand in node.inputs}
        if len(frozenset().union(*sources.values())) > MAX_JOINT_SOURCES:
            for operand in (operand for operand, own in sources.items() if len(own) > 1):
                self.add(operand, "its reader would need too many arrays")

    def _spare_overwritten(self, node: Node) -> None:
        """A kernel cannot read the array that it overwrites."""
        for number in overwritten(node) if self._operands_of(node) is Operands.FORMULAS else ():
            old = self._formula(self.producers[node.inputs[number]].inputs[0]).sources
            for operand in (x for x in node.inputs[1:] if old & self._formula(x).sources):
                self.add(operand, "it reads the array that it is written to")

    def _fix_candidates(self, source: Value) -> None:
        """Others may test for equality with an extreme, and two kernels need not round alike."""
        while (
            source not in self._roots
            and is_regular_view(self.producers[source].primitive)
            and self._uses[source] == 1
        ):
            source = self.producers[source].inputs[0]
        if self._uses[source] > 1 and self._may_differ(source):
            self._store_stretched_functions(source, set())
            if self._may_differ(source):
                self._store_under_views(source, "it may be compared with its own extreme")

    def _may_differ(self, value: Value) -> bool:
        formula = self._formula(value)
        return formula.cost >= LEAST_INEXACT_COST and not formula.is_repeatable

    def _store_stretched_functions(self, value: Value, seen: set[Value]) -> None:
        """The doubtful digits often lie in a far smaller value, such as one logarithm for each row."""
        if value in seen or not self._may_differ(value):
            return
        seen.add(value)
        node = self.producers[value]
        for operand in node.inputs:
            if node.primitive is views.broadcast_p and self._formula(operand).sources:
                self._store_under_views(operand, "what reads it may be compared with its own extreme")
            else:
                self._store_stretched_functions(operand, seen)
        del self._formulas[value]

    def _store_stretched_operands(self, node: Node) -> None:
        if node.primitive is views.concatenate_p or (
            node.primitive is views.pad_p and node.outputs[0] in self._in_one_load
        ):
            return
        for operand in (x for x in node.inputs if x.type.size < node.outputs[0].type.size):
            formula = self._formula(operand)
            is_free = self._could_be_epilogue(operand, formula) or self._is_statistic(node, formula)
            most = 0 if is_free else self.model.most_cost_to_stretch
            if formula.cost > most if formula.sources else self._is_costly_table(node, operand, formula):
                self._store_under_views(operand, "each element is read many times")

    def _is_costly_table(self, node: Node, operand: Value, formula: Formula) -> bool:
        """Of what follows from positions alone, masks stay formulas, and rotary sines do not."""
        size = node.outputs[0].type.size
        is_reused = size >= max(self.model.small_size, 4 * operand.type.size)
        return is_reused and operand.type.dtype in FLOATS and formula.cost > self.model.most_cost_to_stretch

    def _could_be_epilogue(self, value: Value, formula: Formula) -> bool:
        """An epilogue computes a formula for nothing, and stores it in the formula's own order."""
        makers = (self.producers.get(x) for x in formula.sources if 2 * x.type.size > value.type.size)
        return any(
            maker in self.templates and self.templates[maker].epilogues is Epilogues.FORMULAS
            for maker in makers
        )

    def _is_statistic(self, node: Node, formula: Formula) -> bool:
        """What follows from partial sums, as in a batch norm, is free in the kernel that finishes those."""
        size = node.outputs[0].type.size
        is_stretch = node.primitive is views.broadcast_p and size >= self.model.small_size
        return is_stretch and any(self._follows_sum(x, size // 8) for x in formula.sources)

    def _follows_sum(self, root: Value, most_terms: int, depth: int = 3) -> bool:
        maker = self.producers.get(root)
        if maker is None or not 1 < root.type.size <= most_terms:
            return False
        if depth and is_formula(maker):
            sources = (x for operand in maker.inputs for x in self._formula(operand).sources)
            return any(self._follows_sum(x, most_terms, depth - 1) for x in sources)
        return maker.primitive is reduce_sum and maker.inputs[0].type.size <= most_terms

    def _store_if_long_or_shared(self, node: Node) -> None:
        (value,) = node.outputs
        if value in self._roots:
            return
        formula = self._formula(value)
        if formula.nodes > MAX_NODES or len(formula.sources) > MAX_SOURCES:
            self.add(value, "its formula has grown too long")
        elif value in self._in_one_load:
            return
        elif self._uses[value] > 1 and formula.sources and node.primitive is not unstored:
            if formula.cost * self.model.bytes_per_addition > ROUND_TRIP_BYTES:
                self._store_under_views(value, "it is costly, and has several readers")
            elif formula.cost and _elements_read(formula, node) > 1.5 * value.type.size:
                self._store_under_views(value, "it reads several arrays, and has several readers")


def _loaded_by_one_transform(graph: Graph) -> set[Value]:
    """Values that only one Fourier transform reads. Both parts of a point share what they have in common."""
    readers: dict[Value, Node | None] = dict.fromkeys(graph.outputs)
    for node in reversed(graph.nodes):
        if node.primitive is fourier_lines:
            reader: Node | None = node
        elif isinstance(node.primitive, Elementwise) or node.primitive in (views.reshape_p, views.pad_p):
            reader = readers.get(node.outputs[0])
        else:
            reader = None
        for value in node.inputs:
            readers[value] = reader if readers.get(value, reader) is reader else None
    return {value for value, reader in readers.items() if reader is not None}


def _elements_read(formula: Formula, node: Node) -> float:
    """Those of a narrower dtype than would be stored count for less. A cast is stored at its narrower end."""
    ends = (*node.inputs, *node.outputs) if node.primitive is convert_p else node.outputs
    size, itemsize = node.outputs[0].type.size, min(x.type.dtype.itemsize for x in ends)
    return sum(min(x.type.size, size) * min(x.type.dtype.itemsize / itemsize, 1) for x in formula.sources)


def _is_serial_extreme(node: Node) -> bool:
    return node.primitive is serial_fold and node.params["step"] in (maximum, minimum)
