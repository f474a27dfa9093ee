"""Views, and joining and splitting."""

import itertools
from typing import Any

import numpy as np

from vktrace import lax
from vktrace import numpy as jnp
from vktrace.core.errors import UnsupportedError
from vktrace.core.tensor import Tensor
from vktrace.ops import views
from vktrace.ops.promotion import cast
from vktrace.ops.windows import windows
from vktrace.torch._operators.promotion import reduced_axes
from vktrace.torch._registry import Context, operator

operator("view _unsafe_view", "view")(lambda x, shape: x.reshape(shape))
operator("permute", "view")(lambda x, order: jnp.transpose(x, order))
operator("unsqueeze", "view")(lambda x, dim: jnp.expand_dims(x, dim))
operator("flip", "view")(lambda x, dims: jnp.flip(x, reduced_axes(x, dims)) if dims else x)
operator("repeat", "view")(lambda x, counts: jnp.tile(x, counts))
operator("diagonal", "view")(lambda x, offset, first, second: jnp.diagonal(x, offset, first, second))
operator("tril", "view")(lambda x, diagonal: jnp.tril(x, diagonal))
operator("triu", "view")(lambda x, diagonal: jnp.triu(x, diagonal))


def _along(x: Tensor, dim: int, part: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (dim % x.ndim), part)


@operator("expand", "view")
def expand(x: Tensor, shape: list[int]) -> Tensor:
    lengths = [x.shape[axis] if n == -1 else n for axis, n in enumerate(shape, x.ndim - len(shape))]
    return jnp.broadcast_to(x, lengths)


@operator("squeeze.dim squeeze.dims", "view")
def squeeze(x: Tensor, dims: Any) -> Tensor:
    return x.squeeze(tuple(axis for axis in reduced_axes(x, dims) if x.shape[axis] == 1)) if dims != [] else x


@operator("slice.Tensor", "view")
def take_slice(x: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    return x[_along(x, dim, slice(start, end, step))]


@operator("select.int", "view")
def select(x: Tensor, dim: int, position: int) -> Tensor:
    return lax.index_in_dim(x, position, dim % x.ndim, keepdims=False)


@operator("slice_scatter")
def replace_slice(x: Tensor, part: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    return x.at[_along(x, dim, slice(start, end, step))].set(cast(part, x.dtype))


@operator("select_scatter")
def replace_selected(x: Tensor, part: Tensor, dim: int, position: int) -> Tensor:
    return x.at[_along(x, dim, position)].set(cast(part, x.dtype))


@operator("diagonal_scatter")
def replace_diagonal(x: Tensor, part: Tensor, offset: int, first: int, second: int) -> Tensor:
    steps = jnp.arange(part.shape[-1])
    moved = jnp.moveaxis(x, (first, second), (-2, -1))
    moved = moved.at[..., steps + max(-offset, 0), steps + max(offset, 0)].set(cast(part, x.dtype))
    return jnp.moveaxis(moved, (-2, -1), (first, second))


@operator("split_with_sizes", "view")
def split(x: Tensor, sizes: list[int], dim: int) -> list[Tensor]:
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [take_slice(x, dim, start, end, 1) for start, end in edges]


@operator("cat")
def concatenate(parts: list[Tensor], dim: int, *, dtype: np.dtype) -> Tensor:
    """An empty vector may stand among parts of any shape."""
    kept = [part for part in parts if part.shape != (0,)]
    return jnp.concatenate([cast(part, dtype) for part in kept], dim) if kept else parts[0]


@operator("unfold", "view")
def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    return windows(x, [dim % x.ndim], (size,), (step,), (1,)) if x.ndim else x[None][:size]


@operator("as_strided", "view")
def as_strided(x: Tensor, shape: list[int], strides: list[int], offset: int | None) -> Tensor:
    """The parser has seen that `x` lies in order at the start of its memory."""
    last = (offset or 0) + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    if all(shape) and last >= x.size:
        raise UnsupportedError(f"as_strided reads element {last} of the memory behind {x.type}.")
    places = sum(
        (views.iota(shape, axis) * step for axis, step in enumerate(strides)), jnp.full(shape, offset or 0)
    )
    return x.ravel()[places]


@operator("repeat_interleave.Tensor")
def repeated_positions(counts: Tensor, *, output_size: int | None, context: Context) -> Tensor:
    total = int(context.known(counts.sum())) if output_size is None else output_size
    return jnp.searchsorted(jnp.cumsum(counts), jnp.arange(total), side="right")
