"""Lets the functions that only move elements about take typed random keys, which are not tensors."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from vktrace.core import tree
from vktrace.ops import views

F = TypeVar("F", bound=Callable[..., Any])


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


def rearranges_keys(function: F) -> F:
    """Let a function that rearranges its first argument take keys, by rearranging each of their words."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not (args and tree.hidden_axes(args[0])):
            return function(*args, **kwargs)

        def word_by_word(data: Any) -> Any:
            words = [function(data[..., n], *args[1:], **kwargs) for n in range(data.shape[-1])]
            return views.concatenate([word[..., None] for word in words], words[0].ndim)

        return on_key_data(word_by_word, args[0])

    return cast(F, wrapper)
