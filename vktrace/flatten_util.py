"""A pytree as one vector, as in `jax.flatten_util`."""

import itertools
from collections.abc import Callable
from typing import Any

from vktrace import numpy as jnp
from vktrace.core import tree
from vktrace.core.errors import DTypeError, ShapeError
from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor
from vktrace.ops.elementwise import convert

__all__ = ["ravel_pytree"]


def ravel_pytree(pytree: Any) -> tuple[Tensor, Callable[[Any], Any]]:
    """All the leaves' elements in one vector, and the function that turns such a vector into a pytree.

    Leaves of several dtypes are promoted, and get their own back. Leaves of one dtype take the vector's.

    >>> flat, unravel = vktrace.flatten_util.ravel_pytree({"w": jnp.ones((2, 2)), "b": 0.0})
    >>> unravel(2 * flat)["w"].shape
    (2, 2)
    """
    leaves, structure = tree.flatten_tensors(pytree)
    types = [leaf.type for leaf in leaves]
    is_mixed = len({type.dtype for type in types}) > 1
    flat = jnp.concatenate([x.ravel().astype(x.dtype) for x in leaves]) if leaves else jnp.zeros(0)
    whole, starts = flat.type, list(itertools.accumulate((type.size for type in types), initial=0))

    def unravel(vector: Any) -> Any:
        vector = as_tensor(vector)
        if vector.shape != whole.shape:
            raise ShapeError(f"This pytree is made from a vector like {whole}, not from {vector.type}.")
        if is_mixed and vector.dtype != whole.dtype:
            raise DTypeError(f"This pytree mixes dtypes, so it needs {whole}, not {vector.type}.")
        return structure.unflatten(
            convert(
                vector[start : start + type.size].reshape(type.shape), (type if is_mixed else vector).dtype
            )
            for start, type in zip(starts, types, strict=False)
        )

    return flat, unravel
