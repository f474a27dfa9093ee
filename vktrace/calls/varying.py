"""`varying_axes`: which axes may change between calls, and the padded programs that such calls share."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import optree

from vktrace.calls.arguments import Call
from vktrace.calls.caches import caching, next_use, remember
from vktrace.compiler.program import Dispatch, Kernel
from vktrace.core import tree
from vktrace.core.errors import ArgumentError, ShapeError
from vktrace.core.graph import Graph
from vktrace.core.tensor import type_of
from vktrace.core.types import ArrayType
from vktrace.runtime.device import Buffer, Device, Executable, KernelStatistics
from vktrace.transforms.host_calls import calls_host
from vktrace.transforms.padding import Bucket, NoRule, Number, outline_of, pad

# As `varying_axes`: whatever is seen to change, static arguments included. Until then nothing is padded.
WHATEVER_CHANGES = ...
# A larger constant is uploaded once, and a smaller one travels with each call.
_MAX_INLINE_BYTES = 1024
# Thousands of lengths may each keep this much in constants.
_MAX_LIGHT_BYTES = 2**15
# A few outlines are usual, as for lengths of 0 and 1. More suggest that each length has its own.
_MANY_OUTLINES = 8


def axes_of_leaves(function: Callable[..., Any], varying_axes: Any, call: Call) -> list[frozenset[int]]:
    """For each leaf of the arguments, the axes that may vary."""
    prefix: Any = varying_axes
    if isinstance(varying_axes, tuple | list):
        try:
            names = list(inspect.signature(function).parameters)
        except (TypeError, ValueError):
            names = []
        if not len(call.args) <= len(varying_axes) <= max(len(names), len(call.args)):
            raise ArgumentError(
                f"varying_axes has {len(varying_axes)} entries, but the call has {len(call.args)} "
                "positional arguments."
            )
        by_name = dict(zip(names, varying_axes, strict=False))
        prefix = tuple(varying_axes[: len(call.args)]), {name: by_name.get(name) for name in call.kwargs}
    entries, structure = optree.tree_flatten(prefix, is_leaf=lambda x: x is None, namespace=tree.NAMESPACE)
    given: Any = call.args, call.kwargs
    try:
        subtrees: list[Any] = structure.flatten_up_to(given)
    except ValueError:
        raise ArgumentError(
            f"varying_axes={varying_axes!r} does not have the structure of the arguments.",
            "give each argument None, an axis, a set of axes such as {0, 1}, or a tree of those.",
        ) from None
    pairs = zip(entries, subtrees, strict=True)
    return [_axes_of(type_of(leaf), entry) for entry, subtree in pairs for leaf in tree.flatten(subtree)[0]]


def _axes_of(type: ArrayType, entry: Any) -> frozenset[int]:
    axes = () if entry is None else entry if isinstance(entry, set | frozenset) else (entry,)
    for axis in axes:
        if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
            raise ArgumentError(f"varying_axes takes None, integers and sets of integers, not {axis!r}.")
        if not -type.ndim <= axis < type.ndim:
            raise ShapeError(
                f"varying_axes names axis {axis} of {type}.",
                "give None for an argument that keeps its shape.",
            )
    return frozenset(int(axis) % type.ndim for axis in axes)


def lengthened(call: Call, axes: Sequence[frozenset[int]]) -> Call:
    """The types of a call whose varying axes are one longer, but for 0 and 1, which trace differently."""
    leaves, structure = call.flatten()
    types = [
        type.with_shape(n + (axis in own and n > 1) for axis, n in enumerate(type.shape))
        for type, own in zip(map(type_of, leaves), axes, strict=True)
    ]
    return Call(*structure.unflatten(types), call.static)  # type: ignore[call-arg]


def fixed_part(call: Call, axes: Sequence[frozenset[int]]) -> tuple[Any, ...]:
    """What calls must have in common to share a program."""
    shapes = (
        tuple(None if axis in own else n for axis, n in enumerate(type_of(leaf).shape))
        for leaf, own in zip(call.flatten()[0], axes, strict=True)
    )
    return call.static_key(), *shapes


class Choice(NamedTuple):
    """The graph to compile for a call."""

    graph: Graph
    # For the calls that share the graph, by device, donated leaves, and whether it was tuned.
    executables: dict[Any, Executable]
    # None if the graph has the call's exact shapes.
    bucket: Bucket | None = None
    numbers: Sequence[Number] = ()
    # Why the call cannot share a program with other lengths.
    refusal: str | None = None

    def overwritten(self, donated: frozenset[int]) -> frozenset[int]:
        """An argument that varies is too short for the program to write to."""
        return donated.difference(self.bucket.flat_inputs) if self.bucket else donated


@dataclass
class _Family:
    """The traces that have one outline."""

    # The numbers of those that no earlier program served.
    traces: list[Sequence[Number]] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)
    last_use: int = field(default_factory=next_use)


class Buckets:
    """The graphs of one jitted function, which serve all lengths that it has met."""

    def __init__(self) -> None:
        self._families: dict[Any, _Family] = {}

    def choose(self, fixed: Any, graph: Graph, neighbour: Callable[[], Graph | None]) -> Choice:
        """`neighbour` traces other lengths, to show what varies before a second call does."""
        if graph.has_effects or calls_host(graph):
            return Choice(graph, {}, refusal="it prints, checks or calls Python, which would see the padding")
        numbers: list[Number] = []
        outline = outline_of(graph, numbers)
        with caching:
            is_apart = sum(key[0] == fixed for key in self._families) >= _MANY_OUTLINES
            family = self._families.get((fixed, outline)) or remember(
                self._families, (fixed, outline), _Family()
            )
            family.last_use = next_use()
            traces, choices = list(family.traces), list(family.choices)
        if fitting := [choice for choice in choices if _serves(choice, numbers)]:
            return min(fitting, key=_size)._replace(numbers=numbers)

        if not traces and (other := neighbour()) is not None:
            others: list[Number] = []
            traces = [others] if outline_of(other, others) == outline else []
            is_apart = not traces
        if all(each == numbers for each in traces):
            refusal = "its operations are not those of other lengths" if is_apart and not traces else None
            choice = Choice(graph, {}, None, numbers, refusal)
        else:
            try:
                bucket = pad(outline, [*traces, numbers])
            except NoRule as error:
                return Choice(graph, {}, refusal=str(error))
            choice = Choice(bucket.graph, {}, bucket, numbers)
        with caching:
            family.traces = [*traces, numbers]
            family.choices.append(choice)
        return choice

    def clear(self) -> None:
        self._families.clear()


def _serves(choice: Choice, numbers: Sequence[Number]) -> bool:
    return choice.bucket.terms.admit(numbers) if choice.bucket else choice.numbers == numbers


def _size(choice: Choice) -> int:
    return sum(choice.bucket.terms.capacities.values()) if choice.bucket else 0


class AtLengths(Executable):
    """A bucket's executable, for calls of one exact shape. Padding and cropping are part of its program."""

    def __init__(self, inner: Executable, complete: Completion) -> None:
        self._inner, self._complete, self.program = inner, complete, inner.program
        self.is_light = complete.constant_bytes <= _MAX_LIGHT_BYTES

    def __call__(self, arguments: Sequence[Buffer | np.ndarray]) -> list[Buffer]:
        return self._inner(self._complete(arguments))

    def profile(
        self, arguments: Sequence[Buffer | np.ndarray], repeats: int = 10
    ) -> list[tuple[Dispatch, float]]:
        return self._inner.profile(self._complete(arguments), repeats)

    def statistics(self) -> dict[Kernel, KernelStatistics]:
        return self._inner.statistics()


