"""Notices a function that is compiled again and again, and tells the user why."""

import inspect
import threading
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from vktrace.calls.arguments import Call
from vktrace.core import tree
from vktrace.core.source import is_library, user_line
from vktrace.core.tensor import type_of

# Padding to a few lengths is good practice, so a handful of compilations must pass in silence.
MAX_QUIET_COMPILES = 32


class RecompileWarning(UserWarning):
    """A jitted function has been compiled many times."""


@dataclass
class _History:
    count: int = 0
    arguments: dict[str, str] = field(default_factory=dict)


# By code and not by function, so that a lambda that is made anew for each call counts as one.
_histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def code_of(function: Callable[..., Any]) -> CodeType | None:
    """The code of the user's function that `function` is or wraps. None for a function of ours."""
    inner = inspect.unwrap(getattr(function, "func", function))
    code = getattr(inner, "__code__", None) or getattr(type(inner).__call__, "__code__", None)
    return None if code is None or is_library(code.co_filename) else code


def _described(function: Callable[..., Any], call: Call) -> dict[str, str]:
    leaves, structure = call.flatten()
    found = {}
    for name, leaf in zip(tree.leaf_names(function, call.args, call.kwargs), leaves, strict=True):
        type = type_of(leaf)
        found[f"the argument `{name}`"] = f"{type}{' (a Python scalar)' if type.weak_type else ''}"
    for place, value in call.static:
        (name,) = [place] if isinstance(place, str) else tree.leaf_names(function, [*[None] * place, 0], {})
        found[f"the static argument `{name}`"] = f"{value!r:.80}"
    return {**found, "the structure of the arguments": f"{structure!r:.300}"}


def note_compile(function: Callable[..., Any], call: Call, refusal: str | None = None) -> None:
    """`refusal` says why `varying_axes` did not spare this compilation. That counts for our functions too."""
    code = code_of(function)
    if code is None and refusal is None:
        return
    # A model's function is a method of its definition, and each model counts for itself.
    model: Any = getattr(function, "__self__", function)
    with _lock:
        history = _histories.setdefault(code or model, _History())
        count = history.count = history.count + 1
    if count == MAX_QUIET_COMPILES:
        history.arguments = _described(function, call)
    if count != MAX_QUIET_COMPILES + 1:
        return
    before, now = history.arguments, _described(function, call)
    changes = [
        f"{what} changed from {before[what]} to {now[what]}. Pad arrays to a few shapes, and pass "
        "numbers that vary as ordinary arguments"
        for what in now
        if before.get(what, now[what]) != now[what]
    ]
    cause = changes[0] if changes else "no argument changed. Create the function once, outside any loop"
    cause = (
        f"Its lengths cannot share a program, because {refusal}"
        if refusal
        else f"Since the last time, {cause}"
    )
    name, line = f"`{code.co_name}`" if code else "The model", user_line()
    file, number = (code.co_filename, code.co_firstlineno) if code else (__file__, 0)
    warnings.warn_explicit(
        f"{name} has been compiled {count} times. {cause}.",
        RecompileWarning,
        line.file if line else file,
        line.line if line else number,
    )
