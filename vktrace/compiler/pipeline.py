"""The passes from a graph to a program, in order."""

from vktrace.compiler.program import Program
from vktrace.compiler.target import Target
from vktrace.core.graph import Graph


def compile_graph(graph: Graph, target: Target, donated: frozenset[int] = frozenset()) -> Program:
    raise NotImplementedError
