"""Collectives: what the examples of a `vmap` with an `axis_name` can learn of each other."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from vktrace.core import dtypes, tree
from vktrace.core.errors import ArgumentError, ShapeError, UnsupportedError
from vktrace.core.primitive import as_tensor, literal
from vktrace.core.tensor import Tensor
from vktrace.ops import views
from vktrace.ops.checks import replaced
from vktrace.ops.indexing import gather
from vktrace.ops.promotion import choose, like, numeric, one_axis
from vktrace.ops.reductions import Reduction, reduce_max, reduce_min
from vktrace.transforms.named_axes import NamedAxis, find, stack_of_examples, sum_of_examples

# One name, or several, of which the first varies slowest.
AxisName = Hashable | Sequence[Hashable]


def _axes(operation: str, axis_name: AxisName, groups: Any = None) -> list[NamedAxis]:
    if groups is not None:
        raise UnsupportedError(
            f"{operation} takes no axis_index_groups under vmap.", "nest two vmaps, and name the inner one."
        )
    names = list(axis_name) if isinstance(axis_name, tuple | list) else [axis_name]
    if any(names.count(name) > 1 for name in names):
        raise ArgumentError(f"{operation} got an axis twice in {axis_name}.")
    return [find(operation, name) for name in names]


def _each(function: Callable[[Any], Any], x: Any) -> Any:
    leaves, structure = tree.flatten(x)
    return structure.unflatten(map(function, leaves))


def _size(axes: Sequence[NamedAxis]) -> int:
    return math.prod(axis.size for axis in axes)


def _index(axes: Sequence[NamedAxis]) -> Tensor:
    if not axes:
        return literal(np.zeros((), np.int32))
    *outer, last = axes
    return _index(outer) * last.size + last.example if outer else last.example


def _summed(x: Any, axes: Sequence[NamedAxis]) -> Any:
    if type(x) in dtypes.PYTHON_TYPES:
        return x * _size(axes)  # So `psum(1, name)` can be a shape.
    (total,) = numeric(x)
    for axis in axes:
        total = sum_of_examples(total, axis.example, size=axis.size)
    return total


def _stacked(x: Any, axes: Sequence[NamedAxis]) -> Tensor:
    stack = own = as_tensor(x)
    for axis in reversed(axes):
        stack = stack_of_examples(stack, axis.example, size=axis.size)
    return views.reshape(stack, (_size(axes), *own.shape))


def _extreme(reduction: Reduction, x: Any, axes: Sequence[NamedAxis]) -> Any:
    return _each(lambda leaf: reduction.over(_stacked(leaf, axes), [0]), x)


def _merged(stack: Tensor, axis: int, tiled: bool) -> Tensor:
    """The first axis becomes a new one at `axis`, or else joins the one that is there."""
    axis = one_axis(axis, stack.ndim - tiled)
    moved = views.move_axis(stack, 0, axis)
    if not tiled:
        return moved
    return views.reshape(moved, replaced(stack.shape[1:], axis, len(stack) * stack.shape[axis + 1]))


def _shares(operation: str, x: Tensor, axis: int, count: int, tiled: bool) -> Tensor:
    """`x` cut along `axis` into a share for each example, along a new first axis."""
    axis = one_axis(axis, x.ndim)
    length = x.shape[axis]
    if length != count and not (tiled and count and length % count == 0):
        need = "a multiple of" if tiled else "equal to"
        raise ShapeError(f"{operation} needs axis {axis} of {x.type} to be {need} the {count} examples.")
    if tiled:
        x = views.reshape(x, (*x.shape[:axis], count, length // max(count, 1), *x.shape[axis + 1 :]))
    return views.move_axis(x, axis, 0)


def axis_size(axis_name: AxisName) -> int:
    """The number of examples along a named axis, as a Python integer."""
    return _size(_axes("axis_size", axis_name))


def axis_index(axis_name: AxisName) -> Tensor:
    """This example's number along a named axis."""
    return _index(_axes("axis_index", axis_name))


def psum(x: Any, axis_name: AxisName, *, axis_index_groups: None = None) -> Any:
    """The sum of a pytree over the examples of a named `vmap`. Booleans count as integers.

    >>> vktrace.vmap(lambda x: x / lax.psum(x, "i"), axis_name="i")(jnp.array([1.0, 3.0])).tolist()
    [0.25, 0.75]
    """
    axes = _axes("psum", axis_name, axis_index_groups)
    return _each(lambda leaf: _summed(leaf, axes), x)


