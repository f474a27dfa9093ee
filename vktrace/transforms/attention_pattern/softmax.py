"""Finds `exp(scores - peak)`, where the scores are a product, perhaps scaled, masked, biased and capped."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from vktrace.core import dtypes
from vktrace.core.graph import Node, Value
from vktrace.core.primitive import Primitive
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.matmul import matmul_p
from vktrace.ops.reductions import reduce_max
from vktrace.ops.transcendental import tanh
from vktrace.transforms.attention_pattern.edges import Edges, described, is_one_to_one
from vktrace.transforms.attention_pattern.walks import (
    LAYOUTS,
    MIXED_AXES,
    Mismatch,
    Placed,
    Walk,
    covered,
    joined,
    length_of,
    require,
)

# Views and casts, which change where a number is and how it is rounded, but not what it stands for.
DISGUISES = (*LAYOUTS, views.broadcast_p, ew.convert_p)
_MODIFIERS = (ew.add, ew.subtract, ew.multiply, ew.divide, ew.select)
_NO_PEAK = "its softmax does not subtract the maximum of each row of scores"
_OTHER_AXIS = "its softmax is not over one side of the first product"
# Heads that share their keys become a batch axis if each has this many queries, so that one head's mask
# serves for all. With fewer, it matters more that they read the keys together.
MIN_QUERIES_OF_A_HEAD = 64


class Step(NamedTuple):
    """One thing that is done to the scores: `primitive` combines them with `other`."""

    primitive: Primitive
    other: Placed
    # For a `select`: its condition, and the value of that which keeps the scores.
    condition: Placed | None
    keeps: bool


class Identity(NamedTuple):
    """Equal for two operands that hold the same numbers, through whichever views."""

    source: Placed
    size: int
    roundings: frozenset[np.dtype]


def _is_understood(node: Node) -> bool:
    return node.primitive in (*LAYOUTS, ew.convert_p, tanh, *_MODIFIERS)


class Softmax:
    """Walks down from an `exp`, or raises `Mismatch`.

    The scores' pieces are shared out among `batch`, which has a walk for each axis, `rows` and `keys`.
    The rows are a `group` of heads, which is often empty, around the `queries`.
    """

    def __init__(self, edges: Edges, power: Node) -> None:
        self.edges, self.producers, self.size = edges, edges.producers, power.outputs[0].type.size
        require(self.size, "it is empty")
        self.powers = Placed(power.outputs[0], joined([(self.size, 1)]))
        shifted, subtraction = self._maker(self.powers.beneath(power))
        # With no peak taken out, overflow is part of what the program computes.
        require(subtraction.primitive is ew.subtract, _NO_PEAK)
        self.scores = self.bare(shifted.beneath(subtraction, 0))
        self._find_peak(shifted.beneath(subtraction, 1))
        # The scores are the product after `steps`. Under a cap, `inner_steps` and a `tanh` come before those.
        self.steps, products, self.product = self._find_steps(self.scores)
        self.inner_steps: list[Step] = []
        self.tanh = products if self.product.primitive is tanh else None
        if self.tanh:
            self.inner_steps, products, self.product = self._find_steps(products.beneath(self.product))
        require(self.product.primitive is matmul_p, f"its scores pass through {described(self.product)}")
        *self.batch, first, second = products.axes
        require(self.keys in (first, second), _OTHER_AXIS)
        self.rows = covered(first if second == self.keys else second)
        self.q, self.k = self.factors(products, self.product)
        is_grouped = len(self.rows) > 1 and self.rows[-1][0] >= MIN_QUERIES_OF_A_HEAD
        self.group, self.queries = (self.rows[:-1], self.rows[-1:]) if is_grouped else ((), self.rows)

    def bare(self, x: Placed, passed: Collection[Primitive] = DISGUISES) -> Placed:
        """What lies under any number of the `passed` primitives."""
        while (node := self.producers.get(x.value)) and node.primitive in passed:
            ends = {node.inputs[0].type.dtype, x.value.type.dtype}
            if node.primitive is ew.convert_p and not ends <= dtypes.COMPUTED_IN_FLOAT32:
                break
            try:
                x = x.beneath(node)
            except Mismatch:
                break
        return x

    def identity(self, x: Placed) -> Identity:
        source, passed = self.bare(x), set()
        value, own = x.value, source.value.type.dtype
        while value is not source.value:
            passed.add(value.type.dtype)
            value = self.producers[value].inputs[0]
        roundings = frozenset(dtype for dtype in passed if dtype != own and dtype.itemsize <= own.itemsize)
        return Identity(source, x.value.type.size, roundings)

    def features(self, count: int) -> Walk:
        return joined([(count, self.size)])

    def factors(self, x: Placed, product: Node) -> tuple[Placed, Placed]:
        """The operands of a product that has the scores' shape: the one by rows, and the one by keys."""
        *batch, first, second = x.axes
        left, right = product.inputs
        require(covered(*batch) == covered(*self.batch) and self.keys in (first, second), MIXED_AXES)
        require(x.value.type.size == self.size and left.type.size, MIXED_AXES)
        require(left.type.dtype in dtypes.COMPUTED_IN_FLOAT32, f"its first product is in {left.type.dtype}")
        features = self.features(left.type.shape[-1])
        found = Placed(left, joined(*batch, first, features)), Placed(right, joined(*batch, features, second))
        return found if second == self.keys else (found[1], found[0])

    def folded(self, x: Placed, reduction: Node) -> Placed:
        """The operand of a reduction that has one result for each row, and folds the row's keys."""
        (operand,), axes = reduction.inputs, x.axes
        require(len(reduction.params["axes"]) == 1 and operand.type.size == self.size, _OTHER_AXIS)
        require(covered(x.walk, self.keys) == self.powers.walk, _NO_PEAK)
        axes.insert(reduction.params["axes"][0], self.keys)
        return Placed(operand, joined(*axes))

    def _maker(self, x: Placed) -> tuple[Placed, Node]:
        """The value under `x`'s layouts and casts, and its node."""
        x = self.bare(x, (*LAYOUTS, ew.convert_p))
        node = self.producers.get(x.value)
        if node is None or x.value.type.size != self.size:
            raise Mismatch("its scores do not each come from a product of their own")
        return x, node

    def _find_peak(self, stretched: Placed) -> None:
        # The peak cancels, so its derivative does not matter.
        passed = (*DISGUISES, ew.stop_gradient)
        self.peak = self.bare(stretched, passed)
        reduction = self.producers.get(self.peak.value)
        if reduction is None or reduction.primitive is not reduce_max:
            raise Mismatch(_NO_PEAK)
        # The keys are the piece that the peak lacks.
        inner = covered(self.peak.walk)[-1:]
        stride = inner[0][0] if inner and inner[0][1] == 1 else 1
        self.keys = joined([(self.size // length_of(self.peak.walk), stride)])
        require(self.keys and self.bare(self.folded(self.peak, reduction), passed) == self.scores, _NO_PEAK)

    def _holds_scores(self, first: Placed, second: Placed) -> bool:
        """Whether the scores are the first of two operands. Failing both, it picks the likelier."""

        def leads_to_product(x: Placed, passes: Callable[[Node], bool]) -> bool:
            return any(self.edges.products_beneath(x.value, passes))

        return leads_to_product(first, _is_understood) or (
            not leads_to_product(second, _is_understood) and leads_to_product(first, is_one_to_one)
        )

    def _find_steps(self, x: Placed) -> tuple[list[Step], Placed, Node]:
        """The steps that end in `x`, in their order, and the value and the node that they start from."""
        steps: list[Step] = []
        while True:
            x, node = self._maker(x)
            primitive = node.primitive
            if primitive not in _MODIFIERS:
                return steps, x, node
            *condition, first, second = (x.beneath(node, number) for number in range(len(node.inputs)))
            is_first = self._holds_scores(first, second)
            is_reversed = primitive in (ew.subtract, ew.divide) and not is_first
            require(not is_reversed, f"its scores are the second operand of {described(node)}")
            x, other = (first, second) if is_first else (second, first)
            if primitive in (ew.multiply, ew.divide):
                require(self.is_uniform(other.value), f"{described(node)} scales its scores by an array")
            steps.insert(0, Step(primitive, other, next(iter(condition), None), is_first))

    def is_uniform(self, value: Value) -> bool:
        """Whether it is one number, stretched."""
        while (node := self.producers.get(value)) and node.primitive in DISGUISES:
            value = node.inputs[0]
        return value.type.size == 1
