"""The chat example: a tiny random model by default, and the real one against `transformers`."""

import itertools
import json
import os
import runpy
import subprocess
import sys
import types
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import vktrace
from tests.paths import PYTHON_PATH
from vktrace.runtime.numpy_device import NumpyDevice

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "examples" / "chat.py"
chat = types.SimpleNamespace(**runpy.run_path(str(SCRIPT)))

WORDS = ["<end>", "<unknown>", *"abcdefghijklmnopqrstuv"]
WIDTH, HEADS, KV_HEADS, HEAD, INNER, LAYERS = 16, 4, 2, 4, 24, 2
CONFIG = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "rope_theta": 100,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 48,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("model"), np.random.default_rng(0)
    block = {
        **{f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qo"},
        **{f"self_attn.{name}_proj": (KV_HEADS * HEAD, WIDTH) for name in "kv"},
        **{f"mlp.{name}_proj": (INNER, WIDTH) for name in ("gate", "up")},
        "mlp.down_proj": (WIDTH, INNER),
        "input_layernorm": (WIDTH,),
        "post_attention_layernorm": (WIDTH,),
    }
    shapes = {f"model.layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in block.items()}
    shapes |= {
        "model.embed_tokens": (len(WORDS), WIDTH),
        "lm_head": (len(WORDS), WIDTH),
        "model.norm": (WIDTH,),
    }
    weights = {
        f"{name}.weight": rng.normal(0, 0.6, shape).astype(ml_dtypes.bfloat16)
        for name, shape in shapes.items()
    }
    weights["lm_head.weight"][:2] = 0  # It never ends its turn.
    vktrace.io.save_checkpoint(folder / "model.safetensors", weights)
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    words = {
        "type": "WordLevel",
        "vocab": {word: n for n, word in enumerate(WORDS)},
        "unk_token": "<unknown>",
    }
    files = {
        "config": CONFIG,
        "tokenizer_config": {"chat_template": template, "eos_token": "<end>"},
        "tokenizer": {
            "version": "1.0",
            "model": words,
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "added_tokens": [],
        },
    }
    for name, contents in files.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))
    return folder


