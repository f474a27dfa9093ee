"""The ways to share out a nest among invocations that fit, and that beat separate dispatches."""

import enum
import math
from collections.abc import Iterator
from typing import NamedTuple

from vktrace.compiler.sizes import workgroup_size
from vktrace.compiler.target import Target
from vktrace.compiler.whole_loops import estimates
from vktrace.compiler.whole_loops.nest import Carry, Declined, Nest
from vktrace.compiler.whole_loops.shares import Shares
from vktrace.compiler.whole_loops.stages import MAX_REPEATED, MAX_REPEATED_TERMS, Stages
from vktrace.core.graph import Value

# The longest array that a lone invocation computes, and that one of several has a part of.
MAX_OWN = 64
MAX_OWN_TERMS = 1024
# So many examples may share a workgroup.
TOGETHER = (2, 4, 8)


class Place(enum.Enum):
    REGISTERS = "each invocation has all of its example's share"
    SHARED = "the example's workgroup has it in shared memory"
    MEMORY = "it is updated where it lies"


class Plan(NamedTuple):
    shares: Shares
    # The invocations of one example: a single one, or a workgroup.
    team: int
    # An estimate, in microseconds.
    time: float

    @property
    def stages(self) -> Stages:
        return self.shares.stages

    def place(self, value: Value) -> Place:
        length, carry = self.shares[value].length, self.stages.carries.get(value)
        if carry and self._stays_in_memory(carry):
            return Place.MEMORY
        is_short = length <= MAX_REPEATED and length * self.stages.terms(value) <= MAX_REPEATED_TERMS
        return Place.REGISTERS if self.team == 1 or is_short else Place.SHARED

    def _stays_in_memory(self, carry: Carry) -> bool:
        """A stack of outputs does. So does a large table of a lone invocation, which sees its own stores."""
        stages, share = self.stages, self.shares[carry.old]
        if stages.nest.owners[carry.old] is not stages.nest.top or not stages.is_patched(carry):
            return False
        is_own_table = self.team == 1 and share.examples == stages.examples and share.length > MAX_OWN
        return is_own_table or not stages.is_read(carry)


def plans_for(nest: Nest, target: Target) -> list[Plan]:
    """Those that should beat separate dispatches. It raises if there are none."""
    plans = []
    reason = "a step would take longer than its dispatches do"
    single = _numbers_of_examples(nest)
    for examples in sorted(single | _numbers_of_groups(nest, single, target), reverse=True):
        stages = Stages(nest, examples)
        to_beat = estimates.time_of_dispatches(stages, target)
        times = {
            team: estimates.time_of_kernel(stages, team, target)
            for team in _teams(target)
            if team > 1 or examples in single
        }
        if min(times.values()) > to_beat:
            continue
        shares = Shares(stages)
        if examples > 1 and any(shares[carry.old].examples == 1 for carry in _largest(stages)):
            reason = "its examples read each other, and are too large for one workgroup"
            continue
        for team, time in times.items():
            # Repeats are estimated roughly, so a plan must gain clearly by them.
            plan = Plan(shares, team, time + 2 * estimates.time_of_repeats(shares, team, target))
            if plan.time < to_beat and _fits(plan, target):
                plans.append(plan)
    if not plans:
        raise Declined(reason)
    return plans


def _largest(stages: Stages) -> list[Carry]:
    most = max(carry.change.type.size for carry in stages.nest.top.carries)
    return [carry for carry in stages.nest.top.carries if carry.change.type.size == most]


def _numbers_of_examples(nest: Nest) -> set[int]:
    """The examples run along some neighbouring axes of the largest carry."""
    shape = max((carry.change.type for carry in nest.top.carries), key=lambda type: type.size).shape
    ends = [shape[:axis] for axis in range(len(shape) + 1)] + [shape[axis:] for axis in range(len(shape))]
    return {math.prod(axes) for axes in ends} | set(shape)


def _numbers_of_groups(nest: Nest, examples: set[int], target: Target) -> set[int]:
    """A few examples may count as one, so that each weight is loaded once for all of them."""
    if not estimates.weights(nest, (nest.producers[value] for value in nest.changing)):
        return set()
    return {n // k for n in examples for k in TOGETHER if n % k == 0 and 2 * n >= k * target.cores}


def _teams(target: Target) -> Iterator[int]:
    yield 1
    team = target.subgroup_size or target.model.lanes
    while team <= workgroup_size(target, target.model.invocations_per_core):
        yield team
        team *= 2


def _fits(plan: Plan, target: Target) -> bool:
    stages, held = plan.stages, dict.fromkeys(Place, 0)
    for value in plan.shares:
        place, length, carry = plan.place(value), plan.shares[value].length, stages.carries.get(value)
        is_computed = not (carry and stages.is_patched(carry))
        if is_computed and (carry or plan.team == 1) and length > MAX_OWN * plan.team:
            return False
        # Many totals and a loop over their terms would leave a lone invocation without registers.
        if plan.team == 1 and length > 1 and is_computed and length * stages.terms(value) > MAX_OWN_TERMS:
            return False
        held[place] += length * (carry is not None or place is Place.SHARED)
    has_room = held[Place.REGISTERS] <= 4 * MAX_OWN and 4 * held[Place.SHARED] <= target.shared_bytes
    return has_room and _is_addressable(stages, target)


def _is_addressable(stages: Stages, target: Target) -> bool:
    """An expansion can be too large to index or to store, where the operation itself is not."""
    can_count = all(x.type.size < 1 << 32 for node in stages.nodes for x in node.inputs)
    return can_count and all(x.type.nbytes <= target.max_allocation_bytes for x in stages.operands)
