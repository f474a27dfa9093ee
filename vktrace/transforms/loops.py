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
from vktrace.core.tracing import trace
from vktrace.core.types import ArrayType
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.reductions import reduce_or
from vktrace.transforms.batching import batch_graph
from vktrace.transforms.forward import Tangent, jvp_graph
from vktrace.transforms.reverse import vjp_graph
from vktrace.transforms.subgraphs import (
    Flags,
    batch_as,
    batch_flags,
    batched_subgraph,
    check_types,
    chosen,
    filled,
    fixed_point,
    present,
    split,
    spread,
    subgraph,
    tangent_flags,
    types_of,
    varying_flags,
)


def _stacked(types: Sequence[ArrayType], length: int) -> list[ArrayType]:
    return [x.with_shape((length, *x.shape)) for x in types]


def _scan_type(
    *operands: ArrayType, body: Graph, length: int, reverse: bool, const_count: int, carry_count: int
) -> list[ArrayType]:
    consts, carry, x = split(body.input_types, const_count, carry_count)
    new_carry, y = split(body.output_types, carry_count)
    check_types("scan", operands, [*consts, *carry, *_stacked(x, length)])
    check_types("scan's next step", new_carry, carry)
    return [*new_carry, *_stacked(y, length)]


def _scan_numpy(
    *operands: np.ndarray, body: Graph, length: int, reverse: bool, const_count: int, carry_count: int
) -> list[np.ndarray]:
    consts, carry, xs = split(operands, const_count, carry_count)
    rows = []
    for step in reversed(range(length)) if reverse else range(length):
        carry, y = split(evaluate(body, [*consts, *carry, *(x[step] for x in xs)]), carry_count)
        rows.append(y)
    if not length:
        return [*carry, *(np.zeros((0, *y.shape), y.dtype) for y in body.output_types[carry_count:])]
    return [*carry, *map(np.stack, zip(*(rows[::-1] if reverse else rows), strict=True))]


def _scan(
    step: Any, consts: Sequence[Tensor], carry: Sequence[Tensor], xs: Sequence[Tensor], **loop: Any
) -> Any:
    """Bind a scan of `step`, from lists `(consts, carry, x)` to one list. Returns `[carry, ys]`."""
    body = subgraph(step, types_of(consts), types_of(carry), [x.type.with_shape(x.shape[1:]) for x in xs])
    params = {"body": body, **loop, "const_count": len(consts), "carry_count": len(carry)}
    return split(scan_p.bind([*consts, *carry, *xs], params), len(carry))


def _scan_jvp(
    operands: Sequence[Tensor],
    tangents: Sequence[Tangent],
    body: Graph,
    const_count: int,
    carry_count: int,
    **loop: Any,
) -> Any:
    """One loop, in which each group of operands is followed by its tangents."""
    const_flags, carry_flags, x_flags = split(present(tangents), const_count, carry_count)
    carry_flags = fixed_point(
        carry_flags, lambda flags: tangent_flags(body, const_flags + flags + x_flags)[:carry_count]
    )
    groups = const_flags, carry_flags, x_flags
    y_flags: list[bool] = []

    def step(*inputs: list[Tensor]) -> list[Tensor]:
        primals: list[Tensor] = []
        slopes: list[Tangent] = []
        for group, flags in zip(inputs, groups, strict=True):
            primals += group[: len(flags)]
            slopes += spread(group[len(flags) :], flags)
        outputs, slopes = jvp_graph(body, primals, slopes)
        (carry, y), (carry_slopes, y_slopes) = split(outputs, carry_count), split(slopes, carry_count)
        y_flags.extend(present(y_slopes))
        return [*carry, *filled(carry_slopes, carry, carry_flags), *y, *filled(y_slopes, y, y_flags)]

    counts = const_count, carry_count
    paired = [
        [*primals, *filled(slopes, primals, flags)]
        for primals, slopes, flags in zip(
            split(operands, *counts), split(tangents, *counts), groups, strict=True
        )
    ]
    carry, ys = _scan(step, *paired, **loop)
    (carry, carry_slopes), (ys, y_slopes) = split(carry, carry_count), split(ys, len(y_flags))
    return [*carry, *ys], [*spread(carry_slopes, carry_flags), *spread(y_slopes, y_flags)]


