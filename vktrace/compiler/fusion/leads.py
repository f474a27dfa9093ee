"""Moves a small reduction, such as the norm of one token, into the kernels that read it.

Every workgroup of such a kernel then computes this *lead* for itself, into shared memory. That is less
work than waiting at a barrier for one workgroup to do it. Thin products take leads of a few rows. Maps and
reductions take *totals*: leads that end in single numbers, such as the last stage of a long dot product, or
a function of a loop's counter.
"""

from collections.abc import Sequence

from vktrace.compiler.fusion.groups import Group, Role
from vktrace.compiler.fusion.placement import Fusion
from vktrace.compiler.program import MAX_BINDINGS
from vktrace.compiler.remarks import Refusal
from vktrace.compiler.target import Target
from vktrace.core import dtypes
from vktrace.ops.reductions import reduce_and, reduce_max, reduce_min, reduce_or, reduce_sum

MAX_ROWS = 4
MAX_SIZE = 4096
MAX_FOLLOWERS = 4
# So many invocations fold a total, each in this many steps at most.
TOTAL_LANES = 32
MAX_STEPS_IN_LANE = 256
_PLAIN_FOLDS = (reduce_sum, reduce_max, reduce_min, reduce_and, reduce_or)


def attach_leads(fusion: Fusion) -> None:
    """Gives groups their `lead`, and removes the leads from the others."""
    moved = set()
    for group in filter(_is_small_reduction, fusion.groups):
        readers = list(dict.fromkeys(x for value in fusion.results(group) for x in fusion.readers[value]))
        if not any(map(_takes_lead, readers)):
            continue
        if reason := _why_not_lead(group, readers, fusion):
            fusion.remarks.append(Refusal(group.head, "is not computed by its readers", reason))
            continue
        moved.add(group)
        for reader in readers:
            reader.lead = group
    fusion.groups = [group for group in fusion.groups if group not in moved]


def _is_small_reduction(group: Group) -> bool:
    return not group.is_strided and 0 < group.size <= min(MAX_SIZE, MAX_ROWS * (group.columns or 0))


def _takes_lead(group: Group) -> bool:
    return group.template is not None and group.template.takes_lead


def _why_not_lead(group: Group, readers: Sequence[Group], fusion: Fusion) -> str | None:
    results = fusion.results(group)
    if not group.writes_whole_arrays or not fusion.outputs.isdisjoint(results):
        return "its results must reach memory"
    # A lead runs later than it would have.
    if not group.buffers.isdisjoint(fusion.aliases.values()):
        return "what it reads is overwritten"
    is_plain = all(value.type.dtype in dtypes.COMPUTED_IN_FLOAT32 for value in results)
    if not is_plain or 4 * sum(value.type.size for value in results) > fusion.target.shared_bytes // 2:
        return "its results are not a few floats"
    if len(readers) > MAX_FOLLOWERS:
        return "it has too many"
    return next(filter(None, (_why_not_follow(reader, group, fusion.target) for reader in readers)), None)


def _why_not_follow(reader: Group, lead: Group, target: Target) -> str | None:
    if not _takes_lead(reader) or reader.lead or len(reader.buffers | lead.buffers) > MAX_BINDINGS:
        return "one of them has no room for it"
    if not 0 < reader.size <= target.model.thin_outputs_per_core * target.cores:
        return "one of them runs in several waves, and each would compute it again"
    return None


def attach_totals(fusion: Fusion) -> None:
    """Gives groups their `totals`. It comes after `attach_leads`."""
    remaining = dict.fromkeys(fusion.groups)
    totals = dict.fromkeys(group for group in fusion.groups if _is_total(group, fusion))
    # The barrier after these levels stays anyway.
    awaited = {group.level for group in fusion.groups if group.has_dependants and group not in totals}
    for group in totals:
        if group.totals or group.level in awaited:
            continue
        results = fusion.results(group)
        readers = list(dict.fromkeys(x for value in results for x in fusion.readers[value]))
        followers = [x for x in readers if x in remaining and _takes_total(x, group, fusion.target)]
        first = next((x for x in followers if x.level == group.level + 1), None)
        # The others read what the first follower stores, and so must come after it.
        others = [x for x in readers if x not in followers]
        if first is None or len(followers) > MAX_FOLLOWERS or any(x.level == first.level for x in others):
            continue
        del remaining[group]
        first.publishes += [x for x in results if x in fusion.outputs or set(others) & {*fusion.readers[x]}]
        for follower in followers:
            follower.totals.append(group)
    fusion.groups = list(remaining)


def _is_total(group: Group, fusion: Fusion) -> bool:
    if (
        group.points
        or group.size != (group.columns or 1)
        or not group.buffers.isdisjoint(fusion.aliases.values())
    ):
        return False
    scalar = Role.ROW if group.columns else Role.ELEMENT
    folds = [fusion.accesses[node] for node, role, *_ in group.members if role is Role.FOLD]
    return (
        all(
            role is scalar or (role is Role.FOLD and x.primitive in _PLAIN_FOLDS)
            for x, role, *_ in group.members
        )
        and all(group.makers.keys().isdisjoint(access.sources) for access in folds)
        and sum(access.size * (1 + access.nodes) for access in folds) <= TOTAL_LANES * MAX_STEPS_IN_LANE
    )


def _takes_total(reader: Group, total: Group, target: Target) -> bool:
    """Each of its waves waits for the total, so there may be only a few."""
    buffers = reader.buffers.union(total.buffers, *(other.buffers for other in reader.totals))
    most = target.model.usual_row_elements * target.model.invocations_per_core * target.cores
    return not (reader.anchor or reader.points) and 0 < reader.size <= most and len(buffers) <= MAX_BINDINGS
