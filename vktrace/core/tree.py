"""Pytrees as the tracer sees them. Users' own node classes register under `NAMESPACE`."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import optree

from vktrace.core.errors import ArgumentError
from vktrace.core.primitive import as_tensor, trace
from vktrace.core.tensor import Tensor, type_of
from vktrace.core.tracer import Traced
from vktrace.core.types import ArrayType

NAMESPACE = "vktrace"
Structure = optree.PyTreeSpec

flatten: Callable[[Any], tuple[list[Any], Structure]] = functools.partial(
    optree.tree_flatten, namespace=NAMESPACE
)


def hidden_axes(x: Any) -> Any:
    """An array of random keys is a node around one leaf, of which this many last axes are not the user's."""
    return getattr(type(x), "hidden_axes", 0)


def _sorted_node(node: Structure) -> Structure:
    if node.type not in (dict, defaultdict):
        return node
    mapping: Any = node.unflatten(range(node.num_children))
    for key in node.entries():
        mapping[key] = mapping.pop(key)
    return flatten(mapping)[1]


def with_sorted_keys(structure: Structure) -> Structure:
    """Rebuilds dicts in the order of their keys, as JAX does.

    Structures that differ only in that order are equal, so a cached trace must not depend on it.
    """
    return structure.transform(_sorted_node)


def flatten_tensors(tree: Any) -> tuple[list[Tensor], Structure]:
    leaves, structure = flatten(tree)
    return [as_tensor(leaf) for leaf in leaves], with_sorted_keys(structure)


def leaf_names(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> list[str]:
    """A name such as `layers[0][1]` for each leaf of `(args, kwargs)`."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names = []
    for group, key, *path in flatten((tuple(args), kwargs))[1].paths():
        root = key if group else positional[key] if key < len(positional) else f"args[{key}]"
        names.append(root + "".join(f"[{step!r}]" for step in path))
    return names


def trace_tree(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any] | None = None,
    *,
    known: bool = False,
    names: Sequence[str] | None = None,
) -> tuple[Traced, Structure]:
    """Trace a function of pytrees; the graph takes and returns their leaves.

    The leaves of the arguments may be bare types, unless they are to be `known` as in `trace`.
    Also returns the structure of the result.
    """
    leaves, structure = flatten((tuple(args), kwargs or {}))
    names = names or leaf_names(function, args, kwargs or {})
    result_structures = []

    def flat(*tensors: Tensor) -> list[Any]:
        traced_args, traced_kwargs = with_sorted_keys(structure).unflatten(tensors)
        results, result_structure = flatten(function(*traced_args, **traced_kwargs))
        result_structures.append(with_sorted_keys(result_structure))
        for result in results:
            _leaf_type(result, "A result of the traced function", "return only arrays, numbers and pytrees.")
        return results

    types = [argument_type(leaf, name) for leaf, name in zip(leaves, names, strict=True)]
    traced = trace(flat, types, known=leaves if known else None, names=names)
    return traced, result_structures[0]


def argument_type(leaf: Any, name: str) -> ArrayType:
    hint = "mark it static with `static_argnums` or `static_argnames`, or close over it."
    return _leaf_type(leaf, f"The argument `{name}`", hint)


def _leaf_type(leaf: Any, role: str, hint: str) -> ArrayType:
    try:
        return type_of(leaf)
    except ArgumentError as error:
        raise ArgumentError(f"{role} cannot be traced. {error.args[0]}", error.hint or hint) from None
