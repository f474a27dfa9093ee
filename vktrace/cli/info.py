"""Show the devices, their features, the shader compiler, and what to install for whatever is missing."""

import argparse
import os
import platform
import warnings

import numpy as np

from vktrace import __version__
from vktrace.cli import self_test
from vktrace.core.errors import DeviceError
from vktrace.runtime.devices import current_device, devices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--check", action="store_true", help="also test the driver against NumPy")


def run(options: argparse.Namespace) -> int:
    print(f"vktrace {__version__}, Python {platform.python_version()}, NumPy {np.__version__}")
    print(platform.platform())
    for name, value in sorted(os.environ.items()):
        if name.startswith("VKTRACE_"):
            print(f"{name}={value}")

    for index, device in enumerate(devices()):
        print(f"\nDevice {index}: {device.name}")
        for label, text in device.describe().items():
            print(f"  {label:<24}{text}")
    for problem in _problems():
        print(f"\n{problem}")

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The fallback's warning would repeat the problems above.
        chosen = current_device()
    print(f"\nIn use: device {devices().index(chosen)}, {chosen.name}")
    return self_test.run(chosen) if options.check else 0


def _problems() -> list[str]:
    if os.environ.get("VKTRACE_DEVICE", "").strip().lower() == "numpy":
        return ["Vulkan was not searched, because VKTRACE_DEVICE=numpy."]
    try:
        # Importing this opens the Vulkan loader, which may be missing.
        from vktrace.runtime.vulkan.report import find_problems
    except DeviceError as error:
        return [str(error)]
    return find_problems()
