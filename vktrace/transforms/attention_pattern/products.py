"""Matches the products that read a softmax with the results of `attention` and `attention_backward`."""

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from vktrace.core import dtypes
from vktrace.core.graph import Node, Value
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType, Shape
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.attention import attention, attention_backward
from vktrace.ops.matmul import canonical_precision, matmul_p
from vktrace.ops.reductions import reduce_sum
from vktrace.transforms.attention_pattern.algebra import Algebra, Dropout
from vktrace.transforms.attention_pattern.edges import described
from vktrace.transforms.attention_pattern.softmax import Identity, Softmax, Step
from vktrace.transforms.attention_pattern.walks import (
    LAYOUTS,
    Mismatch,
    Placed,
    Rearrangement,
    covered,
    joined,
    left_out,
    length_of,
    require,
)

_SEVERAL_VALUES = "its weights are applied to more than one array of values"


class Result(enum.IntEnum):
    """What a product computes. The gradients are numbered as `attention_backward` returns them."""

    Q_GRADIENT, K_GRADIENT, V_GRADIENT, OUTPUT = range(4)


class _Product(NamedTuple):
    result: Result
    cotangent: Identity | None
    # From the primitive's result to the product's.
    rearrange: Rearrangement


class Attention:
    """One softmax and all products that read it, or raises `Mismatch`."""

    def __init__(self, softmax: Softmax) -> None:
        self.softmax, self._readers, self._algebra = softmax, softmax.edges.readers, Algebra(softmax)
        self._batch = [*softmax.batch, *([softmax.group] if softmax.group else [])]
        self._arranged: dict[Placed, Rearrangement] = {}
        self._v: Placed | None = None
        self._cotangents: dict[Identity, Placed] = {}
        self._dtype: np.dtype | None = None
        self._bound: dict[Identity | None, list[Tensor]] = {}
        # The values after the `exp` that are as large as the scores, which a rewrite is to get rid of.
        self.large: list[Value] = []
        found = sorted(self._find_products(), key=lambda each: softmax.edges.positions[each[0]])
        self.products = {node: self._match(node, side, x) for node, side, x in found}
        if self._v is None:
            raise Mismatch("the values are not multiplied by its powers over their total")
        self.v: Placed = self._v
        self._dropout: Dropout | None = self._algebra.dropout()
        self._masks: list[Rearrangement] = []
        self._check_gradients()
        self._plan_operands()

    @property
    def operands(self) -> list[Value]:
        """All that the primitives will read."""
        masks, numbers, _ = self._dropout or ([], [], False)
        return [*(x.value for x in self._arranged), *(x.value for x, _ in masks), *(x for _, x in numbers)]

    @property
    def widest(self) -> int:
        """The largest number of features."""
        return max(self._feature_count(x) for x in (self.softmax.k, self.v))

    def _feature_count(self, by_key: Placed) -> int:
        return by_key.value.type.size * length_of(self.softmax.rows) // self.softmax.size

    def _find_products(self) -> list[tuple[Node, int, Placed]]:
        found, pending, seen = [], [(self.softmax.powers, False)], set()
        while pending:
            x, is_derived = pending.pop()
            self.large += [x.value] if is_derived else []
            for node in self._readers[x.value]:
                if node is None or node in seen:
                    continue
                seen.add(node)
                if node.primitive is matmul_p:
                    found.append((node, node.inputs.index(x.value), x))
                elif node.primitive in (*LAYOUTS, ew.convert_p):
                    pending.append((x.above(node), is_derived))
                elif isinstance(node.primitive, ew.Elementwise):
                    pending.append((x.above(node), True))
        return found

    def _match(self, node: Node, side: int, x: Placed) -> _Product:
        softmax, (*batch, first, second) = self.softmax, x.axes
        depth, free = (first, second) if side else (second, first)
        fits = covered(*batch) == covered(*softmax.batch) and softmax.keys in (depth, free)
        require(
            fits and node.outputs[0].type.size, f"{described(node)} has other axes than the first product"
        )
        require(
            x.value.type.dtype in dtypes.COMPUTED_IN_FLOAT32,
            f"{described(node)} reads its weights as {x.value.type.dtype}",
        )
        features = softmax.features(node.outputs[0].type.shape[-1 - side])
        inner, outer = (
            ((features, depth), (features, free)) if side else ((depth, features), (free, features))
        )
        other = Placed(node.inputs[1 - side], joined(*batch, *inner))
        sums_keys, cotangent = depth == softmax.keys, None
        if gradient := self._differentiated(node, x):
            cotangent, v = gradient
            self._use_values(v)
            is_own = softmax.identity(other) == softmax.identity(softmax.k if sums_keys else softmax.q)
            require(is_own, f"{described(node)} multiplies the gradient of its scores by neither q nor k")
            result = Result.Q_GRADIENT if sums_keys else Result.K_GRADIENT
        elif sums_keys:
            self._use_values(other)
            require(self._dtype is None, _SEVERAL_VALUES)
            result, self._dtype = Result.OUTPUT, node.params["dtype"]
        else:
            result, cotangent = Result.V_GRADIENT, other
        identity = cotangent and softmax.identity(cotangent)
        if identity and cotangent:
            self._cotangents.setdefault(identity, cotangent)
        own = [*self._batch, softmax.queries] if sums_keys else [*softmax.batch, softmax.keys]
        return _Product(result, identity, Rearrangement([*own, features], [*batch, *outer]))

    def _differentiated(self, product: Node, x: Placed) -> tuple[Placed, Placed] | None:
        """None for the weights. For the cotangent of the first product, that of the result, and v."""
        try:
            return None if self._algebra.are_weights(x) else self._algebra.differentiated(x)
        except Mismatch:
            is_first = self._v is None and not self._cotangents
            problem = (
                "something other than its weights, with or without dropout"
                if is_first
                else "neither its weights nor their usual gradient"
            )
            raise Mismatch(f"{described(product)} reads {problem}") from None

    def _use_values(self, v: Placed) -> None:
        self._v = self._v or v
        require(self.softmax.identity(v) == self.softmax.identity(self._v), _SEVERAL_VALUES)

    def _check_gradients(self) -> None:
        positions = self.softmax.edges.positions
        maker = self.softmax.producers.get(self.softmax.bare(self.v).value)
        for node, product in self.products.items():
            # v's gradient does not read v, so only the order of the graph says that v is there by then.
            require(maker is None or positions[maker] < positions[node], "its values are computed too late")
            if product.result is not Result.OUTPUT:
                operand = (self.softmax.q, self.softmax.k, self.v)[product.result]
                is_enough = self._needs_no_more_than(node.outputs[0], operand.value.type.dtype)
                require(is_enough, f"{described(node)} gives a gradient in a wider dtype than its operand's")

    def _needs_no_more_than(self, value: Value, dtype: np.dtype) -> bool:
        """Whether a gradient may be rounded to `dtype`, as the primitive's are to their operand's."""
        own = value.type.dtype
        if own == dtype or own.itemsize < dtype.itemsize:
            return True
        return all(
            node is not None
            and node.primitive in (*LAYOUTS, ew.convert_p)
            and self._needs_no_more_than(node.outputs[0], dtype)
            for node in self._readers[value]
        )

    def _plan_operands(self) -> None:
        """Finds every rearrangement now, while a mismatch can still leave the graph as it is."""
        softmax = self.softmax
        depth, width = (softmax.features(self._feature_count(x)) for x in (softmax.k, self.v))
        by_query, by_key = [*self._batch, softmax.queries], [*softmax.batch, softmax.keys]
        modifiers = [
            x for step in (*softmax.steps, *softmax.inner_steps) for x in (step.other, step.condition) if x
        ]
        for x, axes in [
            (softmax.q, [*by_query, depth]),
            (softmax.k, [*by_key, depth]),
            (self.v, [*by_key, width]),
            *((x, [*by_query, width]) for x in self._cotangents.values()),
            *((x, [*by_query, softmax.keys]) for x in modifiers),
        ]:
            self._arranged[x] = Rearrangement(x.axes, axes)
        for x, _ in self._dropout.masks if self._dropout else ():
            stretched = [left_out(x.walk, softmax.size), *x.axes]
            self._masks.append(Rearrangement(stretched, [*by_query, softmax.keys]))

    def bind(self, node: Node, get: Callable[[Value], Tensor]) -> Tensor:
        """The result of one of the `products`."""
        result, cotangent, rearrange = self.products[node]
        asked = [each.params["precision"] for each in (self.softmax.product, *self.products)]
        params = {"precision": canonical_precision(asked)}
        if None not in self._bound:
            operands = self._bind_operands(get)
            dtype = self._dtype or operands[2].dtype
            self._bound[None] = [*operands, *attention.bind(operands, {"dtype": dtype, **params})]
        operands, results = self._bound[None][:-3], self._bound[None][-3:]
        if cotangent is None:
            return rearrange(results[0])
        if cotangent not in self._bound:
            given = self._bind_placed(self._cotangents[cotangent], get)
            self._bound[cotangent] = attention_backward.bind([*operands, given, *results], params)
        gradient = self._bound[cotangent][result]
        if self.softmax.group and result is not Result.Q_GRADIENT:
            gradient = reduce_sum.over(gradient, [gradient.ndim - 3])
        return ew.convert(rearrange(gradient), node.params["dtype"])

    def _bind_placed(self, x: Placed, get: Callable[[Value], Tensor]) -> Tensor:
        return self._arranged[x](get(x.value))

    def _bind_operands(self, get: Callable[[Value], Tensor]) -> list[Tensor]:
        softmax = self.softmax
        q, k, v = (self._bind_placed(x, get) for x in (softmax.q, softmax.k, self.v))
        batch, shape = q.shape[:-2], (*q.shape[:-1], k.shape[-2])
        if softmax.group:
            k, v = (views.restore_axes(x, [len(batch) - 1], (*batch, *x.shape[-2:])) for x in (k, v))
        stages = [softmax.steps, softmax.inner_steps] if softmax.tanh else [softmax.steps]
        modifiers = [x for steps in stages for x in self._bind_modifiers(steps, shape, get)]
        return [q, k, v, *modifiers, *self._bind_dropout(shape, get)]

    def _bind_dropout(self, shape: Shape, get: Callable[[Value], Tensor]) -> list[Tensor]:
        if self._dropout is None:
            return []
        gain, kept = (
            views.full(ArrayType((), dtypes.FLOAT32), 1),
            views.full(ArrayType(shape, dtypes.BOOL), True),
        )
        for primitive, value in self._dropout.numbers:
            first = views.cut(get(value), [0] * value.type.ndim, [1] * value.type.ndim)
            gain = primitive(gain, ew.convert(views.reshape(first, ()), dtypes.FLOAT32))
        for (x, keeps), rearrange in zip(self._dropout.masks, self._masks, strict=True):
            own = get(x.value)
            mask = rearrange(views.broadcast_to(own, (self.softmax.size // own.size, *own.shape)))
            kept = ew.bitwise_and(kept, mask if keeps else ew.bitwise_not(mask))
        kept = kept if self._dropout.selects else ew.convert(kept, dtypes.UINT8)
        return [views.broadcast_to(gain, shape[:-2]), kept]

    def _bind_modifiers(
        self, steps: Sequence[Step], shape: Shape, get: Callable[[Value], Tensor]
    ) -> list[Tensor]:
        """The one scale, mask and bias that do what all the `steps` do."""
        batch, scale = shape[:-2], views.full(ArrayType(shape, dtypes.FLOAT32), 1)
        mask, bias = views.full(ArrayType(shape, dtypes.BOOL), True), None
        for step in steps:
            primitive, other = step.primitive, ew.convert(self._bind_placed(step.other, get), dtypes.FLOAT32)
            if step.condition is not None:
                keeps = self._bind_placed(step.condition, get)
                keeps = keeps if step.keeps else ew.bitwise_not(keeps)
                mask = ew.bitwise_and(mask, keeps)
                bias = ew.select(keeps, views.zeros(other.type) if bias is None else bias, other)
            elif primitive in (ew.multiply, ew.divide):
                scale, bias = primitive(scale, other), None if bias is None else primitive(bias, other)
            else:
                other = other if primitive is ew.add else ew.negative(other)
                bias = other if bias is None else ew.add(bias, other)
        bias = views.zeros(scale.type) if bias is None else bias
        return [views.reshape(views.cut(scale, [0] * len(shape), [*batch, 1, 1]), batch), mask, bias]
