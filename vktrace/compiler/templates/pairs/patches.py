"""Writes the formulas for a patch of pairs, whose rows and columns are each loaded once."""

from collections.abc import Iterator, Sequence

from vktrace.compiler.codegen import scalars
from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.shader import Shader
from vktrace.compiler.fusion.access import Survey
from vktrace.compiler.fusion.roots import RootSet
from vktrace.compiler.index import Digit, Index, variable
from vktrace.compiler.passes.pair_values import MAX_UNROLLED_DEPTH
from vktrace.compiler.templates.pairs.plan import DEPTH_PER_ROUND
from vktrace.core.graph import Graph, Node, Value
from vktrace.ops import views

Element = tuple[Value, Index]


def _depth(node: Node) -> int:
    return node.inputs[0].type.shape[-1]


def _variables(index: Index) -> Iterator[str]:
    for atom, _ in index.terms:
        yield from _variables(atom.base) if isinstance(atom, Digit) else (atom.name,)


class _ShallowSurvey(Survey):
    """It stops at deep folds, and notes where their totals are wanted."""

    def __init__(self, roots: RootSet, elements: Sequence[Element]) -> None:
        super().__init__(roots)
        self.deep: dict[Node, list[Index]] = {}
        for value, index in elements:
            self.element(value, index)

    def fold(self, node: Node, index: Index) -> str:
        if _depth(node) <= MAX_UNROLLED_DEPTH:
            return super().fold(node, index)
        self.deep.setdefault(node, []).append(index)
        return self._step(node, index)


class PatchBlock(Block):
    """It walks through a node's own formulas, and on from their inputs into its operands."""

    def __init__(self, shader: Shader, node: Node, graph: Graph) -> None:
        super().__init__(shader)
        entries = (
            Node(views.reshape_p, (outer,), (inner,), {"shape": inner.type.shape})
            for outer, inner in zip(node.inputs, graph.inputs, strict=True)
        )
        self.roots = self.roots.with_formulas([*entries, *graph.nodes])

    def preload(self, elements: Sequence[Element], fixed: Sequence[Index]) -> None:
        """Load now whatever the elements read at places that depend only on the `fixed` positions."""
        known = {name for index in fixed for name in _variables(index)}
        for root, offset in _ShallowSurvey(self.roots, elements).reads:
            if known.issuperset(_variables(offset)):
                self.read(root, offset)

    def compute(self, elements: Sequence[Element]) -> list[str]:
        """Each deep fold is one loop for all of them."""
        known = {name for _, index in elements for name in _variables(index)}
        for node, wanted in _ShallowSurvey(self.roots, elements).deep.items():
            # The survey has names of its own for positions that it had to compute.
            if indices := [index for index in wanted if known.issuperset(_variables(index))]:
                totals = zip(indices, self._loop(node, indices), strict=True)
                self._elements.update({(node.outputs[0], index): total for index, total in totals})
        return [self.element(value, index) for value, index in elements]

    def fold(self, node: Node, index: Index) -> str:
        return (
            super().fold(node, index) if _depth(node) <= MAX_UNROLLED_DEPTH else self._loop(node, [index])[0]
        )

    def _loop(self, node: Node, indices: Sequence[Index]) -> list[str]:
        dtype, depth = node.outputs[0].type.dtype, _depth(node)
        rounds, counter = depth // DEPTH_PER_ROUND, self.fresh("round")
        totals, start = [self.fresh("sum") for _ in indices], scalars.constant(node.params["start"], dtype)
        self.lines += [f"{scalars.glsl_type(dtype)} {total} = {start};" for total in totals]

        def advance(first: Index, count: int) -> None:
            names = totals
            for part in range(count):
                pairs = zip(names, indices, strict=True)
                names = [self.fold_in(node, name, index * depth + first + part) for name, index in pairs]
            self.lines += [f"{total} = {name};" for total, name in zip(totals, names, strict=True)]

        with self.scope(f"[[dont_unroll]] for (uint {counter} = 0u; {counter} < {rounds}u; {counter}++)"):
            advance(variable(counter, rounds) * DEPTH_PER_ROUND, DEPTH_PER_ROUND)
        if depth % DEPTH_PER_ROUND:
            # Names in here stand for the totals as they were, so they must not outlive it.
            with self.scope(""):
                advance(Index(rounds * DEPTH_PER_ROUND), depth % DEPTH_PER_ROUND)
        return totals
