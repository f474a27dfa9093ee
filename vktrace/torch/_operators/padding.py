"""Padding. PyTorch lists widths from the last axis, and a negative one crops."""

from typing import Any

from vktrace import lax
from vktrace import numpy as jnp
from vktrace.core.tensor import Tensor
from vktrace.torch._operators.promotion import as_dtype
from vktrace.torch._registry import operator
from vktrace.transforms.reverse import vjp


def _widths(x: Tensor, flat: list[int]) -> list[tuple[int, int]]:
    pairs = list(zip(flat[::2], flat[1::2], strict=True))
    return [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1]


@operator("constant_pad_nd")
def pad(x: Tensor, flat: list[int], value: Any) -> Tensor:
    return lax.pad(x, as_dtype(value, x.dtype), [(*ends, 0) for ends in _widths(x, flat)])


def _extended(x: Tensor, flat: list[int], mode: str) -> Tensor:
    grown = jnp.pad(x, _widths(x, [max(width, 0) for width in flat]), mode)
    return pad(grown, [min(width, 0) for width in flat], 0)


def _replicated(x: Tensor, flat: list[int]) -> Tensor:
    return _extended(x, flat, "edge")


def _replication_backward(cotangent: Tensor, x: Tensor, flat: list[int]) -> Tensor:
    return vjp(lambda x: _replicated(x, flat), x)[1](cotangent)[0]


for _rank in (1, 2, 3):
    operator(f"reflection_pad{_rank}d")(lambda x, flat: _extended(x, flat, "reflect"))
    operator(f"replication_pad{_rank}d")(_replicated)
    operator(f"replication_pad{_rank}d_backward")(_replication_backward)
