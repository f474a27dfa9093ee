"""Groups in which an invocation owns whole short axes, so that what their elements share is computed once.

Each invocation takes one *point*, such as a particle or a pixel. Every member has a few elements for each
point, its *bundle*, and may read any element of another member's bundle for that point.
The short axis may lie anywhere, as in `[n, 3]`, `[9, h, w]` or `[b, 3, h, w]`.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from vktrace.compiler.fusion.access import Access, Survey, element, visited_by
from vktrace.compiler.fusion.groups import Group, Member, Role, first_role
from vktrace.compiler.fusion.roots import Roots
from vktrace.compiler.index import Index, variable
from vktrace.compiler.primitives import is_formula, serial_fold
from vktrace.core.graph import Node, Value
from vktrace.core.types import Shape

# A bound on the steps for one point, all of which are written out.
MAX_NODES = 3000
# For each element, the steps that ownership must save to make up for loads and stores that are further apart.
LEAST_SAVING = 4


class Bundling(NamedTuple):
    """A way to share out a group. A member's `position` counts through one point's bundle, then the next."""

    points: int
    members: tuple[Member, ...] = ()
    nodes: int = 0


def bundle_of(member: Member, point: Index, points: int) -> list[Index]:
    """The member's flat indices for one point."""
    count = visited_by(member.node).type.size // points
    return [member.position.substitute({"element": point * count + part}) for part in range(count)]


def is_contiguous_bundle(member: Member) -> bool:
    return member.position == element(visited_by(member.node).type.size)


def has_short_work(group: Group) -> bool:
    is_map = group.anchor is None and group.columns is None
    return is_map and bool(group.points or any(x.node.primitive is serial_fold for x in group.members))


def attracts(group: Group, node: Node, access: Access) -> bool:
    """Whether a node that needs nothing from the group is still likely to meet its members later on."""
    if not is_formula(node) or not has_short_work(group):
        return False
    if node.primitive is serial_fold and any(
        x.type.size > group.size for x in access.sources & group.buffers
    ):
        return True
    shape = node.outputs[0].type.shape
    points = group.points or (group.size if node.primitive is serial_fold else None)
    return any(math.prod(shape[:axis]) == points for axis in range(len(shape) + 1))


def bundle_with(group: Group, node: Node, access: Access, roots: Roots) -> Bundling | None:
    """How the group could take the node, if need be by giving each invocation more."""
    if group.anchor or group.columns or first_role(node) not in (Role.ELEMENT, Role.WINDOW):
        return None
    inside = [root for root, _ in access.reads if root in group.makers]
    if not access.size or any(group.makers[root].role is Role.WINDOW for root in inside):
        return None
    if (present := _present(group)) and (found := _extended(present, node, roots)):
        return found
    # Other maps keep their order of elements, in which a reduction may yet join them.
    any_axis = has_short_work(group) or node.primitive is serial_fold
    if not any_axis and all(at == element(group.size) for root, at in access.reads if root in group.makers):
        return None
    shapes = [value.type.shape for value in (visited_by(node), *inside)]
    counts = (n for n in _point_counts(shapes, any_axis, roots) if n < (group.points or group.size + 1))
    nodes = [*(member.node for member in group.members), node]
    ways = filter(None, (_arranged(nodes, points, roots) for points in counts))
    return next((way for way in ways if any_axis or all(map(is_contiguous_bundle, way.members))), None)


def best_bundling(group: Group, accesses: Mapping[Node, Access], roots: Roots) -> Bundling | None:
    """A map that need not own its short axes still does, if their elements share enough work."""
    if group.points:
        return _present(group)
    nodes = [member.node for member in group.members]
    any_axis = any(accesses[node].has_short_axis for node in nodes)
    counts = _point_counts([visited_by(node).type.shape for node in nodes], any_axis, roots)
    ways = list(filter(None, (_arranged(nodes, points, roots) for points in counts if points < group.size)))
    best, most = None, _steps_in_vectors(nodes, group.size, roots) - LEAST_SAVING if ways else 0
    for found in ways:
        if (each := found.nodes * found.points / group.size) <= most:
            best, most = found, each - LEAST_SAVING
    return best


