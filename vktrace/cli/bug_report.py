"""`vktrace info --report`: one JSON file of features, checks and timings, to attach to a bug report."""

import contextlib
import json
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from vktrace.cli import self_test, short_benchmark, survey
from vktrace.cli.privacy import without_private
from vktrace.core.errors import ArgumentError
from vktrace.runtime.device import Device
from vktrace.runtime.devices import devices

FORMAT, VERSION = "vktrace report", 1


class _Report:
    """It is saved at every step, so that even a driver's crash leaves a file which says where it happened."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self.has_errors = False
        self.contents: dict[str, Any] = {
            "is_complete": False,
            "versions": survey.versions(),
            "system": platform.platform(),
            "settings": survey.settings(),
            "problems": [],
            "devices": [],
            "device_in_use": None,
            "checks": {},
            "benchmark": {},
        }

    def save(self) -> None:
        self._file.seek(0)
        json.dump(
            {"format": FORMAT, "version": VERSION, **without_private(self.contents)}, self._file, indent=1
        )
        self._file.write("\n")
        self._file.truncate()
        self._file.flush()

    @contextlib.contextmanager
    def step(self, action: str) -> Iterator[None]:
        """Whatever goes wrong in it is a finding, and the later steps still run."""
        self.save()
        try:
            yield
        except BrokenPipeError:
            raise
        except Exception as error:
            self.has_errors = True
            self.contents["problems"].append(
                problem := f"Could not {action}: {type(error).__name__}: {error}"
            )
            print(problem)

    def note_check(self, name: str, outcome: self_test.Outcome) -> None:
        self.contents["checks"][name] = outcome._asdict()
        self.save()


def write(path: Path) -> int:
    """Returns the exit status, which is 0 if nothing went wrong."""
    try:
        file = path.open("x", encoding="utf-8")
    except FileExistsError:
        raise ArgumentError(
            f"{path} exists already.", "remove it, or name another file after --report."
        ) from None
    with file:
        report = _Report(file)
        status = _fill(report)
        report.contents["is_complete"] = True
        report.save()
    print(f"\nWrote {path}. It names no user, host or folder.")
    return status or int(report.has_errors)


def _fill(report: _Report) -> int:
    contents, found, chosen, status = report.contents, list[Device](), None, 1
    with report.step("look for problems"):
        contents["problems"] += survey.problems()
    with report.step("list the devices"):
        found = devices()
    for device in found:
        contents["devices"].append(entry := dict[str, Any](name=device.name))
        with report.step(f"describe {device.name}"):
            entry["features"] = device.describe()
            entry["details"] = device.details()
    with report.step("choose a device"):
        chosen = survey.chosen_device()
        contents["device_in_use"] = found.index(chosen) if chosen in found else None
    if chosen is None:
        return status
    with report.step("run the checks"):
        status = self_test.run(chosen, report.note_check)
    if chosen.platform != "numpy":
        _benchmark(report, chosen)
    return status


def _benchmark(report: _Report, device: Device) -> None:
    print("\nBenchmark")
    for name, timing in short_benchmark.TIMINGS.items():
        print(f"  {name:<24}", end="", flush=True)
        report.contents["benchmark"][name] = None
        with report.step(f"time {name}"):
            report.contents["benchmark"][name] = found = short_benchmark.measure(timing, device)
            print(f"{found['rate']:,.1f} {found['unit']}")
