"""onnxruntime's multi-head attention, with and without its projections, spelled for the flash kernels."""

from typing import Literal

from vktrace import nn
from vktrace import numpy as jnp
from vktrace.core.errors import ArgumentError, ShapeError, UnsupportedError
from vktrace.core.tensor import Tensor
from vktrace.onnx._operators.contributed.integer import scaled_product
from vktrace.onnx._registry import Frozen, Own, Refused, contributed
from vktrace.ops.promotion import widened_if_half

_MASKED = -10000.0


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[batch, position, head, feature]"""
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads:
        raise ShapeError(f"{x.type} is not [batch, position, features] of {heads} heads.")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads)


def join_heads(x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:2], x.shape[2] * x.shape[3])


def _visible(mask: Tensor, batch: int, keys: int) -> Tensor:
    """A mask in any of its forms, as booleans that broadcast to [batch, head, query, key]."""
    if mask.shape in ((batch,), (2 * batch,)):  # Where each row ends, and then where each starts.
        bounds, columns = mask.reshape(-1, batch, 1, 1, 1), jnp.arange(keys)
        return columns < bounds[0] if len(bounds) == 1 else (columns < bounds[0]) & (columns >= bounds[1])
    if mask.ndim not in (2, 3):
        raise UnsupportedError(f"A mask of {mask.type} is not supported with a batch of {batch}.")
    return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0


def _attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    past: tuple[Tensor, Tensor] | None,
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    scale: float,
    filler: float,
    is_causal: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and the keys and values with their past. Only those and `past` have their heads first."""
    if is_causal and query.shape[1] not in (1, keys.shape[1]):
        raise UnsupportedError("unidirectional needs as many new keys as queries.")
    earlier = 0 if past is None else past[0].shape[2]
    if past is not None:
        keys = jnp.concatenate([past[0].swapaxes(1, 2), keys], 1)
        values = jnp.concatenate([past[1].swapaxes(1, 2), values], 1)
    if mask is not None:
        # A masked score is lowered, not hidden, so a row that is all masked still attends.
        lowered = jnp.where(_visible(mask, len(query), keys.shape[1]), 0.0, filler)
        bias = lowered if bias is None else widened_if_half(bias) + lowered
    allowed = None
    if is_causal and query.shape[1] > 1:
        allowed = jnp.arange(keys.shape[1]) <= jnp.arange(query.shape[1])[:, None] + earlier
    mixed = nn.dot_product_attention(query, keys, values, bias, allowed, scale=scale or None)
    return join_heads(mixed), keys.swapaxes(1, 2), values.swapaxes(1, 2)


def _attend_to_self(
    projected: Tensor,
    sizes: list[int] | None,
    heads: int,
    past: Tensor | None,
    mask: Tensor | None,
    bias: Tensor | None,
    wants_present: bool,
    *,
    scale: float,
    filler: float,
    is_causal: int,
) -> tuple[Tensor, ...]:
    sizes = sizes or [projected.shape[-1] // 3] * 3
    if len(sizes) != 3 or sum(sizes) != projected.shape[-1]:
        raise ShapeError(f"{projected.type} does not hold queries, keys and values of {sizes} features.")
    query, keys, values = (
        split_heads(x, heads) for x in jnp.split(projected, [sizes[0], sum(sizes[:2])], -1)
    )
    cache = None if past is None else (past[0], past[1])
    result, *present = _attend(
        query, keys, values, cache, mask, bias, scale=scale, filler=filler, is_causal=is_causal
    )
    return (result, jnp.stack(present)) if wants_present else (result,)


@contributed("Attention", kind="product", outputs=2)
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask_index: Own = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Refused = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    qkv_hidden_sizes: list[int] | None = None,
    scale: float = 0.0,
    mask_filter_value: float = _MASKED,
    do_rotary: Literal[0] = 0,
    rotary_embedding_dim: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    output_count: int,
) -> tuple[Tensor, ...]:
    projected = x @ weights if bias is None else x @ weights + bias
    return _attend_to_self(
        projected, qkv_hidden_sizes, num_heads, past, mask_index, attention_bias, output_count > 1,
        scale=scale, filler=mask_filter_value, is_causal=unidirectional,
    )  # fmt: skip


@contributed("QAttention", outputs=2)
def integer_attention(
    x: Own,
    weights: Own,
    bias: Tensor,
    x_scale: Frozen,
    weight_scale: Frozen,
    mask_index: Own = None,
    x_zero: Own = None,
    weight_zero: Own = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASKED,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    output_count: int,
) -> tuple[Tensor, ...]:
    projected = scaled_product(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias).astype(
        bias.dtype
    )
    return _attend_to_self(
        projected, None, num_heads, past, mask_index, None, output_count > 1,
        scale=scale, filler=mask_filter_value, is_causal=unidirectional,
    )  # fmt: skip


def _unpacked(query: Tensor, key: Tensor | None, value: Tensor | None, heads: int) -> list[Tensor]:
    """Query, key and value as [batch, position, head, feature], from any of the ways to pass them."""
    if key is None and value is None and query.shape[2:4] == (heads, 3):
        return [query[:, :, :, part] for part in range(3)]
    if key is not None and value is None and key.shape[2:4] == (heads, 2):
        return [split_heads(query, heads), key[:, :, :, 0], key[:, :, :, 1]]
    if key is None or value is None:
        raise ArgumentError("It needs a key and a value, unless they are packed into five axes.")
    others = [x.swapaxes(1, 2) if x.ndim == 4 else split_heads(x, heads) for x in (key, value)]
    return [split_heads(query, heads), *others]


@contributed("MultiHeadAttention", kind="product", outputs=3)
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    key_padding_mask: Own = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Refused = None,
    cache_indirection: Refused = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASKED,
) -> tuple[Tensor, ...]:
    if (past_key is None) != (past_value is None):
        raise ArgumentError("It needs both past_key and past_value, or neither.")
    parts = _unpacked(query, key, value, num_heads)
    if bias is not None:
        width = num_heads * parts[0].shape[3]
        shares = jnp.split(bias, [width, 2 * width])
        # Keys and values with their heads first come from a cache, and have had their bias.
        for number in range(1 if key is not None and key.ndim == 4 else 3):
            parts[number] = parts[number] + shares[number].reshape(num_heads, -1)
    past = None if past_key is None or past_value is None else (past_key, past_value)
    return _attend(
        parts[0], parts[1], parts[2], past, key_padding_mask, attention_bias,
        scale=scale, filler=mask_filter_value, is_causal=unidirectional,
    )  # fmt: skip
