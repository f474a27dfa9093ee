"""Turns complex numbers into pairs of real ones, so that no later pass knows of them.

While it traces, every complex value is the result of a `complex` node, and asking for a part gives that
node's operand. Those nodes die, except where a result or a callback needs the parts interleaved in memory.

    functions   formulas for each elementwise function
    arrays      products, folds, sorts and scatters
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from vktrace.compiler.passes.complex import arrays, functions
from vktrace.compiler.passes.simplify import producer
from vktrace.compiler.primitives import fourier_lines, in_registers
from vktrace.core.dtypes import COMPLEX
from vktrace.core.errors import UnsupportedError
from vktrace.core.graph import Graph, has_dtypes, holds_graph, remove_dead_nodes, subgraphs, with_subgraphs
from vktrace.core.primitive import Primitive, constant, literal
from vktrace.core.tensor import Tensor
from vktrace.core.tracer import Trace, state
from vktrace.core.tracing import trace
from vktrace.core.types import ArrayType
from vktrace.ops.complex import from_parts, imag, imag_p, is_complex, part_type, real, real_p
from vktrace.ops.ordering import after
from vktrace.transforms.host_calls import HOST_CALLS
from vktrace.transforms.subgraphs import interned, split

_RULES = functions.RULES | arrays.RULES


def complex_as_pairs(graph: Graph) -> Graph:
    if not has_dtypes(graph, COMPLEX):
        return graph
    names = [value.name for value in graph.inputs]
    traced = trace(lambda *inputs: graph.apply(inputs), graph.input_types, names=names, recorder=_Splitter())
    return remove_dead_nodes(traced.graph)


def _apart(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [part for x in tensors for part in ((real(x), imag(x)) if is_complex(x) else (x,))]


def _types_apart(types: Sequence[ArrayType]) -> list[ArrayType]:
    return [part_type(x) for x in types for _ in range(1 + is_complex(x))]


def _together(parts: Sequence[Tensor], types: Sequence[ArrayType]) -> list[Tensor]:
    remaining = iter(parts)
    return [from_parts(next(remaining), next(remaining)) if is_complex(x) else next(remaining) for x in types]


def _with_parts_apart(graph: Graph) -> Graph:
    """A subgraph that takes and gives two real arrays for each complex one."""
    if not has_dtypes(graph, COMPLEX):
        return graph

    def apply(*parts: Tensor) -> list[Tensor]:
        return _apart(graph.apply(_together(parts, graph.input_types)))

    return interned(trace(apply, _types_apart(graph.input_types), recorder=_Splitter()).graph)


def _control(
    primitive: Primitive, operands: Sequence[Tensor], params: Mapping[str, Any], types: Sequence[ArrayType]
) -> list[Tensor]:
    """A loop, a branch or an associative scan. Its groups of operands grow."""
    counts = [name for name in ("const_count", "carry_count") if name in params]
    groups = map(_apart, split(operands, *(params[name] for name in counts)))
    grown = {name: len(group) for name, group in zip(counts, groups, strict=False)}
    # Its graphs may still hold complex constants, so `bind` would come back here.
    parts, inner = _apart(operands), with_subgraphs(params, _with_parts_apart) | grown
    assert state.trace is not None
    results = Trace.record(state.trace, primitive, parts, inner)
    return _together(results, types)


def _in_registers(
    operands: Sequence[Tensor], types: Sequence[ArrayType], body: Graph, counts: tuple[int, ...]
) -> list[Tensor]:
    """The body has the two parts of each number side by side, and the arrays have them apart."""
    paired, given = _with_parts_apart(body), [x.type for x in operands]

    def places(arrays: Sequence[ArrayType]) -> list[int]:
        sizes = [x.shape[1] * (1 + is_complex(x)) for x in arrays]
        runs = zip(split(range(sum(sizes)), *sizes), arrays, strict=False)
        return [n for run, x in runs for n in (run[::2] + run[1::2] if is_complex(x) else run)]

    inputs, outputs = (paired.inputs[n] for n in places(given)), (paired.outputs[n] for n in places(types))
    params = {
        "body": interned(Graph(tuple(inputs), paired.nodes, tuple(outputs))),
        "counts": tuple(x.shape[1] for x in _types_apart(types)),
    }
    return _together(in_registers.bind(_apart(operands), params), types)


class _Splitter(Trace):
    """A trace that records an operation on complex numbers as operations on their parts."""

    def record(
        self, primitive: Primitive, operands: Sequence[Tensor], params: Mapping[str, Any]
    ) -> list[Tensor]:
        keep = functools.partial(super().record, primitive, operands, params)
        if primitive in (real_p, imag_p):
            made = producer(operands[0], from_parts)
            return [made.operands[primitive is imag_p]] if made else keep()
        if primitive in (from_parts, fourier_lines, *HOST_CALLS):
            return keep()
        types = primitive.result_types([x.type for x in operands], params)
        is_inside = any(has_dtypes(graph, COMPLEX) for graph in subgraphs(params))
        if not is_inside and not any(map(is_complex, [*(x.type for x in operands), *types])):
            return keep()
        if primitive is constant:
            # A large constant stays interleaved, like an argument.
            data = params["value"].data
            return keep() if types[0].ndim else [from_parts(literal(data.real), literal(data.imag))]
        results = self._split(primitive, operands, params, types)
        return [results] if isinstance(results, Tensor) else list(results)

    @staticmethod
    def _split(
        primitive: Primitive,
        operands: Sequence[Tensor],
        params: Mapping[str, Any],
        types: Sequence[ArrayType],
    ) -> Tensor | Sequence[Tensor]:
        if primitive is after:
            return _together([after(x, *_apart(operands[1:])) for x in _apart(operands[:1])], types)
        if primitive is in_registers:
            return _in_registers(operands, types, **params)
        if rule := _RULES.get(primitive) or arrays.rule_for_family(primitive):
            return rule(*operands, **params)
        is_call = primitive.expand is not None and not primitive.has_kernel
        if not is_call and any(map(holds_graph, params.values())):
            return _control(primitive, operands, params, types)
        if primitive.expand is None:
            raise UnsupportedError(
                f"{primitive} has no rule for complex numbers.", "apply it to `x.real` and `x.imag`."
            )
        return primitive.expand(*operands, **params)
