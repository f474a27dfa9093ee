"""Runs a graph for a whole batch when only some examples ask for it, as a batched `cond` or `while` must."""

import functools
from collections.abc import Sequence

from vktrace.core import dtypes
from vktrace.core.graph import Graph, Node
from vktrace.core.primitive import constant
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.transforms.derived import batched_subgraph
from vktrace.transforms.subgraphs import Flags, subgraph


def where(mask: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """`mask` covers the leading axis."""
    return ew.select(views.restore_axes(mask, range(1, x.ndim), x.shape), x, y)


def apply_where(
    mask: Tensor, graph: Graph, operands: Sequence[Tensor], flags: Flags, output_flags: Flags
) -> list[Tensor]:
    """Bind `graph` for every example. Its checks pass for those outside the mask, whose results go unused."""
    if graph.has_effects:
        graph, operands, flags = _with_switch(graph), [mask, *operands], [True, *flags]
    return batched_subgraph(graph, flags, output_flags, len(mask)).apply(operands)


def _with_switch(graph: Graph) -> Graph:
    """The graph with a first input that must be true for it to report a fault. Prints stay, as in JAX."""
    constants = {node.outputs[0] for node in graph.nodes if node.primitive is constant}

    def visit(switch: Tensor, node: Node, operands: list[Tensor]) -> list[Tensor]:
        name, params = node.primitive.name, dict(node.params)
        if name == "report" and node.inputs[0] not in constants:
            operands[0] = operands[0] & views.broadcast_to(switch, operands[0].shape)
        elif name == "cond" and node.has_effects:
            operands.insert(1, switch)
            params["branches"] = tuple(map(_with_switch, params["branches"]))
        elif name in ("scan", "while", "checkpoint") and node.has_effects:
            operands.insert(0, switch)
            params |= {key: _with_switch(x) for key, x in params.items() if isinstance(x, Graph)}
            params |= {key: x + 1 for key, x in params.items() if key == "const_count"}
        return node.primitive.bind(operands, params)

    return subgraph(
        lambda switch, inputs: graph.interpret(inputs, functools.partial(visit, switch[0])),
        [ArrayType((), dtypes.BOOL)],
        graph.input_types,
    )
