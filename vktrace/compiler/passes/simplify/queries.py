"""What a rule may ask about a traced value: the node that made it, and whether it is a known number."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vktrace.compiler.passes.precompute import Precomputer
from vktrace.core import dtypes
from vktrace.core.graph import Value
from vktrace.core.primitive import Primitive
from vktrace.core.tensor import Tensor
from vktrace.core.tracer import Trace, Tracer
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.view_family import is_plain_view


class KnowingTrace(Trace):
    """What the simplifier knows of the values that it has recorded."""

    def __init__(self) -> None:
        super().__init__()
        self.uniform: dict[Value, np.ndarray] = {}
        self.precompute = Precomputer()


class Producer(NamedTuple):
    """A node that has been traced, with tensors for its operands."""

    operands: list[Tensor]
    params: Mapping[str, Any]

    @property
    def operand(self) -> Tensor:
        return self.operands[0]


def producer(x: Tensor, primitive: Primitive) -> Producer | None:
    """The node that made the traced `x`, if it is a use of `primitive`."""
    assert isinstance(x, Tracer)
    node = x.recorder.producers.get(x.value)
    if node is None or node.primitive is not primitive:
        return None
    return Producer([Tracer(x.recorder, value) for value in node.inputs], node.params)


def beneath(x: Tensor, view: Primitive) -> Tensor:
    """What the traced `x` is a view of, if it is that kind of view, and otherwise `x`."""
    found = producer(x, view)
    return found.operand if found else x


def counted_axis(x: Tensor) -> int | None:
    """The axis along which `x` counts from 0, if it is a stretched iota."""
    narrow = beneath(x, views.broadcast_p)
    is_iota = producer(beneath(narrow, views.reshape_p), views.iota_p) is not None
    return narrow.shape.index(narrow.size) if is_iota and narrow.size in narrow.shape else None


def is_one_in_each_row(x: Tensor, indices: Sequence[Tensor]) -> bool:
    """Whether all indices but the last count through the first axes of `x`, so that no place repeats."""
    *rows, column = indices
    leading = x.shape[: len(rows)]
    if not rows or column.shape not in (leading, (*leading, 1)):
        return False
    return all(
        counted_axis(row) == axis or (leading[axis] == 1 and uniform_value(row) == 0)
        for axis, row in enumerate(rows)
    )


def without_widening(x: Tensor, dtype: np.dtype) -> Tensor:
    """`x` in the 16-bit `dtype`, if that is exact because it was cast up from there."""
    assert isinstance(x, Tracer)
    if (node := x.recorder.producers.get(x.value)) and is_plain_view(node.primitive):
        return node.apply([without_widening(Tracer(x.recorder, node.inputs[0]), dtype)])[0]
    found = producer(x, ew.convert_p)
    return found.operand if found and found.operand.dtype == dtype and dtype in dtypes.HALVES else x


def uniform_value(x: Tensor) -> np.ndarray | None:
    """The number that every element of `x` is, where `x` is traced inside `simplify` and that is known."""
    assert isinstance(x, Tracer) and isinstance(x.recorder, KnowingTrace)
    return x.recorder.uniform.get(x.value)


def precomputed(x: Tensor) -> Tensor:
    """`x`, traced inside `simplify`, as a constant if it depends on no argument and is cheap enough."""
    assert isinstance(x, Tracer) and isinstance(x.recorder, KnowingTrace)
    return x.recorder.precompute(x)
