"""New tensors, copies and casts."""

import math
from typing import Any

import numpy as np

from vktrace import lax, random
from vktrace import numpy as jnp
from vktrace.core import dtypes
from vktrace.core.tensor import Tensor
from vktrace.ops import views
from vktrace.torch._operators.promotion import as_dtype
from vktrace.torch._registry import Context, operator

operator("clone alias lift_fresh_copy", "view")(lambda x: x)
operator("_to_copy")(lambda x: x)
operator("detach", "view")(lambda x: lax.stop_gradient(x))
operator("copy")(lambda x, source, non_blocking: jnp.broadcast_to(source, x.shape))
operator("view.dtype")(lambda x, _, *, dtype: x.view(dtype))
operator("scalar_tensor")(lambda value, *, dtype: as_dtype(value, dtype))


@operator("full")
def full(shape: list[int], value: Any, *, dtype: np.dtype) -> Tensor:
    return jnp.broadcast_to(as_dtype(value, dtype), shape)


@operator("full_like fill.Scalar fill.Tensor")
def full_like(x: Tensor, value: Any, *, dtype: np.dtype) -> Tensor:
    return full(list(x.shape), value, dtype=dtype)


@operator("empty.memory_format empty_strided empty_permuted")
def empty(shape: list[int], layout: Any = None, *, dtype: np.dtype) -> Tensor:
    return full(shape, 0, dtype=dtype)


operator("new_empty_strided")(lambda x, shape, strides, *, dtype: empty(shape, dtype=dtype))


@operator("arange.start_step")
def arange(start: Any, end: Any, step: Any, *, dtype: np.dtype) -> Tensor:
    if dtype == dtypes.INT64:
        start, end, step = int(start), math.ceil(end) if step > 0 else math.floor(end), int(step)
    if not all(isinstance(number, int) for number in (start, end, step)):
        # PyTorch counts in float64, which not every device has.
        count = max(math.ceil((end - start) / step), 0)
        return as_dtype(start + step * np.arange(count, dtype=np.float64), dtype)
    counter = dtypes.INT32 if max(abs(start), abs(end), abs(end - start)) < 2**31 else dtypes.INT64
    steps = views.iota([len(range(start, end, step))]).astype(counter)
    return steps * as_dtype(step, counter) + as_dtype(start, counter)


@operator("rand rand_like")
def uniform(shape: Any, *, dtype: np.dtype, context: Context) -> Tensor:
    return random.uniform(context.next_key(), getattr(shape, "shape", shape), dtype)


@operator("randn randn_like")
def normal(shape: Any, *, dtype: np.dtype, context: Context) -> Tensor:
    return random.normal(context.next_key(), getattr(shape, "shape", shape), dtype)


@operator("uniform")
def uniform_between(x: Tensor, low: float, high: float, *, context: Context) -> Tensor:
    return random.uniform(context.next_key(), x.shape, x.dtype, low, high)


@operator("normal_functional")
def normal_around(x: Tensor, mean: float, std: float, *, context: Context) -> Tensor:
    return random.normal(context.next_key(), x.shape, dtypes.widened(x.dtype)) * std + mean


@operator("randint randint.low")
def random_integers(*arguments: Any, context: Context) -> Tensor:
    low, high, shape = (0, *arguments)[-3:]
    dtype = dtypes.INT32 if max(abs(low), abs(high)) < 2**31 else dtypes.INT64
    return random.randint(context.next_key(), shape, as_dtype(low, dtype), as_dtype(high, dtype), dtype)


@operator("randperm")
def permutation(count: int, *, context: Context) -> Tensor:
    return random.permutation(context.next_key(), count)
