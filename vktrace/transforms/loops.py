"""The loop primitives, `scan` and `while`, with their derivative and batching rules."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError
from vktrace.core.graph import Graph, without_effects
from vktrace.core.primitive import Primitive
from vktrace.core.reference import evaluate
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.ops import views
from vktrace.ops.reductions import reduce_or
from vktrace.transforms.dependence import loop_flags
from vktrace.transforms.derived import batch_as, batched, batched_subgraph, pushforward
from vktrace.transforms.forward import Tangent
from vktrace.transforms.masking import apply_where, where
from vktrace.transforms.memo import remembering
from vktrace.transforms.scan_gradient import bind_scan, scan_vjp
from vktrace.transforms.subgraphs import (
    Flags,
    check_types,
    chosen,
    either,
    filled,
    fixed_point,
    present,
    split,
    spread,
    subgraph,
    types_of,
)
from vktrace.transforms.trails import unchanged


def _stacked(types: Sequence[ArrayType], length: int) -> list[ArrayType]:
    return [x.with_shape((length, *x.shape)) for x in types]


def _scan_type(
    *operands: ArrayType,
    body: Graph,
    length: int,
    reverse: bool,
    const_count: int,
    carry_count: int,
    is_rerun: bool = False,
) -> list[ArrayType]:
    consts, carry, x = split(body.input_types, const_count, carry_count)
    new_carry, y = split(body.output_types, carry_count)
    check_types("scan", operands, [*consts, *carry, *_stacked(x, length)])
    check_types("scan's next step", new_carry, carry)
    return [*new_carry, *_stacked(y, length)]


def _scan_numpy(
    *operands: np.ndarray,
    body: Graph,
    length: int,
    reverse: bool,
    const_count: int,
    carry_count: int,
    is_rerun: bool = False,
) -> list[np.ndarray]:
    consts, carry, xs = split(operands, const_count, carry_count)
    rows = []
    for step in reversed(range(length)) if reverse else range(length):
        carry, y = split(evaluate(body, [*consts, *carry, *(x[step] for x in xs)]), carry_count)
        rows.append(y)
    if not length:
        return [*carry, *(np.zeros((0, *y.shape), y.dtype) for y in body.output_types[carry_count:])]
    return [*carry, *map(np.stack, zip(*(rows[::-1] if reverse else rows), strict=True))]


@remembering()
def _scan_jvp(
    operands: Sequence[Tensor],
    tangents: Sequence[Tangent],
    body: Graph,
    const_count: int,
    carry_count: int,
    **loop: Any,
) -> Any:
    """One loop, in which each group of operands is followed by its tangents."""
    counts = const_count, carry_count
    flags = loop_flags(present(tangents), *counts, lambda own: pushforward(body, own).flags)
    groups, derivative = split(flags, *counts), pushforward(body, flags)
    carry_flags, (made, y_flags) = groups[1], split(derivative.flags, carry_count)

    def step(*inputs: list[Tensor]) -> list[Tensor]:
        halves = [split(group, len(own)) for group, own in zip(inputs, groups, strict=True)]
        outputs, slopes = derivative.with_gaps([x for side in (0, 1) for half in halves for x in half[side]])
        (carry, y), (carry_slopes, y_slopes) = split(outputs, carry_count), split(slopes, carry_count)
        return [*carry, *filled(carry_slopes, carry, carry_flags), *y, *filled(y_slopes, y, y_flags)]

    paired = [
        [*primals, *filled(slopes, primals, own)]
        for primals, slopes, own in zip(
            split(operands, *counts), split(tangents, *counts), groups, strict=True
        )
    ]
    carry, ys = bind_scan(step, *paired, **loop)
    (carry, carry_slopes), (ys, y_slopes) = split(carry, carry_count), split(ys, len(y_flags))
    # Zeros in the place of no tangent would turn an infinite slope into NaN.
    last = spread(chosen(spread(carry_slopes, carry_flags), made), made)
    if not loop["length"]:
        return [*carry, *ys], [*split(tangents, *counts)[1], *[None] * len(ys)]
    return [*carry, *ys], [*last, *spread(y_slopes, y_flags)]


def _swap_leading(tensors: Sequence[Tensor], flags: Flags) -> list[Tensor]:
    return [views.move_axis(x, 0, 1) if flag else x for x, flag in zip(tensors, flags, strict=True)]


@remembering()
def _scan_batch(operands: Sequence[Tensor], mapped: Flags, size: int, body: Graph, **params: Any) -> Any:
    counts = _, carry_count = params["const_count"], params["carry_count"]
    (consts, carry, xs), (_, initial_flags, x_flags) = split(operands, *counts), split(mapped, *counts)
    flags = loop_flags(mapped, *counts, lambda own: batched(body, own, size).flags)
    carry_flags, y_flags = split(flags, *counts)[1], batched(body, flags, size).flags[carry_count:]
    body = batched_subgraph(body, flags, carry_flags + y_flags, size)
    operands = [*consts, *batch_as(carry, initial_flags, carry_flags, size), *_swap_leading(xs, x_flags)]
    carry, ys = split(scan_p.bind(operands, {"body": body, **params}), carry_count)
    return [*carry, *_swap_leading(ys, y_flags)], carry_flags + y_flags


# (consts, carry, xs) -> (carry, ys), where `body` maps (consts, carry, x) to (carry, y). With `reverse`
# the steps run from the last x to the first, and each y still lands beside its x. `is_rerun` marks a loop
# in which `grad` repeats the steps of another, and so lets the compiler keep their results instead.
scan_p: Primitive = Primitive(
    "scan",
    infer=_scan_type,
    numpy=_scan_numpy,
    joint_jvp=_scan_jvp,
    joint_vjp=scan_vjp,
    joint_batch=_scan_batch,
)


def _while_type(*operands: ArrayType, condition: Graph, body: Graph, const_count: int) -> Sequence[ArrayType]:
    check_types("while_loop's condition", operands, condition.input_types)
    check_types("while_loop's body", operands, body.input_types)
    check_types("while_loop's test", condition.output_types, [ArrayType((), dtypes.BOOL)])
    check_types("while_loop's next step", body.output_types, operands[const_count:])
    return body.output_types


def _while_numpy(*operands: np.ndarray, condition: Graph, body: Graph, const_count: int) -> list[np.ndarray]:
    consts, carry = split(operands, const_count)
    while evaluate(condition, [*consts, *carry])[0]:
        carry = evaluate(body, [*consts, *carry])
    return carry


def _while(test: Any, step: Any, consts: Sequence[Tensor], carry: Sequence[Tensor]) -> list[Tensor]:
    """Bind a loop of two functions of the lists `(consts, carry)`."""
    condition, body = (subgraph(function, types_of(consts), types_of(carry)) for function in (test, step))
    return while_p.bind([*consts, *carry], {"condition": condition, "body": body, "const_count": len(consts)})


@remembering()
def _while_jvp(
    operands: Sequence[Tensor], tangents: Sequence[Tangent], condition: Graph, body: Graph, const_count: int
) -> Any:
    (consts, carry), (const_slopes, carry_slopes) = split(operands, const_count), split(tangents, const_count)
    const_flags, count = present(const_slopes), len(carry)
    carry_flags = fixed_point(
        present(carry_slopes), lambda flags: pushforward(body, const_flags + flags).flags
    )
    derivative = pushforward(body, const_flags + carry_flags)

    def test(consts: list[Tensor], carry: list[Tensor]) -> list[Tensor]:
        return condition.apply([*consts[:const_count], *carry[:count]])

    def step(consts: list[Tensor], carry: list[Tensor]) -> list[Tensor]:
        primals, slopes = [*consts[:const_count], *carry[:count]], [*consts[const_count:], *carry[count:]]
        carry, found = derivative.with_gaps(primals + slopes)
        return [*carry, *filled(found, carry, carry_flags)]

    consts += filled(const_slopes, consts, const_flags)
    final = _while(test, step, consts, [*carry, *filled(carry_slopes, carry, carry_flags)])
    return final[:count], spread(final[count:], carry_flags)


def _while_vjp(operands: Sequence[Tensor], active: Flags, **params: Any) -> Any:
    """A cotangent comes only to results that depend on an active operand."""

    def pullback(cotangents: Sequence[Tangent]) -> list[Tangent]:
        raise ArgumentError(
            "Reverse-mode differentiation cannot pass through while_loop, or through fori_loop with "
            "traced bounds: it would have to store an unknown number of steps.",
            "use `lax.scan`, give fori_loop Python integers as bounds, or differentiate with `jvp`.",
        )

    return while_p.bind(operands, params), pullback


@remembering()
def _while_batch(
    operands: Sequence[Tensor], mapped: Flags, size: int, condition: Graph, body: Graph, const_count: int
) -> Any:
    (consts, carry), (const_flags, initial_flags) = split(operands, const_count), split(mapped, const_count)
    carry_flags = fixed_point(initial_flags, lambda flags: batched(body, const_flags + flags, size).flags)
    # If examples stop at different times, the loop runs until the last one has, and holds the others still.
    (uneven,) = batched(condition, const_flags + carry_flags, size).flags
    changing = [origin != const_count + number for number, origin in enumerate(unchanged(body))]
    if uneven:
        carry_flags = either(carry_flags, changing)
    flags = const_flags + carry_flags
    condition = batched(condition, flags, size).graph

    def test(consts: list[Tensor], carry: list[Tensor]) -> list[Tensor]:
        return [reduce_or.over(condition.apply([*consts, *carry])[0], [0] if uneven else [])]

    def step(consts: list[Tensor], carry: list[Tensor]) -> list[Tensor]:
        if not uneven:
            return batched_subgraph(body, flags, carry_flags, size).apply([*consts, *carry])
        (running,) = without_effects(condition).apply([*consts, *carry])
        moved = apply_where(running, body, [*consts, *carry], flags, carry_flags)
        return [
            where(running, new, old) if changes else old
            for new, old, changes in zip(moved, carry, changing, strict=True)
        ]

    return _while(test, step, consts, batch_as(carry, initial_flags, carry_flags, size)), carry_flags


# (consts, carry) -> carry. Both graphs take (consts, carry); `condition` returns one boolean scalar.
while_p: Primitive = Primitive(
    "while",
    infer=_while_type,
    numpy=_while_numpy,
    joint_jvp=_while_jvp,
    joint_vjp=_while_vjp,
    joint_batch=_while_batch,
)
