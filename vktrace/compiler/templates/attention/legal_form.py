"""Rewrites attention for its kernels: picks a template, and pads to its blocks."""

import math
from collections.abc import Sequence

import numpy as np

from vktrace.compiler.device_model import DeviceModel
from vktrace.compiler.passes.legalize import legal_form
from vktrace.compiler.passes.memory_order import lies_in_order
from vktrace.compiler.passes.simplify import without_widening
from vktrace.compiler.primitives import copy, rearranged
from vktrace.compiler.sizes import (
    ceil_div,
    round_up,
    split_length,
)
from vktrace.compiler.target import Target
from vktrace.compiler.template import plans_for
from vktrace.compiler.templates.attention.dropout import has_weights, kind_of, operands_for_kernel
from vktrace.compiler.templates.attention.flash import (
    MIN_MATRIX_ROWS,
    FlashPlan,
    FlashProblem,
    describe,
    flash,
)
from vktrace.compiler.templates.attention.in_pieces import cut_arrays
from vktrace.compiler.templates.attention.skipping import HiddenKeys
from vktrace.core import dtypes
from vktrace.core.graph import Node
from vktrace.core.reference import expansion
from vktrace.core.tensor import Tensor
from vktrace.core.tracer import Tracer
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.attention import attention, attention_backward, cap_and_dropout
from vktrace.ops.checks import replaced
from vktrace.ops.ordering import unstored
from vktrace.ops.reductions import reduce_max, reduce_sum
from vktrace.ops.transcendental import exp

MAX_KEYS = 1 << 14


@legal_form(attention)
def _forward(target: Target, node: Node, *operands: Tensor) -> list[Tensor]:
    return forward(target, *operands, **node.params)


@legal_form(attention_backward)
def _backward(target: Target, node: Node, *operands: Tensor) -> Sequence[Tensor]:
    # The gradient for a few queries is left decomposed. Its scores are small, and its kernels would round the
    # products otherwise than the forward one, whose peaks they must meet.
    is_short = operands[0].shape[-2] < MIN_MATRIX_ROWS
    return expansion(node).apply(list(operands)) if is_short else gradients(target, *operands, **node.params)


def _choose(
    mode: str, operands: Sequence[Tensor], precision: str, target: Target
) -> tuple[FlashProblem, FlashPlan]:
    problem = FlashProblem.of(mode, *(x.type for x in operands[:3]))
    problem = problem._replace(drops=bool(cap_and_dropout(operands[6:])[1]), precision=precision)
    return problem, plans_for(flash, describe, problem, target)[0]


def _trimmed(x: Tensor, shape: Sequence[int], last: int) -> Tensor:
    """Undoes `views.grow` on the `last` axes, and the flattening of the batch axes before them."""
    return views.reshape(views.cut(x, [0] * x.ndim, [len(x), *shape[len(shape) - last :]]), shape)


def _launch(
    problem: FlashProblem,
    plan: FlashPlan,
    operands: Sequence[Tensor],
    extra: Sequence[Tensor],
    dtype: np.dtype,
    model: DeviceModel,
) -> list[Tensor]:
    """`extra` holds, for a gradient, the cotangent and then arrays with one number for each query."""
    q, k, v, scale = operands[:4]
    inner, dropout = cap_and_dropout(operands[6:])
    mask, bias, *inner = map(unstored, (*operands[4:6], *inner))
    query_block, key_block = (plan.other, plan.own) if plan.mode == "keys" else (plan.own, plan.other)
    queries, keys = round_up(q.shape[-2], query_block), round_up(k.shape[-2], key_block)
    hidden = HiddenKeys(mask, bias, model)
    arrays = [views.grow(x, plan.width) for x in (q, k, v, *extra[:1])]
    arrays, second_pieces = cut_arrays(arrays) if plan.in_pieces else (arrays, [])
    formulas = [
        scale,
        views.grow(mask, queries, keys, fill=False),
        views.grow(views.grow(bias, queries, k.shape[-2]), keys, fill=-math.inf),
        hidden.may_skip(q, k, v, scale, extra[0] if extra else None, inner, *dropout[:1]),
        *hidden.spans(query_block),
        *(views.grow(x, queries) for x in extra[1:]),
        *inner[:1],
        *(views.grow(x, queries, keys) for x in inner[1:]),
        *operands_for_kernel(dropout, queries, keys),
    ]
    flat = [
        views.reshape(x, (scale.size, *x.shape[scale.ndim :]))
        for x in (*arrays, *map(unstored, formulas), *second_pieces)
    ]
    plan = plan._replace(is_capped=bool(inner), dropout=kind_of(dropout))
    return flash.bind(flat, {"problem": problem, "plan": plan, "dtype": dtype})


def _narrowed(operands: Sequence[Tensor]) -> list[Tensor]:
    """Programs often take the first product in float32 for its range, which tensor cores give anyway."""
    q, k = (without_widening(x, operands[2].dtype) for x in operands[:2])
    return [q, k, *operands[2:]] if q.dtype == k.dtype else list(operands)


