"""A scan that is being taken apart: the values that it has for all steps, and the loop that remains."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from vktrace.compiler.passes.motion.steps import Link, Steps, ancestors
from vktrace.core.graph import Graph, Node, Value
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.transforms.batching import batch_graph
from vktrace.transforms.loops import scan_p


class Stacks:
    def __init__(self, loop: Node, steps: Steps, operands: Sequence[Tensor]) -> None:
        self._loop, self._steps = loop, steps
        self._operands = dict(zip(steps.body.inputs, operands, strict=True))
        self._fixed = {value: x for value, x in self._operands.items() if value not in steps.varying}
        # Values of the body, each with a first axis for the steps.
        self.known = {row: self._operands[row] for row in steps.rows}
        for counter, stride in steps.counters.items():
            self.known[counter] = self._counted(self._operands[counter], stride)

    def _counted(self, first: Tensor, stride: Graph) -> Tensor:
        shape = (self._steps.length,)
        number = views.reverse(views.iota(shape), [0] if self._loop.params["reverse"] else [])
        (step,) = stride.apply([self._operands[value] for value in self._steps.consts])
        distance = ew.multiply(ew.convert(number, first.dtype), views.broadcast_to(step, shape))
        return ew.add(views.broadcast_to(first, shape), distance)

    def of(self, value: Value) -> Tensor:
        """Binds the computation of `value` for all steps, from those that are known."""
        given, length = self._fixed | self.known, self._steps.length
        graph = Graph(tuple(given), tuple(ancestors(self._steps.body.nodes, [value], given)), (value,))
        results, flags = batch_graph(graph, list(given.values()), [x in self.known for x in given], length)
        return views.with_batch_axis(results, flags, length)[0]

    def run(self, stacked: Sequence[Value], dropped: Collection[Link]) -> dict[Value, Tensor]:
        """Binds the loop, after which `stacked` are known too. Returns the last value of each carry."""
        steps = self._steps
        carry = [old for old in steps.carry if old in steps.varying]
        carry = [
            old for old in carry if old not in steps.totals or not set(steps.totals[old]) <= set(dropped)
        ]
        rows = [value for value in self.known if value not in steps.counters]
        skips = {
            node: replace(node, primitive=ew.stop_gradient, inputs=(node.inputs[place],), params={})
            for node, place in dropped
        }
        inputs, outputs = (*self._fixed, *carry, *rows), (*map(steps.successors.__getitem__, carry), *stacked)
        nodes = ancestors([skips.get(node, node) for node in steps.body.nodes], outputs, set(inputs))
        params = {
            **self._loop.params,
            "body": Graph(inputs, tuple(nodes), outputs),
            "const_count": len(self._fixed),
            "carry_count": len(carry),
        }
        operands = [
            *self._fixed.values(),
            *(self._operands[x] for x in carry),
            *(self.known[x] for x in rows),
        ]
        results = scan_p.bind(operands, params)
        self.known.update(zip(stacked, results[len(carry) :], strict=True))
        return {old: self._operands[old] for old in steps.carry} | dict(zip(carry, results, strict=False))
