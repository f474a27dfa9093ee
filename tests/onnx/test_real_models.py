"""Models from the Hugging Face hub against onnxruntime."""

import importlib
import subprocess
import sys

import numpy as np
import pytest

import vktrace
from tests.onnx.building import assert_matches_onnxruntime, second_opinion

pytestmark = pytest.mark.download


def minilm(name):
    return importlib.import_module("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", name)


def sentences(rng, count, length):
    mask = np.tri(count, length, length - count, dtype=np.int64)
    tokens = rng.integers(1000, 20000, (count, length))
    return {"input_ids": tokens * mask, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}


def test_minilm_at_two_shapes_and_in_float16(rng):
    path, inputs = minilm("onnx/model.onnx"), sentences(rng, 3, 12)
    model = assert_matches_onnxruntime(path, inputs, sentences(rng, 1, 33), tolerance=1e-3)
    half = model.astype(np.float16)(**inputs)
    np.testing.assert_allclose(half, second_opinion(path, inputs)[0], atol=5e-2)


def test_quantised_minilm(rng):
    path, inputs = minilm("onnx/model_quantized.onnx"), sentences(rng, 2, 12)
    actual, (expected,) = np.asarray(vktrace.onnx.load(path)(**inputs)), second_opinion(path, inputs)
    # A last bit can flip a rounding to 8 bits, and later layers amplify that, so compare directions.
    cosines = (
        (actual * expected).sum(-1) / np.linalg.norm(actual, axis=-1) / np.linalg.norm(expected, axis=-1)
    )
    assert cosines.min() > 0.98


_EXPORT = """
import sys, torch, transformers

name, exporter = sys.argv[1:]
network = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
example = (torch.zeros(1, 3, 224, 224),)
torch.onnx.export(network, example, "model.onnx", input_names=["images"], dynamo=exporter == "dynamo")
"""


@pytest.mark.parametrize(
    ("name", "exporter"), [("microsoft/resnet-50", "torchscript"), ("google/vit-base-patch16-224", "dynamo")]
)
def test_image_models_exported_from_pytorch(name, exporter, tmp_path, rng):
    # Isolated, because transformers would take this checkout's `kernels` folder for a package of its own.
    subprocess.run([sys.executable, "-I", "-c", _EXPORT, name, exporter], cwd=tmp_path, check=True)
    images = rng.standard_normal((1, 3, 224, 224), np.float32)
    assert_matches_onnxruntime(str(tmp_path / "model.onnx"), {"images": images}, tolerance=1e-3)
