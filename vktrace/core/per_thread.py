"""Settings that all threads share, and that one of them may override for the length of a block."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any


class PerThread(threading.local):
    """A subclass's attributes hold what all threads share, and an instance's what one has overridden."""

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
