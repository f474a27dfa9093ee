"""Turns a `cond` whose branches are cheap formulas into selects, which need no gate and fuse."""

from vktrace.compiler.device_model import DeviceModel
from vktrace.compiler.passes.simplify import simplify
from vktrace.compiler.primitives import is_formula
from vktrace.core.graph import Graph, Node
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.transforms.branches import cond_p

# More than this would no longer be one kernel.
MAX_OPERATIONS = 64


def as_selects(graph: Graph, model: DeviceModel) -> Graph:
    """`graph` and its branches are simplified."""
    cheap = {x for x in graph.nodes if x.primitive is cond_p and _is_cheap(x.params["branches"], model)}
    return (
        simplify(graph, lambda node, operands: _selected(node, operands) if node in cheap else None)
        if cheap
        else graph
    )


def _selected(node: Node, operands: list[Tensor]) -> list[Tensor]:
    index, *inputs = operands
    results, *others = (branch.apply(inputs) for branch in node.params["branches"])
    for number, options in enumerate(others, 1):
        is_taken = ew.equal(index, views.full(index.type, number))
        pairs = zip(options, results, strict=True)
        results = [ew.select(views.broadcast_to(is_taken, x.shape), x, other) for x, other in pairs]
    return results


def _is_cheap(branches: tuple[Graph, ...], model: DeviceModel) -> bool:
    """Whether running all of them adds less time than a gate, and the barriers around it, would."""
    nodes = [node for branch in branches for node in branch.nodes]
    if not all(is_formula(node) for node in nodes):
        return False
    costs = [
        x.primitive.cost * x.outputs[0].type.size for x in nodes if isinstance(x.primitive, ew.Elementwise)
    ]
    loaded = [sum(value.type.nbytes for value in branch.outputs) for branch in branches]
    extra = sum(costs) * model.bytes_per_addition + sum(loaded[1:])
    return len(costs) <= MAX_OPERATIONS and extra <= 2 * model.dispatch_time * model.bytes_per_microsecond
