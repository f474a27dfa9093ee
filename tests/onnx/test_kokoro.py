"""Kokoro-82M's speech against onnxruntime's. The model reads phases, many of which are rounding noise."""

import importlib

import numpy as np
import onnx
import pytest

import vktrace
from tests.onnx.building import second_opinion

pytestmark = pytest.mark.large_models

# The magnitudes and phases of the harmonic source.
SPECTRUM = "/decoder/decoder/generator/Concat_3_output_0"


def decibels(waveform):
    frames = np.lib.stride_tricks.sliding_window_view(waveform[0], 1024)[::256]
    return 20 * np.log10(abs(np.fft.rfft(frames * np.hanning(1024))) + 1e-5).ravel()


def test_speech_is_finite_and_has_onnxruntimes_spectrum():
    hub = importlib.import_module("huggingface_hub")
    path = hub.hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    hello = np.array([[0, 50, 83, 54, 156, 57, 135, 0]])
    inputs = {"input_ids": hello, "style": np.zeros((1, 256), np.float32), "speed": np.ones(1, np.float32)}
    speech, spectrum = map(np.asarray, vktrace.onnx.load(path).with_outputs("waveform", SPECTRUM)(**inputs))
    assert np.isfinite(speech).all()
    # onnxruntime agrees with itself to 0.992 when the style moves by 1e-6.
    assert np.corrcoef(decibels(speech), decibels(second_opinion(path, inputs)[0]))[0, 1] > 0.98

    # Given the same noise for phases, the waves themselves agree.
    proto = onnx.load(path)
    next(node for node in proto.graph.node if SPECTRUM in node.output).output[0] = "unused"
    proto.graph.input.append(onnx.helper.make_tensor_value_info(SPECTRUM, onnx.TensorProto.FLOAT, None))
    (expected,) = second_opinion(proto, {**inputs, SPECTRUM: spectrum})
    np.testing.assert_allclose(speech, expected, atol=1e-4 * abs(expected).max())
