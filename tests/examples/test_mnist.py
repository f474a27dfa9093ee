"""The MNIST example, run as a user runs it."""

import importlib.util
import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

import vktrace
from tests.paths import PYTHON_PATH

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "examples" / "mnist.py"
FULL_SET = Path(os.environ.get("MNIST_DIR") or ROOT.parent / "shared" / "mnist").absolute()


@pytest.fixture(scope="module")
def example():
    spec = importlib.util.spec_from_file_location("mnist", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_example(folder, *options, mnist_dir=""):
    environment = {**os.environ, "MNIST_DIR": str(mnist_dir), "PYTHONPATH": PYTHON_PATH}
    command = [sys.executable, SCRIPT, *options]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)


def float64_logits(layers, pixels):
    x = (pixels.astype(np.float64) / 255 - 0.1307) / 0.3081
    for index, (weight, bias) in enumerate(layers):
        x = (np.maximum(x, 0) if index else x) @ weight.T.astype(np.float64) + bias
    return x


def check_training(example, device, folder, result, test, bar):
    assert result.returncode == 0, result.stderr
    assert f"({device.platform})" in result.stdout
    assert "Vulkan validation" not in result.stderr
    layers = vktrace.io.load_mnist_weights(folder / "out" / "mnist_weights.bin")
    assert [weight.shape for weight, _ in layers] == [(128, 784), (64, 128), (10, 64)]

    expected = float64_logits(layers, test.pixels)
    accuracy = np.mean(expected.argmax(axis=1) == test.labels)
    assert accuracy >= bar
    reported = float(re.search(r"Test accuracy: ([\d.]+)%", result.stdout)[1])
    assert reported == pytest.approx(100 * accuracy, abs=0.011)
    for count in (1, len(expected)):
        x = example.normalize(test.pixels[:count])
        np.testing.assert_allclose(example.predict(layers, x), expected[:count], rtol=0, atol=1e-4)
        assert example.predict.lower(layers, x).dispatch_count <= 3
    assert imread(folder / "out" / "mnist.png").std() > 0.05


def test_the_bundled_digits_reach_93_percent(example, device, tmp_path):
    check_training(example, device, tmp_path, run_example(tmp_path), example.bundled_digits()[1], 0.93)


@pytest.mark.slow
@pytest.mark.skipif(not FULL_SET.is_dir(), reason="MNIST_DIR does not name the full set")
def test_the_full_set_reaches_97_5_percent(example, device, tmp_path):
    test = example.read_digits(FULL_SET, "t10k")
    assert len(test.labels) == 10_000
    check_training(example, device, tmp_path, run_example(tmp_path, "--data", FULL_SET), test, 0.975)


def write_blank_digits(folder, labels, side=28):
    count = len(labels)
    for part in ("train", "t10k"):
        images = struct.pack(">4I", 0x803, count, side, side) + bytes(count * side * side)
        (folder / f"{part}-images-idx3-ubyte").write_bytes(images)
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, count) + bytes(labels))


def test_given_weights_are_measured_on_the_digits_in_mnist_dir(tmp_path):
    write_blank_digits(tmp_path, [7, 7, 7, 2])
    vktrace.io.save_mnist_weights(tmp_path / "sevens.bin", [(np.zeros((10, 784)), np.eye(10)[7])])
    result = run_example(tmp_path, "--weights", "sevens.bin", mnist_dir=tmp_path)
    assert "Test accuracy: 75.00%" in result.stdout, result.stderr


def test_a_damaged_file_ends_the_run_with_one_line(tmp_path):
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(b"<html>")
    result = run_example(tmp_path, "--data", tmp_path)
    assert result.returncode == 1
    assert re.search(r"^Cannot read .*train-images-idx3-ubyte\.gz", result.stderr, re.MULTILINE)
    assert "Traceback" not in result.stderr


def test_folders_that_are_not_mnist_are_refused(example, tmp_path):
    with pytest.raises(SystemExit, match="neither train-images-idx3-ubyte nor"):
        example.read_digits(tmp_path, "train")
    for labels, side, cause in [([1], 32, "28 by 28"), ([], 28, "one label each"), ([10], 28, "from 0 to 9")]:
        write_blank_digits(tmp_path, labels, side)
        with pytest.raises(SystemExit, match=cause):
            example.read_digits(tmp_path, "train")
