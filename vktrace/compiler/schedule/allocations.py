"""The memory that a program needs, before any of it has an address."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from vktrace.compiler.fusion.placement import Fusion
from vktrace.compiler.program import Barrier, Binding, Dispatch, HostCall, Region, Repeat, Space, Step, While
from vktrace.compiler.sizes import MAX_ARRAY_BYTES, MAX_ARRAY_SIZE
from vktrace.compiler.target import Target
from vktrace.core.errors import UnsupportedError
from vktrace.core.graph import Value
from vktrace.core.primitive import Literal, constant
from vktrace.core.types import ArrayType


def check_size(type: ArrayType, target: Target) -> None:
    limit = min(MAX_ARRAY_BYTES, target.max_allocation_bytes)
    if type.nbytes > limit or type.size > MAX_ARRAY_SIZE:
        raise UnsupportedError(
            f"{type} is too large: on this device an array holds at most {limit:,} bytes and "
            f"{MAX_ARRAY_SIZE:,} elements.",
            "work on it in pieces, for instance with `lax.map`.",
        )


def relocate(steps: Sequence[Step], moved: Mapping[tuple[Space, int], Region]) -> list[Step]:
    """The same steps, with each allocation in `moved` at the start of another region."""

    def move(region: Region) -> Region:
        home = moved.get(region[:2])
        return (
            region
            if home is None
            else Region(home.space, home.index, home.offset + region.offset, region.size)
        )

    def visit(step: Step) -> Step:
        if isinstance(step, Dispatch | HostCall):
            bindings = tuple(Binding(move(region), reads, writes) for region, reads, writes in step.bindings)
            return replace(step, bindings=bindings, gate=step.gate and move(step.gate))
        if isinstance(step, Barrier):
            return step
        body = tuple(map(visit, step.body))
        return (
            Repeat(step.count, body)
            if isinstance(step, Repeat)
            else While(move(step.flag), body, step.is_once)
        )

    return list(map(visit, steps))


@dataclass
class Gate:
    """Switches a part of the program on or off. Its memory holds a flag, and then workgroup counts."""

    index: int
    grids: dict[tuple[int, int, int], int] = field(default_factory=dict)

    @property
    def flag(self) -> Region:
        return Region(Space.CONTROL, self.index, 0, 4)

    @property
    def size(self) -> int:
        return 4 + 12 * len(self.grids)

    def counts(self, groups: tuple[int, int, int]) -> Region:
        return Region(Space.CONTROL, self.index, 4 + 12 * self.grids.setdefault(groups, len(self.grids)), 12)


class Allocations:
    """Until the memory plan, each scratch or control allocation is a segment of its own."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.scratch: list[Region] = []
        self.gates: list[Gate] = []
        self.constants: dict[Literal, Region] = {}

    def allocate(self, type: ArrayType) -> Region:
        check_size(type, self.target)
        return self.new_scratch(type.nbytes)

    def new_scratch(self, size: int) -> Region:
        self.scratch.append(Region(Space.SCRATCH, len(self.scratch), 0, size))
        return self.scratch[-1]

    def constant(self, value: Literal) -> Region:
        return self.constants.setdefault(
            value, Region(Space.CONSTANT, len(self.constants), 0, value.type.nbytes)
        )

    def new_gate(self) -> Gate:
        self.gates.append(Gate(len(self.gates)))
        return self.gates[-1]

    def region(self, fusion: Fusion, regions: dict[Value, Region], value: Value) -> Region:
        """Where a value lives. `regions` holds those that have a place so far."""
        value = fusion.roots.unreshaped(value)
        if value in fusion.aliases:
            return self.region(fusion, regions, fusion.aliases[value])
        if value not in regions:
            node = fusion.roots.producers[value]
            if node.primitive is constant and value.type.ndim:
                regions[value] = self.constant(node.params["value"])
            else:
                regions[value] = self.allocate(value.type)
        return regions[value]
