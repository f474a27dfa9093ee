"""Shuffling, and picking among elements or categories."""

import math

from vktrace import lax
from vktrace import numpy as jnp
from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, DTypeError, ShapeError
from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor, type_of
from vktrace.ops.checks import check_dtype, replaced
from vktrace.ops.promotion import ArrayLike, as_position, as_shape, one_axis, widened
from vktrace.random._continuous import gumbel, uniform
from vktrace.random._discrete import randint
from vktrace.random._keys import Key, bits, split
from vktrace.random._parameters import ShapeLike, sample_shape


@fused("key", "logits")
def categorical(
    key: Key,
    logits: ArrayLike,
    axis: int = -1,
    shape: ShapeLike = None,
    replace: bool = True,
    mode: str | None = None,
) -> Tensor:
    """Positions along `axis`, drawn with the probabilities `softmax(logits, axis)`.

    `shape` ends in the other axes of `logits`, and may start with more, for several draws.
    """
    check_dtype("categorical", type_of(logits), dtypes.FLOATS)
    logits = widened(logits)
    axis = one_axis(axis, logits.ndim)
    batch = replaced(logits.shape, axis)
    shape = sample_shape(shape, batch)
    extra = len(shape) - len(batch)
    if replace:
        noise_shape = (*shape[: extra + axis], logits.shape[axis], *shape[extra + axis :])
        return lax.argmax(gumbel(key, noise_shape, logits.dtype, mode) + logits, extra + axis, int)
    draws = math.prod(shape[:extra])
    if draws > logits.shape[axis] or shape[extra:] != batch:
        raise ShapeError(f"categorical cannot draw the shape {shape} from {logits.type} without replacement.")
    _, picks = lax.top_k(logits + gumbel(key, logits.shape, logits.dtype, mode), draws, axis=axis)
    return jnp.moveaxis(picks, axis, 0).reshape(shape)


@fused("key", "x")
def _shuffled(key: Key, x: ArrayLike, axis: int) -> Tensor:
    """Sort by random words, in enough rounds that a tie in all of them is unlikely."""
    for _ in range(math.ceil(3 * math.log(max(x.size, 1)) / math.log(2**32 - 1))):
        key, own = split(key)
        _, x = lax.sort_key_val(bits(own, x.shape, dtypes.UINT32), x, axis)
    return x


def _count(operation: str, n: ArrayLike) -> int:
    if type_of(n).dtype not in dtypes.INTEGERS:
        raise DTypeError(f"{operation} needs an array or an integer, not the scalar {type_of(n)}.")
    if int(n) < 0:
        raise ArgumentError(f"{operation} cannot draw from {int(n)} elements.")
    return int(n)


def permutation(key: Key, x: ArrayLike, axis: int = 0, independent: bool = False) -> Tensor:
    """`x` shuffled along `axis`, or for an integer, `arange(x)` shuffled.

    With `independent`, each line along the axis gets an order of its own.
    """
    x = as_tensor(x) if type_of(x).ndim else jnp.arange(_count("permutation", x))
    axis = one_axis(axis, x.ndim)
    if independent or x.ndim == 1:
        return _shuffled(key, x, axis)
    return jnp.take(x, permutation(key, x.shape[axis]), axis)


@fused("key", "p")
def _positions(
    key: Key, count: int, shape: ShapeLike, replace: bool, p: ArrayLike, mode: str | None
) -> Tensor:
    draws = math.prod(shape)
    if not draws:
        return jnp.zeros(shape, int)
    if p is None:
        return randint(key, shape, 0, count) if replace else permutation(key, count)[:draws].reshape(shape)
    p = widened(p)
    if p.shape != (count,):
        raise ShapeError(f"choice needs a probability for each of {count} elements, but got {p.type}.")
    if not replace:
        return as_position(lax.top_k(gumbel(key, p.shape, p.dtype, mode) + lax.log(p), draws)[1]).reshape(
            shape
        )
    totals = lax.cumsum(p)
    return as_position(jnp.searchsorted(totals, totals[-1] * (1 - uniform(key, shape, p.dtype))))


def choice(
    key: Key,
    a: ArrayLike,
    shape: ShapeLike = (),
    replace: bool = True,
    p: ArrayLike = None,
    axis: int = 0,
    mode: str | None = None,
) -> Tensor:
    """Elements of `a` along `axis`, or of `arange(a)` for an integer, drawn in proportion to `p`.

    >>> picks = random.choice(random.key(0), 10, (3,), replace=False)
    """
    declared, shape = type_of(a), as_shape(shape)
    count = declared.shape[one_axis(axis, declared.ndim)] if declared.ndim else _count("choice", a)
    if math.prod(shape) > count and not (replace and count):
        condition = " without replacement" if count else ""
        raise ArgumentError(f"choice cannot draw {math.prod(shape)} of {count} elements{condition}.")
    positions = _positions(key, count, shape, replace, p, mode)
    return jnp.take(a, positions, axis) if declared.ndim else positions
