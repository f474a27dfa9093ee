"""PyTorch's rules for the dtypes of operands, and for axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from vktrace.core import dtypes
from vktrace.core.tensor import Tensor
from vktrace.ops.promotion import cast
from vktrace.torch._tensors import OUR_DTYPES, TORCH_DTYPES


def as_dtype(x: Any, dtype: np.dtype) -> Tensor:
    """A tensor or a Python number as a tensor. Integers that do not fit wrap around, as in PyTorch."""
    if isinstance(x, Tensor):
        return cast(x, dtype)
    with np.errstate(over="ignore"):
        return cast(np.asarray(x).astype(dtype), dtype)


def working(dtype: np.dtype, *operands: Any) -> list[Tensor]:
    """The operands of an operation whose result has this dtype, in the dtype that it is computed in.

    Python's numbers, and tensors without axes, are not rounded to 16 bits on the way.
    """
    rounded = [cast(x, dtype) if isinstance(x, Tensor) and x.ndim else x for x in operands]
    return [as_dtype(x, dtypes.widened(dtype)) for x in rounded]


def compared(x: Any, y: Any) -> list[Tensor]:
    """Both operands in the dtype that PyTorch compares them in."""
    examples = [
        torch.empty((1,) * min(each.ndim, 1), dtype=TORCH_DTYPES[each.dtype], device="meta")
        if isinstance(each, Tensor)
        else each
        for each in (x, y)
    ]
    dtype = OUR_DTYPES[torch.result_type(*examples)]
    return [as_dtype(x, dtype), as_dtype(y, dtype)]


def reduced_axes(x: Tensor, dim: int | Sequence[int] | None) -> tuple[int, ...]:
    """None and an empty list stand for all axes. A tensor without axes accepts 0 and -1."""
    listed = [dim] if isinstance(dim, int) else dim
    return tuple(axis % x.ndim for axis in listed) if listed and x.ndim else tuple(range(x.ndim))


def per_axis(values: int | Sequence[int], rank: int) -> tuple[int, ...]:
    listed = [values] if isinstance(values, int) else values
    return tuple(listed) * rank if len(listed) == 1 else tuple(listed)
