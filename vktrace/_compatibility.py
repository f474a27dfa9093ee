"""Small parts of JAX's top level, and what to do instead of the parts that vktrace lacks."""

import contextlib
from collections.abc import Iterator
from typing import Any

from vktrace.core.errors import ArgumentError, UnsupportedError
from vktrace.core.tensor import type_of
from vktrace.core.types import ArrayType

_ONE_DEVICE = "an array lives on one device; `vktrace.distributed` trains on several."
_INSTEAD = {
    **dict.fromkeys(["pmap", "shard_map", "sharding", "make_mesh", "NamedSharding"], _ONE_DEVICE),
    "make_jaxpr": "use `vktrace.make_graph`.",
}


class _Lacking(UnsupportedError, AttributeError):
    """Also an AttributeError, so that `hasattr` can ask."""


def missing_attribute(name: str) -> AttributeError:
    """The error for `vktrace.<name>`."""
    if name in _INSTEAD:
        return _Lacking(f"vktrace has no counterpart of jax.{name}.", _INSTEAD[name])
    return AttributeError(f"module 'vktrace' has no attribute {name!r}")


def typeof(x: Any) -> ArrayType:
    """The `shape`, `dtype` and `weak_type` that an array or a number has when it is traced."""
    return type_of(x)


@contextlib.contextmanager
def named_scope(name: str) -> Iterator[None]:
    """A context or decorator that labels code for its readers only.

    Graphs, errors and profiles name each operation by its source line instead.
    """
    if not isinstance(name, str):
        raise ArgumentError(f"named_scope needs a string, not {name!r}.")
    yield
