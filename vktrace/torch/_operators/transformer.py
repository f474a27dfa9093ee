"""The fused layers that `torch.nn`'s transformers call when nothing needs a gradient."""

from typing import Any

from vktrace import nn
from vktrace import numpy as jnp
from vktrace.core.tensor import Tensor
from vktrace.ops.promotion import truth
from vktrace.torch._operators.attention import attend
from vktrace.torch._operators.normalization import layer_norm
from vktrace.torch._operators.products import linear
from vktrace.torch._registry import operator

_MASKS_KEYS = 1


@operator("_native_multi_head_attention", "product")
def multi_head_attention(query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> list[Any]:
    _, heads, in_weight, in_bias, out_weight, out_bias, hidden, needs_weights, averages, mask_type = settings
    parts = zip((query, key, value), jnp.split(in_weight, 3), jnp.split(in_bias, 3), strict=True)
    projected = (linear(*part).astype(query.dtype) for part in parts)
    queries, keys, values = (x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) for x in projected)
    if hidden is not None and mask_type == _MASKS_KEYS:
        hidden = hidden.reshape(len(hidden), 1, 1, -1)
    mixed, weights = attend(queries, keys, values, None if hidden is None else ~truth(hidden), False, None)
    result = linear(mixed.swapaxes(1, 2).reshape(query.shape), out_weight, out_bias)
    return [result, (weights.mean(1) if averages else weights) if needs_weights else None]


@operator("_transformer_encoder_layer_fwd", "product")
def encoder_layer(x: Tensor, *settings: Any) -> Tensor:
    attention, (uses_gelu, norm_first, epsilon) = settings[:6], settings[6:9]
    first_norm, second_norm, up, down = (settings[n : n + 2] for n in range(9, 17, 2))
    hidden, mask_type = settings[17:]

    def mix(x: Tensor) -> Tensor:
        return multi_head_attention(x, x, x, *attention, hidden, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        inner = linear(x, *up)
        return linear(
            (nn.gelu(inner, approximate=False) if uses_gelu else nn.relu(inner)).astype(x.dtype), *down
        )

    def normalised(y: Tensor, weights: Any) -> Tensor:
        return layer_norm(y, [y.shape[-1]], weights[0], weights[1], epsilon)[0].astype(x.dtype)

    for block, weights in ((mix, first_norm), (feed_forward, second_norm)):
        x = (
            (x + block(normalised(x, weights))).astype(x.dtype)
            if norm_first
            else normalised(x + block(x), weights)
        )
    return x