def pmean(x: Any, axis_name: AxisName, *, axis_index_groups: None = None) -> Any:
    """The mean of a pytree over the examples of a named `vmap`."""
    axes = _axes("pmean", axis_name, axis_index_groups)
    return _each(lambda leaf: _summed(leaf, axes) / _size(axes), x)


def pmax(x: Any, axis_name: AxisName, *, axis_index_groups: None = None) -> Any:
    """The maximum of a pytree over the examples of a named `vmap`."""
    return _extreme(reduce_max, x, _axes("pmax", axis_name, axis_index_groups))


def pmin(x: Any, axis_name: AxisName, *, axis_index_groups: None = None) -> Any:
    """The minimum of a pytree over the examples of a named `vmap`."""
    return _extreme(reduce_min, x, _axes("pmin", axis_name, axis_index_groups))


def all_gather(
    x: Any, axis_name: AxisName, *, axis_index_groups: None = None, axis: int = 0, tiled: bool = False
) -> Any:
    """Every example's `x`, stacked along a new `axis`, or concatenated along it if `tiled`."""
    axes = _axes("all_gather", axis_name, axis_index_groups)
    return _each(lambda leaf: _merged(_stacked(leaf, axes), axis, tiled), x)


def psum_scatter(
    x: Any,
    axis_name: AxisName,
    *,
    scatter_dimension: int = 0,
    axis_index_groups: None = None,
    tiled: bool = False,
) -> Any:
    """This example's share of `psum(x)`: one index of `scatter_dimension`, or a run of them if `tiled`."""
    axes = _axes("psum_scatter", axis_name, axis_index_groups)

    def share(leaf: Any) -> Tensor:
        total = _summed(as_tensor(leaf), axes)
        return gather(_shares("psum_scatter", total, scatter_dimension, _size(axes), tiled), _index(axes))

    return _each(share, x)


def all_to_all(
    x: Any,
    axis_name: AxisName,
    split_axis: int,
    concat_axis: int,
    *,
    axis_index_groups: None = None,
    tiled: bool = False,
) -> Any:
    """Each example deals `x` out along `split_axis`, and joins what it is dealt along `concat_axis`."""
    axes = _axes("all_to_all", axis_name, axis_index_groups)

    def exchange(leaf: Any) -> Tensor:
        dealt = _stacked(_shares("all_to_all", as_tensor(leaf), split_axis, _size(axes), tiled), axes)
        return _merged(gather(views.move_axis(dealt, 1, 0), _index(axes)), concat_axis, tiled)

    return _each(exchange, x)


def pswapaxes(x: Any, axis_name: AxisName, axis: int, *, axis_index_groups: None = None) -> Any:
    """Swap a named axis with `axis`, which must be as long."""
    return all_to_all(x, axis_name, axis, axis, axis_index_groups=axis_index_groups)


def ppermute(x: Any, axis_name: AxisName, perm: Sequence[tuple[int, int]]) -> Any:
    """Send `x` between examples, by pairs `(source, destination)`. One that is sent nothing gets zeros."""
    axes, pairs = _axes("ppermute", axis_name), [tuple(pair) for pair in perm]
    size = _size(axes)
    are_examples = all(len(pair) == 2 and all(n in range(size) for n in pair) for pair in pairs)
    if not are_examples or any(len(set(ends)) < len(pairs) for ends in zip(*pairs, strict=True)):
        raise ArgumentError(
            f"ppermute needs pairs of numbers below {size}, with no source or destination twice, not {pairs}."
        )
    sources = np.full(size, -1, np.int32)
    for sender, receiver in pairs:
        sources[int(receiver)] = sender
    source = gather(literal(sources), _index(axes))

    def receive(leaf: Any) -> Tensor:
        sent = gather(_stacked(leaf, axes), choose(source < 0, 0, source))
        return sent if len(pairs) == size else like(choose(source < 0, views.zeros(sent.type), sent), sent)

    return _each(receive, x)


def pshuffle(x: Any, axis_name: AxisName, perm: Sequence[int]) -> Any:
    """Example `i` gets the `x` of example `perm[i]`."""
    if sorted(perm) != list(range(size := _size(_axes("pshuffle", axis_name)))):
        raise ArgumentError(f"pshuffle needs a permutation of the {size} examples, not {perm}.")
    return ppermute(x, axis_name, [(source, number) for number, source in enumerate(perm)])
