"""Matrix products and distances."""

from typing import Any

import numpy as np

from vktrace import numpy as jnp
from vktrace.core import dtypes
from vktrace.core.tensor import Tensor
from vktrace.ops.promotion import widened_if_half
from vktrace.torch._operators.reductions import vector_norm
from vktrace.torch._registry import operator
from vktrace.transforms.reverse import vjp


def _wide_product(a: Tensor, b: Tensor) -> Tensor:
    """What is added to a product of 16-bit floats is added before rounding."""
    return jnp.matmul(a, b, preferred_element_type=dtypes.widened(a.dtype))


@operator("mm bmm matmul mv dot", "product")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@operator("linear", "product")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x @ weight.T if bias is None else _wide_product(x, weight.T) + widened_if_half(bias)


@operator("addmm baddbmm", "product")
def add_product(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any, alpha: Any) -> Tensor:
    product, bias = _wide_product(a, b), widened_if_half(bias)
    product = product if alpha == 1 else product * alpha
    # With a factor of 0, not even NaN is read.
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


@operator("_cdist_forward")
def distances(x: Tensor, y: Tensor, p: float, compute_mode: int | None = None) -> Tensor:
    return vector_norm(x[..., :, None, :] - y[..., None, :, :], p, [-1], False, dtype=x.dtype)


@operator("_pdist_forward")
def distances_within(x: Tensor, p: float) -> Tensor:
    first, second = np.triu_indices(len(x), 1)
    return vector_norm(x[first] - x[second], p, [-1], False, dtype=x.dtype)


@operator("_cdist_backward")
def distances_backward(cotangent: Tensor, x: Tensor, y: Tensor, p: float, result: Tensor) -> Tensor:
    """Of `x` alone, with the batch axes of both."""
    x = jnp.broadcast_to(x, (*result.shape[:-1], x.shape[-1]))
    return vjp(lambda x: distances(x, y, p), widened_if_half(x))[1](widened_if_half(cotangent))[0]


@operator("_pdist_backward")
def distances_within_backward(cotangent: Tensor, x: Tensor, p: float, result: Tensor) -> Tensor:
    return vjp(lambda x: distances_within(x, p), widened_if_half(x))[1](widened_if_half(cotangent))[0]
