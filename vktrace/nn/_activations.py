"""Activation functions: compositions that fuse into the kernel before them."""

import math

from vktrace import lax
from vktrace import numpy as jnp
from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.errors import ShapeError
from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor
from vktrace.ops import views
from vktrace.ops.checks import replaced
from vktrace.ops.promotion import ArrayLike, DTypeLike, like, one_axis, promote, widened


def _float(x: ArrayLike) -> Tensor:
    return promote(x, to_float=True)[0]


def identity(x: ArrayLike) -> Tensor:
    """`x`, as an array."""
    return as_tensor(x)


@fused("x")
def relu(x: ArrayLike) -> Tensor:
    """`maximum(x, 0)`, with the derivative 0 at 0.

    >>> nn.relu(jnp.array([-1.0, 2.0]))
    Array([0., 2.], dtype=float32)
    """
    return jnp.where(as_tensor(x) <= 0, 0, x)


@fused("x")
def relu6(x: ArrayLike) -> Tensor:
    """`clip(x, 0, 6)`, with the derivative 0 at both ends."""
    return jnp.where(as_tensor(x) >= 6, 6, relu(x))


@fused("x", "negative_slope")
def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 0.01) -> Tensor:
    """`x` where it is not negative, and otherwise `negative_slope * x`."""
    x = as_tensor(x)
    return jnp.where(x >= 0, x, x * negative_slope)


@fused("x", "alpha")
def elu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Tensor:
    """`x` where it is positive, and otherwise `alpha * expm1(x)`."""
    x = _float(x)
    # The inner choice keeps an overflow in the unused half out of the gradient.
    return jnp.where(x > 0, x, lax.expm1(jnp.where(x > 0, 0, x)) * alpha)


@fused("x", "alpha")
def celu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Tensor:
    """`x` where it is positive, and otherwise `alpha * expm1(x / alpha)`."""
    x = _float(x)
    return jnp.where(x > 0, x, lax.expm1(jnp.where(x > 0, 0, x) / alpha) * alpha)


@fused("x")
def selu(x: ArrayLike) -> Tensor:
    """`elu`, scaled so that it keeps a mean of 0 and a variance of 1."""
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


@fused("x")
def gelu(x: ArrayLike, approximate: bool = True) -> Tensor:
    """`x` times the Gaussian distribution function, or by default its approximation through tanh."""
    x = _float(x)
    if approximate:
        return x * (0.5 * (1 + lax.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x)))))
    return 0.5 * x * lax.erfc(x * -math.sqrt(0.5))


@fused("x")
def sigmoid(x: ArrayLike) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return lax.logistic(_float(x))


@fused("x")
def tanh(x: ArrayLike) -> Tensor:
    """The hyperbolic tangent."""
    return lax.tanh(_float(x))


@fused("x")
def silu(x: ArrayLike) -> Tensor:
    """`x * sigmoid(x)`, also known as swish."""
    return sigmoid(x) * x


@fused("x")
def softplus(x: ArrayLike) -> Tensor:
    """`log(1 + exp(x))`, with no overflow."""
    x = _float(x)
    if x.dtype in dtypes.COMPLEX:
        return jnp.logaddexp(x, 0)
    is_positive = x > 0
    return jnp.where(is_positive, x, 0) + lax.log1p(lax.exp(jnp.where(is_positive, -x, x)))


@fused("x")
def log_sigmoid(x: ArrayLike) -> Tensor:
    """`log(sigmoid(x))`, with no underflow."""
    return -softplus(-_float(x))


@fused("x")
def log1mexp(x: ArrayLike) -> Tensor:
    """`log(1 - exp(-x))`, accurate for small and for large `x`."""
    x = _float(x)
    is_small = x < math.log(2)
    return jnp.where(is_small, lax.log(-lax.expm1(-x)), lax.log1p(-lax.exp(-jnp.where(is_small, 1, x))))


@fused("x")
def mish(x: ArrayLike) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return lax.tanh(softplus(x)) * x


@fused("x")
def soft_sign(x: ArrayLike) -> Tensor:
    """`x / (abs(x) + 1)`."""
    x = _float(x)
    wide = widened(x)  # The two terms of the derivative cancel.
    return like(wide / (abs(wide) + 1), x)


@fused("x", "b")
def squareplus(x: ArrayLike, b: ArrayLike = 4) -> Tensor:
    """`(x + sqrt(x * x + b)) / 2`."""
    x, b = promote(_float(x), b)
    wide = widened(x)  # The square of a float16 overflows from 256 on.
    return like((wide + lax.sqrt(wide * wide + widened(b))) / 2, x)


@fused("x")
def sparse_plus(x: ArrayLike) -> Tensor:
    """0 below -1, `x` above 1, and a parabola between."""
    x = _float(x)
    return jnp.where(x <= -1, 0, jnp.where(x >= 1, x, (x + 1) * (x + 1) / 4))


@fused("x")
def sparse_sigmoid(x: ArrayLike) -> Tensor:
    """The derivative of `sparse_plus`."""
    return jnp.clip(_float(x) + 1, 0, 2) / 2


@fused("x")
def hard_tanh(x: ArrayLike) -> Tensor:
    """`clip(x, -1, 1)`, with the derivative 1 at both ends."""
    x = as_tensor(x)
    return jnp.where(x > 1, 1, jnp.where(x < -1, -1, x))


@fused("x")
def hard_sigmoid(x: ArrayLike) -> Tensor:
    """`relu6(x + 3) / 6`."""
    return relu6(_float(x) + 3) / 6


@fused("x")
def hard_silu(x: ArrayLike) -> Tensor:
    """`x * hard_sigmoid(x)`, also known as hard swish."""
    return hard_sigmoid(x) * x


swish = silu
hard_swish = hard_silu


@fused("x")
def glu(x: ArrayLike, axis: int = -1) -> Tensor:
    """The first half of `axis`, times the sigmoid of the second."""
    x = as_tensor(x)
    half, odd = divmod(x.shape[one_axis(axis, x.ndim)], 2)
    if odd:
        raise ShapeError(f"glu needs an even length on axis {axis} of {x.type}.")
    values, gates = lax.split(x, (half, half), axis)
    return values * sigmoid(gates)


def one_hot(x: ArrayLike, num_classes: int, *, dtype: DTypeLike = None, axis: int = -1) -> Tensor:
    """A new axis that holds 1 at the position `x`. A position out of range gives only zeros.

    >>> nn.one_hot(jnp.array([2]), 3)
    Array([[0., 0., 1.]], dtype=float32)
    """
    # One array, or else each item of a list would be an argument of the program.
    return _one_hot(jnp.asarray(x) if isinstance(x, list | tuple | range) else x, num_classes, dtype, axis)


@fused("x")
def _one_hot(x: ArrayLike, num_classes: int, dtype: DTypeLike, axis: int) -> Tensor:
    x = as_tensor(x)
    axis = one_axis(axis, x.ndim + 1)
    labels = lax.expand_dims(x, [axis])
    classes = views.iota(replaced(labels.shape, axis, num_classes), axis)
    return (labels == classes).astype(dtypes.canonical(float if dtype is None else dtype))
