"""How the call path's caches stay small: each is a plain dict, whose entries know their last use."""

import itertools
import threading
from typing import Any, Protocol, TypeVar

# Per function. The least recently used makes way, so that a stream of new shapes cannot exhaust memory.
MAX_SIGNATURES = 256

# Stamping an entry with the next number costs a hit less than moving it within its cache would.
next_use = itertools.count().__next__


class _Entry(Protocol):
    @property
    def last_use(self) -> int: ...


T = TypeVar("T", bound=_Entry)

# Held to change any cache of signatures. Reading one needs no lock.
caching = threading.RLock()


def remember(cache: dict[Any, T], key: Any, value: T, limit: int | None = None) -> T:
    """Add to a cache of signatures. If another thread was first, its value is kept and returned."""
    with caching:
        if len(cache) >= (limit or MAX_SIGNATURES) and key not in cache:
            del cache[min(list(cache.items()), key=lambda item: item[1].last_use)[0]]
        return cache.setdefault(key, value)
