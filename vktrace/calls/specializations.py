"""The traces of a function, one for each signature, with the executables that were compiled from them."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from vktrace.calls import arguments
from vktrace.calls.arguments import Call
from vktrace.calls.caches import caching, next_use, remember
from vktrace.calls.closures import Snapshot
from vktrace.calls.modes import settings
from vktrace.core import options, tree
from vktrace.core.errors import ArgumentError
from vktrace.core.source import attributed_to
from vktrace.core.tensor import type_of
from vktrace.core.tracer import Traced, is_tracing
from vktrace.core.tracing import trace_tree
from vktrace.runtime.device import Device, Executable
from vktrace.transforms import named_axes


@dataclass
class Specialization:
    """A function traced for one set of argument types."""

    traced: Traced
    result_structure: tree.Structure
    # By device, donated leaves, and whether it was tuned.
    executables: dict[tuple[Device, frozenset[int], bool], Executable] = field(default_factory=dict)
    # Every cache that leads here goes by this, so a hit in one keeps the entry in all.
    last_use: int = field(default_factory=next_use)


# Shared by all wrappers of a function, so `jit(f)(x)` in a loop traces once.
_by_function: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _known_of(function: Callable[..., Any]) -> dict[Any, Any]:
    with caching:
        try:
            return _by_function.setdefault(function, {})
        except TypeError:  # Not every callable can be hashed and weakly referred to.
            return {}


def _tracing_context() -> tuple[Any, ...]:
    """All that changes what a function records, other than its arguments."""
    return settings.mode.checks_indices, options.in_force(), named_axes.names_and_sizes()


class Specializations:
    """All that are known of one function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._known: dict[Any, Specialization] = _known_of(function)

    def for_call(self, call: Call) -> Specialization:
        """Trace the function, unless an earlier call had the same signature."""
        arguments.check_hashable(call)
        leaves, structure = call.flatten()
        key = None
        with contextlib.suppress(ArgumentError):  # Tracing reports it below, with the argument's name.
            key = (structure, call.static_key(), _tracing_context(), *map(type_of, leaves))
        if (found := self._known.get(key)) is not None:
            found.last_use = next_use()
            return found

        def with_static(*args: Any, **kwargs: Any) -> Any:
            all_args, all_kwargs = call.restore(args, kwargs)
            return self._function(*all_args, **all_kwargs)

        names = tree.leaf_names(self._function, call.args, call.kwargs)
        with attributed_to(None):
            made = Specialization(*trace_tree(with_static, call.args, call.kwargs, names=names))
        # Captured tracers belong to one enclosing trace, so such a graph serves only once.
        return made if made.traced.captured else remember(self._known, key, made)

    def forget(self, specialization: Specialization) -> None:
        with caching:
            for key in [key for key, known in self._known.items() if known is specialization]:
                del self._known[key]

    def clear(self) -> None:
        with caching:
            self._known.clear()


@dataclass
class _Body:
    traced: Traced
    result_structure: tree.Structure
    snapshot: Snapshot
    last_use: int = field(default_factory=next_use)


def trace_body(
    role: str, function: Callable[..., Any], body: Callable[..., Any], args: Sequence[Any]
) -> tuple[Traced, tree.Structure]:
    """Trace `body`, which is the user's `function` as a loop or a branch uses it in this `role`.

    Outside any trace the result is kept, until something that the function can read has changed.
    Inside one, the function may close over other tracers each time.
    """
    if is_tracing():
        return trace_tree(body, args)
    leaves, structure = tree.flatten(tuple(args))
    try:
        key = (role, structure, _tracing_context(), *map(type_of, leaves))
        hash(key)
    except (ArgumentError, TypeError):
        return trace_tree(body, args)  # It names a bad argument, and takes nodes that cannot be hashed.
    known = _known_of(function)
    found = known.get(key)
    if found is None or not found.snapshot.is_current(function):
        found = _Body(*trace_tree(body, args), Snapshot(function))
        with caching:
            known.pop(key, None)
            if not found.traced.captured:
                remember(known, key, found)
    found.last_use = next_use()
    return found.traced, found.result_structure


def forget_all_specializations() -> None:
    """Those of functions whose wrappers are gone, too."""
    with caching:
        for known in list(_by_function.values()):
            known.clear()
