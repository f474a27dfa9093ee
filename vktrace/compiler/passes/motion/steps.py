"""What the values in a scan's body depend on, and what depends on them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from vktrace.compiler.passes.motion.allowance import Allowance
from vktrace.compiler.primitives import is_formula
from vktrace.core import dtypes
from vktrace.core.graph import Graph, Node, Value
from vktrace.ops import elementwise as ew
from vktrace.ops.convolution import CONVOLUTIONS
from vktrace.ops.indexing import scatter
from vktrace.ops.matmul import matmul_p
from vktrace.ops.reductions import Reduction, reduce_sum
from vktrace.ops.view_family import is_regular_view
from vktrace.transforms.subgraphs import split
from vktrace.transforms.trails import counters

PRODUCTS = frozenset({matmul_p, *CONVOLUTIONS})


class Link(NamedTuple):
    """A node that adds something to a running total, which is its operand number `place`."""

    node: Node
    place: int


def ancestors(nodes: Sequence[Node], wanted: Iterable[Value], given: Collection[Value] = ()) -> list[Node]:
    """Those of the nodes that it takes to compute `wanted` from `given`, in order."""
    needed, found = {value for value in wanted if value not in given}, []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(value for value in node.inputs if value not in given)
            found.append(node)
    return found[::-1]


class Steps:
    """A scan's simplified body. Its carry is *totals*, which are only added to, *counters*, and *state*."""

    def __init__(self, loop: Node, body: Graph, allowance: Allowance) -> None:
        self.body, self.allowance, self.length = body, allowance, loop.params["length"]
        counts = loop.params["const_count"], loop.params["carry_count"]
        self.consts, self.carry, self.rows = split(body.inputs, *counts)
        self.successors = dict(zip(self.carry, body.outputs, strict=False))
        self.ys = list(body.outputs[len(self.carry) :])
        self.producers = {value: node for node in body.nodes for value in node.outputs}
        # One entry for each use, in which None stands for the body's outputs.
        self.users: dict[Value, list[Node | None]] = defaultdict(list)
        for user, values in [*((node, node.inputs) for node in body.nodes), (None, body.outputs)]:
            for value in values:
                self.users[value].append(user)

        moving = [old for old, new in self.successors.items() if old is not new]
        strides = zip(self.carry, counters(body, *counts), strict=True)
        self.counters = {old: stride for old, stride in strides if stride and not old.type.ndim}
        self.totals = {
            old: links for old in moving if old not in self.counters and (links := self._links(old))
        }
        self.state = [old for old in moving if old not in self.counters and old not in self.totals]

        # The values that differ from step to step, and those of them that need the steps before.
        self.varying, self.recurrent = {*moving, *self.rows}, {*self.state, *self.totals}
        for node in body.nodes:
            if not self.varying.isdisjoint(node.inputs):
                self.varying.update(node.outputs)
                if not (self.recurrent.isdisjoint(node.inputs) and self.can_do_all_at_once(node)):
                    self.recurrent.update(node.outputs)
        # The nodes that the next step waits for.
        self.urgent = set(ancestors(body.nodes, (self.successors[old] for old in self.state)))

    def _links(self, old: Value) -> list[Link]:
        """The way from a carry to its successor, if nothing else sees it and it only adds."""
        links, value = [], old
        while len(self.users[value]) == 1 and (node := self.users[value][0]):
            place = node.inputs.index(value)
            is_scatter = node.primitive is scatter and node.params["mode"] == "add"
            if not (
                node.primitive is ew.add or (place == 0 and (is_scatter or node.primitive is ew.subtract))
            ):
                return []
            links.append(Link(node, place))
            (value,) = node.outputs
        is_closed = value is self.successors[old] and len(self.users[value]) == 1
        return links if is_closed and old.type.dtype in dtypes.NUMBERS else []

    def can_do_all_at_once(self, node: Node) -> bool:
        is_simple = is_formula(node) or node.primitive in PRODUCTS or isinstance(node.primitive, Reduction)
        return is_simple and all(map(self.can_stack, (*node.inputs, *node.outputs)))

    def can_stack(self, value: Value) -> bool:
        return value not in self.varying or self.allowance.can_stack(value.type, self.length)

    def beneath_views(self, value: Value) -> Value:
        while (node := self.producers.get(value)) and is_regular_view(node.primitive):
            value = node.inputs[0]
        return value

    def stored_bytes(self, node: Node, stacked: Collection[Value]) -> int:
        """The memory that each step's share of the node takes, if all steps are computed at once."""
        if is_formula(node):
            return 0
        operands = {self.beneath_views(x) for x in node.inputs if node.primitive in PRODUCTS}
        made = (x for x in operands if x in self.varying and x not in stacked and x not in self.rows)
        return sum(value.type.nbytes for value in (*node.outputs, *made))

    def crosses_examples(self, result: Value) -> bool:
        """Whether a result lacks the batch axis, which `vmap` and most users put first in the state."""
        return all(old.type.shape[:1] != result.type.shape[:1] or old.type.size == 1 for old in self.state)

    def worth(self, node: Node) -> float:
        """How many bytes a step may store and load instead of running the node. Most are worth none."""
        model = self.allowance.model
        if node.primitive in PRODUCTS:
            is_short = node.primitive is matmul_p and node.inputs[0].type.shape[-1] < model.shallowest_moved
            weights = sum(x.type.nbytes for x in node.inputs if x not in self.varying)
            return 0 if is_short else weights + model.bytes_per_moved_product
        if node.primitive is reduce_sum:
            (x,), (result,) = node.inputs, node.outputs
            takes_first = all(length == 1 for length in x.type.shape[: min(node.params["axes"])])
            is_long = x.type.size >= model.shallowest_moved * result.type.size
            if takes_first or self.crosses_examples(result):
                return model.bytes_per_moved_sum if is_long else model.small_size
        return 0
