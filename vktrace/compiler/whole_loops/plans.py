"""The ways to share out a nest, and how long each would take beside separate dispatches."""

import enum
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from vktrace.compiler.primitives import is_formula
from vktrace.compiler.sizes import ceil_div, workgroup_size
from vktrace.compiler.target import Target
from vktrace.compiler.whole_loops.nest import Carry, Control, Declined, Loop, Nest
from vktrace.compiler.whole_loops.shares import Shares
from vktrace.compiler.whole_loops.stages import Stages, depth_of
from vktrace.core import dtypes
from vktrace.core.graph import Node, Value
from vktrace.ops.elementwise import Elementwise
from vktrace.ops.matmul import matmul_p

# Every invocation of a workgroup computes an array this short for itself, which spares a barrier.
MAX_REPEATED = 4
MAX_REPEATED_TERMS = 32
# The longest array that a lone invocation computes, and that one of several has a part of.
MAX_OWN = 64
# What a `while_loop` counts as.
USUAL_STEPS = 16
# Examples that share a workgroup also share the loads of their weights.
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
        node = self.stages.producers[value]
        terms = 1 if value in self.stages.nest.owners or is_formula(node) else depth_of(node)
        is_short = length <= MAX_REPEATED and length * terms <= MAX_REPEATED_TERMS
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
    for examples in _numbers_of_examples(nest, target):
        stages = Stages(nest, examples)
        to_beat = _time_of_dispatches(stages, target)
        times = {team: _time_of_kernel(stages, team, target) for team in _teams(target)}
        if min(times.values()) > to_beat:
            continue
        shares = Shares(stages)
        if examples > 1 and any(shares[carry.old].examples == 1 for carry in _largest(stages)):
            reason = "its examples read each other, and are too large for one workgroup"
            continue
        for team, time in times.items():
            # Repeats are estimated roughly, so a plan must gain clearly by them.
            plan = Plan(shares, team, time + 2 * _time_of_repeats(shares, team, target))
            if plan.time < to_beat and _fits(plan, target):
                plans.append(plan)
    if not plans:
        raise Declined(reason)
    return plans


def _step_value(carry: Carry) -> Value:
    """What a step computes of it."""
    return carry.patches[0].update if carry.patches else carry.new


def _largest(stages: Stages) -> list[Carry]:
    most = max(_step_value(carry).type.size for carry in stages.nest.top.carries)
    return [carry for carry in stages.nest.top.carries if _step_value(carry).type.size == most]


