"""Every use of a private name of JAX's. A name that a release lacks is None here."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from vktrace.core.errors import ArgumentError, DeviceError

OLDEST_RELEASE = (0, 10, 2)
NEWEST_TESTED = "0.12.2"
# The functions that start a download and let other threads run while they wait. Any other's is done at once.
PATIENT_READERS = frozenset({"ArrayImpl._value", "ArrayImpl.copy_to_host_async"})


def private(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None


_register_plugin = private("jax._src.xla_bridge", "register_plugin")
_platforms_with_donation = private("jax._src.interpreters.mlir", "_platforms_with_donation")
_CompileOptions = private("jaxlib.xla_client", "CompileOptions")
_DeviceAssignment = private("jaxlib.xla_client", "DeviceAssignment")


def unsupported_release(purpose: str) -> DeviceError:
    oldest = ".".join(map(str, OLDEST_RELEASE))
    return DeviceError(
        f"vktrace cannot {purpose} with JAX {jax.__version__}. It works with JAX {oldest} to {NEWEST_TESTED}."
    )


def require_supported_release() -> None:
    if jax.__version_info__ < OLDEST_RELEASE or None in (
        _register_plugin,
        _CompileOptions,
        _DeviceAssignment,
    ):
        raise unsupported_release("register its plugin")


def register_plugin(platform: str, capsule: object) -> None:
    _register_plugin(platform, c_api=capsule)


def allow_donation(platform: str) -> None:
    """Where this has no effect, JAX warns that it ignores donations."""
    if isinstance(_platforms_with_donation, list):
        _platforms_with_donation.append(platform)


def allow_persistent_cache(platform: str) -> None:
    """JAX has a fixed list of platforms for it. Where this has no effect, that cache stays empty."""
    if (is_used := private("jax._src.compilation_cache", "is_cache_used")) is None:
        return

    def is_cache_used(backend: Any) -> bool:
        return is_used(SimpleNamespace(platform="gpu") if backend.platform == platform else backend)

    vars(importlib.import_module("jax._src.compilation_cache"))["is_cache_used"] = is_cache_used


def hash_devices_quietly(platform: str) -> None:
    """JAX's cache key asks for a topology. Where this has no effect, each compilation logs its absence."""
    with_topology, without = (
        private("jax._src.cache_key", name) for name in ("_hash_accelerator_config", "_hash_devices")
    )
    if with_topology is None or without is None:
        return

    def hash_accelerators(state: Any, devices: np.ndarray) -> None:
        (without if devices.flat[0].platform == platform else with_topology)(state, devices)

    vars(importlib.import_module("jax._src.cache_key"))["_hash_accelerator_config"] = hash_accelerators


def provide_text(platform: str, text_of: Callable[[str], str]) -> None:
    """Have `as_text()` of a compiled function ask by its fingerprint, because PJRT can only carry HLO.

    Where this has no effect, `as_text()` is None.
    """
    executables = private("jax._src.interpreters.pxla", "MeshExecutable")
    if (as_hlo := getattr(executables, "as_text", None)) is None:
        return

    def as_text(self: Any) -> str:
        loaded = self.xla_extension_executable()
        is_ours = hasattr(loaded, "client") and loaded.client.platform == platform
        return text_of(loaded.fingerprint.decode()) if is_ours else as_hlo(self)

    executables.as_text = as_text


def allow_export(targets: list[str]) -> None:
    """Where this has no effect, `jax.export` refuses these custom calls, and says how to allow them."""
    allowed = private("jax._src.export._export", "_CUSTOM_CALL_TARGETS_GUARANTEED_STABLE")
    if isinstance(allowed, set):
        allowed.update(targets)


def assignment_to(device_id: int) -> bytes:
    """The DeviceAssignmentProto that names this one device."""
    return _DeviceAssignment.create(np.array([[device_id]], np.int32)).serialize()


def placement_in(compile_options: bytes) -> tuple[int, bytes | None]:
    """How many devices a module is to be compiled for, and their assignment if it has one."""
    options = _CompileOptions.ParseFromString(compile_options)
    assignment = options.device_assignment
    return options.num_replicas * options.num_partitions, assignment and assignment.serialize()


def require_known_options(compile_options: bytes) -> None:
    """XLA's `compiler_options` have no effect here, but a mistake in one is refused as on any platform."""
    if not (chosen := _CompileOptions.ParseFromString(compile_options).env_option_overrides):
        return
    options, cpu = _CompileOptions(), jax.devices("cpu")[0]
    options.env_option_overrides = chosen
    try:
        cpu.client.compile_and_load("module { func.func @main() { return } }", [cpu], options)
    except jax.errors.JaxRuntimeError as error:
        raise ArgumentError(str(error).removeprefix("INVALID_ARGUMENT: ")) from None


def callback_rules() -> list[tuple[Any, Any]]:
    """Each primitive that calls Python, with its lowering rule for the CPU."""
    names = [
        ("callback", "pure_callback_p", "pure_callback_lowering"),
        ("callback", "io_callback_p", "io_callback_lowering"),
        ("debugging", "debug_callback_p", "debug_callback_lowering"),
        ("debugging", "debug_print_p", "debug_print_lowering_rule"),
        ("buffer_callback", "buffer_callback_p", "_buffer_callback_lowering"),
        ("checkify", "check_p", "check_lowering_rule"),
    ]
    found = [
        (private(f"jax._src.{file}", name), private(f"jax._src.{file}", rule)) for file, name, rule in names
    ]
    return [(primitive, rule) for primitive, rule in found if primitive is not None]


def unlisted_primitive(name: str) -> Any:
    """One of the primitives behind `jax.random` and `jax.lax.linalg` that no public module exports."""
    return private("jax._src.random.prng", f"{name}_p") or private("jax._src.lax.linalg", f"{name}_p")


def array_class() -> Any:
    return private("jax._src.array", "ArrayImpl")


def lower_the_cpu_s_own(platform: str, rule: Callable[..., Any]) -> None:
    """Lower by `rule(primitive, ...)` whatever has a rule for the CPU alone, whenever that is defined.

    Where this has no effect, JAX says that it has no rule for such a primitive.
    """
    tables = private("jax._src.interpreters.mlir", "_platform_specific_lowerings")
    if not isinstance(tables, dict):
        return

    class Rules(dict[Any, Any]):
        def __contains__(self, primitive: Any) -> bool:
            is_the_cpu_s = primitive in tables["cpu"] and plain_lowering(primitive) is None
            return super().__contains__(primitive) or is_the_cpu_s

        def __missing__(self, primitive: Any) -> Any:
            if primitive not in self:
                raise KeyError(primitive)
            return replace(tables["cpu"][primitive], rule=functools.partial(rule, primitive))

    tables[platform] = Rules(tables[platform])


def plain_lowering(primitive: Any) -> Any:
    """The rule that JAX has for platforms with none of their own."""
    rules = private("jax._src.interpreters.mlir", "_lowerings") or {}
    return getattr(rules.get(primitive), "rule", None)
