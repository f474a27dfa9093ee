"""The passes from a graph to a program, in order."""

import contextlib
import functools
import gc
from collections.abc import Iterator

import numpy as np

from vktrace.compiler.fusion.roots import Roots
from vktrace.compiler.passes import loops
from vktrace.compiler.passes.algorithms import with_algorithms
from vktrace.compiler.passes.complex import complex_as_pairs
from vktrace.compiler.passes.keys import keys_as_words
from vktrace.compiler.passes.layout import choose_layout
from vktrace.compiler.passes.legalize import legalize
from vktrace.compiler.passes.motion import Allowance, hoist_invariants, lighten_scans, without_invariants
from vktrace.compiler.passes.residuals import recompute_scores
from vktrace.compiler.passes.selects import as_selects
from vktrace.compiler.passes.simplify import simplify
from vktrace.compiler.passes.sinking import sink_formulas
from vktrace.compiler.passes.unrolled_scans import recognise_recurrences
from vktrace.compiler.passes.upsampling import as_repeats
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
from vktrace.compiler.whole_loops import loops_as_kernels
from vktrace.core.environment import is_set
from vktrace.core.graph import Graph
from vktrace.core.options import exact_dtypes
from vktrace.transforms.attention_pattern import recognise_attention


def _simplify_body(body: Graph, remarks: list[str]) -> Graph:
    plain = simplify(body)
    recognised = recognise_attention(plain, remarks)
    return plain if recognised is plain else simplify(recognised)


def _simplify_deeply(graph: Graph, remarks: list[str], allowance: Allowance) -> Graph:
    # The first pass inlines calls, which may uncover loops.
    graph = recognise_recurrences(recognise_attention(as_repeats(simplify(graph)), remarks))
    if any(node.primitive in loops.PRIMITIVES for node in graph.nodes):
        graph = recompute_scores(sink_formulas(graph))
        graph = lighten_scans(graph, lambda body: _simplify_body(body, remarks), allowance)
        graph = simplify(graph, loops.plain_loop)
        graph = loops.prune(graph, lambda body: _simplify_deeply(body, remarks, allowance))
        graph = hoist_invariants(as_selects(graph, allowance.model), allowance)
    return graph


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """The passes make many objects and few cycles. Looking for those would take a fifth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def compile_graph(graph: Graph, target: Target, donated: frozenset[int] = frozenset()) -> Program:
    """`donated` numbers the inputs whose memory the program may overwrite."""
    with _without_collections(), exact_dtypes():
        program = _compile(graph, target, donated, allowance := Allowance(target.memory_bytes, target))
        if allowance.is_overdrawn_by(program):
            return _compile(graph, target, donated, Allowance(0, target))
        return program


def _compile(graph: Graph, target: Target, donated: frozenset[int], allowance: Allowance) -> Program:
    remarks: list[str] = []
    graph = complex_as_pairs(with_algorithms(keys_as_words(graph), target))
    graph = _simplify_deeply(graph, remarks, allowance)
    graph = loops_as_kernels(choose_layout(graph, target), target, remarks)
    hoist = functools.partial(without_invariants, allowance=allowance, find_stored=lambda x: Roots(x, target))
    graph = legalize(graph, target, hoist)

    scheduler = Scheduler(target)
    for type in graph.input_types:
        check_size(type, target)
    arguments = [
        Region(Space.ARGUMENT, number, 0, type.nbytes) for number, type in enumerate(graph.input_types)
    ]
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
