"""Lets each example keep a total of its own, where a loop adds up a sum over all of them.

    total += x.sum()        becomes        totals += x,    and after the loop    total += totals.sum()

That is how the gradient of a common parameter comes about, and then the examples no longer interact.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vktrace.compiler.passes.simplify import trace_simplified
from vktrace.core import dtypes
from vktrace.core.graph import Graph, Node, Value, remove_dead_nodes
from vktrace.core.primitive import constant
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.reductions import reduce_sum
from vktrace.ops.view_family import is_plain_view

# A longer expression is not searched.
MAX_DEPTH = 32


class WideTotals:
    """The carries of a loop that only add up sums, and the loop that carries their terms instead."""

    def __init__(self, loop: Node) -> None:
        self._loop, self._body = loop, loop.params["body"]
        self._producers = {value: node for node in self._body.nodes for value in node.outputs}
        self._uses = Counter([*(x for node in self._body.nodes for x in node.inputs), *self._body.outputs])
        olds = self._body.inputs[-len(loop.outputs) :]
        found = [self._sums_added(old, new) for old, new in zip(olds, self._body.outputs, strict=True)]
        self._is_total = list(map(bool, found))
        self.sums = list(dict.fromkeys(node for sums in found for node in sums))

    def _sums_added(self, old: Value, value: Value) -> list[Node]:
        sums: list[Node] = []
        # Narrower floats would be rounded at each step.
        while value is not old and self._uses[value] == 1 and old.type.dtype not in dtypes.HALVES:
            node = self._producers.get(value)
            if node is None or node.primitive is not ew.add:
                return []
            value, term = node.inputs if self._terms(node.inputs[0]) is None else node.inputs[::-1]
            if (own := self._terms(term)) is None:
                return []
            sums += own
        return sums if value is old and self._uses[old] == 1 else []

    def _terms(self, value: Value, depth: int = MAX_DEPTH) -> list[Node] | None:
        """The sums in which the value is linear, if it depends on nothing else."""
        if (node := self._producers.get(value)) is None or not depth:
            return None
        if node.primitive is reduce_sum or self._number(value) == 0:
            return [node] * (node.primitive is reduce_sum)
        operands = node.inputs
        if node.primitive in (ew.multiply, ew.divide) and value.type.dtype in dtypes.FLOATS:
            factor, operands = self._number(operands[1]), operands[:1]
            is_linear = bool(factor and np.isfinite(factor))
        else:
            is_sum = node.primitive in (ew.add, ew.subtract, ew.negative, views.concatenate_p)
            is_linear = is_sum or is_plain_view(node.primitive) or node.params.get("fill") == 0
        found = [self._terms(x, depth - 1) for x in operands] if is_linear else [None]
        return None if None in found else [term for terms in found for term in terms or ()]

    def _number(self, value: Value) -> float | None:
        node = self._producers.get(value)
        while node and is_plain_view(node.primitive):
            node = self._producers.get(node.inputs[0])
        is_number = node and node.primitive is constant and not node.outputs[0].type.ndim
        return float(node.params["value"].to_host()) if node and is_number else None

    def loop(self, operands: Sequence[Tensor]) -> tuple[Node, list[Tensor]]:
        """The other loop, whose first results are this one's, and its operands."""
        body, terms = self._body, [node.inputs[0] for node in self.sums]
        olds = body.inputs[-len(body.outputs) :]
        kept = (
            old if is_total else new
            for old, new, is_total in zip(olds, body.outputs, self._is_total, strict=True)
        )
        part = remove_dead_nodes(replace(body, outputs=(*kept, *terms)))

        def step(*inputs: Tensor) -> list[Tensor]:
            results, totals = part.apply(inputs[: len(body.inputs)]), inputs[len(body.inputs) :]
            return [*results[: len(olds)], *map(ew.add, totals, results[len(olds) :])]

        types = [*body.input_types, *(x.type for x in terms)]
        wide = trace_simplified(step, types, [x.name for x in (*body.inputs, *terms)])
        node = replace(
            self._loop, outputs=(*self._loop.outputs, *terms), params={**self._loop.params, "body": wide}
        )
        return node, [*operands, *(views.zeros(x.type) for x in terms)]

    def finish(self, results: Sequence[Tensor]) -> list[Tensor]:
        """From the other loop's results to this one's. The totals take one step, with the sums of all."""
        body, count = self._body, len(self._is_total)
        sums = [node.apply([total])[0] for node, total in zip(self.sums, results[count:], strict=True)]
        olds = body.inputs[-count:]
        news = (
            new if is_total else old
            for old, new, is_total in zip(olds, body.outputs, self._is_total, strict=True)
        )
        nodes = tuple(node for node in body.nodes if node not in self.sums)
        last_step = Graph((*olds, *(node.outputs[0] for node in self.sums)), nodes, tuple(news))
        return remove_dead_nodes(last_step).apply([*results[:count], *sums])
