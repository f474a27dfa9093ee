"""Attention, spelled out as two matrix products around a softmax."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from vktrace import lax
from vktrace import numpy as jnp
from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, ShapeError
from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor
from vktrace.core.types import Shape
from vktrace.nn._normalisation import logsumexp, softmax
from vktrace.ops import views
from vktrace.ops.checks import check_dtype, check_same_dtype, listed
from vktrace.ops.matmul import matmul, swap_last
from vktrace.ops.promotion import ArrayLike, cast


def _checked(*operands: ArrayLike) -> list[Tensor]:
    """Query, key and value as [batch, position, head, feature]."""
    tensors = list(map(as_tensor, operands))
    types = [x.type for x in tensors]
    check_same_dtype("dot_product_attention", types)
    check_dtype("dot_product_attention", types[0], dtypes.FLOATS)
    query, key, value = (lax.broadcast_to_rank(x, 4) for x in tensors)
    if not (
        all(x.ndim in (3, 4) for x in types)
        and key.shape[:3] == value.shape[:3]
        and (len(query), query.shape[3]) == (len(key), key.shape[3])
        and key.shape[2] > 0
        and query.shape[2] % key.shape[2] == 0
    ):
        raise ShapeError(
            "dot_product_attention needs a query [B, T, N, H], and a key and value [B, S, K, H] "
            f"where K divides N, but got {listed(types)}."
        )
    return [query, key, value]


def _stretched(name: str, x: ArrayLike, shape: Shape) -> Tensor:
    x = as_tensor(x)
    if x.ndim > len(shape) or any(n not in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False)):
        raise ShapeError(f"The attention {name} {x.type} does not broadcast to [B, N, T, S] = {shape}.")
    return views.broadcast_to(x, shape)


def _within(positions: Tensor, lengths: ArrayLike) -> Tensor:
    lengths = as_tensor(lengths)
    check_dtype("A sequence length", lengths.type, dtypes.INTEGERS)
    if lengths.shape != positions.shape[:1]:
        raise ShapeError(
            f"Attention needs one length for each of {len(positions)} sequences, not {lengths.type}."
        )
    return positions < lengths.reshape(len(lengths), 1, 1, 1)


def _heads_first(x: Tensor, heads: int) -> Tensor:
    """[batch, head, position, feature], in which each head is repeated for its group of query heads."""
    batch, positions, own_heads, features = x.shape
    x = views.transpose(x, (0, 2, 1, 3))
    if own_heads == heads:
        return x
    grouped = views.restore_axes(x, [2], (batch, own_heads, heads // own_heads, positions, features))
    return views.reshape(grouped, (batch, heads, positions, features))


def _scores_and_values(operands: Sequence[ArrayLike], scale: float | None) -> tuple[Tensor, Tensor]:
    """The scaled products of query and key as [B, N, T, S], and the value as [B, N, S, H]."""
    query, key, value = _checked(*operands)
    query, key, value = (_heads_first(x, query.shape[2]) for x in (query, key, value))
    scale = 1 / math.sqrt(query.shape[3]) if scale is None else scale
    wide = dtypes.widened(query.dtype)
    return matmul(query, swap_last(key), wide, None) * cast(scale, wide), value


def _biased(scores: Tensor, bias: ArrayLike) -> Tensor:
    return scores if bias is None else scores + cast(_stretched("bias", bias, scores.shape), scores.dtype)


def _weighted(scores: Tensor, visible: Sequence[Tensor], value: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted values as [B, N, T, H], and the scores with all that is not `visible` hidden."""
    if visible:
        # Finite, so that a query with no visible key averages the values instead of giving NaN.
        hidden = -0.7 * float(np.finfo(scores.dtype).max)
        scores = jnp.where(functools.reduce(operator.and_, visible), scores, hidden)
    return matmul(cast(softmax(scores), value.dtype), value, precision=None), scores


def capped_attention(
    *operands: Tensor, scale: float | None, cap: float, bias: Tensor | None = None, is_causal: bool = False
) -> Tensor:
    """`dot_product_attention` with a result of [B, N, T, H]. A positive `cap` bounds the scaled products."""
    scores, value = _scores_and_values(operands, scale)
    scores = _biased(cap * jnp.tanh(scores / cap) if cap > 0 else scores, bias)
    visible = [views.iota(scores.shape, 3) <= views.iota(scores.shape, 2)] if is_causal else []
    return _weighted(scores, visible, value)[0]


@fused("query", "key", "value", "bias", "mask", "query_seq_lengths", "key_value_seq_lengths")
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike = None,
    mask: ArrayLike = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike = None,
    key_value_seq_lengths: ArrayLike = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """`softmax(scale * query @ key.T + bias) @ value` for each head. `scale` defaults to `1 / sqrt(H)`.

    `query` is [B, T, N, H], and `key` and `value` are [B, S, K, H], where K divides N; B may be left out.
    `bias` and the boolean `mask` broadcast to [B, N, T, S]. `local_window_size` is how far a query sees to
    its left and right. `return_residual` adds the logsumexp of each query's scores, as [B, T, N].

    >>> x = jnp.ones((2, 16, 4, 8))
    >>> nn.dot_product_attention(x, x, x, is_causal=True).shape
    (2, 16, 4, 8)
    """
    if implementation not in (None, "xla"):
        raise ArgumentError(f"There is no attention implementation {implementation!r}.", "leave it out.")
    leading = as_tensor(query).shape[:-1]
    scores, value = _scores_and_values((query, key, value), scale)
    scores = _biased(scores, bias)

    rows, columns = views.iota(scores.shape, 2), views.iota(scores.shape, 3)
    visible = [columns <= rows] if is_causal else []
    if mask is not None:
        visible.append(_stretched("mask", mask, scores.shape))
        check_dtype("The attention mask", visible[-1].type, frozenset({dtypes.BOOL}))
    if local_window_size is not None:
        left, right = (local_window_size,) * 2 if isinstance(local_window_size, int) else local_window_size
        visible += [rows - columns <= left, columns - rows <= right]
    lengths = (rows, query_seq_lengths), (columns, key_value_seq_lengths)
    visible += [_within(positions, given) for positions, given in lengths if given is not None]

    mixed, scores = _weighted(scores, visible, value)
    if query_seq_lengths is not None:
        mixed = jnp.where(_within(views.iota(mixed.shape, 2), query_seq_lengths), mixed, 0)
    result = views.reshape(views.transpose(mixed, (0, 2, 1, 3)), (*leading, value.shape[3]))
    if not return_residual:
        return result
    residual = views.reshape(swap_last(logsumexp(lax.stop_gradient(scores), -1)), leading)
    return result, cast(residual, value.dtype)