def _cotangent_flags(body: Graph, active: Flags, flags: Flags) -> list[bool]:
    """Which inputs get a cotangent when the flagged outputs have one."""
    found: list[bool] = []

    def probe(*inputs: Tensor) -> list[Tensor]:
        outputs, pullback = vjp_graph(body, inputs, active)
        found.extend(present(pullback(spread(chosen(outputs, flags), flags))))
        return []

    trace(probe, body.input_types)
    return found


def _scan_vjp(
    operands: Sequence[Tensor],
    active: Flags,
    body: Graph,
    length: int,
    reverse: bool,
    const_count: int,
    carry_count: int,
) -> Any:
    """Keep every step's carry, and run the body again from it on the way back."""
    counts = const_count, carry_count
    consts, initial, xs = split(operands, *counts)
    const_active, carry_active, x_active = split(active, *counts)
    carry_active = fixed_point(
        carry_active, lambda flags: varying_flags(body, const_active + flags + x_active)[:carry_count]
    )
    body_active = const_active + carry_active + x_active

    def forwards(consts: list[Tensor], carry: list[Tensor], x: list[Tensor]) -> list[Tensor]:
        # Not `body.apply`, because a custom_vjp in it must run its forward rule.
        return [*vjp_graph(body, [*consts, *carry, *x], body_active)[0], *carry]

    final, stacked = _scan(forwards, consts, initial, xs, length=length, reverse=reverse)
    ys, history = split(stacked, len(stacked) - carry_count)

    def pullback(cotangents: Sequence[Tangent]) -> list[Tangent]:
        carry_flags, y_flags = split(present(cotangents), carry_count)
        reached: list[list[bool]] = []

        def one_step_back(flags: list[bool]) -> list[bool]:
            reached[:] = split(_cotangent_flags(body, body_active, flags + y_flags), *counts)
            return reached[1]

        carry_flags = fixed_point(carry_flags, one_step_back)
        const_flags, _, x_flags = reached

        def backwards(consts: list[Tensor], sums: list[Tensor], saved: list[Tensor]) -> list[Tensor]:
            totals, later = split(sums, sum(const_flags))
            carry, x, y_cotangents = split(saved, carry_count, len(xs))
            _, pull = vjp_graph(without_effects(body), [*consts, *carry, *x], body_active)
            shares = split(pull([*spread(later, carry_flags), *spread(y_cotangents, y_flags)]), *counts)
            return [
                *map(ew.add, totals, filled(shares[0], consts, const_flags)),
                *filled(shares[1], carry, carry_flags),
                *filled(shares[2], x, x_flags),
            ]

        start = [
            *(views.zeros(x.type) for x in chosen(consts, const_flags)),
            *filled(cotangents[:carry_count], final, carry_flags),
        ]
        saved = [*history, *xs, *filled(cotangents[carry_count:], ys, y_flags)]
        sums, x_cotangents = _scan(backwards, consts, start, saved, length=length, reverse=not reverse)
        return spread([*sums, *x_cotangents], const_flags + carry_flags + x_flags)

    return [*final, *ys], pullback


def _swap_leading(tensors: Sequence[Tensor], flags: Flags) -> list[Tensor]:
    return [views.move_axis(x, 0, 1) if flag else x for x, flag in zip(tensors, flags, strict=True)]


def _scan_batch(operands: Sequence[Tensor], batched: Flags, size: int, body: Graph, **params: Any) -> Any:
    const_count, carry_count = params["const_count"], params["carry_count"]
    consts, carry, xs = split(operands, const_count, carry_count)
    const_flags, initial_flags, x_flags = split(batched, const_count, carry_count)
    y_flags: list[bool] = []

    def one_step(flags: list[bool]) -> list[bool]:
        flags, y_flags[:] = split(batch_flags(body, const_flags + flags + x_flags, size), carry_count)
        return flags

    carry_flags = fixed_point(initial_flags, one_step)
    body = batched_subgraph(body, const_flags + carry_flags + x_flags, carry_flags + y_flags, size)
    operands = [*consts, *batch_as(carry, initial_flags, carry_flags, size), *_swap_leading(xs, x_flags)]
    carry, ys = split(scan_p.bind(operands, {"body": body, **params}), carry_count)
    return [*carry, *_swap_leading(ys, y_flags)], carry_flags + y_flags


