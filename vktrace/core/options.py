"""The options that change what a trace records. Their values are part of the key of every cache of traces."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from vktrace.core.environment import is_true
from vktrace.core.errors import ArgumentError

# JAX's names, and for each the fastest of our three ways to multiply float32 that is at least as accurate.
PRECISIONS: dict[str, str] = {
    **dict.fromkeys(["highest", "float32", "F32_F32_F32"], "highest"),
    **dict.fromkeys(["BF16_BF16_F32_X6", "BF16_BF16_F32_X9", "TF32_TF32_F32_X3"], "highest"),
    **dict.fromkeys(["high", "bfloat16_3x", "BF16_BF16_F32_X3"], "high"),
    **dict.fromkeys(["tensorfloat32", "TF32_TF32_F32", "F16_F16_F16", "F16_F16_F32"], "tensorfloat32"),
    **dict.fromkeys(["bfloat16", "BF16_BF16_BF16", "BF16_BF16_F32"], "tensorfloat32"),
    **{f"ANY_F8_ANY_F8_{to}{how}": "tensorfloat32" for to in ("F32", "ANY") for how in ("", "_FAST_ACCUM")},
}
# These ask for nothing in particular.
DEFAULT_PRECISIONS = (None, "default", "fastest")


class Options(NamedTuple):
    jax_default_matmul_precision: str | None = None
    jax_enable_x64: bool = False
    # What `dtype=float64` means while the option above is off.
    jax_explicit_x64_dtypes: str = "warn"


# The values that each option takes.
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "jax_default_matmul_precision": (*DEFAULT_PRECISIONS, *PRECISIONS),
    "jax_enable_x64": (False, True),
    "jax_explicit_x64_dtypes": ("warn", "allow", "error"),
}


class _State(threading.local):
    # One value for all threads, since it is only ever assigned to the class.
    shared = Options(jax_enable_x64=is_true("JAX_ENABLE_X64"))
    overrides: Mapping[str, Any] = MappingProxyType({})


_state = _State()


def in_force() -> Options:
    """The options as this thread sees them."""
    return _state.shared._replace(**_state.overrides) if _state.overrides else _state.shared


def has_x64() -> bool:
    """`in_force().jax_enable_x64`, quickly enough to ask for each Python scalar."""
    return _state.overrides.get("jax_enable_x64", _state.shared.jax_enable_x64)


def _check(name: str, value: Any) -> None:
    allowed = _ALLOWED[name]
    if not any(type(value) is type(each) and value == each for each in allowed):
        raise ArgumentError(f"{name} cannot be {value!r}.", f"use one of {', '.join(map(repr, allowed))}.")


def set_everywhere(name: str, value: Any) -> None:
    _check(name, value)
    _State.shared = _State.shared._replace(**{name: value})


@contextlib.contextmanager
def overridden(name: str, value: Any) -> Iterator[None]:
    """Inside, this thread sees `value`, whatever is set for the others."""
    _check(name, value)
    outer, _state.overrides = _state.overrides, {**_state.overrides, name: value}
    try:
        yield
    finally:
        _state.overrides = outer


@contextlib.contextmanager
def exact_dtypes() -> Iterator[None]:
    """For code that rewrites a graph. Every dtype means itself, and none widens unless it is asked to."""
    with overridden("jax_enable_x64", False), overridden("jax_explicit_x64_dtypes", "allow"):
        yield
