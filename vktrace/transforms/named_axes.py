"""The named axes of `vmap`, and the two primitives through which its examples see each other.

A named `vmap` maps one more array, which numbers the examples, and a collective takes that number as an
operand. Only this `vmap` batches it, so a batching rule knows whose turn it is, even inside a loop.
"""

import contextlib
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from vktrace.core.errors import UnsupportedError, UsageError
from vktrace.core.primitive import Primitive
from vktrace.core.tensor import Tensor
from vktrace.ops import views
from vktrace.ops.indexing import gather
from vktrace.ops.reductions import reduce_sum


class UnboundAxisError(UsageError, NameError):
    """No enclosing `vmap` has this `axis_name`."""


class NamedAxis(NamedTuple):
    name: Hashable
    size: int
    # The number of the example that is being traced.
    example: Tensor


class _Enclosing(threading.local):
    axes: tuple[NamedAxis, ...] = ()


_enclosing = _Enclosing()


@contextlib.contextmanager
def inside(axis: NamedAxis) -> Iterator[None]:
    outer, _enclosing.axes = _enclosing.axes, (*_enclosing.axes, axis)
    try:
        yield
    finally:
        _enclosing.axes = outer


def names_and_sizes() -> tuple[tuple[Hashable, int], ...]:
    """All that a function can learn of the axes without capturing a tracer, and so a key for its traces."""
    return tuple(axis[:2] for axis in _enclosing.axes)


def find(operation: str, name: Hashable) -> NamedAxis:
    for axis in reversed(_enclosing.axes):
        if axis.name == name:
            return axis
    bound = ", ".join(repr(axis.name) for axis in _enclosing.axes)
    raise UnboundAxisError(
        f"{operation} got the unbound axis name {name!r}."
        + (f" The names here are {bound}." if bound else ""),
        f"call it under `vmap(..., axis_name={name!r})`.",
    )


def _own_turn(operands: Sequence[Tensor], batched: Sequence[bool], length: int, size: int) -> Tensor:
    if length != size:
        raise UnsupportedError(f"A collective over {size} examples cannot be mapped over {length} here.")
    return views.with_batch_axis(operands[:1], batched[:1], size)[0]


def _sum_batch(operands: Sequence[Tensor], batched: Sequence[bool], length: int, size: int) -> Any:
    if not batched[1]:
        return [sum_of_examples(*operands, size=size)], [True]
    return [reduce_sum.over(_own_turn(operands, batched, length, size), [0])], [False]


def _stack_batch(operands: Sequence[Tensor], batched: Sequence[bool], length: int, size: int) -> Any:
    if not batched[1]:
        return [views.move_axis(stack_of_examples(*operands, size=size), 1, 0)], [True]
    return [_own_turn(operands, batched, length, size)], [False]


# (x, example) -> the sum of every example's `x`.
sum_of_examples: Primitive = Primitive(
    "sum_of_examples",
    infer=lambda x, example, size: x,
    jvp=(lambda tangent, out, x, example, size: sum_of_examples(tangent, example, size=size),),
    transpose=(lambda cotangent, out, x, example, size: sum_of_examples(cotangent, example, size=size),),
    joint_batch=_sum_batch,
)

# (x, example) -> every example's `x`, along a new first axis.
stack_of_examples: Primitive = Primitive(
    "stack_of_examples",
    infer=lambda x, example, size: x.with_shape((size, *x.shape)),
    jvp=(lambda tangent, out, x, example, size: stack_of_examples(tangent, example, size=size),),
    transpose=(
        lambda cotangent, out, x, example, size: gather(
            sum_of_examples(cotangent, example, size=size), example
        ),
    ),
    joint_batch=_stack_batch,
    on_words=lambda x, example, size: stack_of_examples(x, example, size=size),
)
