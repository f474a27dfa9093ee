"""Moves broadcasts and masks into the loops and branches that read them, where they stay formulas.

An operand of a loop is an array in memory. JAX hoists all that it can out of a loop's body, so without this
a causal mask would be stored for every head, and a zero for every score.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from vktrace.core import dtypes
from vktrace.core.graph import Graph, Node, Value, remove_dead_nodes
from vktrace.core.primitive import constant
from vktrace.ops import views
from vktrace.ops.elementwise import Elementwise, convert_p, divide, multiply
from vktrace.transforms.branches import cond_p
from vktrace.transforms.loops import scan_p, while_p
from vktrace.transforms.subgraphs import subgraph

# A longer formula is worth computing only once.
MAX_MASK_OPERATIONS = 16
_LAYOUTS = (views.reshape_p, views.transpose_p)


class Recipes:
    """Knows which values of a graph are cheaper to compute from smaller arrays, each time, than to store."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        # For each value that is a formula of smaller arrays, the elementwise operations in it.
        self._formulas: dict[Value, frozenset[Node]] = {}
        # Booleans that have become numbers, as in dropout. Attention is recognised by the booleans.
        self._scaled_masks: set[Value] = set()
        for node in graph.nodes:
            primitive = node.primitive
            self._scaled_masks.update(node.outputs if self._scales_a_mask(node) else ())
            is_cheap = isinstance(primitive, Elementwise) and primitive.cost <= 1
            is_scalar = primitive is constant and not node.outputs[0].type.ndim
            if is_scalar or primitive in (views.broadcast_p, views.iota_p):
                self._formulas[node.outputs[0]] = frozenset()
            elif (is_cheap or primitive in _LAYOUTS) and all(x in self._formulas for x in node.inputs):
                own = frozenset([node] if is_cheap else []).union(*(self._formulas[x] for x in node.inputs))
                if len(own) <= MAX_MASK_OPERATIONS:
                    self._formulas[node.outputs[0]] = own

    def _scales_a_mask(self, node: Node) -> bool:
        if node.primitive is convert_p and node.inputs[0].type.dtype == dtypes.BOOL:
            return node.outputs[0].type.dtype in dtypes.FLOATS
        keeps_it = node.primitive in (convert_p, multiply, divide, views.broadcast_p, *_LAYOUTS)
        others = (self._formulas.get(x) == frozenset() for x in node.inputs[1:])
        return keeps_it and node.inputs[0] in self._scaled_masks and all(others)

    def for_values(self, wanted: Sequence[Value], repeated: Collection[Node] = ()) -> Graph:
        """A graph that computes `wanted` by such formulas and any `repeated` nodes, from what they read."""
        needed, in_masks, nodes = dict.fromkeys(wanted), set[Value](), []
        for node in reversed(self._graph.nodes):
            if len(node.outputs) != 1 or (value := node.outputs[0]) not in needed:
                continue
            # Other arithmetic is left out, because a product that read it would have it stored every time.
            is_mask = value.type.dtype == dtypes.BOOL or value in in_masks
            is_formula = value in self._formulas and (is_mask or not self._formulas[value])
            if node in repeated or is_formula or value in self._scaled_masks:
                del needed[value]
                needed.update(dict.fromkeys(node.inputs))
                in_masks.update(node.inputs if is_mask else ())
                nodes.append(node)
        return Graph(tuple(needed), tuple(reversed(nodes)), tuple(wanted))


def sink_formulas(graph: Graph) -> Graph:
    """`graph` is simplified, and has `scan` and `while` as they were traced."""
    recipes = Recipes(graph)

    def with_formulas_inside(node: Node) -> Node:
        if node.primitive not in (scan_p, while_p, cond_p):
            return node
        first, stop = (1, len(node.inputs)) if node.primitive is cond_p else (0, node.params["const_count"])
        prelude = recipes.for_values(node.inputs[first:stop])
        if not prelude.nodes:
            return node

        def extended(body: Graph) -> Graph:
            others = body.input_types[stop - first :]
            return subgraph(
                lambda own, rest: body.apply([*prelude.apply(own), *rest]), prelude.input_types, others
            )

        params = {name: extended(x) if isinstance(x, Graph) else x for name, x in node.params.items()}
        if node.primitive is cond_p:
            params["branches"] = tuple(map(extended, node.params["branches"]))
        else:
            params["const_count"] = len(prelude.inputs)
        return replace(
            node, inputs=(*node.inputs[:first], *prelude.inputs, *node.inputs[stop:]), params=params
        )

    return remove_dead_nodes(replace(graph, nodes=tuple(map(with_formulas_inside, graph.nodes))))
