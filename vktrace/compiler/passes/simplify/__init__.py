"""Inlining, common subexpressions, constant folding and algebra, in one pass that retraces the graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from vktrace.compiler.passes.simplify.algebra import RULES
from vktrace.compiler.passes.simplify.queries import (
    KnowingTrace,
    beneath,
    is_one_in_each_row,
    precomputed,
    producer,
    uniform_value,
    without_widening,
)
from vktrace.compiler.primitives import copy, empty
from vktrace.core.graph import Graph, Node, Value, has_effects, holds_graph, remove_dead_nodes
from vktrace.core.primitive import Primitive, constant, literal
from vktrace.core.reference import evaluate_node
from vktrace.core.tensor import Tensor
from vktrace.core.tracing import trace
from vktrace.core.types import ArrayType
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.convolution import CONVOLUTIONS
from vktrace.ops.view_family import is_plain_view
from vktrace.transforms.host_calls import pure_call_p
from vktrace.transforms.user_kernel import kernel_p

__all__ = [
    "Rewrite",
    "beneath",
    "is_one_in_each_row",
    "precomputed",
    "producer",
    "simplify",
    "trace_simplified",
    "uniform_value",
    "without_widening",
]

# Larger constants are quicker to compute on the device.
MAX_FOLDED_SIZE = 1 << 16

# From a node and its new operands to its new results, or None to keep the node as it is.
Rewrite = Callable[[Node, list[Tensor]], Sequence[Tensor] | Tensor | None]


def simplify(graph: Graph, rewrite: Rewrite = lambda node, operands: None) -> Graph:
    """An equivalent graph with less in it. Whatever `rewrite` binds in a node's place is simplified too."""

    def visit(node: Node, operands: list[Tensor]) -> Sequence[Tensor]:
        is_needed = any(value.type.size for value in node.outputs) or node.has_effects
        results = rewrite(node, operands) if is_needed else None
        if results is None:
            return node.apply(operands)
        return [results] if isinstance(results, Tensor) else results

    live, names = remove_dead_nodes(graph), [value.name for value in graph.inputs]
    return trace_simplified(lambda *inputs: live.interpret(inputs, visit), graph.input_types, names)


def trace_simplified(
    function: Callable[..., Sequence[Tensor]], types: Sequence[ArrayType], names: Sequence[str]
) -> Graph:
    """The graph of `function`, simplified as it is recorded."""
    return remove_dead_nodes(trace(function, types, names=names, recorder=_Simplifier()).graph)


class _Simplifier(KnowingTrace):
    """A trace that looks for something better before it records a node."""

    def __init__(self) -> None:
        super().__init__()
        self._data: dict[Value, np.ndarray] = {}
        self._seen: dict[tuple[Any, ...], list[Tensor]] = {}

    def record(
        self, primitive: Primitive, operands: Sequence[Tensor], params: Mapping[str, Any]
    ) -> list[Tensor]:
        inputs = tuple(map(self.value_of, operands))
        key = (primitive, inputs, repr(params) if primitive is views.pad_p else tuple(params.items()))
        if primitive in (empty, copy):  # Each stands for memory of its own.
            return super().record(primitive, operands, params)
        if has_effects(primitive, params):  # Each must happen, though it equals another or has no results.
            if primitive.expand is None:
                return super().record(primitive, operands, params)
            return primitive.expand(*operands, **params)
        if (results := self._seen.get(key)) is None:
            types = primitive.result_types([x.type for x in inputs], params)
            better = self._improve(primitive, operands, inputs, params, types)
            found = self._keep(primitive, inputs, params, types) if better is None else better
            results = self._seen[key] = [found] if isinstance(found, Tensor) else found
        return results

    def _keep(
        self,
        primitive: Primitive,
        inputs: tuple[Value, ...],
        params: Mapping[str, Any],
        types: Sequence[ArrayType],
    ) -> list[Tensor]:
        results = self.add_node(primitive, inputs, params, types)
        if primitive is constant and isinstance(data := params["value"].data, np.ndarray):
            (self._data if data.ndim else self.uniform)[self.value_of(results[0])] = data
        elif len(inputs) == 1 and inputs[0] in self.uniform and is_plain_view(primitive):
            self.uniform[self.value_of(results[0])] = self.uniform[inputs[0]]
        return results

    def _improve(
        self,
        primitive: Primitive,
        operands: Sequence[Tensor],
        inputs: tuple[Value, ...],
        params: Mapping[str, Any],
        types: Sequence[ArrayType],
    ) -> Tensor | list[Tensor] | None:
        if not any(type.size for type in types):
            return [empty(type=type) for type in types]
        if primitive in CONVOLUTIONS:  # The choice of layout expands them.
            return None
        if primitive.expand is not None and not primitive.has_kernel:
            return primitive.expand(*operands, **params)
        # NumPy may take minutes over a loop, and may be unable to run a user's kernel, even inside a branch.
        # A callback waits until the program runs, and reaches it.
        if len(types) > 1 or primitive in (kernel_p, pure_call_p) or any(map(holds_graph, params.values())):
            return None
        if all(x in self.uniform or x in self._data for x in inputs):
            folded = self._fold(primitive, inputs, params, types[0])
            if folded is not None:
                return folded
        rule = RULES.get(primitive) or RULES.get(type(primitive))
        return rule and rule(primitive, types[0], *operands, **params)

    def _fold(
        self, primitive: Primitive, inputs: tuple[Value, ...], params: Mapping[str, Any], result: ArrayType
    ) -> Tensor | None:
        """Evaluate a node of constants, but never into a larger constant: a mask must stay a formula."""
        stored = max((x.type.size for x in inputs if x in self._data), default=0)
        if not stored and isinstance(primitive, ew.Elementwise):
            data = [self.uniform[x] for x in inputs]
        elif result.size <= stored <= MAX_FOLDED_SIZE and primitive.numpy:
            if any(x.type.size > stored for x in inputs):
                return None
            data = [
                self._data[x] if x in self._data else np.broadcast_to(self.uniform[x], x.type.shape)
                for x in inputs
            ]
        else:
            return None
        with np.errstate(all="ignore"):
            (folded,) = evaluate_node(Node(primitive, inputs, (Value(result, ""),), params), data)
        return views.broadcast_to(literal(folded), result.shape)
