"""The passes from a graph to a program, in order."""

import contextlib
import functools
import gc
from collections.abc import Iterator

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
from vktrace.compiler.program import Program
from vktrace.compiler.schedule.assembly import assemble
from vktrace.compiler.target import Target
from vktrace.compiler.whole_loops import loops_as_kernels
from vktrace.core.graph import Graph
from vktrace.core.options import exact_dtypes
from vktrace.transforms.attention_pattern import recognise_attention


def compile_graph(graph: Graph, target: Target, donated: frozenset[int] = frozenset()) -> Program:
    """`donated` numbers the inputs whose memory the program may overwrite."""
    with _without_collections(), exact_dtypes():
        program = _compile(graph, target, donated, allowance := Allowance(target.memory_bytes, target))
        if allowance.is_overdrawn_by(program):
            return _compile(graph, target, donated, Allowance(0, target))
        return program


def _compile(graph: Graph, target: Target, donated: frozenset[int], allowance: Allowance) -> Program:
    remarks: list[str] = []
    graph = keys_as_words(graph)
    graph = with_algorithms(graph, target)
    graph = complex_as_pairs(graph)
    graph = _simplify_deeply(graph, remarks, allowance)
    graph = choose_layout(graph, target)
    graph = loops_as_kernels(graph, target, remarks)
    hoist = functools.partial(without_invariants, allowance=allowance, find_stored=lambda x: Roots(x, target))
    graph = legalize(graph, target, hoist)
    return assemble(graph, target, donated, remarks)


def _simplify_deeply(graph: Graph, remarks: list[str], allowance: Allowance) -> Graph:
    # The first pass inlines calls, which may uncover loops.
    graph = simplify(graph)
    graph = as_repeats(graph)
    graph = recognise_attention(graph, remarks)
    graph = recognise_recurrences(graph)
    if any(node.primitive in loops.PRIMITIVES for node in graph.nodes):
        graph = sink_formulas(graph)
        graph = recompute_scores(graph)
        graph = lighten_scans(graph, lambda body: _simplify_body(body, remarks), allowance)
        graph = simplify(graph, loops.plain_loop)
        graph = loops.prune(graph, lambda body: _simplify_deeply(body, remarks, allowance))
        graph = as_selects(graph, allowance.model)
        graph = hoist_invariants(graph, allowance)
    return graph


def _simplify_body(body: Graph, remarks: list[str]) -> Graph:
    plain = simplify(body)
    recognised = recognise_attention(plain, remarks)
    return plain if recognised is plain else simplify(recognised)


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
