"""Quantising a model, choosing its outputs, and saving it as ONNX or as a checkpoint."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy

import vktrace
from tests.onnx.building import build, load, one_node, program, second_opinion
from vktrace import io
from vktrace.errors import ArgumentError, DTypeError
from vktrace.onnx import _saving
from vktrace.quantization import QuantizedArray, quantize

TEXT = """(int64[N] ids) => (float[N,40] y) {
    x = Gather(table, ids)
    a = MatMul(x, first)
    hidden = Gemm<transB = 1>(a, second, bias)
    moved = Add(hidden, added)
    tied = Transpose(table)
    y = MatMul(moved, tied)
}"""
IDS = np.array([3, 39])


@pytest.fixture
def weights(rng):
    shapes = {"table": (40, 64), "first": (64, 128), "second": (64, 128), "bias": (64,), "added": (1, 64)}
    return {name: rng.standard_normal(shape, np.float32) / 8 for name, shape in shapes.items()}


def expected(weights):
    arrays = {name: x.dequantize() if isinstance(x, QuantizedArray) else x for name, x in weights.items()}
    return second_opinion(build(TEXT, **on_host(arrays)), {"ids": IDS})[0]


def on_host(arrays):
    return {name: np.asarray(x, np.float32) for name, x in arrays.items()}


def test_a_model_is_quantised_along_the_axes_that_its_products_sum_over(weights, tmp_path):
    plain = load(TEXT, **weights)
    model = quantize(plain, bits=4, group_size=32)
    axes = {name: x.axis for name, x in model.weights.items() if isinstance(x, QuantizedArray)}
    assert axes == {"table": -1, "first": -2, "second": -1}
    np.testing.assert_allclose(model(IDS), wanted := expected(model.weights), atol=1e-5)
    np.testing.assert_allclose(model.astype(np.float16)(IDS), wanted, atol=2e-3)
    assert program(model, {"ids": IDS}).scratch_bytes < weights["table"].nbytes / 2

    io.save_checkpoint(tmp_path / "m.safetensors", model)
    restored = plain.with_weights(io.load_checkpoint(tmp_path / "m.safetensors"))
    np.testing.assert_array_equal(restored(IDS), model(IDS))
    model.save(tmp_path / "m.onnx")
    np.testing.assert_allclose(second_opinion(str(tmp_path / "m.onnx"), {"ids": IDS})[0], wanted, atol=1e-5)
    with pytest.raises(ArgumentError, match="quantised already"):
        quantize(model)


def test_inner_values_become_outputs(weights, tmp_path):
    model = load(TEXT, **weights).with_outputs("a")
    assert list(map(str, model.outputs)) == ["a: float32[N, 128]"]
    np.testing.assert_allclose(model(IDS), a := weights["table"][IDS] @ weights["first"], atol=1e-5)
    model.with_outputs("y", "a").save(tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx")
    saved = second_opinion(str(tmp_path / "m.onnx"), {"ids": IDS})
    for actual, wanted in zip(saved, (expected(weights), a), strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-5)
    with pytest.raises(ArgumentError, match=r"(?s)no value named 'hiden'.*hidden"):
        model.with_outputs("hiden")


def convolution(filters):
    return load("(float[1,3,4,4] x) => (float[1,3,2,2] y) { y = Conv(x, w) }", w=filters)


@pytest.mark.parametrize("is_large", [False, True])
def test_tuned_weights_are_saved_for_onnxruntime(rng, tmp_path, monkeypatch, is_large):
    text = """(float[1,3,4,4] x) => (float[1,12,2,2] y) {
        c = Conv(x, w)  half = Constant<value = float[1] {0.5}>()  y = Mul(c, half) }"""
    proto = build(text, w=rng.standard_normal((12, 3, 3, 3), np.float32))
    proto.graph.node[1].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.float32([0.5])))
    proto.metadata_props.add(key="labels", value="cat, dog")
    (source := tmp_path / "source").mkdir()
    onnx.save(proto, source / "m.onnx", save_as_external_data=True, size_threshold=0, convert_attribute=True)
    model, x = vktrace.onnx.load(source / "m.onnx"), rng.standard_normal((1, 3, 4, 4), np.float32)
    tuned = vktrace.tree.map(lambda w, g: w - g, model, vktrace.grad(lambda m: m(x).sum())(model))
    if is_large:
        monkeypatch.setattr(_saving, "MAX_INLINE_BYTES", 1000)
    tuned.save(path := tmp_path / "tuned.onnx")
    assert (tmp_path / "tuned.onnx.data").exists() == is_large
    np.testing.assert_allclose(second_opinion(str(path), {"x": x})[0], tuned(x), atol=1e-4)
    assert onnx.load(path).metadata_props[0].value == "cat, dog"


def test_packed_constants_are_saved_as_they_came(rng, tmp_path):
    levels, scales = rng.integers(0, 256, (64, 4, 8), np.uint8), rng.random((64, 4), np.float32)
    nibbles = rng.integers(-8, 8, (64, 64)).astype(ml_dtypes.int4)
    for proto, _ in (
        one_node("MatMulNBits", [scales.T, levels, scales], stored=[1, 2], K=64, N=64, block_size=16),
        one_node("GatherBlockQuantized", [nibbles, IDS, scales], stored=[0, 2], block_size=16),
    ):
        vktrace.onnx.load(proto).save(tmp_path / "m.onnx")
        assert onnx.load(tmp_path / "m.onnx") == proto


def test_a_weight_that_outgrew_the_files_dtype_is_not_saved(tmp_path):
    model = load("(float16[2] x) => (float16[2] y) { y = Mul(x, w) }", w=np.ones(2, np.float16))
    with pytest.raises(DTypeError, match="'w' has values that are too large"):
        model.with_weights({"w": np.float32([1, 1e6])}).save(tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["m.safetensors", "m.npz", "m.safetensors.index.json"])
@pytest.mark.parametrize("saved", ["model", "weights"])
def test_checkpoints_hold_filters_in_the_files_order(rng, tmp_path, name, saved):
    filters = rng.standard_normal((3, 3, 3, 3), np.float32)
    model, blank, path = convolution(filters), convolution(0 * filters), tmp_path / name
    content = model if saved == "model" else model.weights
    io.save_checkpoint(path, content)
    for restored in (blank.with_weights(io.load_checkpoint(path)), io.load_checkpoint(path, like=blank)):
        np.testing.assert_array_equal(restored.weights["w"], filters)
    io.save_checkpoint(path, {"nets": [content], "step": 1})
    np.testing.assert_array_equal(io.load_checkpoint(path)["nets"][0]["w"], filters)
    restored = io.load_checkpoint(path, like={"nets": [blank], "step": 0})["nets"][0]
    np.testing.assert_array_equal(restored.weights["w"], filters)


def test_only_a_checkpoint_that_release_0_1_would_misread_has_version_2(weights, tmp_path):
    def version(tree):
        io.save_checkpoint(tmp_path / "m.safetensors", tree)
        with safetensors.safe_open(tmp_path / "m.safetensors", "numpy") as file:
            return json.loads(file.metadata()["vktrace"])["version"]

    model = convolution(np.ones((3, 3, 3, 3), np.float32))
    assert [version(tree) for tree in (model, {"nets": [model], "step": 1})] == [2, 2]
    assert [version(tree) for tree in (load(TEXT, **weights), [model.weights], {"step": 1})] == [1, 1, 1]


@pytest.mark.parametrize(
    ("header", "order"),
    [
        ({"version": 1}, (2, 3, 1, 0)),
        ({"version": 1, "axes": "declared"}, (0, 1, 2, 3)),
        ({"version": 2, "axes": "declared"}, (0, 1, 2, 3)),
    ],
)
def test_each_version_of_a_checkpoint_restores_its_filters(rng, tmp_path, header, order):
    filters, path = rng.standard_normal((3, 3, 3, 3), np.float32), tmp_path / "m.safetensors"
    description = json.dumps({**header, "tree": {"dict": [["w", "w"]]}, "leaves": {}})
    safetensors.numpy.save_file({"w": filters.transpose(order).copy()}, path, {"vktrace": description})
    blank = convolution(0 * filters)
    for restored in (blank.with_weights(io.load_checkpoint(path)), io.load_checkpoint(path, like=blank)):
        np.testing.assert_array_equal(restored.weights["w"], filters)


def test_a_released_checkpoint_restores_its_filters_either_way():
    path = Path(__file__).parents[1] / "io/released/90b584c/onnx.safetensors"
    filters = np.random.default_rng((3, 3, 3, 3)).normal(size=(3, 3, 3, 3)).astype(np.float32)
    blank = convolution(0 * filters)
    for restored in (blank.with_weights(io.load_checkpoint(path)), io.load_checkpoint(path, like=blank)):
        np.testing.assert_array_equal(restored.weights["w"], filters)
