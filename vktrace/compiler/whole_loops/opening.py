"""Traces the bodies of a loop into a `Nest`."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from vktrace.compiler.passes.simplify import producer
from vktrace.compiler.primitives import copy, empty, is_formula, repeat, repeat_while
from vktrace.compiler.whole_loops import expansions
from vktrace.compiler.whole_loops.nest import (
    Branches,
    Carry,
    Control,
    Declined,
    Loop,
    Nest,
    Patch,
    placeholder,
)
from vktrace.compiler.whole_loops.uneven import uneven_loop
from vktrace.core import dtypes
from vktrace.core.graph import Graph, Node, Value
from vktrace.core.primitive import constant
from vktrace.core.tensor import Tensor
from vktrace.core.tracer import Tracer
from vktrace.core.tracing import trace
from vktrace.core.types import ArrayType
from vktrace.ops import elementwise as ew
from vktrace.ops import indexing, views
from vktrace.ops.attention import attention, attention_backward
from vktrace.ops.matmul import matmul_p
from vktrace.ops.ordering import after, unstored
from vktrace.ops.promotion import widened_if_half
from vktrace.ops.reductions import Cumulative, Reduction
from vktrace.transforms.branches import cond_p

_EXPANDED = (matmul_p, indexing.argsort, indexing.update_slice, indexing.scatter)


class _Update(NamedTuple):
    """An `update_slice` or a `scatter`, as it was before its expansion."""

    node: Node
    operands: list[Tensor]


def open_up(node: Node, operands: list[Tensor]) -> Nest:
    """The nest of a `repeat` or a `repeat_while`, whose operands are traced inside `simplify`."""
    assert isinstance(operands[0], Tracer)
    nest = Nest(operands[0].recorder.producers, list(map(_value, operands)))
    _Opener(nest).visit(None, node, operands)
    return nest


def _value(x: Tensor) -> Value:
    assert isinstance(x, Tracer)
    return x.value


class _Opener:
    def __init__(self, nest: Nest) -> None:
        self._nest = nest
        self._updates: dict[Value, _Update] = {}

    def _run(self, graph: Graph, operands: Sequence[Tensor], where: Control | None) -> list[Tensor]:
        return graph.interpret(operands, functools.partial(self.visit, where))

    def _placed(self, x: Tensor) -> Value:
        """Asking for its home puts it in the nest's order."""
        self._nest.home(_value(x))
        return _value(x)

    def _placeholders(
        self, types: Sequence[ArrayType], owner: Loop | Branches, home: Control | None
    ) -> list[Tensor]:
        if not all(type.size for type in types):
            raise Declined("it carries an empty array")
        made = [placeholder(type=type, key=object()) for type in types]
        for x in made:
            self._nest.define(_value(x), owner, home)
        return made

    def visit(self, where: Control | None, node: Node, operands: list[Tensor]) -> list[Tensor]:
        primitive = node.primitive
        if node.has_effects:
            raise Declined("its body has effects")
        if primitive in (repeat, repeat_while):
            return self._loop(node, operands, where)
        if primitive is cond_p:
            return self._branches(node, operands, where)
        if (result := self._expanded(node, operands)) is not None:
            return [result]
        if is_formula(node) or primitive is constant:
            return node.apply(operands)
        # Attention would have to hold its scores, which its own kernels never do.
        if primitive.expand is None or primitive in (attention, attention_backward):
            raise Declined(f"its body has {primitive} {node.outputs[0].type}")
        expansion = functools.partial(primitive.expand, **node.params)
        traced = trace(lambda *own: _listed(expansion(*own)), [x.type for x in operands])
        return self._run(traced.graph, [*traced.captured, *operands], where)

    def _expanded(self, node: Node, operands: list[Tensor]) -> Tensor | None:
        primitive = node.primitive
        if primitive in (after, copy, unstored):
            return operands[0]
        if primitive is empty:
            return views.zeros(node.outputs[0].type)
        if primitive not in _EXPANDED and not isinstance(primitive, Reduction | Cumulative):
            return None
        is_fixed = [self._nest.home(_value(x)) is None for x in operands]
        if all(is_fixed):  # It is computed beforehand, by the operation's own kernel.
            return node.apply(operands)[0]
        if primitive is matmul_p:
            return expansions.product(operands[0], operands[1], node.params["dtype"], is_fixed)
        if isinstance(primitive, Reduction):
            return ew.convert(node.apply([widened_if_half(operands[0])])[0], operands[0].dtype)
        if isinstance(primitive, Cumulative):
            return expansions.cumulative(primitive, operands[0])
        if primitive is indexing.argsort:
            return expansions.argsort(operands[0])
        expand = expansions.scatter if primitive is indexing.scatter else expansions.update_slice
        result = expand(*operands, **node.params)
        # Otherwise it was simplified to an earlier value, and `_patches` would go round in a circle.
        if (choice := producer(result, ew.select)) and _value(choice.operands[2]) is _value(operands[0]):
            self._updates[_value(result)] = _Update(node, operands)
        return result

    def _loop(self, node: Node, operands: list[Tensor], where: Control | None) -> list[Tensor]:
        body, count = node.params["body"], node.params.get("count")
        consts, firsts = operands[: -len(node.outputs)], operands[-len(node.outputs) :]
        self._nest.controls.append(loop := Loop(where, count))
        uneven = uneven_loop(body) if count is None else None
        if uneven:
            firsts = [*self._run(uneven.test, operands, where), *firsts[1:]]
        firsts = [views.zeros(x.type) if producer(x, empty) else x for x in firsts]
        first_values = list(map(self._placed, firsts))
        olds = self._placeholders([x.type for x in firsts], loop, loop)
        if uneven:
            flag = views.zeros(node.outputs[0].type)
            steps = self._run(uneven.step, [*consts, flag, *olds[1:]], loop)
            news = [ew.select(_covering(olds[0], x), x, old) for x, old in zip(steps, olds[1:], strict=True)]
            news = [*self._run(uneven.test, [*consts, flag, *news], loop), *news]
        else:
            news = self._run(body, [*consts, *olds], loop)
        changes = [(self._placed(new), self._patches(old, new)) for old, new in zip(olds, news, strict=True)]
        lasts = self._placeholders([x.type for x in firsts], loop, where)
        for first, old, (new, patches), last in zip(first_values, olds, changes, lasts, strict=True):
            loop.carries.append(Carry(first, _value(old), new, _value(last), patches))
        return [flag, *lasts[1:]] if uneven else lasts

    def _branches(self, node: Node, operands: list[Tensor], where: Control | None) -> list[Tensor]:
        self._nest.controls.append(branches := Branches(where, self._placed(operands[0])))
        for graph in node.params["branches"]:
            branches.outputs.append(list(map(self._placed, self._run(graph, operands[1:], branches))))
        results = self._placeholders([x.type for x in node.outputs], branches, where)
        branches.results += map(_value, results)
        return results

    def _patches(self, old: Tensor, new: Tensor) -> tuple[Patch, ...]:
        """The updates that lead from `old` to `new`, if nothing else does."""
        patches: list[Patch] = []
        masks: list[Tensor] = []
        while _value(new) is not _value(old):
            if update := self._updates.get(_value(new)):
                if (patch := self._patch(update, masks)) is None:
                    return ()
                patches.insert(0, patch)
                new = update.operands[0]
            elif (choice := producer(new, ew.select)) and _value(choice.operands[2]) is _value(old):
                masks.append(choice.operands[0])
                new = choice.operands[1]
            elif inner := producer(new, views.reshape_p):
                new = inner.operand
            else:
                return ()
        return tuple(patches)

    def _patch(self, change: _Update, masks: Sequence[Tensor]) -> Patch | None:
        x, update, *places = change.operands
        params: dict[str, Any] = {}
        allowed, is_distinct = views.full(update.type.with_dtype(dtypes.BOOL), True), True
        if change.node.primitive is indexing.update_slice:
            view, params = indexing.dynamic_slice, {"shape": update.shape}
        else:
            view, counted = indexing.gather, expansions.counted_axes(x, places)
            is_distinct = math.prod(x.shape[axis] for axis in counted) == places[0].size
            allowed = _covering(indexing.in_range(x, places), update)
            if combine := indexing.SCATTER_MODES[change.node.params["mode"]]:
                if not is_distinct:
                    return None
                update = combine(view(x, *places), update)
        for mask in masks:
            allowed = allowed & view(views.reshape(mask, x.shape), *places, **params)
        window = Node(view, (_value(x), *map(self._placed, places)), (_value(update),), params)
        return Patch(window, self._placed(update), self._placed(allowed), is_distinct)


def _listed(results: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)


def _covering(mask: Tensor, x: Tensor) -> Tensor:
    """Each element of the mask, repeated for its run of `x`."""
    leading = next((n for n in range(x.ndim + 1) if math.prod(x.shape[:n]) == mask.size), None)
    rows = x.shape if leading is not None else (mask.size, x.size // mask.size)
    narrow = [length if axis < (1 if leading is None else leading) else 1 for axis, length in enumerate(rows)]
    return views.reshape(views.broadcast_to(views.reshape(mask, narrow), rows), x.shape)
