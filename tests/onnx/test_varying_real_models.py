"""Published models at many lengths: few programs, and onnxruntime's results."""

import importlib
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

import vktrace

pytestmark = pytest.mark.large_models


def downloaded(repository, name):
    return importlib.import_module("huggingface_hub").hf_hub_download(repository, name)


def both(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Idle threads spin, and take the cores from a software driver.
    return vktrace.onnx.load(path), onnxruntime.InferenceSession(path, options)


def test_minilm_at_every_length(compiled_graphs, rng):
    model, session = both(downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    for length in range(1, 257):
        tokens = rng.integers(1000, 20000, (1, length))
        inputs = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": 0 * tokens}
        np.testing.assert_allclose(model(**inputs), session.run(None, inputs)[0], atol=1e-3)
    assert len(compiled_graphs) <= 12


_EXPORT = """
import torch, transformers

class Step(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = transformers.AutoModelForCausalLM.from_pretrained(
            "distilbert/distilgpt2", attn_implementation="eager"
        )

    def forward(self, tokens, mask, *past):
        cache = transformers.DynamicCache()
        for layer in range(6):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        out = self.network(input_ids=tokens, attention_mask=mask, past_key_values=cache, use_cache=True)
        return out.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

names = [f"past_{number}" for number in range(12)]
past = [torch.zeros(1, 12, 3, 64) for _ in names]
example = (torch.ones(1, 2, dtype=torch.long), torch.ones(1, 5, dtype=torch.long), *past)
axes = {"tokens": {1: "new"}, "mask": {1: "total"}, **{name: {2: "past"} for name in names}}
options = {"input_names": list(axes), "dynamic_axes": axes, "dynamo": False}
torch.onnx.export(Step().eval(), example, "model.onnx", **options)
"""


def generated(step, count):
    tokens, past = [464, 3290, 318, 257, 845], [np.zeros((1, 12, 0, 64), np.float32)] * 12
    for _ in range(count):
        inputs = {
            "tokens": np.array([tokens[past[0].shape[2] :]]),
            "mask": np.ones((1, len(tokens)), np.int64),
        }
        logits, *past = step(inputs | {f"past_{number}": x for number, x in enumerate(past)})
        tokens.append(int(np.asarray(logits)[0, -1].argmax()))
    return tokens


def test_distilgpt2_generates_with_a_cache(compiled_graphs, tmp_path):
    # Isolated, because transformers would take this checkout's `kernels` folder for a package of its own.
    subprocess.run([sys.executable, "-I", "-c", _EXPORT], cwd=tmp_path, check=True)
    model, session = both(str(tmp_path / "model.onnx"))
    assert generated(lambda x: model(**x), 200) == generated(lambda x: session.run(None, x), 200)
    assert len(compiled_graphs) <= 8


def test_piper_speaks_sentences_of_new_lengths(compiled_graphs, rng):
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    (model, session), key = both(downloaded("rhasspy/piper-voices", name)), vktrace.random.key(0)
    compiled_graphs.clear()
    for length in (61, 45, 93, 131, 77, 39, 105, 163, 53, 119):
        # The scales turn the noise off.
        inputs = {"input": rng.integers(3, 60, (1, length)), "input_lengths": np.array([length])}
        inputs["scales"] = np.float32([0, 1, 0])
        np.testing.assert_allclose(
            model.run(inputs, key=key)["output"], session.run(None, inputs)[0], atol=2e-3
        )
    assert len(compiled_graphs) <= 12
