"""Writes the kernel for a plan, with what it takes to stop before the watchdog and to go on later."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vktrace.compiler.codegen import scalars
from vktrace.compiler.codegen.shader import Use
from vktrace.compiler.program import MAX_BINDINGS
from vktrace.compiler.sizes import MAX_ITERATIONS, ceil_div, workgroup_size
from vktrace.compiler.target import Target
from vktrace.compiler.template import Shared, bytes_of
from vktrace.compiler.whole_loops.carries import store_last
from vktrace.compiler.whole_loops.code import Code, Effort
from vktrace.compiler.whole_loops.nest import Branches, Carry, Declined, Loop
from vktrace.compiler.whole_loops.plans import Place, Plan
from vktrace.compiler.whole_loops.steps import Steps
from vktrace.core import dtypes
from vktrace.core.graph import Value
from vktrace.core.types import ArrayType

# What a dispatch may spend.
FULL_TANK = 1 << 30
# Lone invocations in a subgroup wait for each other's inner loops. Each may then add its own steps.
MOST_DIVERGENCE = 16


@dataclass(frozen=True, eq=False)
class LoopKernel:
    groups: int
    uses_subgroups: bool
    shared: Sequence[Shared]
    slots: dict[str, Any]
    # The arrays that it reads and writes, in the order of their bindings.
    uses: Sequence[Use]
    # The most that a dispatch does, in flops.
    effort: int
    # If it can be interrupted: the array of what each example keeps meanwhile. Its first row is 1 for those.
    saved: Value | None
    # How many dispatches finish it, if that is known.
    dispatches: int | None

    def with_buffers(self, text: str, names: Sequence[str]) -> str:
        """The text of a slot, with the name that a shader gives to each of the `uses`."""
        return re.sub(r"\barray(\d+)\b", lambda match: names[int(match[1])], text)


def write_kernel(plan: Plan, wanted: Sequence[Carry], target: Target) -> LoopKernel:
    """`wanted` holds the carries that are read after the loop."""
    loops = plan.stages.nest.loops
    open_ended = [x for x in loops if any(other.count is None and x in other.chain for other in loops)]
    writer = _Writer(plan, wanted, open_ended, target)
    if not open_ended and writer.fuel(writer.code.effort) > FULL_TANK:
        writer = _Writer(plan, wanted, loops[:1], target)
    # Counted loops in branches spell a bounded `while_loop`, as Equinox's do, which seldom comes near its
    # bound. Others keep their dispatches, because the host must wait to see if such a kernel has finished.
    if not writer.has_short_steps and any(isinstance(loop.parent, Branches) for loop in loops):
        writer = _Writer(plan, wanted, loops, target)
    return writer.kernel()


class _Writer:
    def __init__(
        self, plan: Plan, wanted: Sequence[Carry], interruptible: list[Loop], target: Target
    ) -> None:
        self.plan, self.target, self.interruptible = plan, target, interruptible
        self.code = Code(plan, target)
        self.steps = Steps(self.code, interruptible)
        self.steps.loop(plan.stages.nest.top)
        for carry in (x for x in wanted if plan.place(x.old) is not Place.MEMORY):
            store_last(self.code, carry)
        # A few invocations take as long as enough to occupy every core.
        self.invocations = max(plan.stages.examples * plan.team, target.cores * target.model.busy_invocations)

    def fuel(self, effort: Effort) -> int:
        """The part of a dispatch that so much takes."""
        budget = self.target.model.submission_flops_per_core * self.target.cores
        part = max(2 * effort.operations * self.invocations / budget, effort.iterations / MAX_ITERATIONS)
        diverges = self.plan.team == 1 and len(self.interruptible) > 1
        return 1 + int(part * FULL_TANK * (MOST_DIVERGENCE if diverges else 1))

    @property
    def costs(self) -> list[int]:
        """The fuel for a step of each interruptible loop."""
        return [self.fuel(self.steps.efforts.get(loop, Effort())) for loop in self.interruptible]

    @property
    def has_short_steps(self) -> bool:
        return 2 * sum(self.costs) <= FULL_TANK

    def kernel(self) -> LoopKernel:
        code, plan, target, top = self.code, self.plan, self.target, self.plan.stages.nest.top
        if not self.has_short_steps:
            raise Declined("one step could meet the watchdog")
        costs = self.costs
        dispatches = None if costs else 1
        if top.count and len(costs) == 1:  # Every step burns the same fuel.
            dispatches = ceil_div(top.count, FULL_TANK // costs[0])
        effort = self.invocations * 2 * code.effort.operations
        slots: dict[str, Any] = {"body": code.text(), "saved": "", "load": "", "save": ""}
        saved = None
        if costs:
            effort = int(target.model.submission_flops_per_core * target.cores)
            saved = Value(ArrayType((self._words(), plan.stages.examples), dtypes.UINT32), "saved")
            slots["saved"] = code.address(saved, writes=True, reads=True)[0]
            slots |= {"load": self._moves(is_saving=False), "save": self._moves(is_saving=True)}
        shared = code.declarations(Place.SHARED)
        if bytes_of(shared) > target.shared_bytes or (
            saved and saved.type.nbytes > target.max_allocation_bytes
        ):
            raise Declined("its carry does not fit in shared memory")
        if len(code.uses) > MAX_BINDINGS:
            raise Declined("it uses too many arrays")
        threads = plan.team if plan.team > 1 else self._lone_invocations()
        slots |= {
            "threads": threads,
            "team": plan.team,
            "examples": plan.stages.examples,
            "shuffles": int(code.uses_subgroups),
            "registers": "\n".join(
                str(x).removeprefix("shared ") for x in code.declarations(Place.REGISTERS)
            ),
            "loops": len(costs),
            "fuel": ", ".join(f"{cost}u" for cost in costs),
            "tank": FULL_TANK,
        }
        groups = ceil_div(plan.stages.examples * plan.team, threads)
        uses = list(code.uses.values())
        return LoopKernel(groups, code.uses_subgroups, shared, slots, uses, effort, saved, dispatches)

    def _lone_invocations(self) -> int:
        """Small workgroups spread few examples over all cores."""
        model = self.target.model
        is_few = self.plan.stages.examples < self.target.cores * model.invocations_per_core
        return model.lanes if is_few else workgroup_size(self.target, model.busy_invocations)

    def _kept(self) -> list[Value]:
        carries = (carry.old for loop in self.interruptible for carry in loop.carries)
        return [x for x in carries if x in self.code.held and self.plan.place(x) is not Place.MEMORY]

    def _words(self) -> int:
        kept = (self.plan.shares[x].length * ceil_div(x.type.dtype.itemsize, 4) for x in self._kept())
        return 1 + len(self.interruptible) + sum(kept)

    def _moves(self, is_saving: bool) -> str:
        """Copies the carries to or from `saved`, after the status and the counts of steps."""
        code, first = self.code, 1 + len(self.interruptible)
        code.begin_function()
        with code.scope(""):
            for held in map(code.hold, self._kept()):
                count, is_shared = ceil_div(held.dtype.itemsize, 4), held.place is Place.SHARED
                for item, conditions in code.sweep(held.share.length, is_shared):
                    words = [f"SAVED({item * count + (first + n)})" for n in range(count)]
                    if not is_saving:
                        bits = words[0] if count == 1 else f"uvec2({', '.join(words)})"
                        code.put(held, item, scalars.from_bits(bits, held.dtype), conditions)
                        continue
                    bits = scalars.to_bits([f"{held.name}[{item}]"], held.dtype)
                    for word, part in zip(words, [""] if count == 1 else [".x", ".y"], strict=True):
                        code.statement(
                            f"{word} = ({bits}){part};", conditions if is_shared else ["thread == 0u"]
                        )
                first += count * held.share.length
        return code.text()