def _numbers_of_examples(nest: Nest, target: Target) -> list[int]:
    """The examples run along some neighbouring axes of the largest carry."""
    shape = max((_step_value(carry).type for carry in nest.top.carries), key=lambda type: type.size).shape
    ends = [shape[:axis] for axis in range(len(shape) + 1)] + [shape[axis:] for axis in range(len(shape))]
    counts = {math.prod(axes) for axes in ends} | set(shape)
    if _weights(nest, (nest.producers[value] for value in nest.changing)):
        counts |= {n // k for n in counts for k in TOGETHER if n % k == 0 and 2 * n >= k * target.cores}
    return sorted(counts, reverse=True)


def _weights(nest: Nest, nodes: Iterable[Node]) -> set[Value]:
    """The matrices that never change, that all examples have in common, and that no invocation holds."""
    operands = (x for node in nodes if node.primitive is matmul_p for x in node.inputs)
    return {x for x in operands if nest.home(x) is None and x.type.ndim == 2 and x.type.size > MAX_OWN}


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
        held[place] += length * (carry is not None or place is Place.SHARED)
    return held[Place.REGISTERS] <= 4 * MAX_OWN and 4 * held[Place.SHARED] <= target.shared_bytes


def _runs(control: Control | None) -> int:
    """How often its body runs in all."""
    loops = (each for each in (control.chain if control else ()) if isinstance(each, Loop))
    return math.prod(loop.count or USUAL_STEPS for loop in loops)


def _cost(node: Node) -> int:
    return node.primitive.cost if isinstance(node.primitive, Elementwise) else 0


def _loaded_words(stages: Stages, fold: Node) -> float:
    """For each term of a fold. An invocation's few results share their operands."""
    if fold.primitive is not matmul_p:
        return 1
    result = fold.outputs[0].type
    return 1 / 4 + 1 / min(max(stages.each(result.size) // max(result.shape[-2:]), 1), 4)


def _time(operations: float, waits: float, examples: int, team: int, target: Target) -> float:
    """An invocation's operations and waits take a time of their own, and a part of their core's."""
    model = target.model
    width = max(team, model.lanes)
    on_each_core = ceil_div(ceil_div(examples * team, width), target.cores) * width
    alone = operations * model.operation_latency + waits * model.barrier_time
    crowded = (
        (operations + waits * model.operations_per_barrier) * on_each_core / model.operations_per_microsecond
    )
    return alone * ceil_div(on_each_core, model.invocations_per_core) + crowded


def _time_of_kernel(stages: Stages, team: int, target: Target) -> float:
    model, nest = target.model, stages.nest
    is_cached = sum(4 * x.type.size for x in _weights(nest, stages.nodes)) <= model.cache_bytes
    per_word = (1 if team == 1 else model.operations_per_load) * (1 if is_cached else model.cache_miss_factor)
    operations = waits = 0.0
    for node in stages.nodes:
        (value,), runs = node.outputs, _runs(nest.home(node.outputs[0]))
        length = stages.each(value.type.size)
        is_shared = team > 1 and length > MAX_REPEATED
        if is_formula(node):
            operations += runs * _cost(node) * (ceil_div(length, team) if is_shared else length)
        else:
            terms = length * depth_of(node)
            is_shared |= team > 1 and terms > MAX_REPEATED_TERMS
            each = 1 + per_word * _loaded_words(stages, node) * (is_shared or node.primitive is matmul_p)
            operations += runs * each * (ceil_div(terms, team) + 8 if is_shared else terms)
        waits += runs * (is_shared and value in stages)
    for loop in nest.loops:
        lengths = [stages.each(_step_value(carry).type.size) for carry in loop.carries]
        operations += _runs(loop) * sum(ceil_div(length, team) for length in lengths)
        waits += _runs(loop) * (team > 1)
    return _time(operations, waits, stages.examples, team, target)


def _time_of_repeats(shares: Shares, team: int, target: Target) -> float:
    """What `_time_of_kernel` misses, where every example turns out to compute a whole array."""
    stages = shares.stages
    usual = sum(_cost(node) for node in stages.nodes) / len(list(shares))
    operations = 0.0
    for value in shares:
        carry, node = stages.carries.get(value), stages.producers[value]
        if not (carry and stages.is_patched(carry)):
            terms = 1 if value in stages.nest.owners or is_formula(node) else depth_of(node)
            extra = max(shares[value].length - stages.each(value.type.size), 0)
            operations += _runs(stages.nest.home(value)) * extra / team * (usual + terms)
    return _time(operations, 0, stages.examples, team, target)


def _time_of_dispatches(stages: Stages, target: Target) -> float:
    """Each long fold waits for the one before it, and the carry crosses memory in every step."""
    model, nest, time = target.model, stages.nest, 0.0
    levels: dict[Value, int] = {}
    for node in stages.nodes:
        (value,), home = node.outputs, nest.home(node.outputs[0])
        terms = 0 if is_formula(node) else depth_of(node)
        levels[value] = (terms > 4) + max(levels.get(x, 0) * (nest.home(x) is home) for x in node.inputs)
        is_half = terms and any(_is_widened(stages, x) for x in node.inputs)
        work = value.type.size * (_cost(node) + terms * (1 / 8 if is_half else 2))
        time += _runs(home) * work / (model.operations_per_microsecond * target.cores)
    for loop in nest.loops:
        count = max(1, *(levels.get(_step_value(carry), 0) for carry in loop.carries)) + (loop.count is None)
        # An inner loop may yet get a kernel of its own, with more examples than one.
        share = 1 / 4 if loop.parent and stages.examples == 1 else 1
        moved = 2 * sum(_step_value(carry).type.nbytes for carry in loop.carries)
        time += _runs(loop) * (count * model.dispatch_time * share + moved / model.bytes_per_microsecond)
    return time


def _is_widened(stages: Stages, value: Value) -> bool:
    operands = stages.producers[value].inputs if value in stages.producers else ()
    return len(operands) == 1 and operands[0].type.dtype in dtypes.HALVES
