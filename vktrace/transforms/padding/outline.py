"""Parts a graph into its numbers, and its outline, which traces at different lengths share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from vktrace.core.graph import Graph, Value, remove_dead_nodes
from vktrace.core.primitive import Literal, Primitive
from vktrace.core.source import SourceLine
from vktrace.ops.elementwise import Elementwise
from vktrace.transforms.calls import checkpoint_p, custom_jvp_p, custom_vjp_p

# A size, an offset or a constant.
Number = int | Literal

_CALLS = (custom_jvp_p, custom_vjp_p, checkpoint_p)
# The attributes that hold sizes and offsets. Any other that differs makes another outline.
_MEASURES = frozenset({"shape", "length", "count", "starts", "stops", "padding"})


class Slot(NamedTuple):
    """Stands for one of the numbers."""

    place: int
    # For a constant: its dtype, and whether that is weak.
    kind: tuple[np.dtype, bool] | None = None


# Sizes of 0 and 1 are written out, because they decide what is empty and what is stretched.
Sizes = tuple[int | Slot, ...]


@dataclass(frozen=True)
class Float:
    """An attribute that compares by its text, so that NaN equals itself and -0.0 differs from 0.0."""

    text: str
    value: Any = field(compare=False)


class Step(NamedTuple):
    """A node. Values are numbered in the order of their making, the inputs first."""

    primitive: Primitive
    inputs: tuple[int, ...]
    params: tuple[tuple[str, Any], ...]
    # Of each result. Elementwise operations have none, since their operands tell.
    shapes: tuple[Sizes, ...]
    first_result: int


@dataclass(frozen=True)
class Outline:
    """A graph with its calls inlined and its numbers left open. With them, it says all the graph does."""

    inputs: tuple[tuple[Sizes, np.dtype, bool], ...]
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    # Its own slots, and those of the outlines inside it.
    places: range
    graph: Graph = field(compare=False)
    sources: tuple[SourceLine | None, ...] = field(compare=False)


def outline_of(graph: Graph, numbers: list[Number]) -> Outline:
    """It appends what the slots stand for to `numbers`."""
    start, count = len(numbers), len(graph.inputs)
    steps: list[Step] = []
    sources: list[SourceLine | None] = []

    def slot(number: Number) -> Slot:
        numbers.append(number)
        return Slot(len(numbers) - 1)

    def sizes(value: Value) -> Sizes:
        return tuple([slot(size) if size > 1 else size for size in value.type.shape])

    def opened(param: Any, is_measure: bool) -> Any:
        if type(param) is tuple:
            return tuple([opened(item, is_measure) for item in param])
        if isinstance(param, Graph):
            return outline_of(param, numbers)
        if isinstance(param, Literal):
            return slot(param)._replace(kind=(param.type.dtype, param.type.weak_type))
        if is_measure and isinstance(param, int | np.integer):
            return slot(int(param))
        return Float(repr(param), param) if isinstance(param, float | complex | np.inexact) else param

    def walk(inner: Graph, arguments: Sequence[int]) -> list[int]:
        nonlocal count
        known = dict(zip(inner.inputs, arguments, strict=True))
        for node in remove_dead_nodes(inner).nodes:
            operands = tuple([known[value] for value in node.inputs])
            if node.primitive in _CALLS:
                known.update(zip(node.outputs, walk(node.params["body"], operands), strict=True))
                continue
            params = tuple([(name, opened(x, name in _MEASURES)) for name, x in node.params.items()])
            shapes = () if isinstance(node.primitive, Elementwise) else tuple(map(sizes, node.outputs))
            steps.append(Step(node.primitive, operands, params, shapes, count))
            sources.append(node.source)
            for value in node.outputs:
                known[value], count = count, count + 1
        return [known[value] for value in inner.outputs]

    inputs = tuple((sizes(x), x.type.dtype, x.type.weak_type) for x in graph.inputs)
    outputs = tuple(walk(graph, range(count)))
    return Outline(inputs, tuple(steps), outputs, range(start, len(numbers)), graph, tuple(sources))
