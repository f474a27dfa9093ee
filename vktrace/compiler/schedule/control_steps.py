"""The steps of loops and branches, around those of their bodies, and of calls to Python."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from vktrace.compiler.codegen.library import template_text
from vktrace.compiler.codegen.shader import assemble
from vktrace.compiler.primitives import copy, repeat, repeat_while
from vktrace.compiler.program import (
    Barrier,
    Binding,
    Dispatch,
    HostCall,
    Kernel,
    Region,
    Repeat,
    Space,
    Step,
    While,
    walk,
)
from vktrace.compiler.remarks import Refusal
from vktrace.compiler.schedule.allocations import Allocations, Gate, relocate
from vktrace.core.graph import Graph, Node, Value
from vktrace.core.primitive import Literal
from vktrace.core.types import ArrayType
from vktrace.transforms.branches import cond_p
from vktrace.transforms.host_calls import HOST_CALLS

PRIMITIVES = (repeat, repeat_while, cond_p, *HOST_CALLS)
# From a graph, its inputs, the numbers of those that it may overwrite, and a gate, to steps and outputs.
Run = Callable[[Graph, Sequence[Region], Collection[int], Gate | None], tuple[list[Step], list[Region]]]
Allocation = tuple[Space, int]


class ControlSteps:
    def __init__(self, allocations: Allocations, run: Run, remarks: list[Refusal]) -> None:
        self._allocations, self._run, self._remarks = allocations, run, remarks

    def copy(self, source: Region, type: ArrayType, gate: Gate | None) -> tuple[list[Step], Region]:
        """Steps that copy `source` to a new allocation, with no barrier after them, and that allocation."""
        steps, (result,) = self._copy_all([source], [type], gate)
        return steps, result

    def _copy_all(
        self, sources: Sequence[Region], types: Sequence[ArrayType], gate: Gate | None
    ) -> tuple[list[Step], list[Region]]:
        """Small arrays share a kernel."""
        olds, news = (tuple(Value(type, name) for type in types) for name in ("old", "new"))
        nodes = tuple(Node(copy, (old,), (new,), {}) for old, new in zip(olds, news, strict=True))
        steps, results = self._run(Graph(olds, nodes, news), sources, (), gate)
        return steps[:-1], results

    def _run_apart(
        self, graph: Graph, inputs: Sequence[Region], carried: int, gate: Gate | None
    ) -> tuple[list[Step], list[Region]]:
        """A graph's steps. Each output is a new allocation, or else the carried input that it replaces."""
        first_new, first_carried = len(self._allocations.scratch), len(inputs) - carried
        steps, outputs = self._run(graph, inputs, range(first_carried, len(inputs)), gate)
        for number, output in enumerate(outputs):
            is_new = (
                output.space is Space.SCRATCH and output.index >= first_new and output not in outputs[:number]
            )
            if not is_new and not (carried and output == inputs[first_carried + number]):
                extra, outputs[number] = self.copy(output, graph.output_types[number], gate)
                steps += extra
        return [*steps, Barrier()], outputs

    def steps(self, node: Node, operands: list[Region], gate: Gate | None) -> tuple[list[Step], list[Region]]:
        if node.primitive is cond_p:
            return self._branch(node, operands, gate)
        if node.primitive in HOST_CALLS:
            return self._call(node, operands, gate)
        carry = operands[len(operands) - len(node.outputs) :]
        if node.primitive is repeat_while:
            return self._repeat_while(operands, carry, gate, **node.params)
        return self._repeat(operands, carry, gate, **node.params)

    def _repeat(
        self, operands: list[Region], carry: list[Region], gate: Gate | None, body: Graph, count: int
    ) -> tuple[list[Step], list[Region]]:
        first_new = len(self._allocations.scratch)
        steps, results = self._run_apart(body, operands, len(carry), gate)
        # Alternating writes the body out up to three times, which must not compound from level to level.
        if count > 1 and any(isinstance(step, Repeat | While) for step in steps):
            return [Repeat(count, self._back_to(carry, steps, results, body.output_types, gate))], carry
        return self._alternate(steps, results, carry, first_new, count)

    def _alternate(
        self, there: list[Step], results: list[Region], carry: list[Region], first_new: int, count: int
    ) -> tuple[list[Step], list[Region]]:
        """The carry moves between two sets of allocations and back, so it is never copied."""
        # The way back gets temporaries of its own, so that their lifetimes stay short.
        swapped = {
            old[:2]: self._allocations.new_scratch(old.size) for old in self._allocations.scratch[first_new:]
        }
        for old, new in zip(carry, results, strict=True):
            swapped[old[:2]], swapped[new[:2]] = new, old
        steps: list[Step] = [Repeat(count // 2, (*there, *relocate(there, swapped)))] if count > 1 else []
        return (steps + there, results) if count % 2 else (steps, carry)

    def _back_to(
        self,
        carry: list[Region],
        steps: list[Step],
        results: list[Region],
        types: Sequence[ArrayType],
        gate: Gate | None,
    ) -> tuple[Step, ...]:
        """A body's steps, changed so that they leave their results where the carry was.

        A result is made in place if the old value is finished with by then, and is otherwise copied.
        """
        first, last = _levels_of_use(steps)
        in_place, copied = {}, []
        for number, (old, new) in enumerate(zip(carry, results, strict=True)):
            if last.get(old[:2], -1) < first.get(new[:2], 0):
                in_place[new[:2]] = old
            elif new != old:
                copied.append(number)
        back, copies = self._copy_all([results[n] for n in copied], [types[n] for n in copied], gate)
        in_place |= {region[:2]: carry[number] for number, region in zip(copied, copies, strict=True)}
        return (*relocate(steps + back, in_place), Barrier())

    def _repeat_while(
        self, operands: list[Region], carry: list[Region], outer: Gate | None, body: Graph
    ) -> tuple[list[Step], list[Region]]:
        """The number of runs is not known, so each one must end where it began."""
        gate = self._allocations.new_gate()
        run = self._back_to(
            carry, *self._run_apart(body, operands, len(carry), gate), body.output_types, gate
        )
        switch = self._switch(gate, carry[0], 1, outer)
        return [switch, Barrier(), While(gate.flag, (*run, switch, Barrier()))], carry

    def _branch(
        self, node: Node, operands: list[Region], outer: Gate | None
    ) -> tuple[list[Step], list[Region]]:
        results = [self._allocations.allocate(value.type) for value in node.outputs]
        switches: list[Step] = []
        bodies: list[Step] = []
        for number, branch in enumerate(node.params["branches"]):
            gate = self._allocations.new_gate()
            steps, outputs = self._run_apart(branch, operands[1:], 0, gate)
            bodies += relocate(
                steps, {output[:2]: result for output, result in zip(outputs, results, strict=True)}
            )
            switches.append(self._switch(gate, operands[0], number, outer))
        return [*switches, Barrier(), *bodies], results

    def _call(self, node: Node, operands: list[Region], gate: Gate | None) -> tuple[list[Step], list[Region]]:
        results, types = [self._allocations.allocate(x.type) for x in node.outputs], node.params["results"]
        reads = [Binding(region, True, False) for region in operands]
        writes = [Binding(region, False, True) for region in results[: len(types)]]
        operand_types, flag = tuple(x.type for x in node.inputs), gate.flag if gate else None
        return [HostCall(node.params["function"], operand_types, types, (*reads, *writes), flag)], results

    def opening(self, gate: Gate) -> Dispatch:
        """Opens the gate, whatever else happens."""
        one = np.ones(1, np.int32)
        return self._switch(
            gate, self._allocations.constant(Literal(one, ArrayType((1,), one.dtype))), 1, None
        )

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
            Kernel("gate", assemble(template_text("gate"), self._allocations.target, len(bindings), **slots)),
            (1, 1, 1),
            tuple(bindings),
        )


def _levels_of_use(steps: Sequence[Step]) -> tuple[dict[Allocation, int], dict[Allocation, int]]:
    """How many barriers precede the first use of each allocation, and the last. A loop counts as one step."""
    first: dict[Allocation, int] = {}
    last: dict[Allocation, int] = {}
    level = 0
    for step in steps:
        level += isinstance(step, Barrier)
        for inner in walk([step]):
            for region, _, _ in inner.bindings if isinstance(inner, Dispatch | HostCall) else ():
                first.setdefault(region[:2], level)
                last[region[:2]] = level
    return first, last