def forward(
    target: Target, *given: Tensor, dtype: np.dtype, precision: str = "highest", is_part: bool = False
) -> list[Tensor]:
    q, k, v, *_ = operands = _narrowed(given)
    (problem, plan), keys = _choose("forward", operands, precision, target), k.shape[-2]
    groups = math.prod(q.shape[:-2]) * ceil_div(q.shape[-2], plan.own)
    filling_device = target.model.multiplying_groups_per_core * target.cores // groups
    wanted = min(filling_device, _most_parts(plan, keys, target.model))
    parts, length = split_length(keys, max(wanted, ceil_div(keys, MAX_KEYS)), 128)
    if parts > 1 and not is_part:
        return _in_parts(target, operands, parts, length, dtype, precision)
    out, peak, total = _launch(problem, plan._replace(divides=not is_part), operands, [], dtype, target.model)
    return [
        _trimmed(out, (*q.shape[:-1], v.shape[-1]), 2),
        *(_trimmed(x, q.shape[:-1], 1) for x in (peak, total)),
    ]


def _most_parts(plan: FlashPlan, keys: int, model: DeviceModel) -> int:
    if not plan.is_decoding:
        return keys // model.shortest_attention_part
    is_long = plan.own * keys * plan.width > model.most_unsplit_attention
    return keys // model.shortest_decoding_part if is_long else 1


def _in_parts(
    target: Target, operands: Sequence[Tensor], parts: int, length: int, dtype: np.dtype, precision: str
) -> list[Tensor]:
    """Few queries cannot occupy the device, so parts of the keys become a batch axis, and merge after."""
    q, k, v, scale, mask, bias, *optional = operands
    dropout = cap_and_dropout(optional)[1]

    def split(x: Tensor, axis: int, fill: float) -> Tensor:
        padded = views.grow(x, parts * length, *x.shape[axis + 1 :], fill=fill)
        return views.move_axis(views.reshape(padded, replaced(x.shape, axis, parts, length)), axis, 0)

    last = q.ndim - 1

    def repeated(x: Tensor) -> Tensor:
        return views.with_batch_axis([x], [False], parts)[0]

    pieces = (
        repeated(q),
        split(k, last - 1, 0),
        split(v, last - 1, 0),
        repeated(scale),
        split(mask, last, False),
        split(bias, last, -math.inf),
        *(split(x, last, 0) if x.ndim == q.ndim else repeated(x) for x in optional),
    )
    outs, peaks, totals = forward(target, *pieces, dtype=dtypes.FLOAT32, precision=precision, is_part=True)
    # Repeating the weights for every feature makes the three reductions one kernel, which suits few outputs.
    shape = outs.shape if outs.size <= target.model.small_size else (*peaks.shape, 1)
    peaks, totals = (views.restore_axes(x, [x.ndim], shape) for x in (peaks, totals))
    outs, peaks, totals = (views.move_axis(x, 0, -1) for x in (outs, peaks, totals))
    across = [outs.ndim - 1]
    peak = reduce_max.over(peaks, across)
    shares = exp(peaks - views.restore_axes(peak, across, peaks.shape))
    total = reduce_sum.over(shares * totals, across)
    mixed = reduce_sum.over(views.broadcast_to(shares, outs.shape) * outs, across)
    mixed = mixed / views.broadcast_to(total, mixed.shape)
    if dropout:
        gain, is_live = (
            views.restore_axes(x, range(x.ndim, q.ndim), mixed.shape)
            for x in (dropout[0], has_weights(dropout[1]))
        )
        mixed = ew.select(is_live, mixed * gain, reduce_sum.over(outs, across))
    return [
        ew.convert(mixed, dtype),
        *(views.reshape(views.cut_axis(x, -1, 0, 1), x.shape[:-1]) for x in (peak, total)),
    ]


def _with_features_last(x: Tensor) -> Tensor:
    """JAX's products often give the cotangent transposed. Their epilogue can store it in order instead."""
    assert isinstance(x, Tracer)
    return x if lies_in_order(x.recorder.producers, x.value) else rearranged(x)


def gradients(target: Target, *given: Tensor, precision: str = "highest") -> list[Tensor]:
    """Two kernels compute the weights again, so that neither needs atomics: one by queries, one by keys."""
    operands, (cotangent, out, peak, total) = _narrowed(given[:-4]), given[-4:]
    q, k, v, *_ = operands
    cotangent = _with_features_last(cotangent)
    mean_slope = reduce_sum.over(
        ew.convert(cotangent, dtypes.FLOAT32) * ew.convert(out, dtypes.FLOAT32), [out.ndim - 1]
    )
    extra = [ew.convert(cotangent, v.dtype), peak, copy(1 / total), mean_slope]
    found = [
        x
        for mode in ("queries", "keys")
        for x in _launch(
            *_choose(mode, operands, precision, target), operands, extra, given[0].dtype, target.model
        )
    ]
    return [_trimmed(x, like.shape, 2) for x, like in zip(found, (q, k, v), strict=True)]
