"""Lets the results of a program take over the memory of the arguments that were donated to it."""

from collections import defaultdict
from collections.abc import Sequence

from vktrace.compiler.fusion.access import element
from vktrace.compiler.fusion.groups import Group
from vktrace.compiler.fusion.placement import Fusion
from vktrace.compiler.primitives import overwritten
from vktrace.compiler.schedule import control_steps
from vktrace.core.graph import Value


def inherit(fusion: Fusion, donated: Sequence[Value], outputs: Sequence[Value]) -> dict[Value, Value]:
    """For some outputs, the donated input that each is written over.

    That input is either finished with by then, or read for the last time by the map that writes the output,
    each element by the invocation that replaces it. The map's `replaces` records the second kind.
    """
    taken = {*fusion.outputs, *fusion.aliases.values()}
    last_level = {value: 0 for value in donated if value not in taken}
    last_readers: dict[Value, list[Group]] = defaultdict(list)
    for group in fusion.groups:
        for value in last_level.keys() & group.buffers.union(*(lead.buffers for lead in group.leads)):
            if group.level > last_level[value]:
                last_level[value], last_readers[value] = group.level, []
            last_readers[value].append(group)

    by_size: dict[int, list[Value]] = defaultdict(list)
    for value in last_level:
        by_size[value.type.nbytes].append(value)
    rank = {fusion.roots.unreshaped(value): number for number, value in enumerate(outputs)}
    heirs = {}
    for group in fusion.groups:
        # In order, so that a state which is passed in and returned keeps its places.
        for output in sorted(rank.keys() & _fresh_results(group), key=rank.__getitem__):
            free = by_size[output.type.nbytes]
            replaceable = (
                x for x in free if last_readers[x] == [group] and _is_read_in_step(fusion, group, x)
            )
            finished = (x for x in free if last_level[x] < group.level)
            if (donor := next(replaceable, None)) is not None:
                group.replaces[output] = donor
            elif (donor := next(finished, None)) is None:
                continue
            heirs[output] = donor
            free.remove(donor)
    return heirs


def _fresh_results(group: Group) -> set[Value]:
    """Updates, loops and branches have chosen the memory of their results already."""
    nodes = (member.node for member in group.members if member.node.primitive not in control_steps.PRIMITIVES)
    return {value for node in nodes if not overwritten(node) for value in node.outputs}


def _is_read_in_step(fusion: Fusion, group: Group, value: Value) -> bool:
    """Whether the group is a map that reads no element of `value` but the one in hand."""
    is_folded = any(value in total.buffers for total in group.totals)
    if group.anchor or group.columns or group.points or is_folded or value.type.size != group.size:
        return False
    own = element(group.size)
    return all(
        value not in access.whole and all(offset == own for root, offset in access.reads if root is value)
        for access in (fusion.accesses[member.node] for member in group.members)
    )
