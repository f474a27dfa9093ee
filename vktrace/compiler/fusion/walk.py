"""Follows one element of a value down to the roots, turning each view into arithmetic on its index.

Fusion walks to learn what is read (`access.py`), and code generation to write it down (`formulas.py`).
Both take the same steps, so what fusion proves holds for the kernel.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vktrace.compiler.fusion.roots import RootSet
from vktrace.compiler.index import Index, ravel, unravel, variable
from vktrace.compiler.primitives import serial_fold
from vktrace.core import dtypes
from vktrace.core.graph import Node, Value
from vktrace.core.primitive import constant
from vktrace.ops import views
from vktrace.ops.elementwise import Elementwise
from vktrace.ops.ordering import after
from vktrace.ops.view_family import View, is_regular_view

# A convolution's indices stay below this, and so keep the structure that makes their loads vectors.
MAX_ATOMS = 64
# The name of a condition that never holds.
NEVER = "false"


class Place(NamedTuple):
    """An element of a root. A view shows it only where the conditions hold."""

    root: Value
    offset: Index
    conditions: list[str]


class Walk(ABC):
    """Each step gives its result a name. Equal steps get the same one.

    No step branches. A read outside an array moves inside, and what it finds there is discarded.
    """

    def __init__(self, roots: RootSet) -> None:
        self.roots = roots
        self._elements: dict[tuple[Value, Index], str] = {}
        # The names of int32 values that follow from positions alone.
        self._integers: dict[str, Index] = {}

    @abstractmethod
    def read(self, root: Value, index: Index) -> str:
        """An element of a root."""

    @abstractmethod
    def apply(self, node: Node, operands: Sequence[str]) -> str:
        """The result of an elementwise node."""

    @abstractmethod
    def constant(self, value: Any, dtype: np.dtype) -> str:
        """A number."""

    @abstractmethod
    def number(self, index: Index, dtype: np.dtype) -> str:
        """An index as an int32 or a uint32."""

    @abstractmethod
    def choose(self, conditions: Sequence[str], chosen: str, other: str, dtype: np.dtype) -> str:
        """`chosen` where all of the conditions hold, and `other` elsewhere."""

    @abstractmethod
    def below(self, index: Index, bound: int) -> tuple[str, str]:
        """The condition that `index` is below `bound`, and a number that is `index` there and 0 elsewhere."""

    @abstractmethod
    def clamp(self, name: str, limit: int) -> str:
        """An int32 as a uint32 from 0 to `limit`."""

    def wait_for(self, root: Value) -> None:  # noqa: B027
        """Note that this must run after `root` is computed, though it does not read it."""

    def element(self, value: Value, index: Index) -> str:
        """The element of `value` at a flat index."""
        if value in self.roots:
            return self.read(value, index)
        key = value, index
        if key not in self._elements:
            self._elements[key] = self.evaluate(self.roots.producers[value], index)
        return self._elements[key]

    def evaluate(self, node: Node, index: Index) -> str:
        """Like `element`, for the result of a node, even one that is a root."""
        primitive, result = node.primitive, node.outputs[0].type
        if isinstance(primitive, Elementwise):
            return self.apply(node, [self.element(operand, index) for operand in node.inputs])
        if primitive is constant:
            name = self.constant(data := node.params["value"].data, result.dtype)
            if result.dtype == dtypes.INT32:
                self._integers[name] = Index(int(data))
            return name
        if primitive is views.iota_p:
            self._integers[name := self.number(index, dtypes.INT32)] = index
            return name
        if primitive is serial_fold:
            return self.fold(node, self._shortened(index))
        if primitive is views.concatenate_p:
            return self._concatenate(node, unravel(self._shortened(index), result.shape))
        source, conditions = self.locate(node, index)
        shown = self.element(node.inputs[0], source)
        return self.unless_outside(conditions, shown, node.params.get("fill", 0), result.dtype)

    def unless_outside(self, conditions: Sequence[str], name: str, fill: Any, dtype: np.dtype) -> str:
        return self.choose(conditions, name, self.constant(fill, dtype), dtype) if conditions else name

    def confine(self, position: Index, length: int, conditions: list[str]) -> Index:
        """`position` if it is below `length`, and else one that is. Adds the test to `conditions`."""
        if position.low >= 0 and position.high < length:
            return position
        if position.high < 0 or position.low >= length:
            conditions.append(NEVER)
            return Index()
        # Testing whole chunks keeps neighbouring elements neighbours, so that they still load as a vector.
        chunk = math.gcd(position.step, length, 16)
        terms = frozenset((atom, weight // chunk) for atom, weight in position.terms)
        coarse = Index(position.constant // chunk, terms)
        condition, inside = self.below(coarse, length // chunk)
        conditions.append(condition)
        return variable(inside, length // chunk, coarse) * chunk + position.constant % chunk

    def clamped(self, value: Value, index: Index, limit: int) -> Index:
        """An element of an int32 value as a position from 0 to `limit`."""
        if not limit:
            return Index()
        name = self.element(value, index)
        known = self._integers.get(name)
        if known is not None and not known.terms:
            return Index(min(max(known.constant, 0), limit))
        if known is not None and known.low >= 0 and known.high <= limit:
            return known
        return variable(self.clamp(name, limit), limit + 1)

    def locate(self, node: Node, index: Index) -> tuple[Index, list[str]]:
        """Where a view finds its element in its first operand, and the conditions for it to be there."""
        assert isinstance(node.primitive, View)
        if node.primitive is after:
            for other in node.inputs[1:]:
                self.wait_for(self.roots.unreshaped(other))
        if node.primitive.locate is None:
            return index, []
        guide, at = Guide(self, []), unravel(self._shortened(index), node.outputs[0].type.shape)
        found = node.primitive.locate(guide, at, *node.inputs, **node.params)
        return ravel(list(map(_as_index, found)), node.inputs[0].type.shape), guide.conditions

    def locate_root(self, value: Value, index: Index) -> Place | None:
        """Like `locate`, all the way down to a root. None if more than views and zeros is in the way."""
        conditions: list[str] = []
        while value not in self.roots:
            node = self.roots.producers[value]
            if not is_regular_view(node.primitive) or node.params.get("fill", 0) != 0:
                return None
            index, own = self.locate(node, index)
            value, conditions = node.inputs[0], conditions + own
        return Place(value, index, conditions)

    def _shortened(self, index: Index) -> Index:
        """A name for an index that has grown long. Each view in a chain could otherwise double its length."""
        if index.atom_count <= MAX_ATOMS:
            return index
        return variable(self.number(index, dtypes.UINT32), index.high + 1)

    def fold(self, node: Node, index: Index) -> str:
        """An element of the result of a `serial_fold`."""
        length = node.inputs[0].type.shape[-1]
        total = self.constant(node.params["start"], node.outputs[0].type.dtype)
        for part in range(length):
            total = self.fold_in(node, total, index * length + part)
        return total

    def fold_in(self, node: Node, total: str, index: Index) -> str:
        """The total of a `serial_fold` after one more element of its operands."""
        step = Node(node.params["step"], node.inputs, node.outputs, {})
        return self.apply(step, [total, *(self.element(operand, index) for operand in node.inputs)])

    def _concatenate(self, node: Node, positions: Sequence[Index]) -> str:
        axis, start, joined = node.params["axis"], 0, None
        for piece in node.inputs:
            conditions: list[str] = []
            length, own = piece.type.shape[axis], list(positions)
            own[axis] = self.confine(positions[axis] - start, length, conditions)
            start += length
            if conditions != [NEVER]:
                name = self.element(piece, ravel(own, piece.type.shape))
                joined = (
                    self.choose(conditions, name, joined, piece.type.dtype) if joined and conditions else name
                )
        assert joined is not None
        return joined


def _as_index(position: Index | int) -> Index:
    return position if isinstance(position, Index) else Index(position)


class Guide(NamedTuple):
    """Serves one view's index rule, and collects the conditions for its element to exist."""

    walk: Walk
    conditions: list[str]

    def confine(self, position: Index | int, length: int) -> Index:
        return self.walk.confine(_as_index(position), length, self.conditions)

    def pick(self, indices: Value, at: Sequence[Index | int], limit: int) -> Index:
        return self.walk.clamped(indices, ravel(list(map(_as_index, at)), indices.type.shape), limit)
