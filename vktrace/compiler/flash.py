"""Rewrites attention for its kernels: picks a template, pads to its blocks, and finds the blocks to skip."""

import math
from collections.abc import Sequence

import numpy as np

from vktrace.compiler import tiles
from vktrace.compiler.primitives import FlashPlan, copy, flash
from vktrace.compiler.simplify import precomputed, producer, simplify, uniform_value
from vktrace.compiler.target import Target
from vktrace.compiler.tiling import SMALL_SIZE, ceil_div, power_of_two_above, round_up, split_length
from vktrace.core import dtypes
from vktrace.core.graph import Graph, Node, Value
from vktrace.core.tensor import Tensor
from vktrace.core.tracer import Tracer
from vktrace.core.types import ArrayType
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.attention import LOG2_E, attention, attention_gradients, in_powers_of_two
from vktrace.ops.checks import replaced
from vktrace.ops.ordering import unstored
from vktrace.ops.reductions import reduce_max, reduce_sum
from vktrace.ops.transcendental import exp2

PORTABLE, DECODE, KHR, NV2 = "attention_portable", "attention_decode", "attention_khr", "attention_nv2"
# A key whose bias is this far below the best in its row has no weight, whatever its product.
NEGLIGIBLE = 5000
MAX_KEYS = 1 << 14
MAX_FOLLOWED = 200
# In decoding: the keys that a lane has in flight, and the invocations for one query.
DECODE_STEPS = 4
DECODE_THREADS = 1024
# Past this many multiplications in a workgroup, splitting the keys pays for the merge.
MAX_UNSPLIT_WORK = 1 << 16


def lower_attention(graph: Graph, target: Target) -> Graph:
    def rewrite(node: Node, operands: list[Tensor]) -> list[Tensor] | None:
        if node.primitive is attention:
            return forward(target, *operands, **node.params)
        return gradients(target, *operands) if node.primitive is attention_gradients else None

    has_any = any(node.primitive in (attention, attention_gradients) for node in graph.nodes)
    return simplify(graph, rewrite) if has_any else graph


