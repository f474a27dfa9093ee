"""Lets the functions that only gather arrays together take typed random keys, which are not tensors."""

from collections.abc import Callable
from typing import Any

from vktrace.core import tree


def holds_keys(nested: Any) -> bool:
    """Whether this is an array of keys, or a nest of lists and tuples of them."""
    if isinstance(nested, list | tuple):
        return len(nested) > 0 and all(map(holds_keys, nested))
    return bool(tree.hidden_axes(nested))


def on_key_data(function: Callable[[Any], Any], nested: Any) -> Any:
    """Keys made by `function` from the data of the `nested` ones, which has one more axis, at the end."""
    structures = []

    def unwrapped(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return list(map(unwrapped, item))
        (data,), structure = tree.flatten(item)
        structures.append(structure)
        return data

    result = function(unwrapped(nested))
    return structures[0].unflatten([result])