def _steps_in_vectors(nodes: Sequence[Node], size: int, roots: Roots) -> float:
    """For each element of a plain map, whose neighbouring elements share some steps too."""
    survey, width = Survey(roots), math.gcd(size, 4)
    for node, part in itertools.product(nodes, range(width)):
        survey.visit(node, variable("vector", size // width) * width + part)
    return (len(survey.steps) + len(survey.reads)) / width


def _present(group: Group) -> Bundling | None:
    return Bundling(group.points, tuple(group.members), group.nodes) if group.points else None


def _short_runs(shape: Shape, most: int) -> Iterator[tuple[int, int]]:
    """For each run of neighbouring axes that could be owned: its size, and that of the axes after it."""
    for start, stop in itertools.combinations(range(len(shape) + 1), 2):
        if (count := math.prod(shape[start:stop])) <= most:
            yield count, math.prod(shape[stop:])


def _point_counts(shapes: Iterable[Shape], any_axis: bool, roots: Roots) -> list[int]:
    """The most first. Without `any_axis`, only last axes are owned."""
    most = roots.model.largest_bundle if any_axis else roots.model.longest_short_axis
    found = {
        math.prod(shape) // count
        for shape in shapes
        for count, stride in _short_runs((*shape, 1), most)
        if any_axis or stride == 1
    }
    return sorted(found, reverse=True)


def _arranged(nodes: Sequence[Node], points: int, roots: Roots) -> Bundling | None:
    if any(_bundle_size(node, points, roots) is None for node in nodes):
        return None
    bundling: Bundling | None = Bundling(points)
    for node in nodes:
        bundling = bundling and _extended(bundling, node, roots)
    return bundling


def _bundle_size(node: Node, points: int, roots: Roots) -> int | None:
    count, rest = divmod(visited_by(node).type.size, points)
    return None if rest or count > roots.model.largest_bundle else count


def _extended(bundling: Bundling, node: Node, roots: Roots) -> Bundling | None:
    """With one more member, if some order of its elements reads the others only at its own point."""
    points, visited = bundling.points, visited_by(node)
    if (count := _bundle_size(node, points, roots)) is None:
        return None
    makers = {member.node.outputs[0]: member for member in bundling.members}
    strides = {stride for size, stride in _short_runs(visited.type.shape, count) if size == count > 1}
    point, part = element(visited.type.size) // count, element(visited.type.size) % count
    for stride in sorted(strides) or [1]:
        position = point // stride * (count * stride) + part * stride + point % stride
        member = Member(node, first_role(node), position)
        nodes = _steps_within_point(member, makers, points, roots)
        if nodes is not None and bundling.nodes + nodes <= MAX_NODES:
            return Bundling(points, (*bundling.members, member), bundling.nodes + nodes)
    return None


def _steps_within_point(
    member: Member, makers: Mapping[Value, Member], points: int, roots: Roots
) -> int | None:
    survey, point, checked = Survey(roots), variable("point", points), 0
    owned: dict[Value, set[Index]] = {}
    for index in bundle_of(member, point, points):
        survey.visit(member.node, index)
        for root, offset in itertools.islice(survey.reads, checked, None):
            if root in makers and root not in owned:
                owned[root] = set(bundle_of(makers[root], point, points))
            if root in makers and offset not in owned[root]:
                return None
        checked = len(survey.reads)
    # Few invocations finish sooner if each has one costly element, and not all of them.
    model, count = roots.model, visited_by(member.node).type.size // points
    if points < model.smallest_vector_map and survey.cost * (count - 1) > model.most_serial_cost * count:
        return None
    return len(survey.steps) + len(survey.reads)
