"""Recognises a solve with LU factors, which JAX writes as a gather of rows and two triangular solves.

Whole, that of a tiny matrix is one kernel. `vmap` puts reshapes and transposes between the three steps.
"""

import math
from collections.abc import Collection, Sequence

from vktrace.core.graph import Node
from vktrace.core.primitive import Primitive
from vktrace.core.tensor import Tensor
from vktrace.core.tracer import Tracer
from vktrace.core.types import Shape
from vktrace.jax_plugin._translation.known import known_scalar
from vktrace.jax_plugin._translation.positions import counts_along
from vktrace.ops import elementwise as ew
from vktrace.ops import indexing, linalg, views
from vktrace.ops.linalg.triangular import lu_p


def _operands(x: Tensor, primitive: Primitive) -> list[Tensor]:
    """Those of the node that made `x`, if it is of this primitive."""
    assert isinstance(x, Tracer)
    node = x.recorder.producers.get(x.value)
    return [Tracer(x.recorder, each) for each in node.inputs] if node and node.primitive is primitive else []


def _before(x: Tensor, moves: Collection[Primitive] = (views.reshape_p,)) -> tuple[Tracer, list[Node]]:
    """What `x` was before any such moves, and the moves in their order."""
    assert isinstance(x, Tracer)
    passed: list[Node] = []
    while (node := x.recorder.producers.get(x.value)) and node.primitive in moves:
        x, passed = Tracer(x.recorder, node.inputs[0]), [node, *passed]
    return x, passed


def _is_same(x: Tensor, y: Tensor) -> bool:
    return x.shape == y.shape and _before(x)[0].value is _before(y)[0].value


def factors_with(x: Tensor, position: int) -> list[Tensor] | None:
    """The operand and the three results of an LU decomposition, if `x` is that one of its results."""
    assert isinstance(x, Tracer)
    node = x.recorder.producers.get(x.value)
    if node is None or node.primitive is not lu_p or node.outputs[position] is not x.value:
        return None
    return [Tracer(x.recorder, each) for each in (*node.inputs, *node.outputs)]


def _is_order(index: Tensor, order: Tensor) -> bool:
    """JAX first wraps negative indices around, and a permutation has none."""
    match _operands(_before(index)[0], ew.select):
        case [is_negative, _, given] if _is_same(given, order):
            compared = _operands(is_negative, ew.less)
            is_wrapped = bool(compared) and _is_same(compared[0], order) and known_scalar(compared[1]) == 0
            return is_wrapped and index.shape == order.shape
    return _is_same(index, order)


def _stay_first(shape: Shape, count: int, moves: Sequence[Node]) -> bool:
    """Whether the first `count` axes are first again after the moves, none of which may split an axis."""
    groups = [[axis] if length > 1 else [] for axis, length in enumerate(shape)]
    leading = [axis for group in groups[:count] for axis in group]
    for move in moves:
        if move.primitive is views.transpose_p:
            groups = [groups[axis] for axis in move.params["order"]]
            continue
        remaining, groups = [axis for group in groups for axis in group], []
        for length in move.outputs[0].type.shape:
            groups.append([])
            while (size := math.prod(shape[axis] for axis in groups[-1])) < length:
                groups[-1].append(remaining.pop(0))
            if size != length:
                return False
    return [axis for group in groups for axis in group][: len(leading)] == leading


def _before_ordering(ordered: Tensor, order: Tensor) -> Tensor | None:
    """The matrices of which `ordered` holds the rows in that order."""
    gathered, moves = _before(ordered, (views.reshape_p, views.transpose_p))
    match _operands(gathered, indexing.gather):
        case [b, *batch, index] if len(batch) + 1 == order.ndim and _is_order(index, order):
            is_each = all(x.shape[axis] == 1 or counts_along(x, axis) for axis, x in enumerate(batch))
            if is_each and b.shape == gathered.shape and _stay_first(b.shape, order.ndim, moves):
                for move in moves:
                    (b,) = move.apply([b])
                return b
    return None


def as_lu_solve(packed: Tensor, halfway: Tensor) -> Tensor | None:
    """The solution for the upper triangle of `packed`, if that is the last of the three steps."""
    factors, solved = factors_with(packed, 0), _before(halfway)[0]
    if (
        factors is None
        or solved.shape != halfway.shape
        or not (first := _operands(solved, linalg.solve_lower))
    ):
        return None
    if not _is_same(first[0], packed) or not solved.recorder.producers[solved.value].params["is_unit"]:
        return None
    a, _, _, order = factors
    b = _before_ordering(first[1], order)
    return None if b is None else linalg.lu_solve(a, packed, order, b)
