"""Global options, under JAX's names. Each can be read as an attribute of this module."""

import contextlib
import difflib
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from vktrace.calls.modes import settings
from vktrace.core import options
from vktrace.core.errors import ArgumentError, DeviceError
from vktrace.core.source import warn_user
from vktrace.debug._checks import check_nans_everywhere
from vktrace.runtime import devices
from vktrace.runtime.device import Device

__all__ = ["read", "update"]


class _Option(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], None]


# What was last given for the options that keep no value elsewhere.
_given: dict[str, Any] = {}
_warned: set[str] = set()


def _warn_once(name: str, reason: str) -> None:
    if name not in _warned:
        _warned.add(name)
        warn_user(f"The option {name} has no effect in vktrace: {reason}.")


def _as_flag(name: str, value: Any) -> bool:
    if not (isinstance(value, int) and value in (0, 1)):
        raise ArgumentError(f"{name} cannot be {value!r}.", "use True or False.")
    return bool(value)


def _of_traces(name: str) -> _Option:
    is_flag = isinstance(options.Options._field_defaults[name], bool)
    return _Option(
        lambda: getattr(options.in_force(), name),
        lambda value: options.set_everywhere(name, _as_flag(name, value) if is_flag else value),
    )


def _set_default_device(value: Any) -> None:
    if not isinstance(value, Device | str | None):
        raise ArgumentError(f"jax_default_device cannot be {value!r}.", "pick one of `vktrace.devices()`.")
    devices.set_default_device(devices.first_of_backend(value) if isinstance(value, str) else value)


def _first_available(platforms: str) -> Device:
    for platform in platforms.lower().replace(" ", "").split(","):
        with contextlib.suppress(DeviceError):
            return devices.first_of_backend("gpu" if platform in ("cuda", "rocm", "metal") else platform)
    raise DeviceError(f"There is no device for {platforms!r}. The devices are {devices.devices()}.")


def _of_platforms(name: str) -> _Option:
    def write(value: Any) -> None:
        if not isinstance(value, str | None):
            raise ArgumentError(f"{name} cannot be {value!r}.", 'use "gpu", "cpu" or None.')
        if not os.environ.get("VKTRACE_DEVICE", "").strip():
            devices.set_default_device(_first_available(value) if value else None)
        elif value:
            _warn_once(name, "VKTRACE_DEVICE has chosen the device")
        _given[name] = value

    return _Option(lambda: _given.get(name), write)


def _without_effect(name: str, reason: str, usual: Any) -> _Option:
    """`usual` is the value that describes what vktrace does anyway, and so needs no warning."""

    def write(value: Any) -> None:
        if value != usual:
            _warn_once(name, reason)
        _given[name] = value

    return _Option(lambda: _given.get(name, usual), write)


_NO_EFFECT: dict[str, dict[str, Any]] = {
    "random numbers always come from JAX's default generator, partitionable Threefry": {
        "jax_default_prng_impl": "threefry2x32",
        "jax_threefry_partitionable": True,
        "jax_enable_custom_prng": False,
        "jax_legacy_prng_key": "allow",
        "jax_random_seed_offset": 0,
    },
    "arrays always broadcast and promote by the standard rules": {
        "jax_numpy_rank_promotion": "allow",
        "jax_numpy_dtype_promotion": "standard",
    },
    "compiled kernels are always cached, in VKTRACE_CACHE_DIR": {
        "jax_enable_compilation_cache": True,
        "jax_compilation_cache_dir": None,
        "jax_compilation_cache_max_size": -1,
        "jax_persistent_cache_min_compile_time_secs": 1.0,
        "jax_persistent_cache_min_entry_size_bytes": 0,
        "jax_persistent_cache_enable_xla_caches": None,
    },
    "it has no such check": {
        "jax_debug_infs": False,
        "jax_debug_key_reuse": False,
        "jax_enable_checks": False,
        "jax_check_tracer_leaks": False,
        "jax_transfer_guard": "allow",
    },
    "it keeps no such log, and filters no traceback": {
        "jax_log_compiles": False,
        "jax_explain_cache_misses": False,
        "jax_logging_level": None,
        "jax_traceback_filtering": "off",
        "jax_traceback_in_locations_limit": 10,
        "jax_include_full_tracebacks_in_locations": True,
    },
    "it belongs to XLA": {
        "jax_num_cpu_devices": -1,
        "jax_cpu_enable_async_dispatch": True,
        "jax_cpu_collectives_implementation": "gloo",
        "jax_disable_most_optimizations": False,
        "jax_use_shardy_partitioner": True,
        "jax_enable_pgle": False,
        "jax_xla_backend": "",
        "jax_backend_target": "",
    },
    "`softmax` has one derivative": {"jax_softmax_custom_jvp": False},
}

_OPTIONS: dict[str, _Option] = {
    **{name: _of_traces(name) for name in options.Options._fields},
    "jax_debug_nans": _Option(
        lambda: settings.mode.wrap is not None,
        lambda value: check_nans_everywhere(_as_flag("jax_debug_nans", value)),
    ),
    "jax_disable_jit": _Option(
        lambda: settings.disabled,
        lambda value: settings.set_everywhere("disabled", _as_flag("jax_disable_jit", value)),
    ),
    "jax_default_device": _Option(devices.chosen_device, _set_default_device),
    **{name: _of_platforms(name) for name in ("jax_platforms", "jax_platform_name")},
    **{
        name: _without_effect(name, reason, usual)
        for reason, group in _NO_EFFECT.items()
        for name, usual in group.items()
    },
}


def _option(name: Any) -> _Option:
    if isinstance(name, str) and name in _OPTIONS:
        return _OPTIONS[name]
    stems = [known.removeprefix("jax_") for known in _OPTIONS]
    close = difflib.get_close_matches(str(name).lower().removeprefix("jax_"), stems, 1)
    hint = f"did you mean 'jax_{close[0]}'?" if close else "`help(vktrace.config.update)` lists the options."
    raise ArgumentError(f"vktrace has no option {name!r}.", hint)


def update(name: str, val: Any) -> None:
    """Set an option for all threads. Functions are traced again for each value that they meet.

    These have their effect: "jax_enable_x64", "jax_explicit_x64_dtypes", "jax_default_matmul_precision",
    "jax_debug_nans", "jax_disable_jit", "jax_default_device", "jax_platforms" and "jax_platform_name".
    JAX's other common options warn once that they have none.

    >>> vktrace.config.update("jax_default_matmul_precision", None)
    """
    _option(name).write(val)


def read(name: str) -> Any:
    """The value of an option in this thread."""
    return _option(name).read()


@contextlib.contextmanager
def enable_x64(new_val: bool = True) -> Iterator[None]:
    """A context or decorator in which this thread has float64, complex128 and int64 by default.

    >>> with vktrace.enable_x64():
    ...     vktrace.typeof(1.0).dtype.name
    'float64'
    """
    with options.overridden("jax_enable_x64", _as_flag("enable_x64", new_val)):
        yield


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
    if name == "x64_enabled":
        return options.has_x64()
    if name not in _OPTIONS:
        raise AttributeError(f"vktrace has no option {name!r}")
    return read(name)
