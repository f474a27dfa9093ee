"""`vktrace calibrate`, and the model that it leaves for later."""

import dataclasses
import json
import warnings
from dataclasses import replace

import numpy as np
import pytest

import vktrace
from vktrace.cli import calibrate, main
from vktrace.compiler.device_model import Speed
from vktrace.compiler.families import FAMILIES
from vktrace.runtime.vulkan.saved_model import SavedModel

UNKNOWN = FAMILIES["unknown"]
TILE = next(tile for tile in UNKNOWN.tiles if tile.template == "matmul_registers" and tile.m == 32)
MEASURED = replace(UNKNOWN, tiles={TILE: Speed(1.5, 3)}, portable_attention=(4, 128), uses_matrices=False)


@pytest.fixture
def later(device, tmp_path):
    """Opens the device as a new process would."""
    opened = []

    def later(**settings):
        plain = {"calibration": str(tmp_path), "family": "unknown", "minimal": False, "matmul": ""}
        opened.append(device.sibling(**plain | settings))
        return opened[-1]

    yield later
    for each in opened:
        each.close()


@pytest.fixture
def measured(monkeypatch):
    monkeypatch.setattr(calibrate, "calibrate", lambda bench, family, patience: MEASURED)


def command(device, *arguments):
    with vktrace.default_device(device):
        return main(["calibrate", *arguments])


def test_a_later_process_uses_the_model_until_it_is_forgotten(later, measured, tmp_path, capsys):
    assert later().describe()["Calibrated"].startswith("no")
    assert command(later()) == 0
    (path,) = tmp_path.iterdir()
    device, x = later(), vktrace.ShapeDtypeStruct((512, 512), np.float32)
    assert dataclasses.asdict(device.target.model) == dataclasses.asdict(MEASURED)
    assert vktrace.jit(lambda x: x @ x, device=device).lower(x).dispatches[0].choice[1] == TILE
    assert device.describe()["Calibrated"] == f"yes, in {path}"
    assert later(family="apple").target.model is FAMILIES["apple"]
    assert later(calibration="off").target.model is UNKNOWN

    assert command(later(), "--forget") == command(later(), "--forget") == 0
    assert f"Removed {path}\n{device.name} has no calibration" in capsys.readouterr().out
    assert later().target.model is UNKNOWN


def test_the_model_lies_in_the_cache_folder(later, measured, tmp_path):
    assert command(later(calibration="", cache_folder=tmp_path)) == 0
    assert len(list(tmp_path.glob("models/*.json"))) == 1


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda text: text[:200], "it is damaged"),
        (lambda text: "[]", "it is damaged"),
        (lambda text: text.replace("1.5", "2.5"), "it is damaged"),
        (lambda text: json.dumps({"format": 99}), "it has format 99"),
    ],
)
def test_a_damaged_model_is_ignored_with_a_warning_and_can_be_replaced(later, measured, damage, reason):
    saved = later().capabilities.saved_model
    saved.save(MEASURED)
    saved.path.write_text(damage(saved.path.read_text()))
    with pytest.warns(RuntimeWarning, match=f"is ignored, because {reason}.*vktrace calibrate"):
        assert later().target.model is UNKNOWN
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert command(later()) == 0
        assert later().target.model.tiles == MEASURED.tiles


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"version": "2.0"}, "the driver"),
        ({"abilities": ["matrices"]}, "what the shader compiler accepts"),
        ({"family": replace(UNKNOWN, lanes=16)}, "the family's own model"),
    ],
)
def test_a_stale_model_is_ignored_with_a_warning(tmp_path, change, reason):
    before = {"device": "GPU", "driver": "Mesa", "version": "1.0", "abilities": [], "family": UNKNOWN}
    SavedModel(tmp_path, **before).save(MEASURED)
    assert SavedModel(tmp_path, **before).load().tiles == MEASURED.tiles
    assert SavedModel(tmp_path, **before | {"device": "Another GPU"}).load() is None
    with pytest.warns(RuntimeWarning, match=f"because {reason} has changed"):
        assert SavedModel(tmp_path, **before | change).load() is None


def test_it_refuses_what_it_cannot_do_before_measuring(later, tmp_path, capsys, monkeypatch):
    monkeypatch.delattr(calibrate, "calibrate")
    (tmp_path / "file").touch()
    for device, message in [
        (vktrace.devices()[-1], "Only a Vulkan device"),
        (later(matmul="registers"), "hide what the device can do"),
        (later(calibration="off"), "VKTRACE_CALIBRATION is off"),
        (later(calibration=str(tmp_path / "file")), "file"),
    ]:
        assert command(device) == 1
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_real_calibration_gives_a_model_that_multiplies_rightly(later, capsys, rng):
    assert command(later(), "--verbose", "--patience", "0") == 0
    output = capsys.readouterr().out
    assert "fitted matmul_registers 32x32x8/4x4" in output
    assert "wrong result" not in output
    device, x = later(), rng.integers(-3, 4, (300, 300)).astype(np.float32)
    assert device.target.model is not UNKNOWN
    np.testing.assert_array_equal(vktrace.jit(lambda x: x @ x, device=device)(x), x @ x)
