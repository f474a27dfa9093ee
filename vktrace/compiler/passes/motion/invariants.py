"""Hoists out of a loop the work that gives the same result at every step.

Views and cheap formulas stay inside, where they cost no memory and show how elements are related.
"""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from vktrace.compiler.device_model import DeviceModel
from vktrace.compiler.passes.motion.allowance import Allowance
from vktrace.compiler.passes.motion.steps import PRODUCTS, ancestors
from vktrace.compiler.passes.pairs import cheaper_than_loading
from vktrace.compiler.primitives import (
    LEAST_INEXACT_COST,
    copy,
    empty,
    is_formula,
    overwritten,
    repeat,
    repeat_while,
)
from vktrace.core import dtypes
from vktrace.core.graph import Graph, Node, Value, remove_dead_nodes, uses
from vktrace.core.primitive import constant
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops.ordering import unstored
from vktrace.ops.reductions import reduce_max, reduce_min
from vktrace.ops.view_family import is_regular_view
from vktrace.transforms.host_calls import HOST_CALLS
from vktrace.transforms.user_kernel import kernel_p

# Gives the values of a legal body that kernels would store.
FindStored = Callable[[Graph], Container[Value]]


class _Formula(NamedTuple):
    """The arithmetic that goes into an element, and the arrays that it reads."""

    operations: frozenset[Node] = frozenset()
    sources: frozenset[Value] = frozenset()

    @property
    def cost(self) -> int:
        return sum(
            node.primitive.cost for node in self.operations if isinstance(node.primitive, ew.Elementwise)
        )


def without_invariants(
    loop: Node, operands: Sequence[Tensor], allowance: Allowance, find_stored: FindStored | None = None
) -> list[Tensor] | None:
    """A rewrite for `simplify`, which binds a `repeat` or a `repeat_while` after what it need not repeat."""
    if loop.primitive not in (repeat, repeat_while) or loop.params.get("count") == 1:
        return None
    body, first = loop.params["body"], len(operands) - len(loop.outputs)
    invariants = _Invariants(body, first, allowance.model)
    hoisted = invariants.worth_hoisting(find_stored(body) if find_stored and invariants.nodes else ())
    is_possible = all(allowance.can_stack(x.type, 1) for x in hoisted)
    if not (hoisted and is_possible and allowance.take(sum(x.type.nbytes for x in hoisted))):
        return None
    prelude = Graph(body.inputs[:first], tuple(ancestors(body.nodes, hoisted)), tuple(hoisted))
    consts = dict(
        zip([*prelude.inputs, *hoisted], [*operands[:first], *prelude.apply(operands[:first])], strict=True)
    )
    kept = tuple(node for node in body.nodes if consts.keys().isdisjoint(node.outputs))
    rest = remove_dead_nodes(Graph((*consts, *body.inputs[first:]), kept, body.outputs))
    read = {x for node in rest.nodes for x in node.inputs}.union(rest.outputs)
    consts = {value: x for value, x in consts.items() if value in read}
    lighter = Graph((*consts, *body.inputs[first:]), rest.nodes, rest.outputs)
    return loop.primitive.bind([*consts.values(), *operands[first:]], {**loop.params, "body": lighter})


def _is_harmless(node: Node) -> bool:
    """Whether it may run though the loop would not have: it ends, and calls no Python."""
    return not node.has_effects and not uses(Graph((), (node,), ()), (repeat_while, kernel_p, *HOST_CALLS))


class _Invariants:
    def __init__(self, body: Graph, const_count: int, model: DeviceModel) -> None:
        self._body, self._model = body, model
        self._producers = {value: node for node in body.nodes for value in node.outputs}
        self._formulas = {x: _Formula(sources=frozenset([x])) for x in body.inputs[:const_count]}
        # In order. A copy that is there to be overwritten goes wherever its user does.
        self.nodes: dict[Node, None] = {}
        self._disposable = {node.inputs[number] for node in body.nodes for number in overwritten(node)}
        for node in body.nodes:
            if _is_harmless(node) and all(x in self._formulas for x in node.inputs):
                self.nodes[node] = None
                self._formulas.update({x: self._formula(node, x) for x in node.outputs})

    def _formula(self, node: Node, result: Value) -> _Formula:
        if not is_formula(node):
            return _Formula(sources=frozenset([result]))
        parts = [self._formulas[x] for x in node.inputs]
        own = frozenset([node] if isinstance(node.primitive, ew.Elementwise) else [])
        return _Formula(
            own.union(*(x.operations for x in parts)), frozenset().union(*(x.sources for x in parts))
        )

    def _beneath_views(self, value: Value) -> Value:
        while (node := self._producers.get(value)) and is_regular_view(node.primitive):
            value = node.inputs[0]
        return value

    def worth_hoisting(self, stored: Container[Value]) -> list[Value]:
        """The last invariant values on the way to the rest of the body that repay their memory."""
        needed, multiplied, stretched = set(self._body.outputs), set[Value](), set[Value]()
        # Something may test for equality with an extreme, and two kernels need not round alike.
        extremes = (node for node in self.nodes if node.primitive in (reduce_max, reduce_min))
        compared = {self._beneath_views(node.inputs[0]) for node in extremes}
        hoisted: list[Value] = []
        pairwise = cheaper_than_loading(self._body, self._model)
        for node in reversed(self._body.nodes):
            if node in self.nodes:
                if needed.isdisjoint(node.outputs) or node.primitive in (constant, empty, unstored):
                    continue
                result = node.outputs[0]
                is_inexact = result in compared and self._formulas[result].cost >= LEAST_INEXACT_COST
                must_be_stored = not is_formula(node) or is_inexact
                must_be_stored |= result in stored and result not in self._body.outputs
                is_own_memory = node.primitive is copy and result in self._disposable
                must_stay = is_own_memory or result in pairwise
                if not must_stay and (must_be_stored or self._repays(node, multiplied, stretched)):
                    hoisted += node.outputs
                    continue
                if result in stretched or any(x.type.size < result.type.size for x in node.inputs):
                    stretched.update(node.inputs)
            elif node.primitive in PRODUCTS:
                multiplied.update(map(self._beneath_views, node.inputs))
            needed.update(node.inputs)
        return hoisted

    def _repays(self, node: Node, multiplied: set[Value], stretched: set[Value]) -> bool:
        """Whether loading a formula's result is quicker than evaluating it."""
        (result,), model = node.outputs, self._model
        formula = self._formulas[result]
        if is_regular_view(node.primitive):
            return False
        if not formula.sources:
            # Positions stay, since they are indices. Functions of them, such as sinusoids, are costly.
            is_table = result.type.dtype in dtypes.FLOATS and result in stretched and result.type.size > 1
            return is_table and formula.cost >= 2 * LEAST_INEXACT_COST
        if result in multiplied:
            return node.primitive is not ew.convert_p or result.type.nbytes < node.inputs[0].type.nbytes
        if result.type.size == 1 or result.type.dtype not in dtypes.FLOATS:
            # Masks that outgrow their sources were moved in here on purpose.
            is_mask = result.type.dtype == dtypes.BOOL and all(
                x.type.size < result.type.size for x in formula.sources
            )
            return formula.cost > model.most_cost_to_stretch and not is_mask
        read = sum(min(x.type.size, result.type.size) * x.type.dtype.itemsize for x in formula.sources)
        repeats = 4 if result in stretched else 1
        return (
            read + repeats * formula.cost * model.bytes_per_addition * result.type.size
            > 1.25 * result.type.nbytes
        )
