"""Operators whose output has a length that depends on the data.

Each computes on the device, and asks only for that length, so a bucket of lengths shares a program.
"""

import numpy as np

from vktrace import lax
from vktrace import numpy as jnp
from vktrace.core import dtypes
from vktrace.core.errors import ShapeError
from vktrace.core.tensor import Tensor
from vktrace.onnx._registry import Context, Raw, Static, choose, operator
from vktrace.onnx._values import Value, traced
from vktrace.ops.promotion import one_axis
from vktrace.transforms.batching import vmap


def _true_positions(mask: Value, context: Context, *, may_guess: bool = False) -> Tensor:
    """[count, axis]"""
    mask = mask.astype(bool)
    count = context.count(mask) if may_guess else int(context.known(mask.sum()))
    return jnp.argwhere(traced(mask), size=count)


@operator("NonZero", kind="direct")
def nonzero(x: Raw, *, context: Context) -> Value:
    if isinstance(x, np.ndarray):
        return np.argwhere(x).T.astype(dtypes.INT64)
    return _true_positions(x, context, may_guess=True).T.astype(dtypes.INT64)


@operator("Compress", kind="direct")
def compress(x: Tensor, condition: Raw, *, axis: int | None = None, context: Context) -> Tensor:
    x, axis = (x.ravel(), 0) if axis is None else (x, one_axis(axis, x.ndim))
    if condition.ndim != 1:
        raise ShapeError(f"Its condition needs one axis, but has the shape {list(condition.shape)}.")
    return jnp.take(x, _true_positions(condition[: x.shape[axis]], context, may_guess=True)[:, 0], axis)


@operator("Unique", kind="direct")
def unique(x: Tensor, *, sorted: int, axis: int | None = None, context: Context) -> tuple[Tensor, ...]:
    x, axis = (x.ravel(), 0) if axis is None else (x, one_axis(axis, x.ndim))
    if not x.shape[axis]:
        return x, *[jnp.zeros(0, dtypes.INT64)] * 3
    rows = jnp.moveaxis(x, axis, 0).reshape(x.shape[axis], -1)
    order = jnp.lexsort(rows.T[::-1])
    is_new = jnp.pad((rows[order[1:]] != rows[order[:-1]]).any(1), (1, 0), constant_values=True)
    starts = _true_positions(is_new, context)[:, 0]
    first, counts = order[starts], jnp.diff(starts, append=len(rows))
    inverse = jnp.zeros_like(order).at[order].set(jnp.cumsum(is_new) - 1)
    if not sorted:
        by_appearance = jnp.argsort(first)
        first, counts, inverse = (
            first[by_appearance],
            counts[by_appearance],
            jnp.argsort(by_appearance)[inverse],
        )
    return jnp.take(x, first, axis), *(numbers.astype(dtypes.INT64) for numbers in (first, inverse, counts))


def _survivors(
    low: Tensor, high: Tensor, scores: Tensor, is_open: Tensor, overlap: Tensor, limit: int
) -> Tensor:
    """The boxes that one class keeps, best first, and then -1."""
    areas, numbers = (high - low).prod(-1), jnp.arange(len(scores))

    def choose_best(state: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        count, is_open, chosen = state
        best = jnp.argmax(is_open & (scores == jnp.where(is_open, scores, -jnp.inf).max()))
        shared = jnp.maximum(jnp.minimum(high, high[best]) - jnp.maximum(low, low[best]), 0).prod(-1)
        is_covered = (shared > 0) & (shared / (areas + areas[best] - shared) > overlap)
        return count + 1, is_open & ~is_covered & (numbers != best), chosen.at[count].set(best)

    start = (jnp.zeros((), dtypes.INT32), is_open, jnp.full(limit, -1, dtypes.INT32))
    return lax.while_loop(lambda state: (state[0] < limit) & state[1].any(), choose_best, start)[2]


@operator("NonMaxSuppression", kind="direct")
def suppress_overlaps(
    boxes: Tensor,
    scores: Tensor,
    most_per_class: Static = None,
    overlap: Tensor | None = None,
    threshold: Tensor | None = None,
    *,
    center_point_box: int,
    context: Context,
) -> Tensor:
    limit = 0 if most_per_class is None else min(most_per_class.item(), scores.shape[2])
    if limit <= 0 or not scores.size:
        return jnp.zeros((0, 3), dtypes.INT64)
    first, second = boxes[..., :2], boxes[..., 2:]
    if choose("center_point_box", center_point_box, (0, 1)):
        first, second = first - second / 2, first + second / 2
    is_open = ~jnp.isnan(scores) if threshold is None else scores > threshold.reshape(())
    allowed = jnp.zeros(()) if overlap is None else overlap.reshape(())
    per_class = vmap(lambda *arrays: _survivors(*arrays, allowed, limit), (None, None, 0, 0))  # type: ignore[call-arg]
    chosen = vmap(per_class)(jnp.minimum(first, second), jnp.maximum(first, second), scores, is_open)
    image, kind, rank = _true_positions(chosen >= 0, context).T
    return jnp.stack([image, kind, chosen[image, kind, rank]], 1).astype(dtypes.INT64)
