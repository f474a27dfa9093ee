"""Models from the Hugging Face hub against onnxruntime."""

import collections
import importlib
import subprocess
import sys

import numpy as np
import onnx
import pytest

import vktrace
from tests.onnx.building import assert_matches_onnxruntime, program, second_opinion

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


@pytest.fixture(scope="module")
def optimised_minilm(tmp_path_factory):
    optimizer = importlib.import_module("onnxruntime.transformers.optimizer")
    model = optimizer.optimize_model(minilm("onnx/model.onnx"), "bert", num_heads=12, hidden_size=384)
    model.save_model_to_file(path := str(tmp_path_factory.mktemp("minilm") / "optimised.onnx"))
    return path


def operators(path):
    return collections.Counter(node.op_type for node in onnx.load(path).graph.node)


def test_minilm_after_the_transformer_optimiser(optimised_minilm, rng):
    counts, inputs = operators(optimised_minilm), sentences(rng, 2, 40)
    assert (counts["Attention"], counts["BiasGelu"], counts["SkipLayerNormalization"] >= 12) == (6, 6, True)
    model = assert_matches_onnxruntime(optimised_minilm, inputs, tolerance=1e-4)
    kernels = [dispatch.kernel.name for dispatch in program(model, inputs).dispatches]
    assert sum(name.startswith("attention") for name in kernels) == 6


def test_optimised_minilm_in_four_bits(optimised_minilm, tmp_path, rng):
    tool = importlib.import_module("onnxruntime.quantization.matmul_nbits_quantizer")
    quantizer = tool.MatMulNBitsQuantizer(onnx.load(optimised_minilm), block_size=32, is_symmetric=False)
    quantizer.process()
    quantizer.model.save_model_to_file(path := str(tmp_path / "int4.onnx"))
    assert operators(path)["MatMulNBits"] == 18
    assert_matches_onnxruntime(path, sentences(rng, 3, 12), tolerance=1e-4)


_EXPORT = """
import sys, torch, transformers

name, exporter = sys.argv[1:]
network = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
example = (torch.zeros(1, 3, 224, 224),)
torch.onnx.export(network, example, "model.onnx", input_names=["images"], dynamo=exporter == "dynamo")
"""


@pytest.mark.parametrize(
    ("name", "exporter"),
    [
        ("microsoft/resnet-50", "torchscript"),
        pytest.param("google/vit-base-patch16-224", "dynamo", marks=pytest.mark.large_models),
    ],
)
def test_image_models_exported_from_pytorch(name, exporter, tmp_path, rng):
    # Isolated, because transformers would take this checkout's `kernels` folder for a package of its own.
    subprocess.run([sys.executable, "-I", "-c", _EXPORT, name, exporter], cwd=tmp_path, check=True)
    images = rng.standard_normal((1, 3, 224, 224), np.float32)
    assert_matches_onnxruntime(str(tmp_path / "model.onnx"), {"images": images}, tolerance=1e-3)
