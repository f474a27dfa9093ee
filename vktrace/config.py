"""Global options, under JAX's names. Each can be read as an attribute of this module."""

import contextlib
from collections.abc import Iterator
from typing import Any

from vktrace.core import options
from vktrace.core.errors import ArgumentError

__all__ = ["read", "update"]


def _check_name(name: Any) -> None:
    if name not in options.Options._fields:
        known = ", ".join(map(repr, options.Options._fields))
        raise ArgumentError(f"vktrace has no option {name!r}.", f"the options are {known}.")


def update(name: str, val: Any) -> None:
    """Set an option for all threads. Functions are traced again for each value that they meet.

    The only option is "jax_default_matmul_precision"; see `default_matmul_precision`.

    >>> vktrace.config.update("jax_default_matmul_precision", None)
    """
    _check_name(name)
    options.set_everywhere(name, val)


def read(name: str) -> Any:
    """The value of an option in this thread."""
    _check_name(name)
    return getattr(options.in_force(), name)


@contextlib.contextmanager
def default_matmul_precision(new_val: str | None) -> Iterator[None]:
    """A context or decorator that sets how this thread's products, convolutions and attention treat float32.

    "highest" is true float32, and so is None. "high" and "tensorfloat32" may use tensor cores, and keep 16
    and 11 bits of each operand. JAX's other names mean the first that is accurate enough of "tensorfloat32",
    "high" and "highest". An operation's own `precision` wins.

    >>> with vktrace.default_matmul_precision("tensorfloat32"):
    ...     y = jnp.ones((2, 3)) @ jnp.ones((3, 4))
    """
    with options.overridden("jax_default_matmul_precision", new_val):
        yield


def __getattr__(name: str) -> Any:
    if name not in options.Options._fields:
        raise AttributeError(f"vktrace has no option {name!r}; it has {', '.join(options.Options._fields)}")
    return read(name)
