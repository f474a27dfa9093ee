"""Runs a graph that has effects: the device returns what it has to report, and the host acts on it."""

from collections.abc import Sequence

import numpy as np

from vktrace.compiler.pipeline import compile_graph
from vktrace.compiler.program import Program
from vktrace.core.graph import Graph
from vktrace.runtime.device import Buffer, Device, Executable
from vktrace.transforms.effects import has_reports, with_reports_as_outputs


def compile_with_effects(device: Device, graph: Graph, donated: frozenset[int]) -> Executable:
    return _Reporting(device, graph) if has_reports(graph) else device.compile(graph, donated)


def lower_with_effects(device: Device, graph: Graph, donated: frozenset[int]) -> Program:
    """The program that `compile_with_effects` starts from."""
    if has_reports(graph):
        return compile_graph(with_reports_as_outputs(graph)[0], device.target)
    return compile_graph(graph, device.target, donated)


class _Reporting(Executable):
    """It overwrites no argument, because a report may raise, and then the caller still needs them."""

    def __init__(self, device: Device, graph: Graph) -> None:
        routed, self._replay = with_reports_as_outputs(graph)
        self._inner, self._count = device.compile(routed), len(graph.outputs)
        self._types = routed.output_types[self._count :]

    def __call__(self, arguments: Sequence[Buffer | np.ndarray]) -> list[Buffer]:
        buffers = self._inner(arguments)
        reported = zip(buffers[self._count :], self._types, strict=True)
        self._replay([buffer.read(type.shape, type.dtype) for buffer, type in reported])
        return buffers[: self._count]
