"""This thread's switches for how jitted functions run: as plain Python, or with checks."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from vktrace.core.graph import Graph
from vktrace.runtime.device import Device, Executable


class Mode(NamedTuple):
    """The checks of `vktrace.debug` that are on. Calls in different modes share no plan."""

    checks_indices: bool = False
    # (executable, its device, its graph, whether the function is one of ours) -> a checked executable.
    wrap: Callable[[Executable, Device, Graph, bool], Executable] | None = None


class _Settings(threading.local):
    # The class holds what all threads share, and an instance what one of them has overridden.
    disabled = False
    mode = Mode()

    @contextlib.contextmanager
    def overridden(self, name: str, value: Any) -> Iterator[None]:
        outer = {name: vars(self)[name]} if name in vars(self) else {}
        setattr(self, name, value)
        try:
            yield
        finally:
            delattr(self, name)
            vars(self).update(outer)

    @classmethod
    def set_everywhere(cls, name: str, value: Any) -> None:
        setattr(cls, name, value)


settings = _Settings()


@contextlib.contextmanager
def disable_jit(disable: bool = True) -> Iterator[None]:
    """Inside, jitted functions run as plain Python, one operation at a time, for debugging."""
    with settings.overridden("disabled", disable):
        yield
