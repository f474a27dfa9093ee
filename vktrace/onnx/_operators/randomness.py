"""Random numbers. They come from the key that the caller passes, mixed with a node's own `seed`."""

import numpy as np

from vktrace import numpy as jnp
from vktrace import random
from vktrace.core import dtypes
from vktrace.core.tensor import Tensor
from vktrace.onnx._registry import Context, Raw, operator
from vktrace.onnx._values import working_dtype


def _key(context: Context, seed: float) -> Tensor:
    return random.fold_in(context.next_key(), np.float32(seed).view(np.uint32))


@operator("RandomNormal", "RandomNormalLike", kind="direct")
def normal(
    like: Raw = None,
    *,
    mean: float,
    scale: float,
    shape: list[int] | None = None,
    dtype: int | None = None,
    seed: float = 0,
    context: Context,
) -> Tensor:
    draws = random.normal(_key(context, seed), like.shape if shape is None else tuple(shape))
    return (draws * scale + mean).astype(working_dtype(dtype or like.dtype))


@operator("RandomUniform", "RandomUniformLike", kind="direct")
def uniform(
    like: Raw = None,
    *,
    low: float,
    high: float,
    shape: list[int] | None = None,
    dtype: int | None = None,
    seed: float = 0,
    context: Context,
) -> Tensor:
    lengths = like.shape if shape is None else tuple(shape)
    return random.uniform(_key(context, seed), lengths, working_dtype(dtype or like.dtype), low, high)


@operator("Bernoulli", kind="direct")
def bernoulli(chances: Tensor, *, dtype: int | None = None, seed: float = 0, context: Context) -> Tensor:
    draws = random.bernoulli(_key(context, seed), chances.astype(dtypes.FLOAT32))
    return draws.astype(working_dtype(dtype or chances.dtype))


@operator("Multinomial", kind="direct")
def multinomial(logits: Tensor, *, dtype: int, sample_size: int, seed: float = 0, context: Context) -> Tensor:
    draws = random.categorical(_key(context, seed), logits, shape=(sample_size, len(logits)))
    return jnp.transpose(draws).astype(working_dtype(dtype))
