"""The ResNet example: its handling of images, and the real model against `transformers`."""

import json
import os
import runpy
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from matplotlib import cbook
from PIL import ExifTags, Image

from tests.paths import PYTHON_PATH

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "examples" / "classify.py"
PHOTO = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
classify = types.SimpleNamespace(**runpy.run_path(str(SCRIPT)))


def run_example(*options):
    environment = {**os.environ, "PYTHONPATH": PYTHON_PATH, "VKTRACE_DEVICE": "numpy"}
    return subprocess.run(
        [sys.executable, SCRIPT, *options], env=environment, capture_output=True, text=True, timeout=600
    )


@pytest.mark.parametrize(("mode", "size"), [("L", (3, 1)), ("RGBA", (300, 700)), ("P", (224, 224))])
def test_any_image_becomes_the_models_input(tmp_path, mode, size):
    Image.new("RGB", size, "white").convert(mode).save(tmp_path / "image.png")
    expected = np.broadcast_to((1 - classify.MEAN) / classify.DEVIATION, (224, 224, 3))
    np.testing.assert_allclose(classify.read_image(tmp_path / "image.png"), expected, rtol=1e-6)


def test_a_photo_that_was_taken_sideways_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    with Image.open(PHOTO) as upright:
        upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "sideways.png", exif=exif)
    np.testing.assert_array_equal(classify.read_image(tmp_path / "sideways.png"), classify.read_image(PHOTO))


def test_another_architecture_is_refused_in_one_line(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "resnet", "layer_type": "basic"}))
    done = run_example(PHOTO, "--model", tmp_path)
    assert done.returncode == 1
    assert done.stderr.startswith("error: The model in")


@pytest.mark.download
def test_logits_equal_those_of_transformers(torch, transformers):
    folder, images = classify.find_model(classify.MODEL), classify.read_image(PHOTO)[None]
    with torch.no_grad():
        theirs = transformers.ResNetForImageClassification.from_pretrained(folder)
        expected = theirs(torch.from_numpy(images).permute(0, 3, 1, 2)).logits.numpy()
    logits = classify.resnet(
        classify.load_weights(folder), images, tuple(classify.read_config(folder)["depths"])
    )
    np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=0)


@pytest.mark.download
def test_it_names_what_is_in_a_photo():
    done = run_example(PHOTO)
    assert done.stdout.splitlines()[0].endswith("military uniform"), done.stderr
