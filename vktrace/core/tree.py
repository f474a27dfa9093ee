"""Pytrees as the tracer sees them. Users' own node classes register under `NAMESPACE`."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import optree

from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor

NAMESPACE = "vktrace"
Structure = optree.PyTreeSpec

flatten: Callable[[Any], tuple[list[Any], Structure]] = functools.partial(
    optree.tree_flatten, namespace=NAMESPACE
)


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
