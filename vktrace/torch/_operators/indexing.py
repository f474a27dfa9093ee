"""Gathers and scatters. Where PyTorch raises for an index out of range, a float that is read is NaN."""

from typing import Any

import numpy as np

from vktrace import lax
from vktrace import numpy as jnp
from vktrace.core import dtypes
from vktrace.core.errors import UnsupportedError
from vktrace.core.tensor import Tensor
from vktrace.ops import views
from vktrace.ops.promotion import as_index, cast, truth, widened_if_half
from vktrace.torch._operators.promotion import as_dtype
from vktrace.torch._registry import Context, operator
from vktrace.transforms.reverse import vjp


def _positions(index: Tensor) -> Tensor:
    return as_index("Indexing", index)


@operator("embedding", "view")
def embedding(
    table: Tensor, index: Tensor, padding_idx: int, scale_grad_by_freq: bool, sparse: bool
) -> Tensor:
    if scale_grad_by_freq:
        raise UnsupportedError("An embedding's scale_grad_by_freq is not supported.")
    index = _positions(index)
    rows = jnp.where(((index >= 0) & (index < len(table)))[..., None], table[index], np.nan)
    if padding_idx < 0:
        return rows
    return jnp.where((index == padding_idx)[..., None], lax.stop_gradient(rows), rows)


@operator("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(table: Tensor, index: Tensor, offsets: Tensor, *settings: Any) -> list[Any]:
    by_frequency, mode, sparse, weights, has_last_offset, padding_idx = settings
    rows = widened_if_half(embedding(table, index, -1, by_frequency, sparse))
    rows = rows if weights is None else rows * weights[:, None]
    count = len(offsets) - has_last_offset
    bags = jnp.searchsorted(_positions(offsets), jnp.arange(len(index)), side="right") - 1
    bags = jnp.where(index == padding_idx, count, bags) if padding_idx >= 0 else bags
    sizes = jnp.zeros(count, dtypes.INT32).at[bags].add(1, mode="drop")[:, None]
    start = jnp.zeros((count, table.shape[1]), rows.dtype)
    if mode == 2:
        result = jnp.where(sizes > 0, (start - np.inf).at[bags].max(rows, mode="drop"), 0)
    else:
        result = start.at[bags].add(rows, mode="drop") / (jnp.maximum(sizes, 1) if mode else 1)
    return [result, None, None, None]  # The others serve only PyTorch's own gradient.


@operator("index_select", "view")
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return jnp.take(x, _positions(index).reshape(-1), dim) if x.ndim else x


@operator("gather", "view")
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool) -> Tensor:
    """Along the other axes, `index` may be shorter than `x`."""
    x, positions = jnp.atleast_1d(x), jnp.atleast_1d(_positions(index))
    part = tuple(slice(None if axis == dim % x.ndim else n) for axis, n in enumerate(positions.shape))
    return (
        jnp.take_along_axis(x[part], positions, dim).reshape(index.shape)
        if index.size
        else x[part][:0].reshape(index.shape)
    )


@operator("nonzero")
def nonzero(x: Tensor, *, context: Context) -> Tensor:
    count = int(context.known(truth(x).sum()))
    return jnp.stack(jnp.nonzero(x, size=count), 1) if x.ndim else jnp.zeros((count, 0), dtypes.INT32)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (dtypes.BOOL, dtypes.UINT8)


def _subscript(indices: list[Tensor | None], context: Context) -> tuple[Any, ...]:
    found: list[Any] = []
    for index in indices:
        if index is None:
            found.append(slice(None))
        else:
            found += list(nonzero(index, context=context).T) if _is_mask(index) else [_positions(index)]
    return tuple(found)


@operator("index.Tensor _unsafe_index.Tensor", "view")
def index(x: Tensor, indices: list[Tensor | None], *, context: Context) -> Tensor:
    return x.at[_subscript(indices, context)].get(mode="fill")


@operator("masked_select", "view")
def masked_select(x: Tensor, mask: Tensor, *, context: Context) -> Tensor:
    x, mask = (each.ravel() for each in jnp.broadcast_arrays(x, mask))
    return index(x, [mask], context=context)


@operator("index_put _unsafe_index_put")
def index_put(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool, *, context: Context) -> Tensor:
    values = cast(values, x.dtype)
    if _is_mask(mask := indices[-1]) and all(each is None for each in indices[:-1]) and values.size == 1:
        # One value for a mask needs no count of its elements.
        mask = truth(mask).reshape(*mask.shape, *(1,) * (x.ndim - len(indices) + 1 - mask.ndim))
        return jnp.where(mask, x + values.reshape(()) if accumulate else values.reshape(()), x)
    subscript = _subscript(indices, context)
    if accumulate:
        return widened_if_half(x).at[subscript].add(widened_if_half(values), mode="drop")
    return x.at[subscript].set(values, mode="drop")


@operator("put")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool, *, context: Context) -> Tensor:
    return index_put(x.ravel(), [index.ravel()], source.ravel(), accumulate, context=context).reshape(x.shape)


@operator("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = jnp.broadcast_arrays(x, mask)
    if not source.size:
        return x
    order = jnp.cumsum(mask.ravel(), dtype=dtypes.INT32).reshape(mask.shape) - 1
    return jnp.where(mask, jnp.take(source.ravel(), order), x)


@operator("masked_scatter_backward")
def masked_scatter_backward(cotangent: Tensor, mask: Tensor, shape: list[int]) -> Tensor:
    return vjp(lambda source: masked_scatter(cotangent, mask, source), jnp.zeros(shape, cotangent.dtype))[1](
        cotangent
    )[0]


@operator("scatter_reduce.two")
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Any, reduce: str | None, *, include_self: bool = True
) -> Tensor:
    if not index.size:
        return x
    shape, index, x = x.shape, jnp.atleast_1d(_positions(index)), jnp.atleast_1d(x)
    source = as_dtype(source, x.dtype)
    source = source[tuple(map(slice, index.shape))] if source.ndim else source
    places = tuple(index if axis == dim % x.ndim else views.iota(index.shape, axis) for axis in range(x.ndim))
    if reduce is None:
        return x.at[places].set(source, mode="drop").reshape(shape)
    x, source = widened_if_half(x), widened_if_half(source)
    if not include_self:
        lowest, highest = dtypes.extremes(x.dtype)
        neutral = {"prod": 1, "amax": lowest, "amin": highest}.get(reduce, 0)
        x = x.at[places].set(as_dtype(neutral, x.dtype), mode="drop")
    method = {"prod": "multiply", "amax": "max", "amin": "min"}.get(reduce, "add")
    x = getattr(x.at[places], method)(source, mode="drop")
    if reduce == "mean":
        counts = jnp.full(x.shape, int(include_self)).at[places].add(1, mode="drop")
        counts = cast(jnp.maximum(counts, 1), x.dtype)
        x = x / counts if x.dtype in dtypes.INEXACT else x // counts
    return x.reshape(shape)


operator("scatter.src scatter.value")(lambda x, dim, at, source: scatter_reduce(x, dim, at, source, None))
operator("scatter_add")(lambda x, dim, at, source: scatter_reduce(x, dim, at, source, "sum"))


@operator("searchsorted.Tensor")
def search_sorted(line: Tensor, x: Tensor, *, right: bool, side: str | None, out_int32: bool) -> Tensor:
    def search(line: Tensor, x: Tensor) -> Tensor:
        return jnp.searchsorted(line, x, side="right" if right or side == "right" else "left")

    return search(line, x) if line.ndim == 1 else jnp.vectorize(search, signature="(n),(m)->(m)")(line, x)
