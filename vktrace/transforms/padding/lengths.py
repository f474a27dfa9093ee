"""The lengths that vary in an outline, the room that each gets, and what a program assumes of them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vktrace.core.primitive import literal
from vktrace.core.tensor import Tensor
from vktrace.transforms.padding.outline import Number

# Buckets double up to here, and then come twice as often, since work starts to outweigh dispatches.
_LAST_DOUBLING = 128
# Short lengths share one bucket, as long as no array gets more elements than a dispatch is worth.
_SHORT, _FREE_ELEMENTS = 32, 2**17
# Arguments whose lengths differ by a constant this small, as a cache and its mask do, share a bucket.
_NEAR = 4
# A length is minor if its largest array is this many times smaller than another length's.
_MINOR = 8
# From this many steps on, a compilation costs more than the buckets in between would save.
_MANY_STEPS = 8192


def bucket(length: int, only_doubles: bool) -> int:
    """The next of 2, 4, ..., 128, 192, 256, 384, 512, 768, ..."""
    power = 1 << (length - 1).bit_length()
    between = power * 3 // 4
    return power if only_doubles or power <= _LAST_DOUBLING or length > between else between


class NoRule(Exception):
    """The graph cannot be padded. The message completes "because ..."."""


@dataclass(eq=False)
class Length:
    """An integer that a program is told at run time."""

    # What it was in each trace. The last is the one that is being padded.
    history: np.ndarray
    # The slot that it comes from, unless the program computes it.
    place: int = -1
    # The size of the axes that have this length. 0 until there is one.
    capacity: int = 0
    # An int32 scalar, once the padded graph is being traced.
    value: Tensor = field(init=False)


Size = int | Length


def capacity_of(size: Size) -> int:
    return size.capacity if isinstance(size, Length) else size


def value_of(size: Size) -> Tensor:
    return size.value if isinstance(size, Length) else literal(np.asarray(size, np.int32))


def history_of(size: Size) -> np.ndarray:
    return size.history if isinstance(size, Length) else np.asarray(size)


def varies(sizes: Iterable[Size]) -> bool:
    return any(isinstance(size, Length) for size in sizes)


@dataclass
class Terms:
    """All that a padded program assumes of a trace's numbers, by their places."""

    fixed: dict[int, Number] = field(default_factory=dict)
    # For each that varies, the first that has always been equal to it.
    twins: dict[int, int] = field(default_factory=dict)
    capacities: dict[int, int] = field(default_factory=dict)
    # (a size, the constant and the sizes whose product it is)
    products: set[tuple[int, int, tuple[int, ...]]] = field(default_factory=set)
    # For the lengths that chose a bucket: below this, a smaller program is worth compiling.
    least: dict[int, int] = field(default_factory=dict)

    def admit(self, numbers: Sequence[Any]) -> bool:
        return (
            all(numbers[place] <= most for place, most in self.capacities.items())
            and all(numbers[place] >= least for place, least in self.least.items())
            and all(numbers[place] == numbers[twin] for place, twin in self.twins.items())
            and all(numbers[place] == number for place, number in self.fixed.items())
            and all(
                numbers[place] == factor * math.prod(numbers[part] for part in parts)
                for place, factor, parts in self.products
            )
        )


def compare(traces: Sequence[Sequence[Number]]) -> Terms:
    """Which numbers are the same in all `traces`, and which of the others go together."""
    terms, firsts = Terms(), dict[tuple[Number, ...], int]()
    for place, history in enumerate(zip(*traces, strict=True)):
        if history.count(history[-1]) == len(history):
            terms.fixed[place] = history[-1]
        else:
            terms.twins[place] = firsts.setdefault(history, place)
    return terms


class Room:
    """Gives lengths their capacities. A poor choice costs time or another program, never a wrong result."""

    def __init__(self, terms: Terms, largest: dict[Length, int], step_count: int) -> None:
        """`largest` has, for each length, the elements of the largest array with such an axis."""
        self._terms, self._largest, self._only_doubles = terms, largest, step_count >= _MANY_STEPS
        # Those that chose a bucket. The others follow them.
        self._leaders: list[Length] = []

    def reserve(self, size: Size, needed: int | None = None, *, is_argument: bool = False) -> int:
        """The capacity of `size`. If it has none yet, it gets what is `needed` for full operands."""
        if isinstance(size, Length) and not size.capacity:
            wanted = needed or self._following(size, is_argument) or self._lead(size)
            size.capacity = self._terms.capacities[size.place] = max(wanted, int(size.history[-1]))
        return capacity_of(size)

    def estimate(self, size: Size) -> int | None:
        """What `size` will be when the lengths fill their buckets, if that can be told."""
        return size if isinstance(size, int) else size.capacity or self._following(size, False)

    def assume_product(self, size: Size, parts: Sequence[Size]) -> None:
        if isinstance(size, Length) and list(parts) != [size]:
            factor = math.prod(part for part in parts if isinstance(part, int))
            places = tuple(part.place for part in parts if isinstance(part, Length))
            self._terms.products.add((size.place, factor, places))

    def _following(self, size: Length, is_argument: bool) -> int | None:
        found = []
        for leader in self._leaders:
            own, other = size.history - size.history[-1], leader.history - leader.history[-1]
            widest = np.abs(other).argmax()
            slope = int(own[widest] // other[widest])
            is_near = slope == 1 and abs(size.history[-1] - leader.history[-1]) <= _NEAR
            if slope > 0 and (own == slope * other).all() and (is_near or not is_argument):
                full = int(size.history[-1] + slope * (leader.capacity - leader.history[-1]))
                # A steep line through two points is more likely chance.
                if full <= 2 * leader.capacity * max(1, size.history[-1] / leader.history[-1]):
                    found.append(full)
        return max(found, default=None)

    def _lead(self, size: Length) -> int:
        length = int(size.history[-1])
        # Its multiples count too, as the samples of a sound do for its frames.
        multiples = (x for x in self._largest if (x.history * length == size.history * x.history[-1]).all())
        largest = max(map(self._largest.__getitem__, multiples), default=0)
        smallest = 2
        while smallest < _SHORT and 2 * smallest * largest <= _FREE_ELEMENTS * length:
            smallest *= 2
        # The text of a speech model, say, weighs little beside its sound. It should not cause programs.
        slack = 2 if largest * _MINOR < max(self._largest.values(), default=0) else 1
        capacity = max(bucket(length, self._only_doubles) * slack, smallest)
        self._leaders.append(size)
        self._terms.least[size.place] = capacity // (2 * slack**2) + 1 if capacity > smallest else 0
        return capacity
