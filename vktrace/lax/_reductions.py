"""Reductions over axes and over sliding windows, running totals, and sorting."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from vktrace import numpy as jnp
from vktrace.calls.eager import fused
from vktrace.core import dtypes, tree
from vktrace.core.errors import ArgumentError, ShapeError
from vktrace.core.graph import remove_dead_nodes
from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor, type_of
from vktrace.core.tracing import trace_tree
from vktrace.lax._associative import associative_scan
from vktrace.lax._convolution import explicit_padding, per_axis
from vktrace.lax._elementwise import same_dtype
from vktrace.lax._shapes import pad
from vktrace.ops import elementwise as ew
from vktrace.ops import reductions as folds
from vktrace.ops import views
from vktrace.ops.checks import check_real, check_same_shape
from vktrace.ops.indexing import argsort, take_along_last
from vktrace.ops.pooling import pool_max, pool_min
from vktrace.ops.promotion import ArrayLike, DTypeLike, many_axes, narrowed_if_half, one_axis, widened_if_half
from vktrace.ops.windows import windows
from vktrace.transforms.batching import vmap

_REDUCTIONS = (
    *(folds.reduce_sum, folds.reduce_product, folds.reduce_max, folds.reduce_min),
    *(folds.reduce_and, folds.reduce_or, folds.reduce_xor),
)


def _reduction(name: str, reduction: folds.Reduction, meaning: str) -> Callable[..., Tensor]:
    def function(operand: ArrayLike, axes: Sequence[int]) -> Tensor:
        return reduction.over(as_tensor(operand), many_axes(axes, type_of(operand).ndim))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"The {meaning} over `axes`, in the operand's own dtype."
    return function


reduce_sum = _reduction("reduce_sum", folds.reduce_sum, "sum")
reduce_prod = _reduction("reduce_prod", folds.reduce_product, "product")
reduce_max = _reduction("reduce_max", folds.reduce_max, "largest element")
reduce_min = _reduction("reduce_min", folds.reduce_min, "smallest element")
reduce_and = _reduction("reduce_and", folds.reduce_and, "bitwise and")
reduce_or = _reduction("reduce_or", folds.reduce_or, "bitwise or")
reduce_xor = _reduction("reduce_xor", folds.reduce_xor, "bitwise exclusive or")


@fused("operand")
def argmax(operand: ArrayLike, axis: int, index_dtype: DTypeLike) -> Tensor:
    """The position of the first largest element along `axis`."""
    x = as_tensor(operand)
    check_real("argmax", x.type)
    found = folds.position_of(folds.reduce_max, x, one_axis(axis, x.ndim))
    return ew.convert(found, dtypes.canonical(index_dtype))


@fused("operand")
def argmin(operand: ArrayLike, axis: int, index_dtype: DTypeLike) -> Tensor:
    """The position of the first smallest element along `axis`."""
    x = as_tensor(operand)
    check_real("argmin", x.type)
    found = folds.position_of(folds.reduce_min, x, one_axis(axis, x.ndim))
    return ew.convert(found, dtypes.canonical(index_dtype))


def _cumulative(name: str, along_last: Callable[[Tensor], Tensor], meaning: str) -> Callable[..., Tensor]:
    def function(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Tensor:
        x = as_tensor(operand)
        axis, flipped = one_axis(axis, x.ndim), [x.ndim - 1] if reverse else []
        totals = along_last(views.reverse(views.move_axis(x, axis, -1), flipped))
        return views.move_axis(views.reverse(totals, flipped), -1, axis)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"The running {meaning} along `axis`, which with `reverse` starts from the end."
    return fused("operand")(function)


def _running_logsumexp(x: Tensor) -> Tensor:
    return narrowed_if_half(associative_scan(jnp.logaddexp, widened_if_half(x), axis=-1), x.dtype)


cumsum = _cumulative("cumsum", folds.cumulative_sum, "sum")
cumprod = _cumulative("cumprod", folds.cumulative_product, "product")
cummax = _cumulative("cummax", folds.cumulative_max, "maximum")
cummin = _cumulative("cummin", folds.cumulative_min, "minimum")
cumlogsumexp = _cumulative("cumlogsumexp", _running_logsumexp, "`log(sum(exp(x)))`")


def _known_reduction(computation: Callable[..., Any], operands: Any) -> folds.Reduction | None:
    """The primitive that folds with `computation`, however that is spelled, if there is one."""
    if not isinstance(operands, Tensor):
        return None
    scalar = operands.type.with_shape(())
    graph = remove_dead_nodes(trace_tree(computation, (scalar, scalar))[0].graph)
    if len(graph.nodes) != 1 or len(graph.inputs) != 2 or set(graph.nodes[0].inputs) != set(graph.inputs):
        return None
    return next((known for known in _REDUCTIONS if known.combine is graph.nodes[0].primitive), None)


def _with_starts(
    operation: str, operands: Any, starts: Any
) -> tuple[list[Tensor], list[Any], tree.Structure]:
    (leaves, structure), (values, value_structure) = tree.flatten(operands), tree.flatten(starts)
    if not leaves or structure != value_structure or any(type_of(value).ndim for value in values):
        raise ArgumentError(f"{operation} needs one scalar initial value for each operand.")
    tensors = [same_dtype(operation, *pair)[0] for pair in zip(leaves, values, strict=True)]
    check_same_shape(operation, [x.type for x in tensors])
    return tensors, values, structure


def _fold_last(
    tensors: list[Tensor],
    starts: list[Any],
    structure: tree.Structure,
    computation: Callable[..., Any],
    rank: int,
    is_window: bool = False,
) -> Any:
    """Fold the last `rank` axes, and the initial values, with `computation`."""
    split = tensors[0].ndim - rank
    kept, count = tensors[0].shape[:split], math.prod(tensors[0].shape[split:])
    seeds = [
        views.broadcast_to(same_dtype("reduce", x, s)[1], kept) for x, s in zip(tensors, starts, strict=True)
    ]
    if reduction := _known_reduction(computation, structure.unflatten(tensors)):
        (x,), (start,) = tensors, starts
        pool = {folds.reduce_max: pool_max, folds.reduce_min: pool_min}.get(reduction) if is_window else None
        total = pool(x, rank=rank) if pool else reduction.over(x, range(split, x.ndim))
        is_identity = not isinstance(start, Tensor) and start == reduction.identity(x.dtype)
        return total if is_identity else reduction.combine(seeds[0], total)

    def join(left: list[Tensor], right: list[Tensor]) -> list[Tensor]:
        joined, found = tree.flatten_tensors(
            computation(structure.unflatten(left), structure.unflatten(right))
        )
        if [x.type.with_dtype(x.dtype) for x in joined] != [x.type.with_dtype(x.dtype) for x in left]:
            raise ArgumentError(
                f"A reduction's computation must return scalars like its operands, not {found}."
            )
        return joined

    # Join neighbours, which halves the rows each round and keeps their order.
    shape = (count, math.prod(kept))
    rows = [
        views.concatenate([views.reshape(seed, (1, shape[1])), views.reshape(x, shape[::-1]).T], 0)
        for x, seed in zip(tensors, seeds, strict=True)
    ]
    while (length := len(rows[0])) > 1:
        paired = length - length % 2
        joined = vmap(vmap(join))(
            *([views.cut_axis(x, 0, first, paired, 2) for x in rows] for first in (0, 1))
        )
        rows = [
            views.concatenate([y, x[-1:]], 0) if length % 2 else y for x, y in zip(rows, joined, strict=True)
        ]
    return structure.unflatten(views.reshape(x, kept) for x in rows)


def reduce(
    operands: Any, init_values: Any, computation: Callable[..., Any], dimensions: Sequence[int]
) -> Any:
    """Fold `dimensions` with an associative function of two scalars, or of two pytrees of them."""
    tensors, starts, structure = _with_starts("reduce", operands, init_values)
    axes = sorted(many_axes(dimensions, tensors[0].ndim))
    order = [axis for axis in range(tensors[0].ndim) if axis not in axes] + axes
    return _fold_last([views.transpose(x, order) for x in tensors], starts, structure, computation, len(axes))


@fused("operand")
def reduce_window(
    operand: Any,
    init_value: Any,
    computation: Callable[..., Any],
    window_dimensions: Sequence[int],
    window_strides: Sequence[int] | None = None,
    padding: str | Sequence[tuple[int, int]] = "VALID",
    base_dilation: Sequence[int] | None = None,
    window_dilation: Sequence[int] | None = None,
) -> Any:
    """Fold each sliding window with `computation`. Padding holds `init_value`.

    >>> lax.reduce_window(jnp.arange(4.0), -jnp.inf, lax.max, (2,), (2,))
    Array([1., 3.], dtype=float32)
    """
    tensors, starts, structure = _with_starts("reduce_window", operand, init_value)
    shape = tensors[0].shape
    sizes = per_axis("window_dimensions", window_dimensions, len(shape))
    strides = per_axis("window_strides", window_strides, len(shape))
    spacing = per_axis("base_dilation", base_dilation, len(shape))
    dilations = per_axis("window_dilation", window_dilation, len(shape))
    ends = explicit_padding(padding, shape, sizes, strides, dilations)
    widths = [(*pair, step - 1) for pair, step in zip(ends, spacing, strict=True)]
    axes = [axis for axis in range(len(shape)) if sizes[axis] > 1 or strides[axis] > 1]
    geometry = [[option[axis] for axis in axes] for option in (sizes, strides, dilations)]
    slid = [windows(pad(x, start, widths), axes, *geometry) for x, start in zip(tensors, starts, strict=True)]
    return _fold_last(slid, starts, structure, computation, len(axes), is_window=True)


@fused("operand")
def sort(operand: Any, dimension: int = -1, is_stable: bool = True, num_keys: int = 1) -> Any:
    """Sort an array, or a sequence of arrays by the first `num_keys` of them. It is always stable."""
    several = isinstance(operand, tuple | list)
    tensors = [as_tensor(x) for x in (operand if several else [operand])]
    if not 1 <= num_keys <= len(tensors):
        raise ArgumentError(f"sort cannot take num_keys={num_keys} from {len(tensors)} operands.")
    check_same_shape("sort", [x.type for x in tensors])
    axis = one_axis(dimension, tensors[0].ndim)
    tensors = [views.move_axis(x, axis, -1) for x in tensors]
    order = argsort(tensors[num_keys - 1])
    for keys in reversed(tensors[: num_keys - 1]):
        order = take_along_last(order, argsort(take_along_last(keys, order)))
    results = tuple(views.move_axis(take_along_last(x, order), -1, axis) for x in tensors)
    return results if several else results[0]


def sort_key_val(
    keys: ArrayLike, values: ArrayLike, dimension: int = -1, is_stable: bool = True
) -> tuple[Tensor, Tensor]:
    """Sort `keys`, and move `values` along with them."""
    return sort((keys, values), dimension, is_stable)


@fused("operand")
def top_k(operand: ArrayLike, k: int, *, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The `k` largest elements along `axis`, largest first, and their positions. Of a tie, the first leads.

    >>> values, positions = lax.top_k(jnp.array([1.0, 3.0, 2.0]), 2)
    """
    check_real("top_k", type_of(operand))
    axis, k = one_axis(axis, type_of(operand).ndim), operator.index(k)
    x = views.move_axis(as_tensor(operand), axis, -1)
    last, length = [x.ndim - 1], x.shape[-1]
    if not 0 <= k <= length:
        raise ShapeError(f"top_k cannot take {k} elements from axis {axis} of {type_of(operand)}.")
    if k == 1:
        order = views.reshape(folds.position_of(folds.reduce_max, x, last[0]), (*x.shape[:-1], 1))
    else:
        ascending = argsort(views.reverse(x, last))
        order = length - 1 - views.reverse(views.cut_axis(ascending, -1, length - k, length), last)
    return views.move_axis(take_along_last(x, order), -1, axis), views.move_axis(order, -1, axis)
