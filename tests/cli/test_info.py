"""`vktrace info`."""

import os
import subprocess
import sys

import pytest

from vktrace import _plugin_extension
from vktrace.cli import main
from vktrace.runtime.devices import current_device, devices


def info(**variables):
    environment = {**os.environ, "VKTRACE_DEVICE": "", **variables}
    command = [sys.executable, "-m", "vktrace", "info"]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)


def test_info_lists_every_device_and_the_one_in_use(capsys):
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    for index, device in enumerate(devices()):
        assert f"Device {index}: {device.name}" in output
        assert all(text in output for text in device.describe().values())
    assert output.endswith(f"{current_device().name}\n")


def test_info_names_the_cure_for_both_a_missing_driver_and_a_missing_compiler(tmp_path):
    nothing = str(tmp_path / "nothing")
    run = info(VK_DRIVER_FILES=nothing, VK_ICD_FILENAMES=nothing, VKTRACE_SHADERC=nothing)
    assert run.returncode == 0
    assert "No Vulkan driver is installed. Install" in run.stdout
    assert f"VKTRACE_SHADERC={nothing} is not" in run.stdout
    assert "In use: device 0, NumPy" in run.stdout


def test_info_names_the_device_that_lacks_only_a_compiler(tmp_path):
    run = info(VKTRACE_SHADERC=str(tmp_path / "nothing"))
    assert f"{devices()[0].name} has a working driver, and lacks only a shader compiler." in run.stdout
    assert "No Vulkan driver" not in run.stdout


@pytest.mark.parametrize(
    ("folder", "cure"), [("other", "--force-reinstall"), ("kernels/maths", "install -e")]
)
def test_info_says_how_to_get_the_plugins_extension(folder, cure, tmp_path, monkeypatch, capsys):
    assert main(["info"]) == 0
    assert "C extension" not in capsys.readouterr().out

    (tmp_path / folder).mkdir(parents=True)
    monkeypatch.setattr(_plugin_extension, "_PACKAGE", tmp_path / "vktrace")
    assert main(["info"]) == 0
    assert cure in capsys.readouterr().out

    monkeypatch.setitem(sys.modules, "jax", None)
    assert main(["info"]) == 0
    assert "C extension" not in capsys.readouterr().out


def test_a_bad_setting_is_one_line_and_no_traceback():
    run = info(VKTRACE_LIMITS="tiny")
    assert run.returncode == 1
    assert run.stderr == "vktrace: VKTRACE_LIMITS is 'tiny', but must be minimal, or unset.\n"


@pytest.mark.parametrize("arguments", [[], ["nonsense"]])
def test_a_missing_or_unknown_command_shows_the_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: vktrace" in capsys.readouterr().err
