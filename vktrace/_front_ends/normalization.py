"""The statistics of norms, and their values for each channel."""

from vktrace import numpy as jnp
from vktrace.core.tensor import Tensor


def mean_square(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return jnp.mean(jnp.square(x), axes, keepdims=True)


def moments(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The mean and the variance. It takes two passes, so that a large mean costs no accuracy."""
    mean = jnp.mean(x, axes, keepdims=True)
    return mean, mean_square(x - mean, axes)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """`values`, shaped to broadcast along the channels of `x`."""
    return values.reshape(-1, *(1,) * (x.ndim - 2))
