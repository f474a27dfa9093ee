"""Layers that standardise their input, then scale and shift each feature."""

from dataclasses import dataclass
from typing import Any

import vktrace.numpy as jnp
from vktrace import lax
from vktrace.core.errors import ArgumentError
from vktrace.layers._base import Key, Layer, Tree, require_width, shape_of
from vktrace.ops.complex import squared_magnitude
from vktrace.ops.promotion import widened


def _scale_and_bias(width: int) -> Tree:
    return {"scale": jnp.ones(width), "bias": jnp.zeros(width)}


def _moments(x: Any, axes: tuple[int, ...]) -> tuple[Any, Any]:
    # Two passes: the mean of squares less the squared mean cancels badly in float32.
    x = widened(jnp.asarray(x, jnp.result_type(x, float)))
    mean = jnp.mean(x, axes, keepdims=True)
    return mean, jnp.mean(squared_magnitude(x - mean), axes, keepdims=True)


def _normalised(params: Tree, x: Any, mean: Any, variance: Any, epsilon: float) -> Any:
    y = jnp.subtract(x, mean) * lax.rsqrt(variance + epsilon) * params["scale"] + params["bias"]
    return y.astype(jnp.result_type(x, params["scale"]))


@dataclass(frozen=True)
class LayerNorm(Layer):
    """Standardises each sample over its last axis."""

    epsilon: float = 1e-5

    def init(self, key: Key, x: Any) -> tuple[Tree, Tree]:
        return _scale_and_bias(shape_of(self, x, "[..., features]", 1)[-1]), {}

    def apply(
        self, params: Tree, state: Tree, x: Any, *, training: bool = False, key: Key = None
    ) -> tuple[Any, Tree]:
        require_width(self, x, len(params["scale"]))
        return _normalised(params, x, *_moments(x, (-1,)), self.epsilon), state


@dataclass(frozen=True)
class BatchNorm(Layer):
    """Standardises each feature, on the last axis, over all other axes.

    Training uses the batch's mean and (biased) variance, and keeps running averages of both in the state:
    `momentum` is the share of the old average that stays. Evaluation uses those averages.
    """

    momentum: float = 0.9
    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        if not 0 <= self.momentum <= 1:
            raise ArgumentError(f"BatchNorm's momentum must lie from 0 to 1, not {self.momentum!r}.")

    def init(self, key: Key, x: Any) -> tuple[Tree, Tree]:
        width = shape_of(self, x, "[batch, ..., features]", 2)[-1]
        return _scale_and_bias(width), {"mean": jnp.zeros(width), "variance": jnp.ones(width)}

    def apply(
        self, params: Tree, state: Tree, x: Any, *, training: bool = False, key: Key = None
    ) -> tuple[Any, Tree]:
        rank = len(shape_of(self, x, "[batch, ..., features]", 2))
        require_width(self, x, len(params["scale"]))
        if not training:
            return _normalised(params, x, state["mean"], state["variance"], self.epsilon), state
        mean, variance = _moments(x, tuple(range(rank - 1)))
        averages = {
            name: self.momentum * state[name] + (1 - self.momentum) * lax.stop_gradient(seen).ravel()
            for name, seen in (("mean", mean), ("variance", variance))
        }
        return _normalised(params, x, mean, variance, self.epsilon), averages
