"""GroupQueryAttention, the causal attention of language models, which also keeps their cache."""

from typing import Literal

from vktrace import lax
from vktrace import numpy as jnp
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, ShapeError
from vktrace.core.tensor import Tensor
from vktrace.nn._attention import capped_attention
from vktrace.onnx._operators.contributed.attention import join_heads, split_heads
from vktrace.onnx._operators.contributed.rotary import rotated
from vktrace.onnx._registry import Own, Refused, Static, contributed
from vktrace.ops.promotion import widened_if_half

# Finite, so that a padded query, which may see no key, gives no NaN.
_HIDDEN = -2e38


def _cached(past: Tensor | None, new: Tensor, starts: Tensor, capacity: int) -> Tensor:
    """[batch, head, capacity, feature]: each row's past, `new` from that row's start on, and then zeros."""
    offsets = jnp.arange(capacity) - starts[:, None]
    spread = jnp.take_along_axis(new, offsets[:, :, None, None], 1, "clip").swapaxes(1, 2)
    offsets = offsets[:, None, :, None]
    cache = jnp.where((offsets >= 0) & (offsets < new.shape[1]), spread, 0)
    if past is None:
        return cache
    room = [(0, 0, 0), (0, 0, 0), (0, capacity - past.shape[2], 0), (0, 0, 0)]
    return jnp.where(offsets < 0, lax.pad(past, jnp.zeros((), past.dtype), room), cache)


def _with_sink(keys: Tensor, values: Tensor, bias: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A further key and value of zeros, whose score is its head's sink, only adds to the softmax's sum."""
    keys, values = (jnp.pad(x, [(0, 0), (0, 1), (0, 0), (0, 0)]) for x in (keys, values))
    is_sink = jnp.arange(keys.shape[1]) == bias.shape[3]
    padded = jnp.pad(bias, [(0, 0), (0, 0), (0, 0), (0, 1)])
    return keys, values, jnp.where(is_sink, widened_if_half(sinks).reshape(-1, 1, 1), padded)


@contributed("GroupQueryAttention", kind="product", outputs=3)
def group_query_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    last_positions: Own = None,
    total_length: Static = None,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    position_ids: Own = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Refused = None,
    v_scale: Refused = None,
    q_norm_weight: Refused = None,
    k_norm_weight: Refused = None,
    query_seqlens: Refused = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    causal: Literal[1] = 1,
    qk_output: Literal[0] = 0,
    sliding_window_cache: Literal[0] = 0,
    kv_cache_bit_width: Literal[0] = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    v_quant_type: Literal["NONE"] = "NONE",
    qk_norm_epsilon: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    """The cache grows to `total_length` unless it has room. `qk_norm_epsilon` serves only refused inputs."""
    if last_positions is None or total_length is None:
        raise ArgumentError("It needs seqlens_k and total_sequence_length.")
    if (key is None) != (value is None) or (past_key is None) != (past_value is None):
        raise ArgumentError("Keys and values come together, and so do their pasts.")
    if key is None or value is None:
        packed = split_heads(query, num_heads + 2 * kv_num_heads)
        query, key, value = jnp.split(packed, [num_heads, num_heads + kv_num_heads], 2)
    else:
        query = split_heads(query, num_heads)
        key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    (batch, length), total = query.shape[:2], total_length.item()
    if total < length:
        raise ShapeError(f"total_sequence_length is {total}, but there are {length} new tokens.")
    ends = last_positions.reshape(batch).astype(dtypes.INT32) + 1
    # A prompt starts at 0, and its shorter rows are padded at their ends.
    starts = jnp.maximum(ends - length, 0)
    rows = starts[:, None] + jnp.arange(length)
    if do_rotary:
        if cosines is None or sines is None:
            raise ArgumentError("do_rotary needs cos_cache and sin_cache.")
        positions = rows if position_ids is None else position_ids
        if position_ids is not None and total == length:  # Of a prompt's positions, only the first counts.
            positions = position_ids.ravel()[0] + rows
        query, key = (rotated(x, positions, cosines, sines, rotary_interleaved) for x in (query, key))

    capacity = total if past_key is None else max(total, past_key.shape[2])
    present = _cached(past_key, key, starts, capacity), _cached(past_value, value, starts, capacity)
    keys, values = (x.swapaxes(1, 2) for x in present)
    columns, rows = jnp.arange(capacity), rows[:, None, :, None]
    visible = (columns <= rows) & (columns < ends.reshape(batch, 1, 1, 1))
    if local_window_size >= 0:
        visible &= columns > rows - local_window_size
    if attention_bias is not None:
        spare = [(0, 0), (0, 0), (0, 0), (0, capacity - attention_bias.shape[3])]
        attention_bias = jnp.pad(widened_if_half(attention_bias), spare)
    bias = jnp.where(visible, 0.0 if attention_bias is None else attention_bias, _HIDDEN)
    if head_sink is not None or smooth_softmax == 1:
        keys, values, bias = _with_sink(keys, values, bias, jnp.zeros(1) if head_sink is None else head_sink)
    mixed = capped_attention(query, keys, values, scale=scale or None, cap=softcap, bias=bias)
    return join_heads(mixed.swapaxes(1, 2)), *present
