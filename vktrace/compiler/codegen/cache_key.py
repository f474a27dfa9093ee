"""Recognises groups that would give the same GLSL, such as those of a network's repeated layers."""

from collections.abc import Hashable, Sequence
from typing import Any

from vktrace.compiler.fusion.groups import Group
from vktrace.compiler.fusion.placement import Fusion
from vktrace.core.graph import Node, Value
from vktrace.ops.views import pad_p


def cache_key(fusion: Fusion, groups: Sequence[Group]) -> tuple[Hashable, list[Value]]:
    """All that the kernel's text depends on, and the values that it names, in the order in which it does."""
    numbers: dict[Value, int] = {}
    parts: list[Any] = []

    def visit(node: Node) -> None:
        for operand in node.inputs:
            if operand in numbers:
                continue
            if operand in fusion.roots:
                numbers[operand] = len(numbers)
                parts.append(operand.type)
            else:
                visit(fusion.roots.producers[operand])
        params = repr(node.params) if node.primitive is pad_p else tuple(node.params.items())
        results = tuple((value.type, value in fusion.stored) for value in node.outputs)
        parts.append((node.primitive, params, tuple(map(numbers.get, node.inputs)), results))
        for value in node.outputs:
            numbers[value] = len(numbers)

    for group in (*(lead for each in groups for lead in each.leads), *groups):
        parts.append((group.size, group.columns, group.is_strided, group.points))
        for node, *place in group.members:
            visit(node)
            parts.append(tuple(place))
        parts.append(tuple((numbers[new], numbers[old]) for new, old in group.replaces.items()))
        parts.append(tuple(map(numbers.get, group.publishes)))
    return tuple(parts), list(numbers)
