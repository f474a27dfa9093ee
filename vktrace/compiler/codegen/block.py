"""A block of generated GLSL that computes a group's members."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from vktrace.compiler.codegen import scalars
from vktrace.compiler.codegen.memory import MemoryCode
from vktrace.compiler.fusion.access import element
from vktrace.compiler.fusion.groups import Member, Role
from vktrace.compiler.fusion.walk import NEVER, Guide
from vktrace.compiler.index import Index, ravel, unravel
from vktrace.core.graph import Value
from vktrace.ops.indexing import locate_in_window

if TYPE_CHECKING:
    from vktrace.compiler.codegen.shader import Shader


class Block(MemoryCode):
    """The body of one GLSL function."""

    def __init__(self, shader: Shader) -> None:
        super().__init__(shader.fusion.roots)
        self.shader = shader
        # The group's own roots: their names for the element, and the row, in hand.
        self.current: dict[Value, str] = {}
        self.unrounded_roots: dict[Value, str] = {}

    def address(self, root: Value, writes: bool) -> tuple[str, str]:
        view = "Update" if root in self.shader.in_place else "Write" if writes else "Read"
        return self.shader.buffer(root, writes), view

    def read(self, root: Value, index: Index) -> str:
        # Fusion has proved that a read within the group is of the element in hand.
        if root in self.shader.computed:
            return self.current[root]
        if root in self.shader.in_shared:
            return self.let(scalars.glsl_type(root.type.dtype), self.shader.in_shared[root].at(index))
        return super().read(root, index)

    def packed(self, value: Value, places: Sequence[tuple[Index, list[str]]]) -> str:
        """16 bytes of elements as a `uvec4`. Each has an index, and is zero unless its conditions hold."""
        count, per_word = len(places), len(places) // 4
        found = [self.locate_root(value, index) for index, _ in places]
        if found[0] and all(conditions == places[0][1] for _, conditions in places):
            root, start, inner = found[0]
            if start % count == Index() and found == [(root, start + part, inner) for part in range(count)]:
                # The bits pass through untouched, and nothing waits for them until they are used.
                name, conditions = self.fresh("x"), " && ".join([*places[0][1], *inner]) or "true"
                load = f"ReadQuad({self.shader.buffer(root)}).at[{start // count}]"
                self.lines += [f"uvec4 {name} = uvec4(0u);", f"if ({conditions}) {name} = {load};"]
                return name
        dtype = value.type.dtype
        names = [
            self.unless_outside(conditions, self.element(value, index), 0, dtype)
            for index, conditions in places
        ]
        words = (scalars.to_bits(names[n : n + per_word], dtype) for n in range(0, count, per_word))
        return f"uvec4({', '.join(words)})"

    def write(self, root: Value, index: Index, name: str, conditions: Sequence[str] = ()) -> None:
        if root in self.shader.in_shared:
            self.store_shared(self.shader.in_shared[root].at(index), self.exact(name, root.type.dtype))
        else:
            super().write(root, index, name, conditions)

    def define(self, root: Value, index: Index, name: str, store: bool = True) -> None:
        """Make `name` the root's element in hand, and store it if anything outside the group reads it."""
        self.unrounded_roots[root] = name
        if root in self.shader.fusion.stored:
            if store:
                self.write(root, index, name)
            name = self.exact(name, root.type.dtype)
        self.current[root] = name

    def run(self, members: Sequence[Member], index: Index, store: bool = True) -> None:
        """Compute members, other than reductions, for one index of the group."""
        for node, role, position, stripe in members:
            conditions: list[str] = []
            if stripe:
                column = self.confine(index % stripe.period - stripe.start, stripe.width, conditions)
                own = index // stripe.period * stripe.width + column
            else:
                own = (
                    index
                    if position == element(position.high + 1)
                    else position.substitute({"element": index})
                )
            if role is not Role.WINDOW:
                self.define(node.outputs[0], own, self.evaluate(node, own), store)
            elif store and conditions != [NEVER]:
                whole, update, *starts = node.inputs
                within, shape = unravel(own, update.type.shape), update.type.shape
                positions = locate_in_window(Guide(self, []), within, whole, *starts, shape=shape)
                place = ravel(positions, whole.type.shape)
                self.write(node.outputs[0], place, self.element(update, own), conditions)

    def finish(self, index: Index, name: str, store: bool = True) -> None:
        """Take `name` as an element of the anchor's first result, and run the epilogue on it."""
        anchor, *epilogue = self.shader.group.members
        result = anchor.node.outputs[0]
        name = self.let(scalars.glsl_type(result.type.dtype), scalars.wrapped(name, result.type.dtype))
        self.define(result, index, self.mark_unrounded(name, result.type.dtype), store)
        self.run(epilogue, index, store)
