"""Measure the device in about a minute, and keep a model of it that later processes use."""

import argparse
import dataclasses
import tempfile
import warnings

from tqdm import tqdm

from vktrace.calibration import calibrate
from vktrace.calibration.bench import Bench
from vktrace.calibration.fitting import fastest_tiles
from vktrace.compiler.device_model import DeviceModel
from vktrace.core.errors import ArgumentError, DeviceError
from vktrace.runtime.devices import current_device


def _seconds(text: str) -> float:
    if not float(text) >= 0:
        raise argparse.ArgumentTypeError(f"{text} is not a number of seconds")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--forget", action="store_true", help="remove the model, and measure nothing")
    parser.add_argument("--verbose", action="store_true", help="print every measurement, in microseconds")
    parser.add_argument(
        "--patience",
        type=_seconds,
        default=90,
        metavar="SECONDS",
        help="after this long, try no further sizes (default: 90)",
    )


def run(options: argparse.Namespace) -> int:
    device = current_device()
    if device.platform != "vulkan":
        raise DeviceError("Only a Vulkan device can be calibrated. `vktrace info` says why none is in use.")
    # Importing this opens the Vulkan loader, which may be missing.
    from vktrace.runtime.vulkan.device import VulkanDevice

    assert isinstance(device, VulkanDevice)
    if device.settings.minimal or device.settings.matmul:
        raise ArgumentError(
            "VKTRACE_LIMITS and VKTRACE_MATMUL hide what the device can do.", "unset them to calibrate it."
        )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A stale model's warning would only ask for this command.
        saved = device.capabilities.saved_model
    if saved is None:
        raise ArgumentError("VKTRACE_CALIBRATION is off, so there is no place for a model.", "unset it.")
    if options.forget:
        print(f"Removed {saved.path}" if saved.forget() else f"{device.name} has no calibration to remove.")
        return 0
    # A folder that cannot be written should not cost a minute.
    saved.path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=saved.path.parent).close()

    print(f"Calibrating {device.name}, from the model of the family {device.family.name}", flush=True)
    device.trust.check_all()
    bench = Bench(device, tqdm.write) if options.verbose else Bench(device)
    try:
        model = calibrate(bench, device.family, options.patience)
    finally:
        bench.close()
    saved.save(model)
    if options.verbose:
        _print_changes(model, device.family)
    _print_summary(model, bench.target_for(model).subgroup_size)
    for remark in bench.remarks:
        print(remark)
    print(f"Saved to {saved.path}")
    return 0


def _print_changes(model: DeviceModel, family: DeviceModel) -> None:
    for tile, (rate, resident) in model.tiles.items():
        print(f"fitted {tile.template} {tile}: {rate:.4g} TFLOP/s, {resident} resident")
    for field in dataclasses.fields(model):
        new, old = getattr(model, field.name), getattr(family, field.name)
        if new != old and field.name != "tiles":
            print(f"{field.name}: {new:.4g}" if isinstance(new, float) else f"{field.name}: {new}")


def _print_summary(model: DeviceModel, subgroup_size: int | None) -> None:
    rows = {
        "Cores": str(model.cores),
        "Memory": f"{model.bytes_per_microsecond / 1e3:.4g} GB/s",
        "Small dispatch": f"{model.dispatch_time:.3g} us",
        "Subgroups": f"of {subgroup_size}" if subgroup_size else "none",
        "Matrices": "used" if model.uses_matrices else "not used",
    }
    for tile, rate in fastest_tiles(model).items():
        rows[tile.template] = f"{rate:.3g} TFLOP/s, in {tile}"
    for label, text in rows.items():
        print(f"  {label:<24}{text}")
