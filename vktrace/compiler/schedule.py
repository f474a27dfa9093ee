"""Turns a graph's groups into steps over allocations that have no addresses yet.

The `Barrier`s here only mark where one level ends. The real ones are placed after the memory plan.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from vktrace.compiler.codegen import attention, maps, matmul, rows
from vktrace.compiler.codegen.loop import loop_kernel
from vktrace.compiler.codegen.shader import Launch, Shader, assemble
from vktrace.compiler.codegen.signature import signature
from vktrace.compiler.codegen.user import user_kernel
from vktrace.compiler.fusion import Fusion, Group, gather_siblings
from vktrace.compiler.leads import attach_leads
from vktrace.compiler.primitives import copy, flash, merge_runs, overwritten, repeat, repeat_while
from vktrace.compiler.program import Barrier, Binding, Dispatch, Kernel, Region, Repeat, Space, Step, While
from vktrace.compiler.small_loops import MAX_STEPS, MIN_STEPS, SmallLoop, small_loops
from vktrace.compiler.target import Target
from vktrace.compiler.tiling import ceil_div
from vktrace.core.errors import UnsupportedError
from vktrace.core.graph import Graph, Node, Value
from vktrace.core.primitive import Literal, constant
from vktrace.core.types import ArrayType
from vktrace.ops.indexing import scatter
from vktrace.ops.matmul import matmul_p
from vktrace.ops.reductions import Cumulative
from vktrace.transforms.branches import cond_p
from vktrace.transforms.user_kernel import kernel_p

# Drivers may compute an element's byte offset in 32 bits.
MAX_ARRAY_BYTES = 1 << 32
MAX_ARRAY_SIZE = 1 << 31

_ANCHOR_KERNELS = {
    flash: attention.attention_kernel,
    matmul_p: matmul.matmul_kernel,
    scatter: maps.scatter_kernel,
    merge_runs: maps.merge_kernel,
    kernel_p: user_kernel,
}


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
        if isinstance(step, Dispatch):
            bindings = tuple(Binding(move(region), reads, writes) for region, reads, writes in step.bindings)
            return replace(step, bindings=bindings, gate=step.gate and move(step.gate))
        if isinstance(step, Barrier):
            return step
        body = tuple(map(visit, step.body))
        return Repeat(step.count, body) if isinstance(step, Repeat) else While(move(step.flag), body)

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


class Scheduler:
    """Until the memory plan, each scratch or control allocation is a segment of its own."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.scratch: list[Region] = []
        self.gates: list[Gate] = []
        self.constants: dict[Literal, Region] = {}
        self.remarks: list[str] = []
        self._launches: dict[Hashable, tuple[Launch, list[Value]]] = {}

    def allocate(self, type: ArrayType) -> Region:
        check_size(type, self.target)
        return self._new_scratch(type.nbytes)

    def _new_scratch(self, size: int) -> Region:
        self.scratch.append(Region(Space.SCRATCH, len(self.scratch), 0, size))
        return self.scratch[-1]

    def run(
        self, graph: Graph, inputs: Sequence[Region], owned: Collection[int], gate: Gate | None
    ) -> tuple[list[Step], list[Region]]:
        """The graph's steps, and where its outputs end up. It may overwrite the `owned` inputs."""
        fusion = Fusion(graph, [graph.inputs[number] for number in owned])
        attach_leads(fusion, self.target)
        self.remarks += fusion.remarks
        regions = dict(zip(graph.inputs, inputs, strict=True))

        region = functools.partial(self._region, fusion, regions)
        steps: list[Step] = []
        for _, level in itertools.groupby(fusion.groups, key=lambda group: group.level):
            for siblings in gather_siblings(level):
                group = siblings[0]
                for node in (member.node for sibling in siblings for member in sibling.members):
                    regions.update(
                        zip(node.outputs, (region(node.inputs[n]) for n in overwritten(node)), strict=False)
                    )
                anchor = group.anchor
                if anchor and anchor.primitive in (repeat, repeat_while, cond_p):
                    inner, results = self._control(anchor, list(map(region, anchor.inputs)), gate)
                    regions.update(zip(anchor.outputs, results, strict=True))
                    steps += inner
                elif group.size:
                    launch = self._launch(fusion, siblings)
                    bindings = tuple(
                        Binding(region(value), reads, writes) for value, reads, writes in launch.uses
                    )
                    steps.append(_dispatch(launch, bindings, fusion, siblings, gate))
            steps.append(Barrier())
        return steps, list(map(region, graph.outputs))

    def _region(self, fusion: Fusion, regions: dict[Value, Region], value: Value) -> Region:
        """Where a value lives. `regions` holds those that have a place so far."""
        value = fusion.roots.unreshaped(value)
        if value in fusion.aliases:
            return self._region(fusion, regions, fusion.aliases[value])
        if value not in regions:
            node = fusion.roots.producers[value]
            if node.primitive is constant and value.type.ndim:
                fresh = Region(Space.CONSTANT, len(self.constants), 0, value.type.nbytes)
                regions[value] = self.constants.setdefault(node.params["value"], fresh)
            else:
                regions[value] = self.allocate(value.type)
        return regions[value]

    def _launch(self, fusion: Fusion, groups: Sequence[Group]) -> Launch:
        key, values = signature(fusion, groups)
        if key not in self._launches:
            self._launches[key] = _generate(Shader(fusion, groups, self.target)), values
        launch, originals = self._launches[key]
        counterpart = dict(zip(originals, values, strict=True))
        return launch._replace(uses=tuple(use._replace(value=counterpart[use.value]) for use in launch.uses))

    def copy(self, source: Region, type: ArrayType, gate: Gate | None) -> tuple[list[Step], Region]:
        """Steps that copy `source` to a new allocation, with no barrier after them, and that allocation."""
        old, new = Value(type, "old"), Value(type, "new")
        steps, (result,) = self.run(
            Graph((old,), (Node(copy, (old,), (new,), {}),), (new,)), [source], (), gate
        )
        return steps[:-1], result

    def _run_apart(
        self, graph: Graph, inputs: Sequence[Region], carried: int, gate: Gate | None
    ) -> tuple[list[Step], list[Region]]:
        """Like `run`, but each output is a new allocation, or else the carried input that it replaces."""
        first_new, first_carried = len(self.scratch), len(inputs) - carried
        steps, outputs = self.run(graph, inputs, range(first_carried, len(inputs)), gate)
        for number, output in enumerate(outputs):
            is_new = (
                output.space is Space.SCRATCH and output.index >= first_new and output not in outputs[:number]
            )
            if not is_new and not (carried and output == inputs[first_carried + number]):
                extra, outputs[number] = self.copy(output, graph.output_types[number], gate)
                steps += extra
        return [*steps, Barrier()], outputs

    def _control(
        self, node: Node, operands: list[Region], gate: Gate | None
    ) -> tuple[list[Step], list[Region]]:
        if node.primitive is cond_p:
            return self._branch(node, operands, gate)
        loop = self._repeat if node.primitive is repeat else self._repeat_while
        return loop(operands, operands[len(operands) - len(node.outputs) :], gate, **node.params)

    def _repeat(
        self, operands: list[Region], carry: list[Region], gate: Gate | None, body: Graph, count: int
    ) -> tuple[list[Step], list[Region]]:
        loops = small_loops(body, len(carry), self.target) if count >= MIN_STEPS else ()
        chunks = ceil_div(count, MAX_STEPS)
        for loop in loops:
            if launch := loop_kernel(loop, count // chunks, self.target):
                run = functools.partial(self._run_in_one_kernel, loop, body, operands, gate)
                steps, carry = self._alternate(functools.partial(run, launch, carry), carry, chunks)
                if count % chunks:
                    rest, carry = run(loop_kernel(loop, count % chunks, self.target), carry)
                    steps += rest
                return steps, carry
        return self._alternate(lambda: self._run_apart(body, operands, len(carry), gate), carry, count)

    def _run_in_one_kernel(
        self,
        loop: SmallLoop,
        body: Graph,
        operands: list[Region],
        gate: Gate | None,
        launch: Launch | None,
        carry: list[Region],
    ) -> tuple[list[Step], list[Region]]:
        assert launch is not None
        regions, results = dict(zip(body.inputs, operands, strict=True)), list(carry)
        regions.update(zip(map(loop.fusion.roots.unreshaped, body.outputs), carry, strict=True))
        for each in loop.held:
            regions[each.first] = carry[each.number]
            regions[each.last] = results[each.number] = self.allocate(each.last.type)
        bindings = tuple(
            Binding(regions.get(value) or self._region(loop.fusion, regions, value), reads, writes)
            for value, reads, writes in launch.uses
        )
        return [_dispatch(launch, bindings, loop.fusion, loop.fusion.groups, gate), Barrier()], results

    def _alternate(
        self, run_once: Callable[[], tuple[list[Step], list[Region]]], carry: list[Region], count: int
    ) -> tuple[list[Step], list[Region]]:
        """The carry moves between two sets of allocations and back, so it is never copied."""
        first_new = len(self.scratch)
        there, results = run_once()
        # The way back gets temporaries of its own, so that their lifetimes stay short.
        swapped = {old[:2]: self._new_scratch(old.size) for old in self.scratch[first_new:]}
        for old, new in zip(carry, results, strict=True):
            swapped[old[:2]], swapped[new[:2]] = new, old
        steps: list[Step] = [Repeat(count // 2, (*there, *relocate(there, swapped)))] if count > 1 else []
        return (steps + there, results) if count % 2 else (steps, carry)

    def _repeat_while(
        self, operands: list[Region], carry: list[Region], outer: Gate | None, body: Graph
    ) -> tuple[list[Step], list[Region]]:
        """The number of runs is not known, so each one copies the carry back."""
        gate = self._new_gate()
        steps, results = self._run_apart(body, operands, len(carry), gate)
        for old, new, type in zip(carry, results, body.output_types, strict=True):
            if new != old:
                back, destination = self.copy(new, type, gate)
                steps += relocate(back, {destination[:2]: old})
        switch = self._switch(gate, carry[0], 1, outer)
        return [switch, Barrier(), While(gate.flag, (*steps, Barrier(), switch, Barrier()))], carry

    def _branch(
        self, node: Node, operands: list[Region], outer: Gate | None
    ) -> tuple[list[Step], list[Region]]:
        results = [self.allocate(value.type) for value in node.outputs]
        switches: list[Step] = []
        bodies: list[Step] = []
        for number, branch in enumerate(node.params["branches"]):
            gate = self._new_gate()
            steps, outputs = self._run_apart(branch, operands[1:], 0, gate)
            bodies += relocate(
                steps, {output[:2]: result for output, result in zip(outputs, results, strict=True)}
            )
            switches.append(self._switch(gate, operands[0], number, outer))
        return [*switches, Barrier(), *bodies], results

    def _new_gate(self) -> Gate:
        self.gates.append(Gate(len(self.gates)))
        return self.gates[-1]

    def _switch(self, gate: Gate, selector: Region, wanted: int, outer: Gate | None) -> Dispatch:
        """Opens the gate if the int32 `selector` is `wanted` and the outer gate is open. It always runs."""
        words = [1, *itertools.chain(*gate.grids)]
        bindings = [Binding(gate.flag._replace(size=gate.size), False, True), Binding(selector, True, False)]
        bindings += [Binding(outer.flag, True, False)] if outer else []
        slots: dict[str, Any] = {
            "wanted": wanted,
            "is_nested": int(bool(outer)),
            "words": ", ".join(f"{n}u" for n in words),
        }
        return Dispatch(
            Kernel("gate", assemble("gate", self.target, len(bindings), **slots)), (1, 1, 1), tuple(bindings)
        )


def _generate(shader: Shader) -> Launch:
    anchor = shader.group.anchor
    if anchor is None:
        return rows.rows_kernel(shader) if shader.group.columns else maps.map_kernel(shader)
    if isinstance(anchor.primitive, Cumulative):
        return maps.cumulative_kernel(shader, anchor)
    if anchor.primitive not in _ANCHOR_KERNELS:
        raise UnsupportedError(
            f"{anchor.primitive} has no kernel for Vulkan.", "give the primitive an `expand` rule."
        )
    return _ANCHOR_KERNELS[anchor.primitive](shader, anchor)


def _dispatch(
    launch: Launch, bindings: tuple[Binding, ...], fusion: Fusion, groups: Sequence[Group], gate: Gate | None
) -> Dispatch:
    lines = tuple(
        dict.fromkeys(
            member.node.source for group in groups for member in group.members if member.node.source
        )
    )
    moved = sum(binding.region.size for binding in bindings)
    return Dispatch(
        launch.kernel,
        launch.groups,
        bindings,
        gate.counts(launch.groups) if gate else None,
        launch.flops,
        moved,
        lines,
        launch.choice,
        operations=tuple(itertools.chain(*map(fusion.operations, groups))),
    )
