"""Normalisations. Their statistics are always float32, whatever `stash_type` allows."""

from vktrace import lax
from vktrace import numpy as jnp
from vktrace._front_ends.normalization import mean_square, moments, per_channel
from vktrace.core.errors import ShapeError
from vktrace.core.tensor import Tensor
from vktrace.onnx._registry import Frozen, choose, operator
from vktrace.onnx._values import working_dtype
from vktrace.ops.promotion import one_axis, widened_if_half


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return per_channel(widened_if_half(values), x)


def _affine(x: Tensor, mean: Tensor, variance: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    factor = _per_channel(scale, x) * lax.rsqrt(variance + epsilon)
    return ((widened_if_half(x) - mean) * factor + _per_channel(bias, x)).astype(x.dtype)


@operator("BatchNormalization", since=7)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Frozen,
    variance: Frozen,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    spatial: int = 1,
) -> tuple[Tensor, ...]:
    choose("spatial", spatial, (1,))
    if not training_mode:
        return (_affine(x, _per_channel(mean, x), _per_channel(variance, x), scale, bias, epsilon),)
    current = moments(widened_if_half(x), (0, *range(2, x.ndim)))
    running = [
        (widened_if_half(old) * momentum + new.ravel() * (1 - momentum)).astype(old.dtype)
        for old, new in zip((mean, variance), current, strict=True)
    ]
    return _affine(x, *current, scale, bias, epsilon), *running


@operator("InstanceNormalization")
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return _affine(x, *moments(widened_if_half(x), tuple(range(2, x.ndim))), scale, bias, epsilon)


@operator("GroupNormalization")
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, num_groups: int, stash_type: int = 1
) -> Tensor:
    batch, channels = x.shape[:2]
    if channels % num_groups:
        raise ShapeError(f"{channels} channels do not divide into {num_groups} groups.")
    width = channels // num_groups
    mean, variance = (
        jnp.repeat(moment, width, 1).reshape(batch, channels, *(1,) * (x.ndim - 2))
        for moment in moments(widened_if_half(x).reshape(batch, num_groups, -1), (2,))
    )
    # Before operator set 21, a group shares one scale and one bias.
    scale, bias = (
        jnp.repeat(values, width) if values.size == num_groups else values for values in (scale, bias)
    )
    return _affine(x, mean, variance, scale, bias, epsilon)


def _trailing(x: Tensor, axis: int) -> tuple[int, ...]:
    return tuple(range(one_axis(axis, x.ndim), x.ndim))


@operator("LayerNormalization")
def layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Tensor, Tensor, Tensor]:
    mean, variance = moments(widened_if_half(x), _trailing(x, axis))
    factor, stash = lax.rsqrt(variance + epsilon), working_dtype(stash_type)
    result = (widened_if_half(x) - mean) * factor * scale
    return (
        (result if bias is None else result + bias).astype(x.dtype),
        mean.astype(stash),
        factor.astype(stash),
    )


@operator("RMSNormalization")
def rms_normalization(x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: int) -> Tensor:
    power = mean_square(widened_if_half(x), _trailing(x, axis))
    return (widened_if_half(x) * lax.rsqrt(power + epsilon) * scale).astype(scale.dtype)


@operator("LpNormalization")
def unit_norm(x: Tensor, *, axis: int, p: int) -> Tensor:
    norm = jnp.linalg.vector_norm(widened_if_half(x), axis=axis, keepdims=True, ord=choose("p", p, (1, 2)))
    return (widened_if_half(x) / jnp.where(norm == 0, 1, norm)).astype(x.dtype)


@operator("LRN")
def local_response(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    others = x.ndim - 2
    padding = ((0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * others)
    squares = lax.reduce_window(
        jnp.square(widened_if_half(x)), 0.0, lax.add, (1, size, *[1] * others), None, padding
    )
    return (widened_if_half(x) / (bias + alpha / size * squares) ** beta).astype(x.dtype)
