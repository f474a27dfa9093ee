"""The steps of loops and branches, around those of their bodies, and of calls to Python."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence

import numpy as np

from vktrace.compiler.primitives import cond_in_place, copy, repeat, repeat_while
from vktrace.compiler.program import (
    Barrier,
    Binding,
    Dispatch,
    HostCall,
    Region,
    Repeat,
    Space,
    Step,
    While,
    walk,
)
from vktrace.compiler.remarks import Refusal
from vktrace.compiler.schedule.allocations import Allocations, Gate, relocate
from vktrace.compiler.schedule.gates import switch
from vktrace.compiler.schedule.while_runs import alternating_runs
from vktrace.core.graph import Graph, Node, Value
from vktrace.core.primitive import Literal
from vktrace.core.types import ArrayType
from vktrace.transforms.branches import cond_p
from vktrace.transforms.host_calls import HOST_CALLS

PRIMITIVES = (repeat, repeat_while, cond_p, cond_in_place, *HOST_CALLS)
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
            if not is_new and not (number < carried and output == inputs[first_carried + number]):
                extra, outputs[number] = self.copy(output, graph.output_types[number], gate)
                steps += extra
        return [*steps, Barrier()], outputs

    def steps(self, node: Node, operands: list[Region], gate: Gate | None) -> tuple[list[Step], list[Region]]:
        if node.primitive in (cond_p, cond_in_place):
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
        back = self._way_back(there, results, carry, first_new)
        steps: list[Step] = [Repeat(count // 2, (*there, *back))] if count > 1 else []
        return (steps + there, results) if count % 2 else (steps, carry)

    def _way_back(
        self, there: list[Step], results: list[Region], carry: list[Region], first_new: int
    ) -> list[Step]:
        """It gets temporaries of its own, so that their lifetimes stay short."""
        swapped = {
            old[:2]: self._allocations.new_scratch(old.size) for old in self._allocations.scratch[first_new:]
        }
        for old, new in zip(carry, results, strict=True):
            swapped[old[:2]], swapped[new[:2]] = new, old
        return relocate(there, swapped)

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
        """The number of runs is not known, so the loop must end where it began."""
        gate, first_new = self._allocations.new_gate(), len(self._allocations.scratch)
        there, results = self._run_apart(body, operands, len(carry), gate)
        if not all(isinstance(step, Dispatch | Barrier) for step in there):
            run = self._back_to(carry, there, results, body.output_types, gate)
            opening = self._switch(gate, carry[0], 1, outer)
            return [opening, Barrier(), While(gate.flag, (*run, opening, Barrier()))], carry
        back, is_odd = self._way_back(there, results, carry, first_new), self._allocations.new_gate()
        moved = [n for n in range(1, len(carry)) if results[n] != carry[n]]
        ending, copies = self._copy_all(
            [results[n] for n in moved], [body.output_types[n] for n in moved], is_odd
        )
        ending = relocate(ending, {region[:2]: carry[n] for n, region in zip(moved, copies, strict=True)})
        flags, gates = (carry[0], results[0]), (gate, is_odd, outer)
        return [*alternating_runs(there, back, flags, gates, self._allocations, first_new), *ending], carry

    def _branch(
        self, node: Node, operands: list[Region], outer: Gate | None
    ) -> tuple[list[Step], list[Region]]:
        carried = node.params.get("carried", 0)
        carry, types = operands[len(operands) - carried :], [value.type for value in node.outputs]
        fresh = list(map(self._allocations.allocate, types[carried:]))
        switches: list[Step] = []
        bodies: list[Step] = []
        for number, branch in enumerate(node.params["branches"]):
            gate = self._allocations.new_gate()
            steps, outputs = self._run_apart(branch, operands[1:], carried, gate)
            steps = relocate(steps, {x[:2]: home for x, home in zip(outputs[carried:], fresh, strict=True)})
            if outputs[:carried] != carry:
                steps = list(self._back_to(carry, steps, outputs[:carried], types, gate))
            has_calls = any(isinstance(step, HostCall) for step in walk(steps))
            is_long = _barriers_passed(steps) >= self._allocations.target.model.least_barriers_to_skip
            bodies += (
                [While(gate.flag, tuple(steps), is_once=True), Barrier()]
                if is_long and not has_calls
                else steps
            )
            if not all(isinstance(step, Barrier) for step in steps):
                switches.append(self._switch(gate, operands[0], number, outer))
        return [*switches, Barrier(), *bodies], [*carry, *fresh]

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
        return switch(gate, selector, wanted, outer, self._allocations.target)


def _barriers_passed(steps: Sequence[Step]) -> int:
    """Roughly how many it takes to go through the steps with their gates shut."""
    inner = (step.count * _barriers_passed(step.body) for step in steps if isinstance(step, Repeat))
    return sum(inner) + sum(
        isinstance(x, Dispatch) and isinstance(y, Barrier) for x, y in itertools.pairwise(steps)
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
