"""The derivatives and the batched form of a subgraph, as graphs that the rules of its primitive share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from vktrace.core.graph import Graph, remove_dead_nodes, without_effects
from vktrace.core.tensor import Tensor
from vktrace.core.tracer import Trace
from vktrace.core.tracing import trace
from vktrace.ops.views import with_batch_axis
from vktrace.transforms.batching import batch_graph
from vktrace.transforms.forward import Tangent, jvp_graph
from vktrace.transforms.memo import remembered
from vktrace.transforms.reverse import vjp_graph
from vktrace.transforms.subgraphs import (
    Flags,
    chosen,
    interned,
    present,
    split,
    spread,
    subgraph,
    without_gaps,
)


class Derived(NamedTuple):
    graph: Graph
    flags: list[bool]

    def with_gaps(self, operands: Sequence[Tensor]) -> tuple[list[Tensor], list[Tangent]]:
        """Apply a derivative. Returns the original graph's outputs, and a tensor or None for each flag."""
        outputs, slopes = split(self.graph.apply(operands), len(self.graph.outputs) - sum(self.flags))
        return outputs, spread(slopes, self.flags)


@remembered
def pushforward(graph: Graph, flags: Flags) -> Derived:
    """From the inputs and the flagged ones' tangents, to the outputs and the tangents of those with one."""
    found: list[bool] = []

    def both(primals: list[Tensor], tangents: list[Tensor]) -> list[Tensor]:
        outputs, slopes = jvp_graph(graph, primals, spread(tangents, flags))
        found.extend(present(slopes))
        return [*outputs, *without_gaps(slopes)]

    return Derived(subgraph(both, graph.input_types, chosen(graph.input_types, flags)), found)


def trace_forward_pass(graph: Graph, active: Flags, known: Sequence[Tensor] | None = None) -> Graph:
    """The graph as it runs under reverse mode, where custom rules stand in for their functions."""
    traced = trace(lambda *inputs: vjp_graph(graph, inputs, active)[0], graph.input_types, known=known)
    return interned(traced.graph)


class _Counting(Trace):
    @property
    def length(self) -> int:
        return len(self._nodes)


def trace_both_passes(
    graph: Graph, active: Flags, arriving: Flags, known: Sequence[Tensor] | None = None
) -> Derived:
    """From the inputs and the `arriving` cotangents, to the outputs and the cotangents that reach inputs.

    The forward pass is a repetition, and so reports nothing.
    """
    recorder, lengths, count = _Counting(), [], len(graph.inputs)
    found: list[bool] = []

    def both(*inputs: Tensor) -> list[Tensor]:
        outputs, pullback = vjp_graph(graph, inputs[:count], active)
        lengths.append(recorder.length)
        shares = pullback(spread(inputs[count:], arriving))
        found.extend(present(shares))
        return [*outputs, *without_gaps(shares)]

    types = [*graph.input_types, *chosen(graph.output_types, arriving)]
    whole = trace(both, types, known=known, recorder=recorder).graph
    repeated = without_effects(replace(whole, nodes=whole.nodes[: lengths[0]]))
    return Derived(remove_dead_nodes(replace(whole, nodes=repeated.nodes + whole.nodes[lengths[0] :])), found)


forward_pass = remembered(trace_forward_pass)
both_passes = remembered(trace_both_passes)


@remembered
def batched(graph: Graph, flags: Flags, size: int) -> Derived:
    """The graph with a leading axis on the flagged inputs, and which outputs then have one."""
    found: list[bool] = []

    def for_all(inputs: list[Tensor]) -> list[Tensor]:
        outputs, found[:] = batch_graph(graph, inputs, flags, size)
        return outputs

    pairs = zip(graph.input_types, flags, strict=True)
    return Derived(
        subgraph(for_all, [x.with_shape((size, *x.shape)) if has else x for x, has in pairs]), found
    )


def batch_as(tensors: Sequence[Tensor], flags: Flags, wanted: Flags, size: int) -> list[Tensor]:
    """Give the leading axis to the `wanted` tensors that lack it."""
    return with_batch_axis(
        tensors, [has or not needs for has, needs in zip(flags, wanted, strict=True)], size
    )


def batched_subgraph(graph: Graph, flags: Flags, output_flags: Flags, size: int) -> Graph:
    """The graph with a leading axis on the flagged inputs and outputs."""
    own, found = batched(graph, flags, size)
    return subgraph(lambda inputs: batch_as(own.apply(inputs), found, output_flags, size), own.input_types)
