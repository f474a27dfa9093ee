"""Follows arrays through the updates that a graph makes to parts of them.

Such an array need not be kept whole to be had again: a *log* of the replaced parts is enough to undo them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vktrace.core import dtypes
from vktrace.core.graph import Graph, Node, Value, remove_dead_nodes, without_effects
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType, Shape
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.indexing import scatter, update_slice
from vktrace.transforms.memo import remembered


class View(NamedTuple):
    """A transpose, or with no `order` a reshape."""

    before: Shape
    after: Shape
    order: tuple[int, ...] | None = None

    def apply(self, x: Tensor) -> Tensor:
        return views.reshape(x, self.after) if self.order is None else views.transpose(x, self.order)

    @property
    def inverse(self) -> "View":
        return View(self.after, self.before, self.order and views.inverse_order(self.order))


@dataclass(frozen=True, eq=False)
class Edit:
    """A node that makes `result` by replacing parts of the array, as seen through `frame`."""

    node: Node
    result: Value
    frame: tuple[View, ...]
    log_types: tuple[ArrayType, ...]
    # For a loop, a branch or a call: what each of its graphs does to the array.
    inner: tuple["Trail", ...] = ()


class Trail(NamedTuple):
    """How a value comes from the graph's input number `origin`. With no edits, it is that input."""

    origin: int
    # Each comes after those that it builds on.
    edits: tuple[Edit, ...] = ()
    frame: tuple[View, ...] = ()
    # False if a `select` chooses among versions, so that the array need never have been an edit's result.
    is_straight: bool = True

    @property
    def log_types(self) -> list[ArrayType]:
        return [type for edit in self.edits for type in edit.log_types]


def inner_graphs(node: Node) -> tuple[Graph, ...]:
    return node.params.get("branches") or (node.params["body"],)


def moving_axes(node: Node) -> list[bool]:
    """The axes along which the window of an `update_slice` has a choice of places."""
    whole, part = (x.type.shape for x in node.inputs[:2])
    return [length < room for length, room in zip(part, whole, strict=True)]


@remembered
def trails(graph: Graph) -> list[Trail | None]:
    """For each output that is an input but for some parts, its trail."""
    found = {value: Trail(number) for number, value in enumerate(graph.inputs) if value.type.size}
    for node in graph.nodes:
        operands = [found.get(value) for value in node.inputs]
        if not any(operands):
            continue
        if node.primitive.name in ("scan", "while", "cond", "checkpoint"):
            results = [_through_graphs(node, number, operands) for number in range(len(node.outputs))]
        else:
            results = [_through(node, operands)]
        found.update((value, trail) for value, trail in zip(node.outputs, results, strict=False) if trail)
    return [trail if trail and not trail.frame else None for trail in map(found.get, graph.outputs)]


def unchanged(graph: Graph) -> list[int | None]:
    """For each output that is always one of the inputs, that input's number."""
    return [trail.origin if trail and not trail.edits else None for trail in trails(graph)]


def _through(node: Node, operands: Sequence[Trail | None]) -> Trail | None:
    primitive, trail = node.primitive, operands[0]
    if primitive is ew.select:
        x, y = operands[1:]
        if not (x and y) or (x.origin, x.frame) != (y.origin, y.frame):
            return None
        # Undoing an edit that was not chosen writes what is there already.
        return x._replace(edits=tuple(dict.fromkeys(x.edits + y.edits)), is_straight=False)
    if trail is None:
        return None
    types = [value.type for value in node.inputs]
    if primitive is ew.convert_p:
        return trail if node.params["dtype"] == types[0].dtype else None
    if primitive in (views.reshape_p, views.transpose_p):
        view = View(types[0].shape, node.outputs[0].type.shape, node.params.get("order"))
        return trail._replace(frame=_followed_by(trail.frame, view))
    if primitive is update_slice:
        starts = [start for start, moves in zip(types[2:], moving_axes(node), strict=True) if moves]
        return _edited(trail, node, 0, [types[1], *starts])
    return _edited(trail, node, 0, types[1:]) if primitive is scatter else None


def _followed_by(frame: tuple[View, ...], view: View) -> tuple[View, ...]:
    if frame and (frame[-1].order is None) == (view.order is None):
        earlier = frame[-1].order or ()
        order = view.order and tuple(earlier[axis] for axis in view.order)
        frame, view = frame[:-1], View(frame[-1].before, view.after, order)
    is_idle = view.before == view.after if view.order is None else view.order == tuple(sorted(view.order))
    return frame if is_idle else (*frame, view)


def _edited(
    trail: Trail, node: Node, number: int, log_types: Sequence[ArrayType], inner: Sequence[Trail] = ()
) -> Trail:
    edit = Edit(node, node.outputs[number], trail.frame, tuple(log_types), tuple(inner))
    return trail._replace(edits=(*trail.edits, edit))


def _through_graphs(node: Node, number: int, operands: Sequence[Trail | None]) -> Trail | None:
    name, graphs = node.primitive.name, inner_graphs(node)
    inner = [trail for graph in graphs if (trail := trails(graph)[number])]
    if len(inner) < len(graphs) or len({trail.origin for trail in inner}) > 1:
        return None
    if name in ("scan", "while"):
        is_carry = number < node.params.get("carry_count", len(node.outputs))
        if not is_carry or inner[0].origin != node.params["const_count"] + number:
            return None
    trail = operands[inner[0].origin + (name == "cond")]
    if trail is None or not any(each.edits for each in inner):
        return trail
    log_types = [type for each in inner for type in each.log_types]
    if name == "scan":
        log_types = [type.with_shape((node.params["length"], *type.shape)) for type in log_types]
    elif name == "cond":
        log_types.append(node.inputs[0].type)
    return None if name == "while" else _edited(trail, node, number, log_types, inner)


def carry_trails(body: Graph, const_count: int, carry_count: int) -> list[Trail | None]:
    """For each carry of a loop, how to undo a step, if that takes much less memory than the carry itself."""
    found: list[Trail | None] = []
    for number, trail in enumerate(trails(body)[:carry_count]):
        is_own = trail and trail.origin == const_count + number
        logged = sum(type.nbytes for type in trail.log_types) if trail else 0
        found.append(trail if is_own and 2 * logged <= body.output_types[number].nbytes else None)
    return found


def counters(body: Graph, const_count: int, carry_count: int) -> list[Graph | None]:
    """For each integer carry with a fixed stride, the graph from the loop's constants to that stride.

    Subtracting it undoes a step exactly, even one that wrapped around.
    """
    producers = {value: node for node in body.nodes for value in node.outputs}
    changing = set(body.inputs[const_count:])
    for node in body.nodes:
        changing.update(() if changing.isdisjoint(node.inputs) else node.outputs)
    found: list[Graph | None] = [None] * carry_count
    for number, (old, new) in enumerate(
        zip(body.inputs[const_count:], body.outputs[:carry_count], strict=False)
    ):
        step = producers.get(new)
        if old.type.dtype not in dtypes.INTEGERS or step is None or step.primitive is not ew.add:
            continue
        if old in step.inputs and (stride := step.inputs[step.inputs[0] is old]) not in changing:
            found[number] = remove_dead_nodes(
                without_effects(Graph(body.inputs[:const_count], body.nodes, (stride,)))
            )
    return found
