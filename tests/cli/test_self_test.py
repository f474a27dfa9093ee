"""`vktrace info --check`."""

import numpy as np

import vktrace
from vktrace.cli import main
from vktrace.ops import transcendental


def test_a_sound_driver_passes(capsys):
    assert main(["info", "--check"]) == 0
    assert capsys.readouterr().out.endswith("checks passed.\n")


def test_a_faulty_driver_fails_with_the_operation_named(capsys, monkeypatch):
    monkeypatch.setitem(transcendental.tanh.glsl, np.dtype("f4"), "np_tanh({x}) * 1.01")
    assert main(["info", "--check"]) == 1
    output = capsys.readouterr().out
    assert output.count("FAILED") == 1 and "first operation that differs is tanh" in output


def test_without_vulkan_nothing_passes(capsys):
    with vktrace.default_device(vktrace.devices()[-1]):
        assert main(["info", "--check"]) == 1
    assert "no Vulkan device" in capsys.readouterr().out
