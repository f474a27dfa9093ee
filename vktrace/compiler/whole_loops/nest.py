"""A loop, with the loops and branches inside it, opened up into one graph.

What a body computes becomes ordinary nodes of the enclosing trace, whose sources are placeholders for the
carry. So one walk follows an element through every level, and what no loop changes belongs to none of them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from vktrace.core.graph import Node, Value
from vktrace.core.primitive import Primitive

# A value that a loop or a branch defines. The key keeps two of one type apart.
placeholder = Primitive("placeholder", infer=lambda type, key: type)


class Declined(Exception):
    """The loop keeps its dispatches, for the reason that this carries."""


class Patch(NamedTuple):
    """An update of part of a carry. All of its values have the update's shape."""

    # The view of the carry that shows the places.
    window: Node
    update: Value
    allowed: Value
    # Whether no two elements can go to one place.
    is_distinct: bool

    @property
    def sources(self) -> tuple[Value, ...]:
        return self.update, self.allowed, *self.window.inputs[1:]


class Carry(NamedTuple):
    # Before the loop, at the start and at the end of a step, and after the loop.
    first: Value
    old: Value
    new: Value
    last: Value
    # The same change as `new`, if it comes to a few updates. A later one overwrites an earlier.
    patches: tuple[Patch, ...]

    @property
    def change(self) -> Value:
        """What a step computes of it."""
        return self.patches[0].update if self.patches else self.new


@dataclass(eq=False)
class Control:
    """A loop or a branch."""

    parent: Control | None

    @property
    def chain(self) -> list[Control]:
        """It, and those around it."""
        return [self, *(self.parent.chain if self.parent else ())]


@dataclass(eq=False)
class Loop(Control):
    # With None, it runs while any element of its first carry is true.
    count: int | None
    carries: list[Carry] = field(default_factory=list)


@dataclass(eq=False)
class Branches(Control):
    selector: Value
    results: list[Value] = field(default_factory=list)
    # What each branch gives.
    outputs: list[list[Value]] = field(default_factory=list)


class Nest:
    """`producers` is the enclosing trace's, and `operands` are those of the outermost loop."""

    def __init__(self, producers: dict[Value, Node], operands: Sequence[Value]) -> None:
        self.producers = producers
        # Outermost first.
        self.controls: list[Control] = []
        # The loop or the branch that defines each placeholder.
        self.owners: dict[Value, Loop | Branches] = {}
        # The innermost one with which each value changes. Operands stand before their users.
        self._homes: dict[Value, Control | None] = dict.fromkeys(operands)

    @property
    def top(self) -> Loop:
        assert isinstance(self.controls[0], Loop)
        return self.controls[0]

    @property
    def loops(self) -> list[Loop]:
        return [control for control in self.controls if isinstance(control, Loop)]

    @property
    def changing(self) -> Iterator[Value]:
        """The values that have a home, each after those that it is computed from."""
        return (value for value, home in self._homes.items() if home)

    def define(self, value: Value, owner: Loop | Branches, home: Control | None) -> None:
        self.owners[value], self._homes[value] = owner, home

    def home(self, value: Value) -> Control | None:
        pending = [value]
        while value not in self._homes:
            # Simplifying may reach past an operand, as far as the enclosing trace's inputs.
            operands = node.inputs if (node := self.producers.get(pending[-1])) else ()
            if unknown := [x for x in operands if x not in self._homes]:
                pending.append(unknown[0])
            else:
                homes = (home for x in operands if (home := self._homes[x]))
                self._homes[pending.pop()] = max(homes, key=lambda home: len(home.chain), default=None)
        return self._homes[value]
