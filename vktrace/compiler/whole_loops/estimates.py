"""How long a nest would take as one kernel, and as separate dispatches. Times are in microseconds."""

import math
from collections.abc import Iterable

from vktrace.compiler.primitives import is_formula
from vktrace.compiler.sizes import ceil_div
from vktrace.compiler.target import Target
from vktrace.compiler.whole_loops.nest import Control, Loop, Nest
from vktrace.compiler.whole_loops.shares import Shares
from vktrace.compiler.whole_loops.stages import MAX_REPEATED, MAX_REPEATED_TERMS, Stages, depth_of
from vktrace.core import dtypes
from vktrace.core.graph import Node, Value
from vktrace.ops import views
from vktrace.ops.elementwise import Elementwise
from vktrace.ops.matmul import matmul_p

# What a `while_loop` counts as.
USUAL_STEPS = 16
# Any invocation has room for a smaller matrix.
FEWEST_WEIGHTS = 64


def weights(nest: Nest, nodes: Iterable[Node]) -> set[Value]:
    """The matrices that never change, and that all examples have in common."""
    operands = (x for node in nodes if node.primitive is matmul_p for x in node.inputs)
    return {x for x in operands if nest.home(x) is None and x.type.ndim == 2 and x.type.size > FEWEST_WEIGHTS}


def room_for_weights(examples: int, team: int, target: Target) -> int:
    """How many numbers an invocation can keep for the whole loop, beside the others on its core."""
    model = target.model
    resident = max(min(ceil_div(examples, target.cores) * team, model.invocations_per_core // 2), team)
    return min(int(model.registers_per_core // resident * model.share_for_weights) - 8, model.most_totals)


def time_of_kernel(stages: Stages, team: int, target: Target) -> float:
    nest, per_word = stages.nest, 1 if team == 1 else target.model.operations_per_load
    per_weight = per_word * _share_of_loads(stages, team, target)
    operations = waits = 0.0
    for node in stages.nodes:
        (value,), runs = node.outputs, _runs(nest.home(node.outputs[0]))
        length, terms = stages.each(value.type.size), stages.each(value.type.size) * stages.terms(value)
        is_shared = team > 1 and (length > MAX_REPEATED or terms > MAX_REPEATED_TERMS)
        if is_formula(node):
            is_load = is_shared and node.primitive in (views.slice_p, views.pad_p)
            each: float = per_word if is_load else _cost(node)
        elif node.primitive is matmul_p:
            # An invocation's few results share their operands.
            each = 1 + per_word / 4 + per_weight / min(max(length // max(value.type.shape[-2:]), 1), 4)
        else:
            each = 1 + per_word * is_shared
        operations += runs * each * (ceil_div(terms, team) if is_shared else terms)
        waits += runs * (is_shared and value in stages)
    for loop in nest.loops:
        operations += _runs(loop) * sum(ceil_div(stages.each(x.change.type.size), team) for x in loop.carries)
        waits += _runs(loop) * (team > 1)
    return _time(operations, waits, stages.examples, team, target)


def time_of_repeats(shares: Shares, team: int, target: Target) -> float:
    """What `time_of_kernel` misses, where every example turns out to compute a whole array."""
    stages, operations = shares.stages, 0.0
    usual = sum(map(_cost, stages.nodes)) / len(list(shares))
    for value in shares:
        if not (value in stages.carries and stages.is_patched(stages.carries[value])):
            extra = max(shares[value].length - stages.each(value.type.size), 0)
            operations += _runs(stages.nest.home(value)) * extra / team * (usual + stages.terms(value))
    return _time(operations, 0, stages.examples, team, target)


def time_of_dispatches(stages: Stages, target: Target) -> float:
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
        count = 1 + max(levels.get(carry.change, 0) for carry in loop.carries) + (loop.count is None)
        # An inner loop may yet get a kernel of its own, with more examples than one.
        share = 1 / 4 if loop.parent and stages.examples == 1 else 1
        moved = 2 * sum(carry.change.type.nbytes for carry in loop.carries)
        time += _runs(loop) * (count * model.dispatch_time * share + moved / model.bytes_per_microsecond)
    return time


def _time(operations: float, waits: float, examples: int, team: int, target: Target) -> float:
    """An invocation's operations and waits take a time of their own, and a part of their core's."""
    model = target.model
    width = max(team, model.lanes)
    on_each_core = ceil_div(ceil_div(examples * team, width), target.cores) * width
    alone = operations * model.operation_latency + waits * model.barrier_time
    crowded = (operations + waits * model.operations_per_barrier) * on_each_core
    return (
        alone * ceil_div(on_each_core, model.invocations_per_core)
        + crowded / model.operations_per_microsecond
    )


def _share_of_loads(stages: Stages, team: int, target: Target) -> float:
    """What a weight costs, against a word from the cache. Some stay in registers, and too many miss it."""
    count = sum(x.type.size for x in weights(stages.nest, stages.nodes))
    loaded = max(count - team * room_for_weights(stages.examples, team, target), 0)
    is_cached = 4 * loaded <= target.model.cache_bytes
    return (loaded / count if count else 1) * (1 if is_cached else target.model.cache_miss_factor)


def _runs(control: Control | None) -> int:
    """How often its body runs in all."""
    loops = (each for each in (control.chain if control else ()) if isinstance(each, Loop))
    return math.prod(loop.count or USUAL_STEPS for loop in loops)


def _cost(node: Node) -> int:
    return node.primitive.cost if isinstance(node.primitive, Elementwise) else 0


def _is_widened(stages: Stages, value: Value) -> bool:
    operands = stages.producers[value].inputs if value in stages.producers else ()
    return len(operands) == 1 and operands[0].type.dtype in dtypes.HALVES
