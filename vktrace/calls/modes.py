"""This thread's switches for how jitted functions run: as plain Python, or with checks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from vktrace.core.graph import Graph
from vktrace.core.per_thread import PerThread
from vktrace.runtime.device import Device, Executable


class Mode(NamedTuple):
    """The checks of `vktrace.debug` that are on. Calls in different modes share no plan."""

    checks_indices: bool = False
    # (executable, its device, its graph, whether the function is one of ours) -> a checked executable.
    wrap: Callable[[Executable, Device, Graph, bool], Executable] | None = None


class _Settings(PerThread):
    disabled = False
    mode = Mode()


settings = _Settings()


@contextlib.contextmanager
def disable_jit(disable: bool = True) -> Iterator[None]:
    """Inside, jitted functions run as plain Python, one operation at a time, for debugging."""
    with settings.overridden("disabled", disable):
        yield
