"""Finds the `while_loop` of each example in one that `vmap` made of them.

Such a loop runs while any example's test holds, and keeps the others as they are:

    while any(test(carry)):
        carry = select(test(carry), step(carry), carry)

The `any` is all that the examples share, and a kernel whose examples stop by themselves does without it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from vktrace.compiler.passes.simplify import trace_simplified
from vktrace.core import dtypes
from vktrace.core.graph import Graph, Node, Value, remove_dead_nodes
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.reductions import reduce_max, reduce_or

Producers = Mapping[Value, Node]


class Uneven(NamedTuple):
    """Both take the inputs of the loop's body."""

    test: Graph
    # It gives the carry after the flag.
    step: Graph


def uneven_loop(body: Graph) -> Uneven | None:
    """The parts of the body of a `repeat_while`, if it has that form."""
    producers = {value: node for node in body.nodes for value in node.outputs}
    flag = body.outputs[0]
    if flag not in producers or producers[flag].primitive is not ew.convert_p:
        return None
    # An example's own test may end in an `any` too.
    tests = reversed(_beneath_any(producers[flag].inputs[0], producers))
    found = (_parts(body, x, producers) for x in tests if x.type.size > 1 and x.type.dtype == dtypes.BOOL)
    return next(filter(None, found), None)


def _parts(body: Graph, next_test: Value, producers: Producers) -> Uneven | None:
    outputs, tests, steps = body.outputs[1:], set(), []
    for old, new in zip(body.inputs[len(body.inputs) - len(outputs) :], outputs, strict=True):
        test, step = _unmasked(old, new, next_test.type.size, producers)
        tests.add(test)
        steps.append(step)
    if len(tests) != 1 or (test := tests.pop()) is None:
        return None
    found = Uneven(_part(body, [test]), _part(body, steps))
    return found if _tests_what_it_masks(body, found.test, next_test) else None


def _part(graph: Graph, outputs: Sequence[Value]) -> Graph:
    return remove_dead_nodes(replace(graph, outputs=tuple(outputs)))


def _unreshaped(value: Value, producers: Producers) -> Value:
    node = producers.get(value)
    return node.inputs[0] if node and node.primitive is views.reshape_p else value


def _beneath_any(value: Value, producers: Producers) -> list[Value]:
    """`value`, and the ever finer booleans of which it says, for each of its positions, whether any holds."""
    node = producers.get(value := _unreshaped(value, producers))
    if node is None or node.primitive not in (reduce_or, reduce_max):
        return [value]
    is_trailing = min(node.params["axes"]) == value.type.ndim
    return [value, *(_beneath_any(node.inputs[0], producers) if is_trailing else ())]


def _mask_source(mask: Value, producers: Producers) -> Value:
    """What a mask repeats, if each element of that covers one run of the mask."""
    node = producers.get(mask := _unreshaped(mask, producers))
    if node is None or node.primitive is not views.broadcast_p:
        return mask
    narrow = node.inputs[0].type.shape
    leading = max((axis + 1 for axis, length in enumerate(narrow) if length > 1), default=0)
    return _mask_source(node.inputs[0], producers) if narrow[:leading] == mask.type.shape[:leading] else mask


def _unmasked(old: Value, new: Value, examples: int, producers: Producers) -> tuple[Value | None, Value]:
    """The test that chooses between `old` and the step, and the step. Each `vmap` adds a coarser choice."""
    coarser: list[list[Value]] = []
    while (node := producers.get(new)) and node.primitive is ew.select and node.inputs[2] is old:
        mask, new = _mask_source(node.inputs[0], producers), node.inputs[1]
        if mask.type.size == examples:
            return mask if all(mask in finer for finer in coarser) else None, new
        coarser.append(_beneath_any(mask, producers))
    return None, new


def _tests_what_it_masks(body: Graph, test: Graph, next_test: Value) -> bool:
    """Whether the flag comes from the next step's mask. Equal computations simplify to one value."""
    first = len(body.inputs) - len(body.outputs)

    def both(*inputs: Tensor) -> list[Tensor]:
        tested, *carry = _part(body, [next_test, *body.outputs]).apply(inputs)
        return [tested, *test.apply([*inputs[:first], *carry])]

    tested, mask = trace_simplified(both, body.input_types, [x.name for x in body.inputs]).outputs
    return tested is mask
