"""What `vktrace info` finds out, for the screen and for a report."""

import importlib.util
import os
import platform
import warnings

import numpy as np

from vktrace import __version__, _plugin_extension
from vktrace.core.errors import DeviceError
from vktrace.runtime.device import Device
from vktrace.runtime.devices import current_device


def versions() -> dict[str, str]:
    return {"vktrace": __version__, "Python": platform.python_version(), "NumPy": np.__version__}


def settings() -> dict[str, str]:
    return {name: value for name, value in sorted(os.environ.items()) if name.startswith("VKTRACE_")}


def problems() -> list[str]:
    # Whoever has no JAX does not miss the plugin.
    of_plugin = importlib.util.find_spec("jax") and _plugin_extension.why_missing()
    return _vulkan_problems() + ([of_plugin] if of_plugin else [])


def _vulkan_problems() -> list[str]:
    if os.environ.get("VKTRACE_DEVICE", "").strip().lower() == "numpy":
        return ["Vulkan was not searched, because VKTRACE_DEVICE=numpy."]
    try:
        # Importing this opens the Vulkan loader, which may be missing.
        from vktrace.runtime.vulkan.report import find_problems
    except DeviceError as error:
        return [str(error)]
    return find_problems()


def chosen_device() -> Device:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The fallback's warning would repeat the problems.
        return current_device()
