"""The kernel that opens and shuts gates, and kernels that test their own."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vktrace.compiler.codegen.library import template_text
from vktrace.compiler.codegen.shader import assemble
from vktrace.compiler.program import Binding, Dispatch, Kernel, Region, Repeat, Step, While
from vktrace.compiler.schedule.allocations import Gate
from vktrace.compiler.target import Target

_MAIN = "void main() {"


def switch(gate: Gate, selector: Region, wanted: int, outer: Gate | None, target: Target) -> Dispatch:
    """Opens the gate if the int32 `selector` is `wanted` and the outer gate is open. It always runs."""
    words = [1, *itertools.chain(*gate.grids)]
    bindings = [Binding(gate.flag._replace(size=gate.size), False, True), Binding(selector, True, False)]
    bindings += [Binding(outer.flag, True, False)] if outer else []
    slots: dict[str, Any] = {
        "wanted": wanted,
        "is_nested": int(bool(outer)),
        "words": ", ".join(f"{n}u" for n in words),
    }
    kernel = Kernel("gate", assemble(template_text("gate"), target, len(bindings), **slots))
    return Dispatch(kernel, (1, 1, 1), tuple(bindings))


def with_gates_tested(steps: Sequence[Step], target: Target) -> tuple[Step, ...]:
    """Has each gated kernel of few workgroups begin with a test of the flag, so its dispatch can be direct.

    That starts sooner than an indirect one, for which the device must first fetch the counts.
    """

    def visit(step: Step) -> Step:
        if isinstance(step, Repeat | While):
            return replace(step, body=with_gates_tested(step.body, target))
        if not isinstance(step, Dispatch) or step.gate is None or not _can_test(step, target):
            return step
        test = f"{_MAIN}\n    if (ReadWord(ADDRESS({len(step.bindings)})).at[0] == 0u) return;"
        kernel = replace(step.kernel, source=step.kernel.source.replace(_MAIN, test))
        flag = Binding(step.gate._replace(offset=0, size=4), True, False)
        return replace(step, kernel=kernel, bindings=(*step.bindings, flag), tests_gate=True)

    return tuple(map(visit, steps))


def _can_test(dispatch: Dispatch, target: Target) -> bool:
    is_small = math.prod(dispatch.groups) <= target.model.most_idle_groups_per_core * target.cores
    has_room = len(dispatch.bindings) < dispatch.most_bindings
    return is_small and has_room and dispatch.kernel.source.count(_MAIN) == 1
