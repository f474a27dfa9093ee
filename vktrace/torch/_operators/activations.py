"""Activations, softmax and dropout."""

from typing import Any

from vktrace import lax, nn, random
from vktrace import numpy as jnp
from vktrace.core.tensor import Tensor
from vktrace.ops.promotion import cast, widened, widened_if_half
from vktrace.torch._operators.arithmetic import elementwise
from vktrace.torch._operators.promotion import as_dtype, reduced_axes
from vktrace.torch._registry import Context, operator

elementwise("sigmoid", nn.sigmoid)
elementwise("silu", nn.silu)
operator("relu")(lambda x: nn.relu(x))


@operator("gelu")
def gelu(x: Tensor, *, approximate: str) -> Tensor:
    return nn.gelu(widened(x), approximate=approximate == "tanh")


@operator("leaky_relu")
def leaky_relu(x: Tensor, slope: float) -> Tensor:
    return jnp.where(x > 0, x, widened(x) * slope)


@operator("elu")
def elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    x = widened(x)
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) * input_scale))


@operator("softplus")
def softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    x = widened(x)
    return jnp.where(x * beta > threshold, x, nn.softplus(x * beta) / beta)


@operator("log_sigmoid_forward")
def log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    return nn.log_sigmoid(widened(x)), jnp.exp(-abs(widened(x)))


@operator("hardtanh")
def hard_tanh(x: Tensor, low: Any, high: Any) -> Tensor:
    low, high = as_dtype(low, x.dtype), as_dtype(high, x.dtype)
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


@operator("_softmax")
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return nn.softmax(widened(x), reduced_axes(x, dim))


@operator("_log_softmax")
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return nn.log_softmax(widened(x), reduced_axes(x, dim))


@operator("logsumexp")
def log_sum_exp(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    return nn.logsumexp(widened(x), reduced_axes(x, dim), keepdims=keepdim)


@operator("native_dropout")
def dropout(x: Tensor, p: float, train: bool | None, *, context: Context) -> tuple[Tensor, Tensor]:
    if train is False or p == 0:
        return x, jnp.ones(x.shape, bool)
    kept = random.bernoulli(context.next_key(), 1 - p, x.shape)
    wide = widened_if_half(x)
    return wide * cast(kept, wide.dtype) * (1 / (1 - p) if p < 1 else 0), kept


@operator("bernoulli bernoulli.p bernoulli.Tensor")
def bernoulli(x: Tensor, p: Any = None, *, context: Context) -> Tensor:
    chance = lax.stop_gradient(widened(x if p is None else p))
    return random.bernoulli(context.next_key(), chance, x.shape)
