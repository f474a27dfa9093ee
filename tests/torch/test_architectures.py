"""Models of `transformers`, small and with random weights, against PyTorch in outputs and gradients."""

import copy
import os
import sys

import numpy as np
import pytest
import torch

import vktrace
from tests.torch.comparing import assert_close
from vktrace.quantization import QuantizedArray, quantize

# It would take this checkout's `kernels` folder for an optional package of that name.
os.environ.setdefault("USE_HUB_KERNELS", "0")
sys.modules.setdefault("kernels", None)

import transformers  # noqa: E402

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
TEXT = {"vocab_size": 50, "use_cache": False, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
WHISPER = {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 48}.items()
}


def text(batch=2, length=36):
    mask = torch.ones(batch, length, dtype=torch.long).tril(length - 3)
    return {"input_ids": torch.randint(50, (batch, length)), "attention_mask": mask}


def images():
    return {"pixel_values": torch.randn(2, 3, 24, 24)}


def decoded():
    return {"decoder_input_ids": torch.randint(50, (2, 5))}


ARCHITECTURES = {
    "bert": ("BertForMaskedLM", SIZES | TEXT, text),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 32, "n_layer": 1, "n_head": 2} | TEXT, text),
    "llama": ("LlamaForCausalLM", SIZES | TEXT | {"num_attention_heads": 4, "num_key_value_heads": 2}, text),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2} | TEXT,
        lambda: text() | decoded(),
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        WHISPER | TEXT | {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 36},
        lambda: {"input_features": torch.randn(2, 8, 72)} | decoded(),
    ),
    "vit": ("ViTForImageClassification", SIZES | {"image_size": 24, "patch_size": 4}, images),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
        images,
    ),
}


def build(name):
    torch.manual_seed(0)
    kind, settings, make_inputs = ARCHITECTURES[name]
    cls = getattr(transformers, kind)
    module = cls(cls.config_class(**settings)).eval().requires_grad_()
    with torch.no_grad():  # Biases and norms start at 0 and 1, which would hide a fault.
        for parameter in module.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return module, make_inputs()


def loss_of(logits):
    return ((logits - 1) ** 2).mean()


def check_gradients(gradients, module):
    largest = max(float(parameter.grad.abs().max()) for parameter in module.parameters())
    assert list(gradients) == [name for name, _ in module.named_parameters()]
    for name, parameter in module.named_parameters():
        assert_close(gradients[name] / largest, parameter.grad / largest, 2e-5, name)


def check_loaded(name):
    module, inputs = build(name)
    model = vktrace.torch.load(module, (), inputs)

    def loss(model):
        logits = model(**inputs)["logits"]
        return loss_of(logits), logits

    gradients, logits = vktrace.jit(vktrace.grad(loss, has_aux=True))(model)
    expected = module(**inputs).logits
    loss_of(expected).backward()
    assert_close(logits, expected)
    check_gradients(gradients.weights, module)
    assert_close(model.astype("float16")(**inputs)["logits"], expected.half(), 1e-2)


@pytest.mark.download
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_outputs_and_gradients(name, numpy_device):
    check_loaded(name)


@pytest.mark.large_models
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_outputs_and_gradients_on_the_device(name):
    check_loaded(name)


@pytest.mark.large_models
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_through_torch_compile(name, numpy_device):
    module, inputs = build(name)
    twin = copy.deepcopy(module)
    torch.compiler.reset()
    actual, expected = (
        f(**inputs).logits for f in (torch.compile(twin, backend=vktrace.torch.backend), module)
    )
    assert_close(actual, expected)
    (loss_of(actual) + loss_of(expected)).backward()
    check_gradients({name: parameter.grad for name, parameter in twin.named_parameters()}, module)


@pytest.mark.download
def test_attention_reaches_its_kernels_and_matrices_may_be_quantised():
    module, inputs = build("llama")
    model = vktrace.torch.load(module.half(), (), inputs)
    function, arguments = model.specialize(**inputs)
    assert sum("attention" in each.kernel.name for each in function.lower(*arguments).dispatches) == 1
    small = quantize(model, group_size=16)
    assert all(isinstance(x, QuantizedArray) == (x.ndim == 2) for x in small.weights.values())
    module.load_state_dict(small.state_dict())
    assert_close(small(**inputs)["logits"], module(**inputs).logits, 1e-2)


@pytest.mark.download
def test_one_export_serves_every_length(numpy_device, exports):
    module, inputs = build("bert")
    axes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    model = vktrace.torch.load(module, (), inputs, dynamic_shapes=dict.fromkeys(inputs, axes))
    programs = set()
    for inputs in (text(2, 7), text(2, 50), text(2, 45), text(2, 40), text(5, 5)):
        arrays = {name: np.asarray(x) for name, x in inputs.items()}
        assert_close(model(**arrays)["logits"], module(**inputs).logits)
        function, arguments = model.specialize(**arrays)
        programs.add(str(function.lower(*arguments)))
    assert len(exports) == 1 and len(programs) <= 3


@pytest.mark.download
@pytest.mark.parametrize("name", ["gpt2", "vit"])
def test_a_mask_that_hides_nothing_or_only_the_future_costs_no_pass(name):
    module, inputs = build(name)
    inputs.pop("attention_mask", None)
    model = vktrace.torch.load(module, (), inputs)
    assert_close(model(**inputs)["logits"], module(**inputs).logits)
    function, arguments = model.specialize(**inputs)
    assert "reduce_or" not in str(function.trace(*arguments)[0])
