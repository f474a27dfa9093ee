"""Whether one chip's kernels are good enough."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from chips.worker import Built
from vktrace.compiler.program import Dispatch, Kernel, Program, Repeat, Step, While

# A kernel with a larger share of a program's arithmetic or traffic must not spill.
MAJOR_SHARE = 0.01
MOST_SPILLING = 0.02
MOST_SECONDS = 5.0


class Use(NamedTuple):
    """A kernel within one program."""

    kernel: Kernel
    label: str
    # Of the program's arithmetic or of its traffic, whichever is larger.
    share: float


def _runs(steps: Iterable[Step], count: int = 1) -> Iterator[tuple[Dispatch, int]]:
    for step in steps:
        if isinstance(step, Dispatch):
            yield step, count
        elif isinstance(step, Repeat | While):
            yield from _runs(step.body, count * (step.count if isinstance(step, Repeat) else 1))


def uses_in(name: str, program: Program) -> list[Use]:
    flops, traffic, labels = Counter[Kernel](), Counter[Kernel](), {}
    for dispatch, count in _runs(program.steps):
        kernel = dispatch.kernel
        flops[kernel] += count * dispatch.flops
        traffic[kernel] += count * dispatch.bytes_moved
        labels.setdefault(
            kernel, " ".join(map(str, (f"{name}.{len(labels)}", kernel.name, *(dispatch.choice or ()))))
        )
    return [
        Use(kernel, label, max(work[kernel] / (work.total() or 1) for work in (flops, traffic)))
        for kernel, label in labels.items()
    ]


def describe(use: Use, built: Built) -> str:
    return (
        f"{use.label}, {use.share:.1%} of the work: {built.spills} spills, "
        f"{built.scratch_bytes} bytes of scratch, "
        f"{built.registers} registers, subgroups of {built.subgroup_size}, {built.seconds:.1f} s"
    )


def faults(uses: Iterable[Use], built: Mapping[Kernel, Built]) -> list[str]:
    found = []
    for use in uses:
        made = built[use.kernel]
        if made.error:
            found.append(f"{use.label}: {made.error}")
        elif made.seconds > MOST_SECONDS or (made.does_spill and use.share > MAJOR_SHARE):
            found.append(describe(use, made))
    spilling = sum(made.does_spill for made in built.values())
    if spilling and spilling >= MOST_SPILLING * len(built):
        found.append(f"{spilling} of {len(built)} kernels spill, and under {MOST_SPILLING:.0%} may.")
    return found
