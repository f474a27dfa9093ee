"""From a legal graph to its `Program`: the steps, then a place for each array, and last the barriers."""

from collections.abc import Sequence

import numpy as np

from vktrace.compiler.program import Program, Region, Space
from vktrace.compiler.schedule import memory
from vktrace.compiler.schedule.allocations import check_size, relocate
from vktrace.compiler.schedule.barriers import place_barriers
from vktrace.compiler.schedule.gates import with_gates_tested
from vktrace.compiler.schedule.hazards import check_hazards
from vktrace.compiler.schedule.steps import Scheduler
from vktrace.compiler.schedule.stopping import gate_what_follows_calls
from vktrace.compiler.sizes import round_up
from vktrace.compiler.target import Target
from vktrace.core.environment import is_set
from vktrace.core.graph import Graph


def assemble(graph: Graph, target: Target, donated: frozenset[int], remarks: Sequence[str]) -> Program:
    """`remarks` are those of the passes before."""
    scheduler = Scheduler(target)
    for type in graph.input_types:
        check_size(type, target)
    arguments = [
        Region(Space.ARGUMENT, number, 0, type.nbytes) for number, type in enumerate(graph.input_types)
    ]
    # This fuses and writes GLSL, for the graph and again for each body of a loop or a branch.
    steps, outputs = scheduler.run(graph, arguments, donated, gate=None, is_outermost=True)
    for number, output in enumerate(outputs):
        if output.space is Space.CONSTANT:
            extra, outputs[number] = scheduler.control.copy(output, graph.output_types[number], gate=None)
            steps += extra
    steps = gate_what_follows_calls(steps, scheduler.allocations, scheduler.control)
    steps = list(with_gates_tested(steps, target))

    # The allocations that hold outputs become the caller's, and the rest share the scratch segments.
    fresh = dict.fromkeys(output for output in outputs if output.space is Space.SCRATCH)
    results = {old[:2]: Region(Space.RESULT, number, 0, old.size) for number, old in enumerate(fresh)}
    steps = relocate(steps, results)
    homes, segments = memory.plan(steps, scheduler.allocations.scratch)
    control_bytes = 0
    for gate in scheduler.allocations.gates:
        homes[gate.flag[:2]] = Region(Space.CONTROL, 0, control_bytes, gate.size)
        control_bytes += round_up(gate.size, 16)

    program = Program(
        steps=place_barriers(relocate(steps, homes)),
        argument_sizes=tuple(region.size for region in arguments),
        result_sizes=tuple(region.size for region in results.values()),
        outputs=tuple(results.get(output[:2], output) for output in outputs),
        donated=donated,
        constants=tuple(
            c.data if isinstance(c.data, np.ndarray) else c.data.storage
            for c in scheduler.allocations.constants
        ),
        scratch_segments=tuple(segments),
        control_bytes=control_bytes,
        remarks=tuple(dict.fromkeys(map(str, (*remarks, *scheduler.remarks)))),
    )
    if is_set("VKTRACE_CHECK_HAZARDS"):
        check_hazards(program)
    return program
