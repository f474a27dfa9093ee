"""`vktrace info --report`."""

import getpass
import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from vktrace.cli import main, self_test, short_benchmark
from vktrace.cli.privacy import without_private
from vktrace.errors import DeviceError
from vktrace.ops import transcendental
from vktrace.runtime.vulkan.device import VulkanDevice


@pytest.fixture
def path(short_self_test, monkeypatch, tmp_path):
    monkeypatch.setattr(short_benchmark, "TIMINGS", {"map": short_benchmark.TIMINGS["elementwise"]})
    monkeypatch.chdir(tmp_path)
    return tmp_path / "vktrace-report.json"


def test_a_report_has_features_checks_and_timings(path, device):
    assert main(["info", "--report"]) == 0
    report = json.loads(path.read_text())
    assert (report["format"], report["version"], report["is_complete"]) == ("vktrace report", 1, True)
    described = report["devices"][report["device_in_use"]]
    assert described["features"].keys() == device.describe().keys()
    assert described["details"]["extensions"] == sorted(device.adapter.extensions)
    assert [check["status"] for check in report["checks"].values()] == ["ok", "ok"]
    assert report["benchmark"]["map"]["rate"] > 0


def test_a_failed_check_is_reported_without_its_folders(path, monkeypatch, device):
    monkeypatch.setitem(transcendental.tanh.glsl, np.dtype("f4"), "np_tanh({x}) * 1.01")
    monkeypatch.setenv("VKTRACE_CACHE_DIR", str(path.parent / "secret project"))
    assert main(["info", "--report"]) == 1
    report = json.loads(text := path.read_text())
    assert "differs is tanh" in report["checks"]["float maths"]["detail"] and report["benchmark"]["map"]
    folders = Path.home(), device.settings.cache_folder, Path(device.capabilities.compiler.path).parent
    assert not any(json.dumps(str(folder))[1:-1] in text for folder in folders if folder.name)
    assert "secret" not in text and "project" not in text


def test_a_device_that_cannot_be_opened_is_reported(path, monkeypatch):
    def refuse(device):
        raise DeviceError("Vulkan could not open it.")

    monkeypatch.setattr(VulkanDevice, "_opened", refuse)
    assert main(["info", "--report"]) == 1
    report = json.loads(path.read_text())
    assert report["is_complete"] and report["devices"][0]["features"]
    assert report["checks"]["random bits"] == {"status": "FAILED", "detail": "Vulkan could not open it."}


@pytest.mark.parametrize(
    ("variables", "problem"),
    [
        ({"VK_DRIVER_FILES": "nothing", "VK_ICD_FILENAMES": "nothing"}, "No Vulkan driver"),
        pytest.param({"VKTRACE_LIMITS": "tiny"}, "must be minimal", marks=pytest.mark.slow),
    ],
)
def test_a_report_needs_no_device(tmp_path, variables, problem):
    command = [sys.executable, "-m", "vktrace", "info", "--report", str(path := tmp_path / "mine.json")]
    run = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True, timeout=60)
    assert (run.returncode, run.stderr) == (1, "")
    assert problem in " ".join(json.loads(path.read_text())["problems"])


def test_the_file_names_the_check_that_is_running(path, monkeypatch):
    """That is all that a crash would leave."""
    seen = []
    monkeypatch.setattr(self_test, "assert_matches_numpy", lambda *_, device: seen.append(path.read_text()))
    main(["info", "--report"])
    report = json.loads(seen[1])
    assert [x["status"] for x in report["checks"].values()] == ["ok", "started"] and not report["is_complete"]


def test_an_existing_file_is_kept(path, capsys):
    path.write_text("mine")
    assert main(["info", "--report"]) == 1
    assert path.read_text() == "mine" and "exists already" in capsys.readouterr().err


def test_a_missing_folder_is_one_line(path, capsys):
    assert main(["info", "--report", str(path / "report.json")]) == 1
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize(
    ("text", "cleaned"),
    [
        ("shaderc, /opt/ada/lib/libshaderc.so.1", "shaderc, <folder>/libshaderc.so.1"),
        (r"in C:\Users\Ada Byron\AppData\vktrace, twice", "in <folder>, twice"),
        (r"D:\sdk\bin\shaderc_shared.dll", "<folder>/shaderc_shared.dll"),
        (r"\\server\share\cache", "<folder>"),
        ("at /srv/thesis/model.py:14", "at <folder>/model.py:14"),
        ("Linux-6.1-engine-x86_64, built by ada", "Linux-6.1-<name>-x86_64, built by <name>"),
        ("engine.example.org", "<name>"),
        ("adapter of 64x64x8/8x4 at 3 GB/s", "adapter of 64x64x8/8x4 at 3 GB/s"),
        ("Intel(R) Iris(R) Xe (TGL GT2)", "Intel(R) Iris(R) Xe (TGL GT2)"),
    ],
)
def test_private_names_are_taken_out(monkeypatch, text, cleaned):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "engine.example.org")
    monkeypatch.setattr(os.path, "expanduser", lambda _: r"C:\Users\Ada Byron")
    assert without_private({"key": [text, 1]}) == {"key": [cleaned, 1]}


@pytest.mark.slow
@pytest.mark.parametrize("name", short_benchmark.TIMINGS)
def test_every_timing_runs(device, name):
    timing = short_benchmark.TIMINGS[name]
    found = short_benchmark.measure(timing, device)
    assert found["rate"] * found["seconds"] == pytest.approx(timing.work(*found["shape"]))
