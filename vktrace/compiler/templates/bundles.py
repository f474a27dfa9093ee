"""Writes a map whose invocations own short axes; see fusion/bundles.py.

Where a bundle is contiguous, as in an array of shape `[n, 9]`, neighbouring invocations touch places far
apart. The cache hides that for loads. Results pass through shared memory, and are stored in whole lines.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from vktrace.compiler import sizes
from vktrace.compiler.codegen import scalars
from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.shader import Launch, Shader, shared_array
from vktrace.compiler.fusion.access import element, visited_by
from vktrace.compiler.fusion.bundles import Bundling, bundle_of, is_contiguous_bundle
from vktrace.compiler.fusion.groups import Member, Role
from vktrace.compiler.index import Index, variable
from vktrace.compiler.template import Shared, bytes_of
from vktrace.compiler.templates.rows.totals import total_slots
from vktrace.core.graph import Value

THREADS = 128
# More would leave a core too few workgroups.
MAX_STAGED_BYTES = 16 * 1024
# Bounds on the points of one invocation, and on the steps that several may take.
MAX_POINTS = 4
MAX_WIDENED_NODES = 1200


class _Stage(NamedTuple):
    """A workgroup's bundles of one array, in shared memory."""

    array: Shared
    bundle: int

    def at(self, place: Index) -> str:
        """Bundles lie an odd number of words apart, so that no two invocations meet in one bank."""
        return f"{self.array.name}[{place // self.bundle * (self.bundle | 1) + place % self.bundle}]"


class _BundleBlock(Block):
    """It has several elements of a root in hand."""

    def __init__(self, shader: Shader) -> None:
        super().__init__(shader)
        self.in_hand: dict[tuple[Value, Index], str] = {}
        # For elements that are stored through shared memory, their places there.
        self.staged: dict[tuple[Value, Index], str] = {}

    def read(self, root: Value, index: Index) -> str:
        if root not in self.shader.computed:
            return super().read(root, index)
        # With several points, an index may be spelled in a new way. A member is a formula all the same.
        return self.in_hand.get((root, index)) or self.evaluate(self.roots.producers[root], index)

    def define(self, root: Value, index: Index, name: str, store: bool = True) -> None:
        place = self.staged.get((root, index))
        super().define(root, index, name, store and not place)
        self.in_hand[root, index] = self.current[root]
        if place:
            self.lines.append(f"{place} = {self.current[root]};")


def _points_in_hand(shader: Shader, bundling: Bundling) -> int:
    """Neighbouring points let narrow dtypes be loaded a word or more at a time."""
    model, points = shader.target.model, bundling.points
    if shader.vector_width(shader.group) <= 4 or points < model.smallest_vector_map * MAX_POINTS:
        return 1
    largest = max(visited_by(member.node).type.size for member in bundling.members) // points
    most = min(MAX_POINTS, MAX_WIDENED_NODES // max(bundling.nodes, 1), model.largest_bundle // largest)
    strides = (weight for member in bundling.members for _, weight in member.position.terms if weight > 1)
    return math.gcd(points, *strides, sizes.power_of_two_above(most + 1) // 2 or 1)


class _Writer:
    def __init__(self, shader: Shader, bundling: Bundling) -> None:
        self.shader, self.block = shader, _BundleBlock(shader)
        self.members, self.width = bundling.members, _points_in_hand(shader, bundling)
        # From here on, the points that one invocation takes count as one.
        self.points = bundling.points // self.width
        self.threads = min(THREADS, sizes.round_up(self.points, shader.target.model.lanes))
        self.items = sizes.round_up(self.points, self.threads)
        item = variable("item", self.items)
        self.workgroup, self.lane = item // self.threads, item % self.threads
        self.is_real: list[str] = []
        self.point = self.block.confine(item, self.points, self.is_real)
        self.stages: dict[Value, _Stage] = {}

    def write(self) -> Launch:
        block, stored, model = self.block, self.shader.fusion.stored, self.shader.target.model
        is_large = self.points * self.width * self.shader.group.nodes >= model.small_size
        plain = [x for x in self.members if x.role is Role.ELEMENT and x.node.outputs[0] in stored]
        results = [x.node.outputs[0] for x in plain if is_contiguous_bundle(x)]
        results = [root for root in results if is_large and self._stage(root)]
        for root in results:
            block.staged |= self._own_places(root)
        for member, part in itertools.product(self.members, range(self.width)):
            for index in bundle_of(member, self.point * self.width + part, self.points * self.width):
                block.run([Member(member.node, member.role, element(member.position.high + 1))], index)
        block.flush(self.is_real)
        if results:
            self._store(results)
        return self.shader.launch(
            self.items // self.threads,
            shared=[stage.array for stage in self.stages.values()],
            threads=self.threads,
            items=self.items,
            body=block.text(),
            **total_slots(self.shader),
        )

    def _stage(self, root: Value) -> bool:
        """Give the array room in shared memory, if there is some and a bundle is not simply a vector."""
        count, dtype = root.type.size // self.points, root.type.dtype
        array = shared_array(f"stage{len(self.stages)}", dtype, self.threads * (count | 1))
        needed = bytes_of([array, *(stage.array for stage in self.stages.values())])
        if 16 % (count * dtype.itemsize) == 0 or needed > MAX_STAGED_BYTES:
            return False
        self.stages[root] = _Stage(array, count)
        return True

    def _own_places(self, root: Value) -> dict[tuple[Value, Index], str]:
        stage = self.stages[root]
        return {
            (root, self.point * stage.bundle + part): stage.at(self.lane * stage.bundle + part)
            for part in range(stage.bundle)
        }

    def _lines(self, root: Value) -> Iterator[tuple[Index, str, list[str]]]:
        """The elements that an invocation stores: index, place, and the conditions for each to exist."""
        stage, size = self.stages[root], root.type.size
        width = sizes.dividing_width(size, min(8, 16 // root.type.dtype.itemsize))
        vectors = self.threads * stage.bundle // width
        for first in range(0, vectors, self.threads):
            conditions: list[str] = []
            own = self.block.confine(self.lane + first, vectors, conditions)
            vector = self.block.confine(self.workgroup * vectors + own, size // width, conditions)
            for part in range(width):
                yield vector * width + part, stage.at(own * width + part), conditions

    def _store(self, results: list[Value]) -> None:
        block = self.block
        block.lines.append("barrier();")
        for root in results:
            for index, place, conditions in self._lines(root):
                block.write(root, index, block.let(scalars.glsl_type(root.type.dtype), place), conditions)


def write_bundles(shader: Shader, bundling: Bundling) -> Launch:
    return _Writer(shader, bundling).write()
