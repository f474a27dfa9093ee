"""Layer norms, alone and with the sums before them."""

from typing import Literal

from vktrace import lax
from vktrace import numpy as jnp
from vktrace._front_ends.normalization import mean_square
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, ShapeError
from vktrace.core.tensor import Tensor
from vktrace.onnx._operators.indexing import gather
from vktrace.onnx._operators.normalization import layer_normalization
from vktrace.onnx._operators.quantization import dequantize
from vktrace.onnx._registry import Frozen, Own, Raw, contributed, operator
from vktrace.onnx._values import working_dtype
from vktrace.ops.ordering import unstored
from vktrace.ops.promotion import one_axis, widened_if_half


@operator("onnxruntime.LayerNormalization", outputs=3)
def layer_norm(
    x: Own,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    """Unlike the standard's, its result has the scale's dtype."""
    result, *statistics = layer_normalization(
        widened_if_half(x), scale, bias, axis=axis, epsilon=epsilon, stash_type=stash_type
    )
    return result.astype(scale.dtype), *statistics


@operator("onnxruntime.SimplifiedLayerNormalization", outputs=2)
def root_mean_square_norm(
    x: Own, scale: Own, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    wide, axes = widened_if_half(x), tuple(range(one_axis(axis, x.ndim), x.ndim))
    factor = lax.rsqrt(mean_square(wide, axes) + epsilon)
    return (wide * factor * scale).astype(scale.dtype), factor.astype(working_dtype(stash_type))


def _summed(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    total = widened_if_half(x) + jnp.broadcast_to(widened_if_half(skip), x.shape)
    return total if bias is None else total + bias


@contributed("SkipLayerNormalization", outputs=4)
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = _summed(x, skip, bias)
    return *layer_norm(total, gamma, beta, epsilon=epsilon), total.astype(x.dtype)


@contributed("SkipSimplifiedLayerNormalization", outputs=4)
def skip_root_mean_square_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = _summed(x, skip, bias)
    result, factor = root_mean_square_norm(total, gamma, epsilon=epsilon)
    return result, jnp.zeros_like(factor), factor, total.astype(x.dtype)


@contributed("EmbedLayerNormalization", outputs=3)
def embed_layer_norm(
    input_ids: Raw,
    segment_ids: Raw = None,
    words: Tensor | None = None,
    positions: Tensor | None = None,
    segments: Tensor | None = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    mask: Own = None,
    position_ids: Raw = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """The second output counts each row's unmasked tokens. `mask_index_type` only says whether it is read."""
    if words is None or positions is None or gamma is None or (segments is None) != (segment_ids is None):
        raise ArgumentError("It needs words, positions and gamma, and segments exactly if it has their ids.")
    batch, length = input_ids.shape
    if position_ids is None and length > len(positions):
        raise ShapeError(f"It has {len(positions)} positions, which is too few for {length} tokens.")
    placed = positions[:length] if position_ids is None else gather(positions, position_ids, axis=0)
    total = widened_if_half(gather(words, input_ids, axis=0)) + placed
    if segments is not None:
        total = total + gather(segments, segment_ids, axis=0)
    counts = jnp.zeros(batch, dtypes.INT32) if mask is None else (mask == 1).sum(1, dtypes.INT32)
    return layer_norm(total, gamma, beta, epsilon=epsilon)[0], counts, total.astype(words.dtype)


@contributed("QEmbedLayerNormalization", outputs=2)
def integer_embed_layer_norm(
    input_ids: Raw,
    segment_ids: Raw = None,
    words: Own = None,
    positions: Own = None,
    segments: Own = None,
    gamma: Own = None,
    beta: Own = None,
    mask: Own = None,
    *ranges: Frozen,
    epsilon: float = 1e-12,
) -> tuple[Tensor, Tensor]:
    """`ranges` has a scale for each of the five tables, and then a zero point for each."""
    if len(ranges) != 10:
        raise ArgumentError(f"It needs 10 scales and zero points, not {len(ranges)}.")
    tables = zip((words, positions, segments, gamma, beta), ranges[:5], ranges[5:], strict=True)
    words, positions, segments, gamma, beta = (
        None if x is None else unstored(dequantize(x, *rest)) for x, *rest in tables
    )
    return embed_layer_norm(
        input_ids, segment_ids, words, positions, segments, gamma, beta, mask, epsilon=epsilon
    )[:2]
