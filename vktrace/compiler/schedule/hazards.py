"""An independent check of a finished program for races and for reads of bytes that nothing wrote.

Software drivers hide missing barriers, and the validation layer cannot see through buffer addresses.
So this replays the program's accesses. It shares no code with the passes that it checks, and reads
from each kernel's GLSL which buffers it loads and stores.
"""

import bisect
import re
from collections.abc import Iterator, Sequence

from vktrace.compiler.program import Barrier, Dispatch, HostCall, Program, Region, Repeat, Space, Step
from vktrace.core.errors import VktraceError

_ACCESS = re.compile(r"\b(Read|Write|Update|Atomic)\w*\(buffer(\d+)\)")


class HazardError(VktraceError, AssertionError):
    """The compiler produced a program whose result could depend on timing or on old memory."""


def _replay(steps: Sequence[Step], repeats: bool = True) -> Iterator[Dispatch | HostCall | Barrier]:
    for step in steps:
        if isinstance(step, Dispatch | HostCall | Barrier):
            yield step
            continue
        # Two runs show every hazard between one run and the next. The first shows those of inner loops.
        runs = min(step.count if isinstance(step, Repeat) else 2 - step.is_once, 2 if repeats else 1)
        for run in range(runs):
            yield from _replay(step.body, repeats and run == 0)


class _Memory:
    """The state of every byte, kept for the stretches between the edges of the program's regions."""

    def __init__(self, regions: Sequence[Region]) -> None:
        edges: dict[tuple[Space, int], set[int]] = {}
        for space, index, offset, size in regions:
            edges.setdefault((space, index), set()).update((offset, offset + size))
        self._edges = {key: sorted(found) for key, found in edges.items()}
        # The region that last wrote each stretch.
        self.written: dict[tuple[Space, int, int], Region] = {}

    def stretches(self, region: Region) -> list[tuple[Space, int, int]]:
        edges = self._edges[region.space, region.index]
        first, last = (
            bisect.bisect_left(edges, edge) for edge in (region.offset, region.offset + region.size)
        )
        return [(region.space, region.index, edge) for edge in edges[first:last]]


def _accesses(dispatch: Dispatch | HostCall) -> Iterator[tuple[Region, bool, bool]]:
    """(region, reads, writes), by what the binding declares and what the GLSL does."""
    source = dispatch.kernel.source if isinstance(dispatch, Dispatch) else ""
    found = {(kind, int(number)) for kind, number in _ACCESS.findall(source)}
    for number, (region, reads, writes) in enumerate(dispatch.bindings):
        does_both = ("Atomic", number) in found or ("Update", number) in found
        yield (
            region,
            reads or does_both or ("Read", number) in found,
            writes or does_both or ("Write", number) in found,
        )
    if dispatch.gate:
        yield dispatch.gate, True, False


def _capacity(program: Program, region: Region) -> int:
    if region.space is Space.CONSTANT:
        return region.size if region.index < len(program.constants) else 0
    sizes = {
        Space.ARGUMENT: program.argument_sizes,
        Space.RESULT: program.result_sizes,
        Space.SCRATCH: program.scratch_segments,
        Space.CONTROL: [program.control_bytes],
    }
    return sizes[region.space][region.index]


def _name(step: Dispatch | HostCall) -> str:
    return f"The kernel {step.kernel.name}" if isinstance(step, Dispatch) else f"The call of {step.function}"


def _check_calls(program: Program) -> None:
    """A call may shut every gate, so nothing may run beside it, or after a gated one without a gate."""
    steps = [Barrier(), *_replay(program.steps), Barrier()]
    may_have_stopped = False
    for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
        if isinstance(step, HostCall):
            if not (isinstance(before, Barrier) and isinstance(after, Barrier)):
                raise HazardError(f"{_name(step)} is not alone between barriers.\n{program}")
            may_have_stopped |= step.gate is not None
        elif isinstance(step, Dispatch) and may_have_stopped and step.gate is None:
            raise HazardError(f"{_name(step)} would run while the program waits for Python.\n{program}")


def check_hazards(program: Program) -> None:
    """Raise `HazardError` at the first fault."""
    _check_calls(program)
    work: list[Dispatch | HostCall] = [*program.dispatches, *program.host_calls]
    accesses = {id(step): list(_accesses(step)) for step in work}
    memory = _Memory([*program.outputs, *(region for uses in accesses.values() for region, _, _ in uses)])
    being_read: set[tuple[Space, int, int]] = set()
    being_written: set[tuple[Space, int, int]] = set()

    def check_defined(who: str, region: Region) -> None:
        if region.space in (Space.ARGUMENT, Space.CONSTANT):
            return
        for stretch in memory.stretches(region):
            writer = memory.written.get(stretch)
            # A gate's words are read one at a time. Elsewhere, another extent means another array.
            if writer is None or (writer != region and region.space is not Space.CONTROL):
                raise HazardError(f"{who} reads {region}, which nothing has written.\n{program}")

    for step in _replay(program.steps):
        if isinstance(step, Barrier):
            being_read.clear()
            being_written.clear()
            continue
        who = _name(step)
        for region, reads, writes in sorted(accesses[id(step)], key=lambda access: access[2]):
            stretches = memory.stretches(region)
            is_borrowed = region.space is Space.ARGUMENT and region.index not in program.donated
            if region.offset + region.size > _capacity(program, region):
                raise HazardError(f"{who} uses {region}, which is out of bounds.\n{program}")
            if writes and (is_borrowed or region.space is Space.CONSTANT):
                raise HazardError(f"{who} writes {region}, which is not the program's to change.\n{program}")
            if not being_written.isdisjoint(stretches) or (writes and not being_read.isdisjoint(stretches)):
                raise HazardError(f"{who} races with another access to {region}.\n{program}")
            if reads:
                check_defined(who, region)
                being_read.update(stretches)
            if writes:
                being_written.update(stretches)
                memory.written.update(dict.fromkeys(stretches, region))
    for region in program.outputs:
        check_defined("The caller", region)
