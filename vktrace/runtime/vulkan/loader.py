"""Imports the `vulkan` package, which opens Vulkan's loader as it is imported."""

import contextlib
import importlib
import sys
from typing import Any

from vktrace.core.errors import DeviceError
from vktrace.runtime.vulkan.libraries import installed_files

DRIVER_CURE = {
    "darwin": "Install MoltenVK and the Vulkan loader: `brew install molten-vk vulkan-loader`.",
    "win32": "Install your GPU vendor's current driver.",
}.get(
    sys.platform,
    "Install your GPU vendor's driver, or Mesa's, which also runs on a CPU: "
    "`apt install libvulkan1 mesa-vulkan-drivers`.",
)
_NAMES = {"darwin": ("libvulkan.1.dylib", "libvulkan.dylib"), "win32": ("vulkan-1.dll",)}


def import_vulkan() -> Any:
    try:
        import vulkan
    except OSError as error:
        declarations = sys.modules.get("vulkan._vulkancache")
        for path in installed_files(_NAMES.get(sys.platform, ("libvulkan.so.1",))) if declarations else ():
            # It may be for another processor, as after a move from an Intel Mac.
            with contextlib.suppress(OSError):
                return _import_with(declarations, path)
        raise DeviceError(f"The Vulkan loader is not installed. {DRIVER_CURE}") from error
    return vulkan


def _import_with(declarations: Any, path: str) -> Any:
    """The package opens only bare names, through the `ffi` of a module that its failed import left."""
    ffi = declarations.ffi
    declarations.ffi = _Opening(ffi, ffi.dlopen(path))
    try:
        vulkan: Any = importlib.import_module("vulkan")
    finally:
        declarations.ffi = ffi
    vulkan.ffi = sys.modules["vulkan._vulkan"].ffi = ffi  # type: ignore[attr-defined]
    return vulkan


class _Opening:
    """An `ffi` that opens one library, whichever it is asked for."""

    def __init__(self, ffi: Any, library: Any) -> None:
        self._ffi, self.dlopen = ffi, lambda name: library

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ffi, name)
