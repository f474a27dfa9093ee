"""A snapshot of what a Python function can read, so that a kept trace of it is dropped once that changes."""

import contextlib
import functools
import sys
import types
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from vktrace.core.tensor import Tensor

# Past these, tracing again is quicker than looking.
MAX_OBJECTS = 2000
MAX_BYTES = 1 << 26

_SCALARS = (bool, int, float, complex, str, bytes, range, slice, np.generic, type(None))


class Snapshot:
    """It follows closures, the globals that the code names, containers and attributes.

    It cannot see into other objects, such as a generator of random numbers or a file.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._facts: list[Any] = []
        # An identity means something only while its object lives. A strong reference might keep the function.
        self._identified: list[Callable[[], Any]] = []
        self._names: dict[str, None] = {"__call__": None}
        self._objects = self._bytes = 0
        self._is_whole = self._walk(function)

    def is_current(self, function: Callable[..., Any]) -> bool:
        is_alive = self._is_whole and all(reference() is not None for reference in self._identified)
        return is_alive and Snapshot(function)._facts == self._facts

    def _walk(self, function: Callable[..., Any]) -> bool:
        # Holding what has been seen keeps its identity from being used again meanwhile.
        seen: dict[int, tuple[int, Any]] = {}
        # Modules and classes hold too much to follow, so only the attributes that some code names count.
        namespaces: dict[Any, int] = {}
        pending: deque[Any] = deque([function])
        while pending and self._is_affordable:
            x = pending.popleft()
            if isinstance(x, _SCALARS):
                self._facts.append((type(x), repr(x) if isinstance(x, float | np.generic | slice) else x))
            elif id(x) in seen:
                self._facts.append(seen[id(x)][0])
            else:
                seen[id(x)] = len(seen), x
                if isinstance(x, type | types.ModuleType) and not _is_ours(x):
                    namespaces[x] = 0
                pending += self._look_into(x)
            for namespace, done in () if pending else namespaces.items():
                owners = map(vars, namespace.__mro__ if isinstance(namespace, type) else [namespace])
                pending += [own[name] for own in owners for name in list(self._names)[done:] if name in own]
                namespaces[namespace] = len(self._names)
        return self._is_affordable

    @property
    def _is_affordable(self) -> bool:
        return self._objects <= MAX_OBJECTS and self._bytes <= MAX_BYTES

    def _look_into(self, x: Any) -> Iterable[Any]:
        """Note the facts about `x` itself, and return what it holds."""
        if isinstance(x, np.ndarray) and not x.dtype.hasobject:
            self._bytes += x.nbytes
            checksum = self._is_affordable and zlib.crc32(x.ravel("K").view(np.uint8).data)
            self._facts.append((x.dtype, x.shape, x.strides, checksum))
            return ()
        if isinstance(x, dict | list | tuple | set | frozenset | deque | np.ndarray):
            items = x.ravel() if isinstance(x, np.ndarray) else x
            self._facts.append((type(x), len(items)))
            self._objects += len(items)
            if not self._is_affordable:
                return ()
            return [*items, *(x.values() if isinstance(x, dict) else ()), *_attributes(x)]
        self._objects += 1
        self._facts.append((id(x),))
        try:
            self._identified.append(weakref.ref(x))
        except TypeError:
            self._identified.append(lambda: x)
        if isinstance(x, Tensor | type | types.ModuleType) or hasattr(type(x), "_keeps_own_traces"):
            return ()
        if isinstance(x, types.FunctionType):
            return self._read_by(x)
        if isinstance(x, types.MethodType):
            return x.__self__, x.__func__
        if isinstance(x, functools.partial):
            return x.func, x.args, x.keywords
        if isinstance(x, property | staticmethod | classmethod):
            return [x.fget if isinstance(x, property) else x.__func__]
        return [type(x), *_attributes(x)]

    def _read_by(self, function: types.FunctionType) -> Iterator[Any]:
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The name is not bound yet.
                yield cell.cell_contents
        if not _is_ours(function):
            names = _names_in(function.__code__)
            self._names.update(dict.fromkeys(names))
            yield from (function.__globals__[name] for name in names if name in function.__globals__)
            yield from (function.__defaults__, function.__kwdefaults__, vars(function))


def _is_ours(x: Any) -> bool:
    """Whether it belongs to vktrace, NumPy or Python itself, whose globals no trace depends on."""
    if isinstance(x, types.FunctionType):
        module = x.__globals__.get("__name__", "")
    else:
        module = x.__name__ if isinstance(x, types.ModuleType) else x.__module__
    package = str(module).partition(".")[0]
    return package in ("vktrace", "numpy") or package in sys.stdlib_module_names


def _attributes(x: Any) -> list[Any]:
    slots = (slot for owner in type(x).__mro__ for slot in vars(owner).values())
    found = list(getattr(x, "__dict__", {}).values())
    for slot in slots if hasattr(type(x), "__slots__") else ():
        with contextlib.suppress(AttributeError):  # The slot is empty.
            found += [slot.__get__(x)] if isinstance(slot, types.MemberDescriptorType) else []
    return found


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    """The globals and attributes that the code names, also in the functions that it defines."""
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return tuple(dict.fromkeys(sum(inner, code.co_names)))