def next_token(folder, tokens):
    """The same model in float64 NumPy, with no cache and no padding."""
    stored = vktrace.io.load_checkpoint(folder, transform=lambda name, x: x.astype(np.float64))
    w = {name.removeprefix("model.").removesuffix(".weight"): x for name, x in stored.items()}
    turn = np.exp(1j * np.arange(len(tokens))[:, None, None] / 100 ** (np.arange(0, HEAD, 2) / HEAD))

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * w[name]

    x = w["embed_tokens"][tokens]
    for layer in (f"layers.{n}." for n in range(LAYERS)):
        h = norm(x, layer + "input_layernorm")
        q, k, v = ((h @ w[f"{layer}self_attn.{name}_proj"].T).reshape(len(x), -1, HEAD) for name in "qkv")
        q, k = ((y[..., : HEAD // 2] + 1j * y[..., HEAD // 2 :]) * turn for y in (q, k))
        k, v = (np.repeat(y, HEADS // KV_HEADS, 1) for y in (k, v))
        odds = np.tril(np.exp(np.einsum("thd,shd->hts", q, k.conj()).real / HEAD**0.5))
        mixed = np.einsum("hts,shd->thd", odds / odds.sum(-1, keepdims=True), v)
        x = x + mixed.reshape(x.shape) @ w[layer + "self_attn.o_proj"].T
        gate, up = (
            norm(x, layer + "post_attention_layernorm") @ w[f"{layer}mlp.{name}_proj"].T
            for name in ("gate", "up")
        )
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w[layer + "mlp.down_proj"].T
    return int(np.argmax(w["lm_head"] @ norm(x[-1], "norm")))


def continued(folder, tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(next_token(folder, tokens))
    return tokens[-count:]


def generator(folder, bits=None, context=100, **options):
    return chat.Generator(chat.read_config(folder), chat.load_weights(folder, bits), context, **options)


def first(count, tokens):
    return list(itertools.islice(tokens, count))


def run_example(*options, text=""):
    environment = {**os.environ, "PYTHONPATH": PYTHON_PATH, "VKTRACE_DEVICE": "numpy"}
    command = [sys.executable, SCRIPT, *map(str, options)]
    return subprocess.run(command, env=environment, input=text, capture_output=True, text=True, timeout=600)


def test_two_programs_give_the_right_tokens_for_every_prompt(folder, rng, device, monkeypatch):
    model, long = generator(folder), rng.integers(2, len(WORDS), 45).tolist()
    chat.step.clear_cache()
    compiled, compile = [], type(device).compile
    monkeypatch.setattr(type(device), "compile", lambda *args: compiled.append(args) or compile(*args))
    # Each shares a different start with the cache. The last one's padding runs past the context.
    for prompt in (
        long[:1],
        long[:32],
        long[5:38],
        long[:33],
        long[:33],
        long[:20] + long[:3],
        long[:40],
        long,
    ):
        assert first(3, model.generate(prompt)) == continued(folder, prompt, 3)
    assert len(compiled) == 2
    assert len(list(model.generate(long))) == 48 - 45
    with pytest.raises(ValueError, match="context holds 48"):
        next(model.generate(long + long))


def test_sampling_follows_its_seed(folder):
    with vktrace.default_device(NumpyDevice()):
        runs = [first(12, generator(folder, temperature=3, seed=seed).generate([2])) for seed in (0, 0, 1)]
    assert runs[0] == runs[1] != runs[2]


def test_a_conversation_on_standard_input(folder):
    done = run_example("--model", folder, "--max-tokens", 4, text="a b c\nd\n")
    answer = continued(folder, [2, 3, 4], 4)
    expected = [answer, continued(folder, [2, 3, 4, *answer, 5], 4)]
    assert done.stdout.splitlines() == [" ".join(WORDS[token] for token in tokens) for tokens in expected], (
        done.stderr
    )


def test_the_quantize_option_alone_means_int8(folder):
    done = run_example("--model", folder, "--quantize", "--max-tokens", 3, "--prompt", "a b c")
    assert done.stdout.split() == [WORDS[token] for token in continued(folder, [2, 3, 4], 3)], done.stderr


def test_quantize_packs_every_matrix(folder):
    with vktrace.default_device(NumpyDevice()):
        weights = chat.load_weights(folder, 4)
    assert {name for name, x in weights.items() if x.ndim == 2 and x.bits == 8} == {
        "model.embed_tokens.weight",
        "lm_head.weight",
    }


@pytest.mark.parametrize(
    "change", [{"model_type": "gpt2"}, {"rope_parameters": {"rope_type": "yarn"}}, {"mlp_bias": True}]
)
def test_another_architecture_is_refused(tmp_path, change):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | change))
    with pytest.raises(ValueError, match="needs a model whose"):
        chat.read_config(tmp_path)


QUESTIONS = ["What is the capital of France?", "Explain in a few sentences why the sky is blue."]


@pytest.mark.download
@pytest.mark.large_models
def test_greedy_tokens_equal_those_of_transformers(torch, transformers):
    folder = chat.find_model(chat.MODEL)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, vocabulary = transformers.AutoTokenizer.from_pretrained(folder), chat.Vocabulary(folder)
    cases = []
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)[
            "input_ids"
        ]
        assert vocabulary.encode(messages) == prompt
        whole = theirs.generate(
            torch.tensor([prompt]), max_new_tokens=32, do_sample=False, eos_token_id=2, pad_token_id=2
        )
        cases.append((prompt, whole[0, len(prompt) :].tolist()))

    # A driver that runs on the CPU takes seconds for a token, so Vulkan gets only the short answer.
    with vktrace.default_device(NumpyDevice()):
        model = generator(folder)
        for prompt, expected in cases:
            assert first(len(expected), model.generate(prompt)) == expected
    prompt, expected = cases[0]
    assert first(len(expected), generator(folder, context=64).generate(prompt)) == expected


@pytest.mark.download
def test_the_real_model_still_answers_with_four_bits():
    folder = chat.find_model(chat.MODEL)
    vocabulary = chat.Vocabulary(folder)
    prompt = vocabulary.encode([{"role": "user", "content": QUESTIONS[0]}])
    prompt += vocabulary.tokenizer.encode("The capital of France is", add_special_tokens=False).ids
    with vktrace.default_device(NumpyDevice()):
        answer = first(1, generator(folder, 4, context=64).generate(prompt))
    assert vocabulary.tokenizer.decode(answer) == " Paris"
