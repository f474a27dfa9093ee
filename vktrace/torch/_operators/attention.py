"""Scaled dot-product attention, spelled so that the compiler recognises it."""

import math
from typing import Any

from vktrace import nn, random
from vktrace import numpy as jnp
from vktrace.core import dtypes
from vktrace.core.tensor import Tensor
from vktrace.ops import views
from vktrace.ops.promotion import cast
from vktrace.torch._registry import Context, operator
from vktrace.transforms.reverse import vjp


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """Keys or values, each head of which is repeated for its group of query heads."""
    if min(x.ndim, query.ndim) < 3 or not 1 < x.shape[-3] < query.shape[-3]:
        return x
    *batch, heads, positions, features = x.shape
    grouped = (*batch, heads, query.shape[-3] // heads, positions, features)
    return jnp.broadcast_to(x[..., None, :, :], grouped).reshape(*batch, -1, positions, features)


def _scores(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> tuple[Tensor, Tensor | None]:
    """The scores, and with a mask whether each query sees anything. One that does not is left unmasked."""
    wide = dtypes.widened(query.dtype)
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = jnp.matmul(query, _for_each_head(key, query).mT, preferred_element_type=wide) * scale
    is_earlier = views.iota(scores.shape[-2:], 1) <= views.iota(scores.shape[-2:], 0)
    if mask is None:
        return (jnp.where(is_earlier, scores, -math.inf) if is_causal else scores), None
    if mask.dtype == dtypes.BOOL:
        mask = mask & is_earlier if is_causal else mask
        sees = jnp.any(mask, -1, keepdims=True)
        return jnp.where(mask | ~sees, scores, -math.inf), sees
    mask = jnp.where(is_earlier, mask, -math.inf) if is_causal else mask
    sees = jnp.any(mask != -math.inf, -1, keepdims=True)
    return scores + cast(jnp.where(sees, mask, 0), wide), sees


def _mixed(weights: Tensor, value: Tensor, query: Tensor, sees: Tensor | None) -> Tensor:
    mixed = jnp.matmul(cast(weights, value.dtype), _for_each_head(value, query))
    return mixed if sees is None else jnp.where(sees, mixed, 0)


def attend(query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    """The weighted values and the weights, for a mask, `is_causal` and a scale."""
    scores, sees = _scores(query, key, *settings)
    weights = nn.softmax(scores)
    return _mixed(weights, value, query, sees), weights if sees is None else jnp.where(sees, weights, 0)


@operator("scaled_dot_product_attention", "product")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
    context: Context,
) -> Tensor:
    scores, sees = _scores(query, key, mask, is_causal, scale)
    weights = nn.softmax(scores)
    if dropout_p:
        kept = random.bernoulli(context.next_key(), 1 - dropout_p, weights.shape)
        weights = jnp.where(kept, weights * (1 / (1 - dropout_p) if dropout_p < 1 else 0), 0)
    return _mixed(weights, value, query, sees)


@operator("_scaled_dot_product_flash_attention_for_cpu", "product")
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """What `torch.compile` makes of attention without dropout."""
    scores, sees = _scores(query, key, attn_mask, is_causal, scale)
    return _mixed(nn.softmax(scores), value, query, sees), nn.logsumexp(scores, -1)


@operator("_scaled_dot_product_flash_attention_for_cpu_backward")
def flash_attention_backward(
    cotangent: Tensor, *operands: Any, attn_mask: Tensor | None, scale: float | None
) -> Any:
    query, key, value, _, _, dropout_p, is_causal = operands

    def forward(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return flash_attention(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]

    return vjp(forward, query, key, value)[1](cotangent)
