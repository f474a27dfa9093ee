"""`vmap`. The mapped axis is always moved to the front, which costs nothing because transposes are views."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import optree

from vktrace.core import tree
from vktrace.core.errors import ArgumentError, ShapeError, UnsupportedError
from vktrace.core.graph import Graph, Node
from vktrace.core.primitive import as_tensor
from vktrace.core.reference import expansion
from vktrace.core.tensor import Tensor
from vktrace.core.tracing import trace_tree
from vktrace.ops import views
from vktrace.transforms import named_axes


def batch_graph(
    graph: Graph, operands: Sequence[Tensor], batched: Sequence[bool], size: int
) -> tuple[list[Tensor], list[bool]]:
    """Bind the graph for `size` examples at once. The flags say which values have the leading axis."""

    def visit(node: Node, pairs: list[tuple[Tensor, bool]]) -> list[tuple[Tensor, bool]]:
        primitive, inputs, flags = node.primitive, [x for x, _ in pairs], [flag for _, flag in pairs]
        if not any(flags):
            return [(result, False) for result in node.apply(inputs)]
        if primitive.joint_batch is not None:
            return list(zip(*primitive.joint_batch(inputs, flags, size, **node.params), strict=True))
        if primitive.batch is None and primitive.expand is not None:
            return list(zip(*batch_graph(expansion(node), inputs, flags, size), strict=True))
        if primitive.batch is None:
            raise UnsupportedError(f"{primitive.name} cannot run under vmap.", "use `lax.map` instead.")
        return [(primitive.batch(*views.with_batch_axis(inputs, flags, size), **node.params), True)]

    pairs = graph.interpret(list(zip(operands, batched, strict=True)), visit)
    return [result for result, _ in pairs], [flag for _, flag in pairs]


def _axis_of_each_leaf(option: str, axes: Any, structure: tree.Structure) -> list[int | None]:
    """Spread `axes`, a prefix of a tree with that structure, over the tree's leaves."""
    entries, prefix = optree.tree_flatten(axes, is_leaf=lambda x: x is None, namespace=tree.NAMESPACE)
    if not all(entry is None or hasattr(entry, "__index__") for entry in entries):
        raise ArgumentError(f"vmap's {option} must hold integers and None, but is {axes!r}.")
    try:
        subtrees = prefix.flatten_up_to(structure.unflatten([0] * structure.num_leaves))
    except ValueError:
        raise ArgumentError(
            f"vmap's {option}={axes!r} does not fit values of the structure {structure}."
        ) from None
    return [entry for entry, subtree in zip(entries, subtrees, strict=True) for _ in tree.flatten(subtree)[0]]


def _mapped_size(mapped: Sequence[tuple[Tensor, int]], axis_size: int | None) -> int:
    for x, axis in mapped:
        if not -x.ndim <= axis < x.ndim:
            raise ShapeError(
                f"vmap cannot map over axis {axis} of {x.type}.", "give None in `in_axes` to share it."
            )
    sizes = {x.shape[axis] for x, axis in mapped} | ({axis_size} if axis_size is not None else set())
    if not sizes:
        raise ArgumentError(
            "vmap has no axis to map over.", "map at least one argument, or give `axis_size`."
        )
    if len(sizes) > 1:
        found = ", ".join(dict.fromkeys(f"axis {axis} of {x.type}" for x, axis in mapped))
        raise ShapeError(f"vmap's mapped axes must have one length, but got {sorted(sizes)}: {found}.")
    return sizes.pop()


def vmap(
    fun: Callable[..., Any],
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Hashable = None,
    axis_size: int | None = None,
) -> Callable[..., Any]:
    """Turn a function of one example into a function of a batch.

    `in_axes` says which axis of each argument holds the examples, or None for one that they share, and
    `out_axes` where to put them in the results. Both may be pytrees. Keywords are mapped over axis 0.
    An `axis_name` lets the examples see each other, through `lax.psum` and its kin.

    >>> vktrace.vmap(jnp.dot, in_axes=(0, None))(jnp.ones((5, 3)), jnp.ones(3)).shape
    (5,)
    """
    if not isinstance(axis_name, Hashable):
        raise ArgumentError(f"vmap's axis_name must be hashable, such as a string, but is {axis_name!r}.")
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    @functools.wraps(fun, updated=())
    def batched_fun(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree.flatten((args, kwargs))
        axes = (
            _axis_of_each_leaf("in_axes", in_axes, structure.child(0)) + [0] * structure.child(1).num_leaves
        )
        mapped = [
            (as_tensor(leaf), axis) for leaf, axis in zip(leaves, axes, strict=True) if axis is not None
        ]
        size = _mapped_size(mapped, axis_size)
        operands = [views.move_axis(x, axis, 0) for x, axis in mapped]

        def one_example(*examples: Tensor) -> Any:
            remaining = iter(examples)
            own_args, own_kwargs = tree.with_sorted_keys(structure).unflatten(
                leaf if axis is None else next(remaining) for leaf, axis in zip(leaves, axes, strict=True)
            )
            if axis_name is None:
                return fun(*own_args, **own_kwargs)
            with named_axes.inside(named_axes.NamedAxis(axis_name, size, next(remaining))):
                return fun(*own_args, **own_kwargs)

        names = [
            name
            for name, axis in zip(tree.leaf_names(fun, args, kwargs), axes, strict=True)
            if axis is not None
        ]
        if axis_name is not None:
            operands.append(views.iota((size,)))
            names.append(f"axis_index({axis_name!r})")
        types = [x.type.with_shape(x.shape[1:]) for x in operands]
        (graph, captured), result_structure = trace_tree(one_example, types, names=names, replayed=True)
        flags = [False] * len(captured) + [True] * len(operands)
        results = zip(*batch_graph(graph, [*captured, *operands], flags, size), strict=True)
        destinations = _axis_of_each_leaf("out_axes", out_axes, result_structure)
        return result_structure.unflatten(
            _place_axis(result, flag, size, axis)
            for (result, flag), axis in zip(results, destinations, strict=True)
        )

    return batched_fun


def _place_axis(result: Tensor, is_batched: bool, size: int, axis: int | None) -> Tensor:
    if axis is None:
        if is_batched:
            raise ArgumentError(
                f"vmap's out_axes has None for {result.type}, which differs between examples."
            )
        return result
    (result,) = views.with_batch_axis([result], [is_batched], size)
    if not -result.ndim <= axis < result.ndim:
        raise ShapeError(f"vmap's out_axes has {axis}, but the result {result.type} has no such axis.")
    return views.move_axis(result, 0, axis)
