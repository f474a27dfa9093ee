"""Turns traces of one function at several lengths into one graph for a whole bucket of lengths.

Python sees only true shapes. Each new length is traced, and a padded graph serves it only if its `Terms`
admit that trace's numbers. So a length that leaks into a constant, an index or an `if` cannot go unnoticed.

It is a transformation and no pass of the compiler, since the NumPy device runs its result too. Arguments and
results lie in memory as exact arrays do, so the program itself pads and crops.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vktrace.core import dtypes
from vktrace.core.errors import DTypeError
from vktrace.core.graph import Graph, remove_dead_nodes
from vktrace.core.options import exact_dtypes
from vktrace.core.primitive import Literal, constant
from vktrace.core.source import attributed_to
from vktrace.core.tensor import Tensor
from vktrace.core.tracing import trace
from vktrace.core.types import ArrayType
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.transforms.padding import combining, control  # noqa: F401  They register their rules.
from vktrace.transforms.padding.arrays import (
    Padded,
    agreed,
    extent,
    hidden_along,
    packed,
    silent_along,
    unpacked,
)
from vktrace.transforms.padding.lengths import Length, NoRule, Room, Size, Terms, compare, varies
from vktrace.transforms.padding.moving import RULES, Site
from vktrace.transforms.padding.outline import Float, Number, Outline, Slot, Step, outline_of
from vktrace.transforms.padding.softmaxes import softmaxes_in

__all__ = ["Bucket", "NoRule", "Number", "Outline", "outline_of", "pad"]


class Bucket(NamedTuple):
    """A padded graph. It takes the arguments, then the constants that vary, and then the lengths as int32.

    An array whose shape varies goes in and out flat, with its true elements first.
    """

    graph: Graph
    terms: Terms
    # Which arguments go in flat.
    flat_inputs: tuple[int, ...]
    # Places among a trace's numbers.
    constants: tuple[int, ...]
    lengths: tuple[int, ...]


def pad(outline: Outline, traces: Sequence[Sequence[Any]]) -> Bucket:
    """The graph for the bucket of the last of `traces`, in which all varies that differs among them."""
    terms = compare(traces)
    places = sorted(set(terms.twins.values()))
    constants = tuple(place for place in places if isinstance(traces[-1][place], Literal))
    integers = tuple(place for place in places if place not in constants)
    if any(abs(traces[-1][place]) >= 2**30 for place in integers):
        raise NoRule("a length is too large to compute with in 32 bits")
    lengths = {place: Length(np.array([each[place] for each in traces]), place) for place in integers}
    padder = _Padder(outline, terms, lengths)

    declared = [(padder.resolved(sizes), dtype, weak) for sizes, dtype, weak in outline.inputs]
    flat_inputs = tuple(number for number, (shape, _, _) in enumerate(declared) if varies(shape))
    for shape, _, _ in declared:
        for size in shape:
            padder.room.reserve(size, is_argument=True)
    steps = {
        dict(step.params)["value"].place: step for step in _steps_in(outline) if step.primitive is constant
    }
    for place in constants:
        if place not in steps:
            raise NoRule("an operation holds a constant that varies")
        type = traces[-1][place].type
        declared.append((padder.resolved(steps[place].shapes[0]), type.dtype, type.weak_type))
    types = [_argument_type(padder.room, *each) for each in declared]

    def padded(*tensors: Tensor) -> list[Tensor]:
        for number, length in enumerate(lengths.values()):
            length.value = views.reshape(views.cut_axis(tensors[-1], 0, number, number + 1), ())
        inputs = [
            unpacked(x, shape) if varies(shape) else Padded.plain(x, shape)
            for x, (shape, _, _) in zip(tensors, declared, strict=False)
        ]
        padder.constants.update(zip(constants, inputs[len(outline.inputs) :], strict=True))
        results = padder.run(outline, inputs[: len(outline.inputs)])
        return [packed(x) if varies(x.shape) else x.tensor for x in results]

    with exact_dtypes():
        graph = trace(padded, [*types, ArrayType((len(integers),), dtypes.INT32)]).graph
    return Bucket(remove_dead_nodes(graph), terms, flat_inputs, constants, integers)


def _argument_type(room: Room, shape: Sequence[Size], dtype: np.dtype, weak_type: bool) -> ArrayType:
    capacities = [room.reserve(size) for size in shape]
    if not varies(shape):
        return ArrayType(capacities, dtype, weak_type)
    # The compiler takes these apart first, which could read past the end of the caller's array.
    if dtype in dtypes.COMPLEX or dtype not in dtypes.ALL:
        raise NoRule(f"an argument of {dtype} varies in length")
    return ArrayType((extent(shape),), dtype, weak_type)


def _leaves(param: Any) -> list[Any]:
    return [leaf for item in param for leaf in _leaves(item)] if type(param) is tuple else [param]


def _steps_in(outline: Outline) -> list[Step]:
    inner = [x for step in outline.steps for x in _leaves(step.params) if isinstance(x, Outline)]
    return [*outline.steps, *(step for each in inner for step in _steps_in(each))]


class _Padder:
    """Binds an outline's steps to padded arrays."""

    def __init__(self, outline: Outline, terms: Terms, lengths: dict[int, Length]) -> None:
        self._terms, self._lengths = terms, lengths
        self.constants: dict[int, Padded] = {}
        largest: dict[Length, int] = {}
        shapes = [shape for step in _steps_in(outline) for shape in step.shapes]
        for shape in map(self.resolved, [*shapes, *(sizes for sizes, _, _ in outline.inputs)]):
            count = math.prod(n if isinstance(n, int) else int(n.history[-1]) for n in shape)
            for size in shape:
                if isinstance(size, Length):
                    largest[size] = max(largest.get(size, 0), count)
        self.room = Room(terms, largest, len(outline.steps))

    def resolved(self, param: Any) -> Any:
        """`param` with a number or a `Length` in each slot."""
        if type(param) is tuple:
            return tuple(map(self.resolved, param))
        if isinstance(param, Slot):
            twin = self._terms.twins.get(param.place)
            return self._terms.fixed[param.place] if twin is None else self._lengths[twin]
        return param.value if isinstance(param, Float) else param

    def run(self, outline: Outline, arguments: Sequence[Padded]) -> list[Padded]:
        scores, weights = softmaxes_in(outline)
        values: list[Padded] = []

        def define(x: Padded) -> None:
            number, is_real = len(values), x.tensor.dtype in dtypes.FLOATS
            if is_real and number in weights:
                x = silent_along(x, weights[number])
            values.append(hidden_along(x, scores[number]) if is_real and number in scores else x)

        for x in arguments:
            define(x)
        for step, source in zip(outline.steps, outline.sources, strict=True):
            try:
                with attributed_to(source):
                    for x in self._apply(step, [values[number] for number in step.inputs]):
                        define(x)
            except NoRule as refusal:
                place = f" at {source.place}" if source else ""
                raise NoRule(f"{step.primitive}{place} {refusal}") from None
            except DTypeError:  # Random keys take no mask.
                raise NoRule(f"{step.primitive} cannot pad its dtype") from None
        return [values[number] for number in outline.outputs]

    def _apply(self, step: Step, operands: list[Padded]) -> list[Padded]:
        primitive = step.primitive
        if primitive is constant and (twin := self._terms.twins.get(step.params[0][1].place)) is not None:
            return [self.constants[twin]]
        params, shapes = dict(self.resolved(step.params)), self.resolved(step.shapes)
        if isinstance(primitive, ew.Elementwise):
            operands = agreed(*((x, range(len(x.shape))) for x in operands))
            results = [operands[0].holding(x) for x in primitive.bind([x.tensor for x in operands], params)]
            keeps_nan = primitive is ew.convert_p and params["dtype"] in dtypes.FLOATS
            return [silent_along(results[0], operands[0].silent_axis)] if keeps_nan else results
        has_varying_numbers = self._has_varying_numbers(params)
        if not has_varying_numbers and not any(map(varies, [*shapes, *(x.shape for x in operands)])):
            params = {name: _as_traced(param) for name, param in params.items()}
            return list(map(Padded.plain, primitive.bind([x.tensor for x in operands], params), shapes))
        if primitive not in RULES:
            raise NoRule("has no rule for padding")
        made = RULES[primitive](
            Site(primitive, shapes, has_varying_numbers, self.room, self.run), *operands, **params
        )
        return made if isinstance(made, list) else [made]

    def _has_varying_numbers(self, params: dict[str, Any]) -> bool:
        leaves = _leaves(tuple(params.values()))
        places = (place for x in leaves if isinstance(x, Outline) for place in x.places)
        return varies(leaves) or any(place in self._terms.twins for place in places)


def _as_traced(param: Any) -> Any:
    if type(param) is tuple:
        return tuple(map(_as_traced, param))
    return param.graph if isinstance(param, Outline) else param
