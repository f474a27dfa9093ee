"""Places each root in the best group that it may join, or in a new one, and sorts the groups into levels."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from vktrace.compiler.fusion.access import Access, accesses, element
from vktrace.compiler.fusion.aliases import find_aliases
from vktrace.compiler.fusion.bundles import Bundling, attracts, bundle_with
from vktrace.compiler.fusion.groups import MAX_BUFFERS, Group, Member, Role, first_role
from vktrace.compiler.fusion.legality import membership
from vktrace.compiler.fusion.roots import Roots
from vktrace.compiler.fusion.score import score
from vktrace.compiler.fusion.strides import is_strided
from vktrace.compiler.index import Index
from vktrace.compiler.primitives import empty, is_formula, overwritten
from vktrace.compiler.remarks import Refusal
from vktrace.compiler.target import Target
from vktrace.compiler.template import Epilogues
from vktrace.core import dtypes
from vktrace.core.graph import Graph, Node, Value
from vktrace.core.primitive import constant
from vktrace.core.types import ArrayType

# Only the latest readers of an array are tried as siblings, so that compile time stays linear.
SIBLINGS_TRIED = 4
_COUNTER = ArrayType((), dtypes.INT32)


class _Needs(NamedTuple):
    """What must come before a node."""

    # The values that it needs complete and in memory.
    whole: list[Value]
    # Groups that must have finished, and groups that it could join instead of waiting for.
    finished: set[Group]
    feeding: list[Group]

    def level(self, within: Group | None = None) -> int:
        """The first at which the node can run, alone or within a group."""
        others = (group for group in (*self.finished, *self.feeding) if group is not within)
        return 1 + max((group.level for group in others), default=0)


class _Offer(NamedTuple):
    group: Group
    member: Member
    level: int
    saving: float
    # Set if the group's invocations then own short axes.
    bundling: Bundling | None


class Fusion:
    """The groups of a graph. `owned` holds the inputs that it may overwrite."""

    def __init__(self, graph: Graph, owned: Collection[Value], target: Target) -> None:
        self.target, self.roots = target, Roots(graph, target)
        self.remarks = self.roots.remarks
        self.groups: list[Group] = []
        self.readers: dict[Value, list[Group]] = defaultdict(list)
        self.outputs = set(map(self.roots.unreshaped, graph.outputs))
        # The roots that something outside their own group reads.
        self.stored = set(self.outputs)
        # What each root's node reads.
        self.accesses = {
            node: accesses(self.roots, node)
            for node in graph.nodes
            if node.outputs[0] in self.roots and node.primitive is not empty
            if node.primitive is not constant or is_formula(node)
        }
        self.aliases = find_aliases(self.roots, self.accesses, set(graph.inputs) - set(owned), self.outputs)
        self._group_of: dict[Value, Group] = {}
        self._last_effect: Group | None = None
        uses = Counter(source for access in self.accesses.values() for source in access.sources)
        self._reads_to_come = uses
        self._unshared = {value for value, count in uses.items() if count == 1} - self.outputs

        for node, access in self.accesses.items():
            if node.outputs[0] not in self.aliases:
                self._place(node, access)
        self.groups.sort(key=lambda group: group.level)

    def results(self, group: Group) -> list[Value]:
        """The values that the group hands on to others."""
        return [value for member in group.members for value in member.node.outputs if value in self.stored]

    def stored_members(self, group: Group) -> list[Member]:
        return [member for member in group.members if member.node.outputs[0] in self.stored]

    def orders(self, group: Group) -> list[Index]:
        """For each member that is stored, the place of the group's `element` in it."""
        return [member.position for member in self.stored_members(group)]

    def operations(self, group: Group) -> tuple[str, ...]:
        """The kinds of operation that the group's kernel evaluates, roughly in order."""
        seen: dict[Node, str] = {}

        def visit(node: Node) -> None:
            for value in node.inputs:
                if value not in self.roots and self.roots.producers[value] not in seen:
                    visit(self.roots.producers[value])
            seen[node] = node.primitive.name

        for member in (member for each in (*group.leads, group) for member in each.members):
            visit(member.node)
        return tuple(name for name in dict.fromkeys(seen.values()) if name != constant.name)

    def _place(self, node: Node, access: Access) -> None:
        needs = self._needs(node, access)
        if offer := self._best_offer(node, access, needs):
            group, member = offer.group, offer.member
            group.level = offer.level
        else:
            member = Member(node, first_role(node), element(access.size))
            template = self.roots.templates.get(node) if member.role is Role.ANCHOR else None
            self.groups.append(group := Group(access.size, needs.level(), template))
        self._join(group, member, access)
        if offer and offer.bundling:
            group.points, group.members[:], group.nodes = offer.bundling
            group.makers = {member.node.outputs[0]: member for member in group.members}
        self._reads_to_come.subtract(access.sources)
        if node.has_effects:
            self._last_effect = group
        for other in (*needs.finished, *needs.feeding):
            other.has_dependants |= other is not group
        self.stored.update(needs.whole)
        for source in needs.whole:
            self.readers[source].append(group)

    def _needs(self, node: Node, access: Access) -> _Needs:
        destroyed = [self.aliases.get(x, x) for x in (node.inputs[number] for number in overwritten(node))]
        whole = [*destroyed, *(self.aliases.get(source, source) for source in access.whole)]
        finished = {self._group_of[x] for x in whole if x in self._group_of}
        finished.update(group for x in destroyed for group in self.readers[x])
        if self._last_effect and node.has_effects:
            finished.add(self._last_effect)
        feeding = dict.fromkeys(self._group_of[x] for x, _ in access.reads if x in self._group_of)
        return _Needs(whole, finished, list(feeding))

    def _candidates(self, node: Node, access: Access, needs: _Needs) -> list[Group]:
        """The groups that feed the node, latest first, and siblings that could share a large read with it."""
        found, level = sorted(needs.feeding, key=lambda group: -group.level), needs.level()
        for source, offset in access.reads:
            if source.type.size == access.size > 1 and offset == element(access.size):
                recent = self.readers[source][-SIBLINGS_TRIED:]
                found += [group for group in recent if group.level == level and group.anchor is None]
            elif is_formula(node) and self._takes_one_coordinate(source, access):
                maps = (x for x in self.readers[source][-SIBLINGS_TRIED:] if not (x.anchor or x.columns))
                found += [group for group in maps if group.level == level and group.size == access.size]
            elif source.type.matches(_COUNTER) and 1 < access.size <= self.target.model.small_size:
                # What a loop's step makes of its rows would otherwise meet only behind a barrier.
                recent = [x for x in self.readers[source][-SIBLINGS_TRIED:] if not (x.anchor or x.columns)]
                found += [group for group in recent if group.level == level and group.size == access.size]
        if not any(group.points for group in found):
            latest = self.groups[-SIBLINGS_TRIED:]
            found += [group for group in latest if group.level >= level and attracts(group, node, access)]
        return list(dict.fromkeys(found))

    def _takes_one_coordinate(self, source: Value, access: Access) -> bool:
        """Whether the array has a short last axis, and the node one element for each of its points."""
        length = source.type.shape[-1] if source.type.ndim > 1 else 0
        return source.type.size == length * access.size and self.target.model.is_short(length, 0)

    def _best_offer(self, node: Node, access: Access, needs: _Needs) -> _Offer | None:
        """Every candidate that is passed over leaves a remark."""
        answers = {
            group: self._offer(group, node, access, needs) for group in self._candidates(node, access, needs)
        }
        offers = (answer for answer in answers.values() if isinstance(answer, _Offer))
        best = max(offers, key=lambda offer: offer.saving, default=None)
        for group, answer in answers.items():
            if answer is not best:
                reason = answer if isinstance(answer, str) else "another kernel saves it as much or more"
                self.remarks.append(Refusal(node, "does not join the kernel of", reason, group.head))
        return best

    def _offer(self, group: Group, node: Node, access: Access, needs: _Needs) -> _Offer | str:
        level = max(group.level, needs.level(within=group))
        if group in needs.finished:
            return "that kernel must have finished first"
        if level > group.level and group.has_dependants:
            return "that kernel would have to wait, and others depend on it"
        member, bundling = membership(group, node, access), None
        if isinstance(member, str):
            bundling = bundle_with(group, node, access, self.roots)
            if bundling is None:
                return member
            if self._bindings(group, access) >= MAX_BUFFERS:
                return "that kernel is full"
            member = bundling.members[-1]
        gain = score(group, member, access, self._unshared, level < needs.level(), self.target.model)
        return _Offer(group, member, level, gain.total, bundling) if gain.total >= 0 else gain.objection

    def _bindings(self, group: Group, access: Access) -> int:
        """A root that only its own group has read, and that nothing will read again, needs no memory."""
        return sum(
            value not in group.makers or value in self.stored or self._reads_to_come[value] > 0
            for value in group.buffers | access.sources
        )

    def _join(self, group: Group, member: Member, access: Access) -> None:
        node = member.node
        if member.role is Role.FOLD and group.columns is None:
            group.columns = node.inputs[0].type.shape[1]
            group.is_strided = not group.members and is_strided(access, group.columns)
        group.members.append(member)
        group.nodes += access.nodes
        group.costs[node] = access.cost
        group.buffers.update(access.sources, node.outputs)
        for source, _ in access.reads:
            if source not in group.makers:
                self.stored.add(source)
                self.readers[source].append(group)
        group.makers.update(dict.fromkeys(node.outputs, member))
        self._group_of.update(dict.fromkeys(node.outputs, group))
        if member.role in (Role.WINDOW, Role.ANCHOR):
            self.stored.update(self._always_stored(node))

    def _always_stored(self, node: Node) -> set[Value]:
        template = self.roots.templates.get(node)
        if template is None:
            return set(node.outputs)
        first = 0 if template.epilogues is Epilogues.NONE else 1
        return set(node.outputs[first:]) - set(template.optional_results(node))
