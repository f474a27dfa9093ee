"""Which arguments of a jitted function are static, and which are donated."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from vktrace.core import tree
from vktrace.core.errors import ArgumentError

Numbers = int | Sequence[int] | None
Names = str | Iterable[str] | None


class Selection(NamedTuple):
    """Some of a function's parameters, whether they are passed by position or by name."""

    positions: frozenset[int]
    names: frozenset[str]
    # Select all of the others instead.
    inverted: bool = False

    def has_position(self, position: int, count: int) -> bool:
        return (position in self.positions or position - count in self.positions) != self.inverted

    def has_name(self, name: str) -> bool:
        return (name in self.names) != self.inverted


NOTHING = Selection(frozenset(), frozenset())


def select(function: Callable[..., Any], numbers: Numbers, names: Names, option: str) -> Selection:
    """Read a pair of options such as `static_argnums` and `static_argnames`."""
    positions = set(map(operator.index, [numbers] if isinstance(numbers, int) else numbers or ()))
    keywords = {names} if isinstance(names, str) else set(names or ())
    if not positions and not keywords:
        return NOTHING
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return Selection(frozenset(positions), frozenset(keywords))
    kinds = {parameter.kind for parameter in parameters.values()}
    positional = [
        p.name for p in parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]
    count = len(positional)
    if inspect.Parameter.VAR_POSITIONAL not in kinds and any(not -count <= n < count for n in positions):
        raise ArgumentError(
            f"{option}_argnums={numbers}, but the function has {count} positional parameters."
        )
    if inspect.Parameter.VAR_KEYWORD not in kinds and not keywords <= parameters.keys():
        unknown = sorted(keywords - parameters.keys())
        raise ArgumentError(f"{option}_argnames has {unknown}, but the parameters are {list(parameters)}.")
    for position, name in enumerate(positional):
        if position in positions or name in keywords:
            positions.add(position)
            keywords.add(name)
    return Selection(frozenset(positions), frozenset(keywords))


class Call(NamedTuple):
    """A call's arguments, with None in the place of each static one."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # (position or name, value) pairs.
    static: tuple[tuple[int | str, Any], ...]

    def flatten(self) -> tuple[list[Any], tree.Structure]:
        return tree.flatten((self.args, self.kwargs))

    def static_key(self) -> tuple[Any, ...]:
        """The static arguments as a cache key."""
        return tuple([(place, _exact_key(value)) for place, value in self.static])

    def restore(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Put the static arguments back among traced ones."""
        args, kwargs = list(args), dict(kwargs)
        for place, value in self.static:
            if isinstance(place, int):
                args[place] = value
            else:
                kwargs[place] = value
        return args, kwargs

    def leaves_in(self, selection: Selection) -> frozenset[int]:
        """The numbers of the leaves of `(args, kwargs)` that belong to the selected parameters."""
        if selection is NOTHING:
            return frozenset()
        return frozenset(
            number
            for number, (is_keyword, key, *_) in enumerate(self.flatten()[1].paths())
            if (selection.has_name(key) if is_keyword else selection.has_position(key, len(self.args)))
        )


@functools.lru_cache(maxsize=1024)
def _positions_in(selection: Selection, count: int) -> tuple[int, ...]:
    return tuple(position for position in range(count) if selection.has_position(position, count))


def split(args: tuple[Any, ...], kwargs: dict[str, Any], static: Selection) -> Call:
    if static is NOTHING:
        return Call(args, kwargs, ())
    positions = _positions_in(static, len(args))
    if not positions and not kwargs:
        return Call(args, kwargs, ())
    taken: list[tuple[int | str, Any]] = []
    dynamic, dynamic_kwargs = list(args), {}
    for position in positions:
        taken.append((position, args[position]))
        dynamic[position] = None
    for name, value in kwargs.items():
        if static.has_name(name):
            taken.append((name, value))
        else:
            dynamic_kwargs[name] = value
    return Call(tuple(dynamic), dynamic_kwargs, tuple(taken))


def _exact_key(value: Any) -> Any:
    """Python holds 1, 1.0 and True equal, and 0.0 and -0.0, but traces do not."""
    if type(value) is tuple:
        return tuple(map(_exact_key, value))
    return type(value), repr(value) if isinstance(value, float | complex) else value


def check_hashable(call: Call) -> None:
    for place, value in call.static:
        try:
            hash(value)
        except TypeError:
            raise ArgumentError(
                f"The static argument {place!r} is a {type(value).__name__}, which cannot be hashed.",
                "pass a tuple or a frozen dataclass. An array should be an ordinary argument.",
            ) from None
