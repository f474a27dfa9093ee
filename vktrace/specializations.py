"""The traces of a function, one for each signature, with the executables that were compiled from them."""

import contextlib
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from vktrace import arguments
from vktrace.arguments import Call
from vktrace.core import tree
from vktrace.core.errors import ArgumentError
from vktrace.core.source import attributed_to
from vktrace.core.tensor import type_of
from vktrace.core.tracer import Traced
from vktrace.core.tracing import trace_tree
from vktrace.modes import settings
from vktrace.runtime.device import Device, Executable

# Per function. The oldest signature makes way, so that a stream of new shapes cannot exhaust memory.
MAX_SIGNATURES = 256

T = TypeVar("T")

# Held to change any cache of signatures. Reading one needs no lock.
caching = threading.RLock()


def remember(cache: dict[Any, T], key: Any, value: T) -> T:
    """Add to a cache of signatures. If another thread was first, its value is kept and returned."""
    with caching:
        if len(cache) >= MAX_SIGNATURES:
            del cache[next(iter(cache))]
        return cache.setdefault(key, value)


@dataclass
class Specialization:
    """A function traced for one set of argument types."""

    traced: Traced
    result_structure: tree.Structure
    # By device, donated leaves, and whether it was tuned.
    executables: dict[tuple[Device, frozenset[int], bool], Executable] = field(default_factory=dict)


# Shared by all wrappers of a function, so `jit(f)(x)` in a loop traces once.
_by_function: weakref.WeakKeyDictionary[Any, dict[Any, Specialization]] = weakref.WeakKeyDictionary()


class Specializations:
    """All that are known of one function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        with caching:
            try:
                self._known = _by_function.setdefault(function, {})
            except TypeError:  # Not every callable can be hashed and weakly referred to.
                self._known = {}

    def for_call(self, call: Call) -> Specialization:
        """Trace the function, unless an earlier call had the same signature."""
        arguments.check_hashable(call)
        leaves, structure = call.flatten()
        key = None
        with contextlib.suppress(ArgumentError):  # Tracing reports it below, with the argument's name.
            key = (structure, call.static_key(), settings.mode.checks_indices, *map(type_of, leaves))
        if (found := self._known.get(key)) is not None:
            return found

        def with_static(*args: Any, **kwargs: Any) -> Any:
            all_args, all_kwargs = call.restore(args, kwargs)
            return self._function(*all_args, **all_kwargs)

        names = tree.leaf_names(self._function, call.args, call.kwargs)
        with attributed_to(None):
            made = Specialization(*trace_tree(with_static, call.args, call.kwargs, names=names))
        # Captured tracers belong to one enclosing trace, so such a graph serves only once.
        return made if made.traced.captured else remember(self._known, key, made)

    def clear(self) -> None:
        with caching:
            self._known.clear()


def forget_all_specializations() -> None:
    """Those of functions whose wrappers are gone, too."""
    with caching:
        for known in list(_by_function.values()):
            known.clear()
