"""Keeps what is derived from subgraphs while one loop or branch is being transformed.

A rule asks about its body several times, and each answer transforms the loops inside. Without this, the time
to trace would multiply with every level of a nest.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
Answers = dict[tuple[Any, ...], Any]

_answers: ContextVar[Answers | None] = ContextVar("answers", default=None)


@contextlib.contextmanager
def remembering() -> Iterator[Answers]:
    """Answers last until the outermost such block ends."""
    answers = _answers.get()
    if answers is None:
        answers = {}
    outer = _answers.set(answers)
    try:
        yield answers
    finally:
        _answers.reset(outer)


def remembered(function: F) -> F:
    """For a function of graphs, numbers and lists of flags. Its callers must not change what it returns."""

    @functools.wraps(function)
    def answer(*arguments: Any) -> Any:
        key = function, *(tuple(x) if isinstance(x, list) else x for x in arguments)
        with remembering() as answers:
            if key not in answers:
                answers[key] = function(*arguments)
            return answers[key]

    return cast(F, answer)
