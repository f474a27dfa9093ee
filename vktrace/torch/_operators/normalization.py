"""Normalisations. Their statistics have at least 32 bits."""

from typing import Any

import numpy as np

from vktrace import lax
from vktrace._front_ends.normalization import mean_square, moments, per_channel
from vktrace.core import dtypes
from vktrace.core.tensor import Tensor
from vktrace.ops.promotion import cast, widened
from vktrace.torch._registry import operator


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * cast(weight, x.dtype)
    return x if bias is None else x + cast(bias, x.dtype)


def _per_channel(values: Tensor | None, x: Tensor) -> Any:
    return None if values is None else per_channel(widened(values), x)


@operator("native_layer_norm")
def layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, epsilon: float) -> list[Tensor]:
    x = widened(x)
    mean, variance = moments(x, tuple(range(x.ndim - len(shape), x.ndim)))
    factor = lax.rsqrt(variance + epsilon)
    return [_affine((x - mean) * factor, weight, bias), mean, factor]


@operator("rms_norm")
def rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, epsilon: float | None) -> Tensor:
    epsilon = float(np.finfo(dtypes.widened(x.dtype)).eps) if epsilon is None else epsilon
    x = widened(x)
    power = mean_square(x, tuple(range(x.ndim - len(shape), x.ndim)))
    return _affine(x * lax.rsqrt(power + epsilon), weight, None)


@operator("native_group_norm")
def group_norm(x: Tensor, weight: Any, bias: Any, *settings: Any) -> list[Tensor]:
    batch, channels, pixels, groups, epsilon = settings
    grouped = widened(x).reshape(batch, groups, channels // groups * pixels)
    mean, variance = moments(grouped, (2,))
    factor = lax.rsqrt(variance + epsilon)
    normal = ((grouped - mean) * factor).reshape(x.shape)
    return [_affine(normal, _per_channel(weight, x), _per_channel(bias, x)), mean[..., 0], factor[..., 0]]


@operator("_native_batch_norm_legit_functional")
def batch_norm(
    x: Tensor, weight: Any, bias: Any, old_mean: Any, old_variance: Any, *settings: Any
) -> list[Any]:
    """The result, the batch's mean and inverse deviation, and the next running mean and variance."""
    training, momentum, epsilon = settings
    x, running = widened(x), [old_mean, old_variance]
    if training:
        mean, variance = moments(x, (0, *range(2, x.ndim)))
        count = x.size // x.shape[1]
        unbiased = variance * (count / (count - 1) if count > 1 else np.nan)
        running = [
            None if old is None else lax.stop_gradient(widened(old) * (1 - momentum) + new.ravel() * momentum)
            for old, new in zip(running, (mean, unbiased), strict=True)
        ]
    else:
        mean, variance = _per_channel(old_mean, x), _per_channel(old_variance, x)
    factor = lax.rsqrt(variance + epsilon)
    result = _affine(x - mean, _affine(factor, _per_channel(weight, x), None), _per_channel(bias, x))
    return [result, *(each.ravel()[: None if training else 0] for each in (mean, factor)), *running]


@operator("_native_batch_norm_legit_no_training")
def batch_norm_in_evaluation(*arguments: Any) -> list[Any]:
    return batch_norm(*arguments[:5], False, *arguments[5:])[:3]


@operator("_native_batch_norm_legit.no_stats")
def batch_norm_without_state(x: Tensor, weight: Any, bias: Any, *settings: Any) -> list[Any]:
    return batch_norm(x, weight, bias, None, None, *settings)[:3]
