"""Finds attention that is spelled out with products, a scale, masks, casts and a softmax.

It runs before differentiation as well as before compiling, because a backward pass hides the pattern.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vktrace.core import dtypes
from vktrace.core.graph import Graph, Node, Value, remove_dead_nodes
from vktrace.core.primitive import Primitive, constant
from vktrace.core.source import attributed_to
from vktrace.core.tensor import Tensor
from vktrace.core.tracing import trace
from vktrace.core.types import ArrayType, Shape
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.attention import attention
from vktrace.ops.matmul import matmul_p, swap_last
from vktrace.ops.reductions import reduce_max, reduce_sum
from vktrace.ops.transcendental import exp

# With fewer keys, the scores are no larger than the operands. More features do not fit in registers.
MIN_KEYS, MAX_FEATURES = 32, 256

_LAYOUTS = (views.reshape_p, views.transpose_p)
# An array's elements in order, as (length, stride) pairs into the weights' [..., query, key] order.
Walk = list[tuple[int, int]]


class _Mismatch(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _Mismatch


def _joined(walk: Walk) -> Walk:
    joined: Walk = []
    for length, stride in walk:
        if joined and joined[-1][1] == length * stride:
            joined[-1] = joined[-1][0] * length, stride
        elif length > 1:
            joined.append((length, stride))
    return joined


def _by_axis(walk: Walk, shape: Shape) -> list[Walk]:
    pending = _joined(walk)
    axes: list[Walk] = []
    for wanted in reversed(shape):
        axes.insert(0, [])
        while wanted > 1:
            length, stride = pending.pop()
            taken = min(length, wanted)
            _require(length % taken == 0 and wanted % taken == 0)
            axes[0].insert(0, (taken, stride))
            pending += [(length // taken, stride * taken)] if taken < length else []
            wanted //= taken
    return axes


def _in_order(x: Tensor, walk: Walk) -> Tensor:
    """`x`, whose leading axes follow `walk`, rearranged as the weights are."""
    lengths = [length for length, _ in walk]
    order = sorted(range(len(walk)), key=lambda axis: -walk[axis][1])
    return views.transpose(views.reshape(x, (*lengths, x.size // math.prod(lengths))), [*order, len(walk)])


class _Step(NamedTuple):
    """One thing that is done to the scores: `node` combines them with `other`."""

    node: Node
    other: Value
    # The views between here and the weights, from the weights down.
    layouts: tuple[Node, ...]


class _Match:
    """Walks down from the product of the weights and the values, or raises `_Mismatch`."""

    def __init__(self, producers: dict[Value, Node], uses: Counter[Value], product: Node, side: int) -> None:
        self.producers, self.uses, self.product, self.side = producers, uses, product, side
        self.value = product.inputs[side]
        self.layouts: list[Node] = []
        *self.batch, rows, columns = self.value.type.shape
        self.queries, self.keys = (columns, rows) if side else (rows, columns)
        self.size = self.value.type.size
        _require(self.size and self.keys >= MIN_KEYS and self.value.type.dtype in dtypes.FLOATS)
        self.walk = self._walk(transposed=bool(side))
        self.steps: list[_Step] = []
        self._softmax()
        self.first_product = self._modifiers()
        # The first product may have its keys on either side, and its batch and queries in another order.
        *batch_walks, first, second = _by_axis(self.walk, self.value.type.shape)
        self.is_transposed = _joined(second) != [(self.keys, 1)]
        self.query_walk, key_walk = (second, first) if self.is_transposed else (first, second)
        self.batch_walk = [pair for walk in batch_walks for pair in walk]
        _require(_joined(key_walk) == [(self.keys, 1)])
        _require(
            _joined(sorted(self.query_walk, key=lambda pair: -pair[1]))
            == _joined([(self.queries, self.keys)])
        )
        features = (
            self.first_product.inputs[0].type.shape[-1],
            product.outputs[0].type.size * self.keys // self.size,
        )
        _require(min(features) > 0 and max(features) <= MAX_FEATURES)

    def _walk(self, transposed: bool) -> Walk:
        plane, matrix = self.queries * self.keys, [(self.queries, self.keys), (self.keys, 1)]
        return [(self.size // plane, plane), *(matrix[::-1] if transposed else matrix)]

    def _maker(self, value: Value, *primitives: Primitive) -> Node | None:
        node = self.producers.get(value)
        return node if node and node.primitive in primitives else None

    def _skip(self, value: Value, *primitives: Primitive) -> Value:
        while node := self._maker(value, *primitives):
            _require(node.primitive is not ew.convert_p or node.inputs[0].type.dtype in dtypes.FLOATS)
            value = node.inputs[0]
        return value

    def _descend(self, *primitives: Primitive, is_private: bool = False) -> Node:
        """Pass layouts and casts, and return the node below them, which must be one of `primitives`."""
        while True:
            _require(self.value in self.producers and (not is_private or self.uses[self.value] == 1))
            node = self.producers[self.value]
            if node.primitive not in (*_LAYOUTS, ew.convert_p):
                _require(node.primitive in primitives)
                return node
            if node.primitive is views.transpose_p:
                axes = _by_axis(self.walk, self.value.type.shape)
                self.walk = [
                    pair for axis in views.inverse_order(node.params["order"]) for pair in axes[axis]
                ]
            self.layouts += [node] if node.primitive in _LAYOUTS else []
            self.value = node.inputs[0]
            _require(self.value.type.dtype in dtypes.FLOATS)

    def _folded(self, value: Value, reduction: Primitive) -> Value:
        """What `value` folds over the keys and stretches back."""
        # The peak cancels, so its derivative does not matter. The total's does.
        passed = (ew.convert_p, ew.stop_gradient) if reduction is reduce_max else (ew.convert_p,)
        stretched = self._maker(self._skip(value, *passed), views.broadcast_p)
        _require(stretched)
        assert stretched is not None
        node = self._maker(self._skip(stretched.inputs[0], views.reshape_p, *passed), reduction)
        _require(node and len(node.params["axes"]) == 1 and node.inputs[0].type.shape == value.type.shape)
        assert node is not None
        (axis,), shape = node.params["axes"], value.type.shape
        _require(stretched.inputs[0].type.shape == (*shape[:axis], 1, *shape[axis + 1 :]))
        _require(_joined(_by_axis(self.walk, shape)[axis]) == [(self.keys, 1)])
        return self._skip(node.inputs[0], *passed)

    def _softmax(self) -> None:
        # Weights that something else reads must be stored anyway.
        self.value, total = self._descend(ew.divide, is_private=True).inputs
        _require(self._folded(total, reduce_sum) is self._skip(self.value, ew.convert_p))
        (self.value,) = self._descend(exp).inputs
        if subtraction := self._maker(self._skip(self.value, ew.convert_p), ew.subtract):
            scores, peak = subtraction.inputs
            try:
                if self._folded(peak, reduce_max) is self._skip(scores, ew.convert_p):
                    self.value = scores
                    return
            except _Mismatch:
                pass
        raise _Mismatch  # With no peak taken out, overflow is part of what the program computes.

    def _is_scalar(self, value: Value) -> bool:
        return self._skip_layouts(value).type.size == 1

    def _skip_layouts(self, value: Value) -> Value:
        while node := self._maker(value, *_LAYOUTS, views.broadcast_p, ew.convert_p):
            value = node.inputs[0]
        return value

    def _leads_to_product(self, value: Value, depth: int = 12) -> bool:
        node = self.producers.get(value)
        if node is None or node.primitive in (views.broadcast_p, constant) or not depth:
            return False
        passes = node.primitive in (
            *_LAYOUTS,
            ew.convert_p,
            ew.add,
            ew.subtract,
            ew.multiply,
            ew.divide,
            ew.select,
        )
        return node.primitive is matmul_p or (
            passes and any(self._leads_to_product(x, depth - 1) for x in node.inputs)
        )

    def _modifiers(self) -> Node:
        while True:
            node = self._descend(matmul_p, ew.add, ew.subtract, ew.multiply, ew.divide, ew.select)
            if node.primitive is matmul_p:
                return node
            self.value, other = node.inputs[-2:]
            if node.primitive not in (ew.subtract, ew.divide) and not self._leads_to_product(self.value):
                self.value, other = other, self.value
            _require(node.primitive not in (ew.multiply, ew.divide) or self._is_scalar(other))
            self.steps.append(_Step(node, other, tuple(self.layouts)))

    def bind(self, get: Callable[[Value], Tensor]) -> Tensor:
        """The result of `self.product`, from the attention primitive."""
        shape = (*self.batch, self.queries, self.keys)

        def arranged(value: Value, step: _Step) -> Tensor:
            x = get(value)
            for layout in reversed(step.layouts):
                (x,) = layout.apply([x])
            return swap_last(x) if self.side else x

        scale = views.full(ArrayType(shape, dtypes.FLOAT32), 1)
        mask, bias = views.full(ArrayType(shape, dtypes.BOOL), True), None
        for step in reversed(self.steps):
            primitive, other = step.node.primitive, ew.convert(arranged(step.other, step), dtypes.FLOAT32)
            if primitive in (ew.multiply, ew.divide):
                scale, bias = primitive(scale, other), None if bias is None else primitive(bias, other)
            elif primitive is ew.select:
                keeps = arranged(step.node.inputs[0], step)
                keeps = keeps if step.other is step.node.inputs[2] else ew.bitwise_not(keeps)
                mask = ew.bitwise_and(mask, keeps)
                bias = ew.select(keeps, views.zeros(other.type) if bias is None else bias, other)
            else:
                other = other if primitive is ew.add else ew.negative(other)
                bias = other if bias is None else ew.add(bias, other)
        bias = views.zeros(scale.type) if bias is None else bias
        scale = views.reshape(views.cut(scale, [0] * len(shape), [*self.batch, 1, 1]), self.batch)

        left, right = map(get, self.first_product.inputs)
        q, k = (swap_last(right), left) if self.is_transposed else (left, swap_last(right))
        q = views.reshape(_in_order(q, self.batch_walk + self.query_walk), (*shape[:-1], q.shape[-1]))
        k = views.reshape(_in_order(k, self.batch_walk), (*self.batch, *k.shape[-2:]))
        v = get(self.product.inputs[1 - self.side])
        operands = [q, k, swap_last(v) if self.side else v, scale, mask, bias]
        out = attention.bind(operands, {"dtype": self.product.params["dtype"]})[0]
        return swap_last(out) if self.side else out


def recognise_attention(graph: Graph) -> Graph:
    """The graph with the attention primitive in the place of each spelled-out attention."""
    if not any(node.primitive is exp for node in graph.nodes):
        return graph
    graph = remove_dead_nodes(graph)
    producers = {value: node for node in graph.nodes for value in node.outputs}
    uses = Counter([*(value for node in graph.nodes for value in node.inputs), *graph.outputs])
    matches = {}
    for node in graph.nodes:
        for side in (0, 1) if node.primitive is matmul_p else ():
            try:
                matches[node] = _Match(producers, uses, node, side)
            except _Mismatch:
                continue
    if not matches:
        return graph

    def rewritten(*inputs: Tensor) -> Sequence[Tensor]:
        known = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            with attributed_to(node.source):
                results = (
                    [matches[node].bind(known.__getitem__)]
                    if node in matches
                    else node.apply([known[x] for x in node.inputs])
                )
            known.update(zip(node.outputs, results, strict=True))
        return [known[value] for value in graph.outputs]

    return remove_dead_nodes(trace(rewritten, graph.input_types, names=[x.name for x in graph.inputs]).graph)
