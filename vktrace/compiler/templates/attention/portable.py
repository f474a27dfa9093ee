"""The template for attention on any device, in any float dtype."""

from collections.abc import Iterator

from vktrace.compiler.codegen.shader import Launch, Shader
from vktrace.compiler.sizes import power_of_two_above, round_up, workgroup_size
from vktrace.compiler.target import Target
from vktrace.compiler.template import Shared
from vktrace.compiler.templates.attention.flash import FlashPlan, FlashProblem, attention_template
from vktrace.compiler.templates.attention.slots import Slots
from vktrace.core.graph import Node


def _plans(problem: FlashProblem, target: Target) -> Iterator[FlashPlan]:
    """From the largest down: first with fewer rows, and then with fewer invocations."""
    most_rows, usual = target.model.portable_attention
    width, rows = (
        round_up(problem.features, 8),
        min(power_of_two_above(problem.own), most_rows // problem.sets),
    )
    # With one row, a wide workgroup reads many keys at once.
    most = workgroup_size(target, target.model.invocations_per_core if rows == 1 else usual)
    threads = min(max(power_of_two_above(problem.other), 64), most)
    while threads >= width // 4:
        yield FlashPlan(problem.mode, rows, threads, width, threads)
        rows, threads = (rows // 2, threads) if rows > 1 else (1, threads // 2)


def _shared(problem: FlashProblem, plan: FlashPlan, target: Target) -> list[Shared]:
    return [
        Shared("own", "vec4", 16, (problem.sets, plan.own, plan.width // 4)),
        Shared("weights", "float", 4, (2 if problem.drops else problem.sets, plan.own, plan.other)),
        Shared("meeting", "vec4", 16, (plan.threads,)),
        Shared("lone", "float", 4, (plan.threads,)),
        Shared("peaks", "float", 4, (plan.own,)),
        Shared("shrinks", "float", 4, (plan.own,)),
    ]


def _write(shader: Shader, node: Node, plan: FlashPlan) -> Launch:
    slots = Slots(shader, node)
    return slots.launch(functions=slots.functions(is_packed=False))


PORTABLE = attention_template("attention_portable", rank=3, plans=_plans, shared=_shared, write=_write)