class Completion:
    """Makes a bucket's arguments of a call's. A buffer passes as it is: only true elements are read."""

    def __init__(self, device: Device, bucket: Bucket, numbers: Sequence[Any]) -> None:
        types = bucket.graph.input_types
        self._flat = [(number, types[number]) for number in bucket.flat_inputs]
        own = types[len(types) - len(bucket.constants) - 1 : -1]
        constants = [
            _grown(numbers[at].to_host(), type) for at, type in zip(bucket.constants, own, strict=True)
        ]
        self.constant_bytes = sum(x.nbytes for x in constants)
        self._extras = [
            *(x if x.nbytes <= _MAX_INLINE_BYTES else device.upload(x) for x in constants),
            np.array([numbers[place] for place in bucket.lengths], np.int32),
        ]

    def __call__(self, arguments: Iterable[Any]) -> list[Any]:
        completed: list[Any] = [*arguments, *self._extras]
        for number, type in self._flat:
            if not isinstance(completed[number], Buffer):
                completed[number] = _grown(completed[number], type)
        return completed


def _grown(x: np.ndarray, type: ArrayType) -> np.ndarray:
    if x.shape == type.shape:
        return x
    flat = np.zeros(type.size, type.dtype)
    flat[: x.size] = x.ravel()
    return flat
