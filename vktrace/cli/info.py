"""Show the devices, their features, the shader compiler, and what to install for whatever is missing."""

import argparse
import platform
from pathlib import Path

from vktrace.cli import bug_report, self_test, survey
from vktrace.runtime.devices import devices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--check", action="store_true", help="also test the driver against NumPy")
    parser.add_argument(
        "--report",
        nargs="?",
        type=Path,
        const=Path("vktrace-report.json"),
        metavar="FILE",
        help="write features, checks and a short benchmark to a new file (default: %(const)s)",
    )


def run(options: argparse.Namespace) -> int:
    if options.report is not None:
        return bug_report.write(options.report)
    print(", ".join(f"{name} {version}" for name, version in survey.versions().items()))
    print(platform.platform())
    for name, value in survey.settings().items():
        print(f"{name}={value}")

    for index, device in enumerate(devices()):
        print(f"\nDevice {index}: {device.name}")
        for label, text in device.describe().items():
            print(f"  {label:<24}{text}")
    for problem in survey.problems():
        print(f"\n{problem}")

    chosen = survey.chosen_device()
    print(f"\nIn use: device {devices().index(chosen)}, {chosen.name}")
    return self_test.run(chosen) if options.check else 0
