"""Lets each example keep a total of its own, where a loop adds up a sum over all of them.

    total += x.sum()        becomes        totals += x,    and after the loop    total += totals.sum()

That is how the gradient of a common parameter comes about, and then the examples no longer interact.
A running maximum or minimum goes the same way, and so spares each step a reduction.
"""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from vktrace.compiler.passes.simplify import trace_simplified
from vktrace.core import dtypes
from vktrace.core.graph import Graph, Node, Value, remove_dead_nodes
from vktrace.core.primitive import Primitive, constant
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.reductions import Reduction, reduce_max, reduce_min, reduce_sum
from vktrace.ops.view_family import is_plain_view

# A longer expression is not searched.
MAX_DEPTH = 32
# The totals are stored, which a sum's terms need not be. They may have this many elements, or else this
# many times those of the loop's largest operand.
SMALL_SIZE, MAX_GROWTH = 1 << 22, 4
_REDUCTIONS: dict[Primitive, Reduction] = {
    reduction.combine: reduction for reduction in (reduce_sum, reduce_max, reduce_min)
}


class WideTotals:
    """The carries of a loop that only add up sums, and the loop that carries their terms instead."""

    def __init__(self, loop: Node) -> None:
        self._loop, self._body = loop, loop.params["body"]
        self._producers = {value: node for node in self._body.nodes for value in node.outputs}
        self._uses = Counter([*(x for node in self._body.nodes for x in node.inputs), *self._body.outputs])
        olds = self._body.inputs[-len(loop.outputs) :]
        self._changing = set(olds)
        for node in self._body.nodes:
            self._changing.update(() if self._changing.isdisjoint(node.inputs) else node.outputs)
        self._largest = max(SMALL_SIZE, *(MAX_GROWTH * x.type.size for x in self._body.inputs))
        # Many paths may lead to one value.
        self._terms = functools.cache(self._find_terms)
        found = [self._sums_added(old, new) for old, new in zip(olds, self._body.outputs, strict=True)]
        self._is_total = list(map(bool, found))
        self.sums = list(dict.fromkeys(node for sums in found for node in sums))

    def _sums_added(self, old: Value, value: Value) -> list[Node]:
        last, sums = self._producers.get(value), list[Node]()
        # Narrower floats would be rounded at each step.
        if last is None or last.primitive not in _REDUCTIONS or old.type.dtype in dtypes.HALVES:
            return []
        terms = functools.partial(self._terms, _REDUCTIONS[last.primitive], depth=MAX_DEPTH)
        while (
            (node := self._producers.get(value))
            and node.primitive is last.primitive
            and self._uses[value] == 1
        ):
            value, term = node.inputs if terms(node.inputs[0]) is None else node.inputs[::-1]
            if (own := terms(term)) is None:
                return []
            sums += own
        return sums if value is old and self._uses[old] == 1 else []

    def _find_terms(self, kind: Reduction, value: Value, depth: int) -> list[Node] | None:
        """The reductions in which the value is linear, if nothing else that changes goes into it."""
        if (node := self._producers.get(value)) is None or not depth:
            return None
        if node.primitive is kind:
            # One that never changes may also be a factor of another, and must then keep its value.
            return [node] if value in self._changing and node.inputs[0].type.size <= self._largest else None
        found = [self._terms(kind, x, depth - 1) for x in self._linear_operands(kind, node)]
        if not found or None in found:
            return [] if kind is reduce_sum and self._is_zero(value) else None
        return list(dict.fromkeys(term for terms in found for term in terms or ()))

    def _linear_operands(self, kind: Reduction, node: Node) -> Sequence[Value]:
        if kind is not reduce_sum or is_plain_view(node.primitive):
            return node.inputs if is_plain_view(node.primitive) else ()
        changing = [x for x in node.inputs if x in self._changing]
        is_quotient = node.primitive is ew.divide and node.outputs[0].type.dtype in dtypes.FLOATS
        if node.primitive is ew.multiply or (is_quotient and node.inputs[1] not in changing):
            return changing if len(changing) == 1 else ()
        is_sum = node.primitive in (ew.add, ew.subtract, ew.negative, views.concatenate_p)
        return node.inputs if is_sum or (node.primitive is views.pad_p and node.params["fill"] == 0) else ()

    def _is_zero(self, value: Value) -> bool:
        node = self._producers.get(value)
        while node and is_plain_view(node.primitive):
            node = self._producers.get(node.inputs[0])
        is_number = node and node.primitive is constant and not node.outputs[0].type.ndim
        return bool(node and is_number and node.params["value"].to_host() == 0)

    def loop(self, operands: Sequence[Tensor]) -> tuple[Node, list[Tensor]]:
        """The other loop, whose first results are this one's, and its operands."""
        body, terms = self._body, [node.inputs[0] for node in self.sums]
        olds = body.inputs[-len(body.outputs) :]
        kept = (
            old if is_total else new
            for old, new, is_total in zip(olds, body.outputs, self._is_total, strict=True)
        )
        kinds = [node.primitive for node in self.sums if isinstance(node.primitive, Reduction)]
        part = remove_dead_nodes(replace(body, outputs=(*kept, *terms)))

        def step(*inputs: Tensor) -> list[Tensor]:
            results, totals = part.apply(inputs[: len(body.inputs)]), inputs[len(body.inputs) :]
            return [
                *results[: len(olds)],
                *(x.combine(*pair) for x, *pair in zip(kinds, totals, results[len(olds) :], strict=True)),
            ]

        types = [*body.input_types, *(x.type for x in terms)]
        wide = trace_simplified(step, types, [x.name for x in (*body.inputs, *terms)])
        node = replace(
            self._loop, outputs=(*self._loop.outputs, *terms), params={**self._loop.params, "body": wide}
        )
        return node, [
            *operands,
            *(views.full(x.type, kind.identity(x.type.dtype)) for x, kind in zip(terms, kinds, strict=True)),
        ]

    def finish(self, operands: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
        """From the other loop's results to this one's. The totals take one step, with the sums of all."""
        body, count = self._body, len(self._is_total)
        sums = [node.apply([total])[0] for node, total in zip(self.sums, results[count:], strict=True)]
        olds = body.inputs[-count:]
        news = (
            new if is_total else old
            for old, new, is_total in zip(olds, body.outputs, self._is_total, strict=True)
        )
        nodes = tuple(node for node in body.nodes if node not in self.sums)
        last_step = Graph((*body.inputs, *(node.outputs[0] for node in self.sums)), nodes, tuple(news))
        return remove_dead_nodes(last_step).apply([*operands[:-count], *results[:count], *sums])
