"""Tools for the primitives that hold graphs: loops, branches and calls."""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from vktrace.core.errors import ShapeError
from vktrace.core.graph import Graph, Node, Value, remove_dead_nodes
from vktrace.core.primitive import constant
from vktrace.core.tensor import Tensor
from vktrace.core.tracer import Traced, Tracer
from vktrace.core.tracing import trace
from vktrace.core.types import ArrayType
from vktrace.ops.checks import listed
from vktrace.ops.views import or_zeros
from vktrace.transforms.forward import Tangent

T = TypeVar("T")
Flags = Sequence[bool]

_interned: weakref.WeakValueDictionary[Any, Graph] = weakref.WeakValueDictionary()
_interning = threading.Lock()


def split(items: Sequence[T], *counts: int) -> list[list[T]]:
    """Groups of these lengths, and then the rest."""
    edges = [*itertools.accumulate(counts, initial=0), len(items)]
    return [list(items[start:stop]) for start, stop in itertools.pairwise(edges)]


def chosen(items: Iterable[T], flags: Flags) -> list[T]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def spread(items: Iterable[T], flags: Flags) -> list[T | None]:
    """Undo `chosen`, with None in the gaps."""
    remaining = iter(items)
    return [next(remaining) if flag else None for flag in flags]


def present(items: Iterable[Any]) -> list[bool]:
    return [item is not None for item in items]


def without_gaps(items: Iterable[T | None]) -> list[T]:
    return [item for item in items if item is not None]


def either(*flags: Flags) -> list[bool]:
    return [any(column) for column in zip(*flags, strict=True)]


def filled(tangents: Sequence[Tangent], like: Sequence[Any], flags: Flags) -> list[Tensor]:
    """The flagged tangents, with zeros in the place of each None."""
    return or_zeros(chosen(tangents, flags), chosen(like, flags))


def types_of(tensors: Iterable[Tensor]) -> list[ArrayType]:
    return [x.type for x in tensors]


def fixed_point(flags: Flags, step: Callable[[list[bool]], Flags]) -> list[bool]:
    """Raise a carry's flags until one more `step` of the loop raises no other."""
    flags = list(flags)
    while (raised := either(flags, step(flags))) != flags:
        flags = raised
    return flags


def interned(graph: Graph) -> Graph:
    """One object for all equal graphs, so that a loop run eagerly again finds its compiled program."""
    graph = remove_dead_nodes(graph)
    values = itertools.chain(graph.inputs, *(node.outputs for node in graph.nodes))
    number = {value: position for position, value in enumerate(values)}
    nodes = tuple(
        (
            node.primitive,
            node.source,
            tuple(map(number.get, node.inputs)),
            # Python holds 0.0 and -0.0 equal, but their text differs.
            tuple(
                (name, repr(x) if isinstance(x, float | complex) else x) for name, x in node.params.items()
            ),
        )
        for node in graph.nodes
    )
    # A frozenset remembers its hash, which a constant can no longer compute when the interpreter exits.
    key = frozenset([(graph.input_types, nodes, tuple(map(number.get, graph.outputs)))])
    with _interning:
        return _interned.setdefault(key, graph)


def subgraph(function: Callable[..., Sequence[Tensor]], *groups: Sequence[ArrayType]) -> Graph:
    """Trace a function that closes over no tensor. It gets one list of tensors for each group of types."""
    counts = [len(group) for group in groups[:-1]]
    graph, captured = trace(lambda *flat: function(*split(flat, *counts)), [*itertools.chain(*groups)])
    assert not captured
    return interned(graph)


def over_shared_constants(
    traces: Sequence[Traced], extra: Sequence[Tracer] = ()
) -> tuple[list[Graph], list[Tensor]]:
    """The graphs, all starting with the same inputs for everything that any of them closes over.

    Also returns the operands for those inputs: the `extra` tracers, the captured ones, and then the constant
    arrays, which leave the graphs so that a call with other weights can reuse the compiled program.
    """
    captured = {x.value: x for x in itertools.chain(extra, *(traced.captured for traced in traces))}
    arrays = [node for graph, _ in traces for node in graph.nodes if _is_constant_array(node)]
    shared = [*captured, *(node.outputs[0] for node in arrays)]
    graphs = []
    for graph, own in traces:
        inner = {x.value: value for x, value in zip(own, graph.inputs, strict=False)}
        inner |= {node.outputs[0]: node.outputs[0] for node in graph.nodes if _is_constant_array(node)}
        leading = [inner.get(value) or Value(value.type, f"unused_{n}") for n, value in enumerate(shared)]
        nodes = tuple(itertools.filterfalse(_is_constant_array, graph.nodes))
        graphs.append(interned(Graph((*leading, *graph.inputs[len(own) :]), nodes, graph.outputs)))
    return graphs, [*captured.values(), *(node.apply([])[0] for node in arrays)]


def _is_constant_array(node: Node) -> bool:
    return node.primitive is constant and node.outputs[0].type.as_words().ndim > 0


def check_types(operation: str, given: Sequence[ArrayType], needed: Sequence[ArrayType]) -> None:
    if len(given) != len(needed) or not all(map(ArrayType.matches, given, needed)):
        raise ShapeError(f"{operation} needs {listed(needed)}, but got {listed(given)}.")
