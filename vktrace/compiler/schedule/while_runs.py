"""An innermost `while_loop`, whose runs neither copy their carry nor wait for a gate.

Runs alternate between two sets of allocations, and each of the two has a gate. A run's gate is switched
beside its first kernels, which go by the gate of the run before. So they run once too often, but write only
to the set that is not the result. A third gate remembers which set that is.
"""

from collections.abc import Sequence
from dataclasses import replace

from vktrace.compiler.program import Barrier, Dispatch, Region, Space, Step, While
from vktrace.compiler.schedule.allocations import Allocations, Gate, relocate
from vktrace.compiler.schedule.gates import switch

# These end soon whatever they read, which a user's kernel or a whole loop need not.
_BOUNDED_KERNELS = ("map", "rows", "matmul")


def alternating_runs(
    there: Sequence[Step],
    back: Sequence[Step],
    flags: tuple[Region, Region],
    gates: tuple[Gate, Gate, Gate | None],
    allocations: Allocations,
    first_new: int,
) -> list[Step]:
    """Both runs come with the first gate, and each with the flag that it starts from.

    The second gate ends up open if the last run was one of `there`, and the third is the one around the loop.
    """
    (first, is_odd, outer), target = gates, allocations.target
    second, single = allocations.new_gate(), (1, 1, 1)
    first.counts(single)
    second.grids = first.grids
    early = _harmless_start(there, allocations, first_new)

    def run(steps: Sequence[Step], flag: Region, own: Gate, before: Gate) -> list[Step]:
        note = switch(is_odd, before.flag, int(before is first), None, target)
        return [
            switch(own, flag, 1, before, target),
            replace(note, gate=before.counts(single)),
            *relocate(steps[:early], {first.flag[:2]: before.flag}),
            Barrier(),
            *relocate(steps[early:], {first.flag[:2]: own.flag}),
        ]

    body = (*run(there, flags[0], first, second), *run(back, flags[1], second, first))
    # A flag is never 2.
    start = [switch(second, flags[0], 1, outer, target), switch(is_odd, flags[0], 2, outer, target)]
    return [*start, Barrier(), While(second.flag, body), Barrier()]


def _harmless_start(steps: Sequence[Step], allocations: Allocations, first_new: int) -> int:
    """How many steps may run once too often: all of the first level if it is short, or else none."""
    level, model = steps[: steps.index(Barrier())], allocations.target.model
    dispatches = [step for step in level if isinstance(step, Dispatch)]
    written = [region for step in dispatches for region, _, writes in step.bindings if writes]
    is_harmless = (
        all(step.kernel.name.startswith(_BOUNDED_KERNELS) for step in dispatches)
        and all(region.space is Space.SCRATCH and region.index >= first_new for region in written)
        and sum(step.bytes_moved for step in dispatches) <= model.most_wasted_bytes
        and sum(step.flops for step in dispatches) <= model.most_wasted_flops
    )
    return len(level) if is_harmless else 0