# (consts, carry, xs) -> (carry, ys), where `body` maps (consts, carry, x) to (carry, y). With `reverse`
# the steps run from the last x to the first, and each y still lands beside its x.
scan_p: Primitive = Primitive(
    "scan",
    infer=_scan_type,
    numpy=_scan_numpy,
    joint_jvp=_scan_jvp,
    joint_vjp=_scan_vjp,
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


def _while_jvp(
    operands: Sequence[Tensor], tangents: Sequence[Tangent], condition: Graph, body: Graph, const_count: int
) -> Any:
    (consts, carry), (const_slopes, carry_slopes) = split(operands, const_count), split(tangents, const_count)
    const_flags, count = present(const_slopes), len(carry)
    carry_flags = fixed_point(present(carry_slopes), lambda flags: tangent_flags(body, const_flags + flags))

    def test(consts: list[Tensor], carry: list[Tensor]) -> list[Tensor]:
        return condition.apply([*consts[:const_count], *carry[:count]])

    def step(consts: list[Tensor], carry: list[Tensor]) -> list[Tensor]:
        slopes = spread([*consts[const_count:], *carry[count:]], const_flags + carry_flags)
        carry, slopes = jvp_graph(body, [*consts[:const_count], *carry[:count]], slopes)
        return [*carry, *filled(slopes, carry, carry_flags)]

    consts += filled(const_slopes, consts, const_flags)
    final = _while(test, step, consts, [*carry, *filled(carry_slopes, carry, carry_flags)])
    return final[:count], spread(final[count:], carry_flags)


def _while_vjp(operands: Sequence[Tensor], active: Flags, **params: Any) -> Any:
    const_active, carry_active = split(active, params["const_count"])

    def pullback(cotangents: Sequence[Tangent]) -> list[Tangent]:
        varying = fixed_point(carry_active, lambda flags: varying_flags(params["body"], const_active + flags))
        if any(chosen(present(cotangents), varying)):
            raise ArgumentError(
                "Reverse-mode differentiation cannot pass through while_loop, or through fori_loop with "
                "traced bounds: it would have to store an unknown number of steps.",
                "use `lax.scan`, give fori_loop Python integers as bounds, or differentiate with `jvp`.",
            )
        return [None] * len(operands)

    return while_p.bind(operands, params), pullback


def _while_batch(
    operands: Sequence[Tensor], batched: Flags, size: int, condition: Graph, body: Graph, const_count: int
) -> Any:
    (consts, carry), (const_flags, initial_flags) = split(operands, const_count), split(batched, const_count)
    carry_flags = fixed_point(initial_flags, lambda flags: batch_flags(body, const_flags + flags, size))
    # If examples stop at different times, the loop runs until the last one has, and holds the others still.
    (uneven,) = batch_flags(condition, const_flags + carry_flags, size)
    carry_flags = [flag or uneven for flag in carry_flags]
    flags = const_flags + carry_flags

    def running(consts: list[Tensor], carry: list[Tensor]) -> Tensor:
        return batch_graph(condition, [*consts, *carry], flags, size)[0][0]

    def test(consts: list[Tensor], carry: list[Tensor]) -> list[Tensor]:
        return [reduce_or.over(running(consts, carry), [0] if uneven else [])]

    def step(consts: list[Tensor], carry: list[Tensor]) -> list[Tensor]:
        moved = batch_as(*batch_graph(body, [*consts, *carry], flags, size), carry_flags, size)
        if not uneven:
            return moved
        mask = running(consts, carry)
        return [
            ew.select(views.restore_axes(mask, range(1, old.ndim), old.shape), new, old)
            for new, old in zip(moved, carry, strict=True)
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