def choose_plan(mode: str, q: Tensor, k: Tensor, v: Tensor, target: Target) -> FlashPlan:
    own, other = (k.shape[-2], q.shape[-2]) if mode == "keys" else (q.shape[-2], k.shape[-2])
    features, sets = max(q.shape[-1], v.shape[-1]), 1 if mode == "forward" else 2
    fragment = tiles.matrix_shape(q.dtype, target) if q.dtype == v.dtype and own >= 16 else None
    if fragment and target.workgroup_matrices and features <= 128:
        return FlashPlan(
            NV2, mode, 64, 64 if features <= 64 and sets == 2 else 32, round_up(features, 32), 128
        )
    subgroup = target.subgroup_size or 0
    # A subgroup's rows must fit in its registers.
    if fragment and subgroup % fragment.m == 0 and features * fragment.m <= 64 * subgroup and features <= 128:
        width = round_up(features, max(fragment.n, fragment.k))
        for subgroups, block in [(4, 64), (4, 32), (2, 32), (4, 16)]:
            shared = 4 * max(block, subgroups * fragment.m // 2) * (
                width + 8
            ) + 4 * sets * subgroups * fragment.m * (block + 4)
            held = block * fragment.m // subgroup
            fits = held % 8 == 0 and held * sets <= 32 and block >= 2 * max(fragment.n, fragment.k // 2)
            if fits and shared <= target.shared_bytes and subgroups * subgroup <= target.max_invocations:
                return FlashPlan(KHR, mode, subgroups * fragment.m, block, width, subgroups * subgroup)
    if (
        mode == "forward"
        and own <= 8
        and q.dtype == v.dtype
        and (plan := _decoding_plan(q, k, features, target))
    ):
        return plan
    width, rows = round_up(features, 8), min(power_of_two_above(own), 16 // sets)
    # With one row, a wide workgroup reads many keys at once.
    threads = min(max(power_of_two_above(other), 64), 1024 if rows == 1 else 128, target.max_invocations)
    while 4 * sets * rows * (width + threads) + 20 * threads + 512 > target.shared_bytes:
        rows, threads = (rows // 2, threads) if rows > 1 else (1, threads // 2)
    return FlashPlan(PORTABLE, mode, rows, threads, width, threads)


def _decoding_plan(q: Tensor, k: Tensor, features: int, target: Target) -> FlashPlan | None:
    subgroup, width = target.subgroup_size or 0, max(power_of_two_above(features), 8)
    chunks, rows = width * q.itemsize // 16, min(power_of_two_above(q.shape[-2]), 4)
    if chunks > subgroup:
        return None
    wanted = power_of_two_above(ceil_div(k.shape[-2], DECODE_STEPS)) * chunks
    threads = max(min(wanted, DECODE_THREADS // rows, 1 << target.max_invocations.bit_length() - 1), subgroup)
    while threads // subgroup * rows * (4 * width + 8) > target.shared_bytes:
        threads //= 2
    return FlashPlan(DECODE, "forward", rows, threads // chunks * DECODE_STEPS, width, threads)


def _grown(x: Tensor, *lengths: int, fill: float = 0) -> Tensor:
    """`x` with its last axes padded to `lengths`."""
    wanted = (*x.shape[: x.ndim - len(lengths)], *lengths)
    return views.pad(x, [(0, new - old, 0) for old, new in zip(x.shape, wanted, strict=True)], fill)


def _trimmed(x: Tensor, shape: Sequence[int], last: int) -> Tensor:
    """Undoes `_grown` on the `last` axes, and the flattening of the batch axes before them."""
    return views.reshape(views.cut(x, [0] * x.ndim, [len(x), *shape[len(shape) - last :]]), shape)


def _varying_axes(x: Tensor, seen: dict[Value, set[int]]) -> set[int]:
    """The axes along which `x` may change. It is a broadcast along the others."""
    assert isinstance(x, Tracer)
    if x.value not in seen:
        seen[x.value] = {axis for axis, length in enumerate(x.shape) if length > 1}
        if (node := x.recorder.producers.get(x.value)) and len(seen) < MAX_FOLLOWED:
            seen[x.value] &= _follow(node, [Tracer(x.recorder, value) for value in node.inputs], seen)
    return seen[x.value]


def _follow(node: Node, operands: Sequence[Tensor], seen: dict[Value, set[int]]) -> set[int]:
    shape = node.outputs[0].type.shape
    axes = range(max(value.type.ndim for value in node.outputs))
    if isinstance(node.primitive, ew.Elementwise) or node.primitive is views.broadcast_p:
        return {axis for operand in operands for axis in _varying_axes(operand, seen)}
    if node.primitive is views.transpose_p:
        return {axis for axis in axes if node.params["order"][axis] in _varying_axes(operands[0], seen)}
    if node.primitive is not views.reshape_p:
        return set(axes)

    def strides(shape: Sequence[int], axis: int) -> tuple[int, int]:
        return math.prod(shape[axis + 1 :]), math.prod(shape[axis:])

    moving = [strides(operands[0].shape, axis) for axis in _varying_axes(operands[0], seen)]
    # An axis leaves another alone only if its strides lie wholly above or below, and line up with it.
    return {
        axis
        for axis in axes
        for low, high in [strides(shape, axis)]
        if any(low % top and bottom % high for bottom, top in moving)
    }


def _spans(mask: Tensor, bias: Tensor, block: int, key_block: int) -> list[Tensor]:
    """For each block of queries: the first key that matters, the first that is modified, and the end."""
    *batch, queries, keys = mask.shape
    shape = (*batch, ceil_div(queries, block))
    if uniform_value(mask) == 1 and uniform_value(bias) == 0:
        return [views.full(ArrayType(shape, dtypes.INT32), key) for key in (0, keys, keys)]
    if keys <= 2 * key_block and queries <= 8:  # Looking would take longer than skipping saves.
        return [views.full(ArrayType(shape, dtypes.INT32), key) for key in (0, 0, keys)]
    varying, last = _varying_axes(mask, {}) | _varying_axes(bias, {}) | {mask.ndim - 1}, [mask.ndim - 1]
    compact = [length if axis in varying else 1 for axis, length in enumerate(mask.shape)]
    mask, bias = (views.cut(x, [0] * x.ndim, compact) for x in (mask, bias))
    key = views.iota(compact, -1)
    matters = ~(bias < views.restore_axes(reduce_max.over(bias, last), last, bias.shape) - NEGLIGIBLE)
    # As maxima of non-negative numbers, so that zero can pad them.
    candidates = [(matters, keys - key), (~mask | (bias != 0), keys - key), (matters, key + 1)]
    found = []
    for holds, number in candidates:
        rows = reduce_max.over(ew.select(holds, number, views.zeros(key.type)), last)
        size = min(block, rows.shape[-1])
        count = ceil_div(rows.shape[-1], size)
        blocks = reduce_max.over(
            views.reshape(_grown(rows, count * size), (*compact[:-2], count, size)), last
        )
        found.append(blocks)
    return [views.broadcast_to(precomputed(x), shape) for x in (keys - found[0], keys - found[1], found[2])]


def _launch(
    plan: FlashPlan, operands: Sequence[Tensor], extra: Sequence[Tensor], dtype: np.dtype
) -> list[Tensor]:
    """`extra` holds, for a gradient, the cotangent and then arrays with one number for each query."""
    q, k, v, scale = operands[:4]
    mask, bias = map(unstored, operands[4:])
    query_block, key_block = (plan.other, plan.own) if plan.mode == "keys" else (plan.own, plan.other)
    queries, keys = round_up(q.shape[-2], query_block), round_up(k.shape[-2], key_block)
    arrays = [_grown(x, plan.width) for x in (q, k, v, *extra[:1])]
    formulas = [
        scale * LOG2_E,
        _grown(mask, queries, keys, fill=False),
        _grown(_grown(in_powers_of_two(bias), queries, k.shape[-2]), keys, fill=-math.inf),
        *_spans(mask, bias, query_block, key_block),
        *(_grown(x, queries) for x in extra[1:]),
    ]
    flat = [
        views.reshape(x, (scale.size, *x.shape[scale.ndim :])) for x in (*arrays, *map(unstored, formulas))
    ]
    return flash.bind(flat, {"plan": plan, "dtype": dtype})


def _without_widening(x: Tensor, dtype: np.dtype) -> Tensor:
    """`x` in the 16-bit `dtype`, if that is exact because it was cast up from there."""
    for primitive in (views.reshape_p, views.transpose_p, views.broadcast_p, views.slice_p):
        if found := producer(x, primitive):
            return primitive(_without_widening(found[0][0], dtype), **found[1])
    found = producer(x, ew.convert_p)
    return found[0][0] if found and found[0][0].dtype == dtype and dtype in dtypes.HALVES else x


def _narrowed(operands: Sequence[Tensor]) -> list[Tensor]:
    """Programs often take the first product in float32 for its range, which tensor cores give anyway."""
    q, k = (_without_widening(x, operands[2].dtype) for x in operands[:2])
    return [q, k, *operands[2:]] if q.dtype == k.dtype else list(operands)


def forward(target: Target, *given: Tensor, dtype: np.dtype, may_split: bool = True) -> list[Tensor]:
    q, k, v, *_ = operands = _narrowed(given)
    plan, keys = choose_plan("forward", q, k, v, target), k.shape[-2]
    groups = math.prod(q.shape[:-2]) * ceil_div(q.shape[-2], plan.own)
    if plan.template == DECODE:
        most = keys // 128 if plan.own * keys * plan.width > MAX_UNSPLIT_WORK else 1
    else:
        most = keys // 1024
    wanted = min(2 * target.cores // groups, most)
    parts, length = split_length(keys, max(wanted, ceil_div(keys, MAX_KEYS)), 128)
    if parts > 1 and may_split:
        return _in_parts(target, operands, parts, length, dtype)
    out, peak, total = _launch(plan, operands, [], dtype)
    return [
        _trimmed(out, (*q.shape[:-1], v.shape[-1]), 2),
        *(_trimmed(x, q.shape[:-1], 1) for x in (peak, total)),
    ]


def _in_parts(
    target: Target, operands: Sequence[Tensor], parts: int, length: int, dtype: np.dtype
) -> list[Tensor]:
    """Few queries cannot occupy the device, so parts of the keys become a batch axis, and merge after."""
    q, k, v, scale, mask, bias = operands

    def split(x: Tensor, axis: int, fill: float) -> Tensor:
        padded = _grown(x, parts * length, *x.shape[axis + 1 :], fill=fill)
        return views.move_axis(views.reshape(padded, replaced(x.shape, axis, parts, length)), axis, 0)

    last = q.ndim - 1
    q, scale = views.with_batch_axis([q, scale], [False, False], parts)
    pieces = (
        q,
        split(k, last - 1, 0),
        split(v, last - 1, 0),
        scale,
        split(mask, last, False),
        split(bias, last, -math.inf),
    )
    outs, peaks, totals = forward(target, *pieces, dtype=dtypes.FLOAT32, may_split=False)
    # Repeating the weights for every feature makes the three reductions one kernel, which suits few outputs.
    shape = outs.shape if outs.size <= SMALL_SIZE else (*peaks.shape, 1)
    peaks, totals = (views.restore_axes(x, [x.ndim], shape) for x in (peaks, totals))
    outs, peaks, totals = (views.move_axis(x, 0, -1) for x in (outs, peaks, totals))
    across = [outs.ndim - 1]
    peak = reduce_max.over(peaks, across)
    shares = exp2(peaks - views.restore_axes(peak, across, peaks.shape)) * totals
    total, stretched = reduce_sum.over(shares, across), views.broadcast_to(shares, outs.shape)
    # A part with no visible key has the share 0 and the result NaN.
    mixed = reduce_sum.over(ew.select(stretched == 0, stretched, stretched * outs), across)
    return [
        ew.convert(mixed / views.broadcast_to(total, mixed.shape), dtype),
        *(views.reshape(views.cut_axis(x, -1, 0, 1), x.shape[:-1]) for x in (peak, total)),
    ]


def gradients(target: Target, *given: Tensor) -> list[Tensor]:
    """Two kernels compute the weights again, so that neither needs atomics: one by queries, one by keys."""
    operands, (cotangent, out, peak, total) = _narrowed(given[:6]), given[6:]
    q, k, v, *_ = operands
    mean_slope = reduce_sum.over(
        ew.convert(cotangent, dtypes.FLOAT32) * ew.convert(out, dtypes.FLOAT32), [out.ndim - 1]
    )
    extra = [ew.convert(cotangent, v.dtype), peak, copy(1 / total), mean_slope]
    found = [
        x
        for mode in ("queries", "keys")
        for x in _launch(choose_plan(mode, q, k, v, target), operands, extra, given[0].dtype)
    ]
    return [_trimmed(x, like.shape, 2) for x, like in zip(found, (q, k, v), strict=True)]
