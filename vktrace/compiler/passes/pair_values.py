"""Finds the values that have an element for each pair of two sets, and are far larger than their sources.

Nothing here affects a result. It only decides what is computed again, and what is stored.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from vktrace.compiler.device_model import DeviceModel
from vktrace.compiler.primitives import LEAST_INEXACT_COST
from vktrace.core import dtypes
from vktrace.core.graph import Graph, Node, Value
from vktrace.ops import views
from vktrace.ops.elementwise import Elementwise
from vktrace.ops.matmul import matmul_p
from vktrace.ops.ordering import unstored
from vktrace.ops.reductions import Reduction
from vktrace.ops.view_family import is_plain_view

# Each element of a set meets at least this many of the other.
LEAST_PARTNERS = 8
# Bounds on the formula for one pair.
MAX_TERMS = 256
MAX_HEIGHT = 96
MAX_SOURCES = 16
# So many cheap steps on a whole array are repeated by its readers.
MAX_SCALINGS = 2
# A deeper fold is a loop.
MAX_UNROLLED_DEPTH = 8


class Stretched(NamedTuple):
    """How a large value follows from smaller ones."""

    # About how many distinct elements it has.
    distinct: int
    # The arrays that it is computed from, and the reductions and products on the way.
    sources: frozenset[Value]
    folds: frozenset[Node] = frozenset()
    # The arithmetic on the way, each step with the views that give it an index of its own.
    terms: frozenset[tuple[Node, tuple[Node, ...]]] = frozenset()
    height: int = 0
    # The two sets' sizes, multiplied. It is 0 for a value that varies with one set only.
    pairs: int = 0
    # How many coordinates a pair has, where the sets share an axis that is not folded yet.
    depth: int = 1
    # How often a broadcast shows each pair's result.
    repeats: int = 1

    @property
    def is_inexact(self) -> bool:
        steps = (node.primitive for node, _ in self.terms)
        return any(isinstance(step, Elementwise) and step.cost >= LEAST_INEXACT_COST for step in steps)


class PairValues:
    """The `stored` values count as arrays like any other."""

    def __init__(self, graph: Graph, model: DeviceModel, stored: Collection[Value] = ()) -> None:
        self.model = model
        self.found: dict[Value, Stretched] = {}
        # The reductions over a whole set, and the products with a few vectors.
        self.totals: list[Node] = []
        for node in graph.nodes:
            if not any(value.type.size >= model.fewest_pairs for value in (*node.inputs, *node.outputs)):
                continue
            if len(node.outputs) != 1 or not node.outputs[0].type.size or node.outputs[0] in stored:
                continue
            if (found := self._stretched(node)) is not None and self._is_small_enough(found):
                self.found[node.outputs[0]] = found
            elif self._is_total(node):
                self.totals.append(node)

    def is_pairwise(self, value: Value) -> bool:
        return value in self.found and self.found[value].pairs > 0

    def cost(self, value: Value) -> float:
        """The additions for one element."""
        steps = {node for node, _ in self.found[value].terms}
        each = (x.primitive.cost if isinstance(x.primitive, Elementwise) else depth_of(x) for x in steps)
        return sum(n * x.outputs[0].type.size for n, x in zip(each, steps, strict=True)) / value.type.size

    def sources_of(self, node: Node) -> frozenset[Value]:
        return frozenset().union(*(self._of(value).sources for value in node.inputs))

    def _of(self, value: Value) -> Stretched:
        return self.found.get(value) or _array(value)

    def _is_small_enough(self, found: Stretched) -> bool:
        arrays = sum(value.type.size > 1 for value in found.sources)
        fits = arrays <= MAX_SOURCES and len(found.sources) <= 2 * MAX_SOURCES
        return fits and len(found.terms) <= MAX_TERMS and found.height <= MAX_HEIGHT

    def _stretched(self, node: Node) -> Stretched | None:
        primitive, parts = node.primitive, list(map(self._of, node.inputs))
        if isinstance(primitive, Elementwise):
            return None if primitive is unstored else self._combined(node, parts)
        if isinstance(primitive, Reduction) or primitive is matmul_p:
            return self._folded(node, parts)
        if primitive is views.broadcast_p:
            repeats = parts[0].repeats * node.outputs[0].type.size // node.inputs[0].type.size
            if parts[0].pairs and repeats > self.model.longest_short_axis:
                return _joined([_array(node.inputs[0])])
            return _joined(parts)._replace(repeats=repeats if parts[0].pairs else 1)
        if not any(value in self.found for value in node.inputs):
            return None
        if primitive is views.reshape_p:
            return _joined(parts)
        if not is_plain_view(primitive) and primitive not in (views.concatenate_p, views.pad_p):
            return None
        joined = _joined(parts)
        if primitive is not views.transpose_p and not joined.pairs:
            return None
        # Pairs share the loop over their coordinates only where their positions are known beforehand.
        if not is_plain_view(primitive) and any(depth_of(fold) > MAX_UNROLLED_DEPTH for fold in joined.folds):
            return None
        return joined._replace(terms=frozenset((term, (*path, node)) for term, path in joined.terms))

    def _combined(self, node: Node, parts: Sequence[Stretched]) -> Stretched | None:
        type = node.outputs[0].type
        joined = _joined(parts, node)
        # Work on a whole array is bound by memory. That is where a norm's scales meet, for one.
        is_plain = any(not part.pairs and part.distinct * LEAST_PARTNERS > type.size for part in parts)
        if is_plain:
            is_scaling = not joined.pairs and len(joined.terms) <= MAX_SCALINGS and not joined.is_inexact
            is_scaling = is_scaling and sum(x.type.size > 1 for x in joined.sources) == 1
            return joined if joined.folds or is_scaling else None
        *_, fewer, more = sorted([1, *(part.distinct for part in parts)])
        if joined.pairs or fewer * more < type.size or type.dtype not in dtypes.FLOATS:
            return joined
        pairs = (type.size // fewer) * (type.size // more)
        return joined._replace(distinct=type.size, pairs=pairs, depth=type.size // pairs)

    def _folded(self, node: Node, parts: Sequence[Stretched]) -> Stretched | None:
        """A sum over the coordinates of each pair leaves one number for each."""
        joined, result, model = _joined(parts, node), node.outputs[0].type, self.model
        joined = joined._replace(folds=joined.folds | {node}, distinct=result.size, repeats=1)
        if not joined.pairs:
            is_outer = node.primitive is matmul_p and self._is_shallow(node)
            return joined._replace(pairs=math.prod(result.shape[-2:])) if is_outer else None
        depth, size = depth_of(node), max(value.type.size for value in node.inputs)
        if result.size % joined.pairs or result.size > model.longest_short_axis * size // depth:
            return None
        if depth <= model.longest_short_axis:
            return joined._replace(depth=max(joined.depth // depth, 1))
        is_last = node.primitive is matmul_p or node.params["axes"][-1] == node.inputs[0].type.ndim - 1
        is_deep = is_last and joined.depth % depth == 0 and result.size * depth == size
        return joined._replace(depth=1) if is_deep and depth <= model.deepest_pair_fold else None

    def _is_shallow(self, node: Node) -> bool:
        """Whether a product is cheap enough to compute again. Tensor cores beat that for 16-bit floats."""
        depth, sides = depth_of(node), node.outputs[0].type.shape[-2:]
        is_outer = min(sides) >= max(depth, 2 * self.model.longest_short_axis)
        is_single = node.inputs[0].type.dtype == dtypes.FLOAT32
        return is_outer and is_single and depth <= self.model.deepest_pair_product

    def _is_total(self, node: Node) -> bool:
        is_product = node.primitive is matmul_p
        if not (is_product or isinstance(node.primitive, Reduction)):
            return False
        if not any(map(self.is_pairwise, node.inputs)) or depth_of(node) <= self.model.longest_short_axis:
            return False
        if not is_product:
            # The template for rows stores no cheap formula either, and fuses with more.
            found = self.found[node.inputs[0]]
            return bool(found.folds) or found.is_inexact
        (a, b), (rows, columns) = node.inputs, node.outputs[0].type.shape[-2:]
        vectors = (columns if self.is_pairwise(a) else 1) * (rows if self.is_pairwise(b) else 1)
        return vectors <= self.model.longest_short_axis and len(self.sources_of(node)) <= 2 * MAX_SOURCES


def depth_of(node: Node) -> int:
    """How many elements a reduction or a product folds into one."""
    shape = node.inputs[0].type.shape
    return shape[-1] if node.primitive is matmul_p else math.prod(shape[axis] for axis in node.params["axes"])


def _array(value: Value) -> Stretched:
    return Stretched(value.type.size, frozenset({value}))


def _joined(parts: Sequence[Stretched], step: Node | None = None) -> Stretched:
    return Stretched(
        max(part.distinct for part in parts),
        frozenset().union(*(part.sources for part in parts)),
        frozenset().union(*(part.folds for part in parts)),
        frozenset([(step, ())] if step else []).union(*(part.terms for part in parts)),
        1 + max(part.height for part in parts),
        max(part.pairs for part in parts),
        max(part.depth for part in parts),
        max(part.repeats for part in parts),
    )
