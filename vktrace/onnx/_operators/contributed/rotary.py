"""Rotary position embeddings."""

from typing import Literal

from vktrace import numpy as jnp
from vktrace.core.errors import ShapeError, UnsupportedError
from vktrace.core.tensor import Tensor
from vktrace.onnx._registry import Own, contributed
from vktrace.ops.promotion import widened_if_half


def rotated(x: Tensor, positions: Tensor, cosines: Tensor, sines: Tensor, interleaved: int) -> Tensor:
    """`x` is [batch, position, head, feature]. The tables have a column for each pair that turns."""
    pairs = cosines.shape[-1]
    if cosines.ndim != 2 or cosines.shape != sines.shape or 2 * pairs > x.shape[3]:
        raise ShapeError(f"The tables {cosines.type} and {sines.type} do not fit the heads of {x.type}.")
    cos, sin = (jnp.take(table, positions, 0)[:, :, None] for table in (cosines, sines))
    wide = widened_if_half(x[..., : 2 * pairs])
    first, second = (wide[..., ::2], wide[..., 1::2]) if interleaved else jnp.split(wide, 2, -1)
    turned = jnp.stack([first * cos - second * sin, second * cos + first * sin], -1 if interleaved else -2)
    result = turned.reshape(wide.shape).astype(x.dtype)
    return result if 2 * pairs == x.shape[3] else jnp.concatenate([result, x[..., 2 * pairs :]], -1)


@contributed("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    position_ids: Own,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: Literal[0] = 0,
    scale: float = 1.0,
) -> Tensor:
    """A single position is that of the first token."""
    if scale != 1:
        raise UnsupportedError(f"scale={scale} has no defined meaning. Only 1 is supported.")
    if x.ndim not in (3, 4) or (rotary_embedding_dim and x.ndim == 3 and not num_heads):
        raise ShapeError(f"It needs 3 or 4 axes, and num_heads with rotary_embedding_dim, but has {x.type}.")
    width = x.shape[2] // num_heads if rotary_embedding_dim and x.ndim == 3 else 2 * cosines.shape[-1]
    heads = x.swapaxes(1, 2) if x.ndim == 4 else x.reshape(*x.shape[:2], x.shape[2] // width, width)
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    if pairs > cosines.shape[-1]:
        raise ShapeError(f"The table {cosines.type} is too narrow for {pairs} pairs of features.")
    if position_ids.ndim < 2:
        position_ids = position_ids.reshape(1, 1) + jnp.arange(heads.shape[1])
    result = rotated(heads, position_ids, cosines[:, :pairs], sines[:, :pairs], interleaved)
    return result.swapaxes(1, 2) if x.ndim == 4 else result.reshape(x.shape)
