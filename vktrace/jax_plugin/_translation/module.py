"""Translates a whole module: its function `main` becomes the graph."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import chlo, sdy, stablehlo

from vktrace.core import tracer
from vktrace.core.graph import Graph, remove_dead_nodes
from vktrace.core.options import exact_dtypes
from vktrace.core.source import attributed_to
from vktrace.core.tensor import Tensor
from vktrace.core.tracing import trace
from vktrace.jax_plugin._translation.locations import compiling_line
from vktrace.jax_plugin._translation.operation import Region
from vktrace.jax_plugin._translation.parsing import Parser
from vktrace.jax_plugin._translation.placements import Placement, placement_of

_DONATION_MARKS = ("tf.aliasing_output", "jax.buffer_donor")
# A context never frees what it has read, so it is dropped after this much.
MAX_BYTES_IN_A_CONTEXT = 1 << 20


class Signature(NamedTuple):
    """All that a caller must know of a module."""

    name: str
    # The numbers of the inputs that the caller gives up.
    donated: frozenset[int]
    inputs: tuple[Placement, ...]
    outputs: tuple[Placement, ...]


class Translation(NamedTuple):
    """A graph whose inputs and outputs are those of `main`, as they are stored. A token is `bool[0]`."""

    graph: Graph
    signature: Signature


class _Reader:
    """Keeps one MLIR context for many modules. Making it takes longer than translating an eager operation."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._context: ir.Context | None = None
        self._bytes_read = 0

    @contextlib.contextmanager
    def reading(self, code: bytes) -> Iterator[ir.Module]:
        with self._lock:
            if (context := self._context) is None:
                context, self._bytes_read = ir.Context(), 0
                context.enable_multithreading(False)
                for dialect in (stablehlo, chlo, sdy):
                    dialect.register_dialect(context)
            self._bytes_read += len(code)
            self._context = context if self._bytes_read < MAX_BYTES_IN_A_CONTEXT else None
            with context, ir.Location.unknown():
                yield stablehlo.deserialize_portable_artifact(context, code)


_reader = _Reader()


def translate(code: bytes) -> Translation:
    """Translate a portable StableHLO artifact. What vktrace lacks raises `UnsupportedError`."""
    with _reader.reading(code) as module:
        return translate_module(module)


def translate_module(module: ir.Module) -> Translation:
    parser = Parser(module)
    # Operations that have no line of their own get the one that is compiling them.
    with attributed_to(compiling_line()), tracer.suspended(), exact_dtypes():
        main = Region(parser.function("main"))
        attributes = parser.definitions["main"].attributes
        type = ir.FunctionType(ir.TypeAttr(attributes["function_type"]).value)
        marks = _marks(attributes, "arg_attrs", len(type.inputs))
        inputs = _placements(parser, type.inputs, marks)
        outputs = _placements(parser, type.results, _marks(attributes, "res_attrs", len(type.results)))

        def on_stored(*stored: Tensor) -> list[Tensor]:
            results = main(*map(Placement.from_stored, inputs, stored))
            return list(map(Placement.to_stored, outputs, results))

        graph = remove_dead_nodes(trace(on_stored, [each.stored_type for each in inputs]).graph)
    parser.forget()
    donated = frozenset(n for n, own in enumerate(marks) if any(mark in own for mark in _DONATION_MARKS))
    return Translation(graph, Signature(parser.name, donated, inputs, outputs))


def _marks(attributes: Any, name: str, count: int) -> list[Any]:
    """The attributes of each argument of a function, or of each result."""
    return list(map(ir.DictAttr, ir.ArrayAttr(attributes[name]))) if name in attributes else [{}] * count


def _placements(parser: Parser, types: Sequence[ir.Type], marks: Sequence[Any]) -> tuple[Placement, ...]:
    return tuple(
        placement_of(array, stablehlo.TokenType.isinstance(type), own)
        for type, own in zip(types, marks, strict=True)
        for array in parser.array_types(type)
    )
