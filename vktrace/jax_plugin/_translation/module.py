"""Translates a whole module: its function `main` becomes the graph."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import chlo, sdy, stablehlo

from vktrace.core import tracer
from vktrace.core.graph import Graph
from vktrace.core.options import exact_dtypes
from vktrace.core.source import attributed_to
from vktrace.jax_plugin._translation.locations import compiling_line
from vktrace.jax_plugin._translation.operation import Region
from vktrace.jax_plugin._translation.parsing import Parser

_DONATION_MARKS = ("tf.aliasing_output", "jax.buffer_donor")
# A context never frees what it has read, so it is dropped after this much.
MAX_BYTES_IN_A_CONTEXT = 1 << 20


@dataclass(frozen=True)
class Translation:
    """A graph whose inputs and outputs are those of `main`, one for one. A token is `bool[0]`."""

    name: str
    graph: Graph
    # The numbers of the inputs that the caller gives up, and of the outputs that are tokens.
    donated: frozenset[int]
    token_outputs: frozenset[int]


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
        graph = Region(parser.function("main")).traced().graph
    main = parser.definitions["main"].attributes
    marks = [ir.DictAttr(each) for each in ir.ArrayAttr(main["arg_attrs"])] if "arg_attrs" in main else []
    results = ir.FunctionType(ir.TypeAttr(main["function_type"]).value).results
    return Translation(
        name=parser.name,
        graph=graph,
        donated=frozenset(n for n, own in enumerate(marks) if any(mark in own for mark in _DONATION_MARKS)),
        token_outputs=frozenset(n for n, type in enumerate(results) if str(type) == "!stablehlo.token"),
    )
