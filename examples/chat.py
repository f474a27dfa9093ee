"""Chat with SmolLM2, or with another model of the Llama family. Needs `pip install ".[hub]"`."""

import argparse
import functools
import json
import sys
import time
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import vktrace
import vktrace.numpy as jnp
from vktrace import lax, nn, random
from vktrace.quantization import quantize

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Prompts go in by padded chunks and replies token by token, so two programs serve every conversation.
CHUNK = 32


class Config(NamedTuple):
    layers: int
    kv_heads: int
    head_size: int
    rope_base: float
    epsilon: float
    max_positions: int


def read_config(folder):
    given = json.loads((folder / "config.json").read_bytes())
    rope = {**given, **(given.get("rope_parameters") or {})}
    needed = {"model_type": "llama", "hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
    for key, value in (needed | {"rope_scaling": None, "rope_type": "default"}).items():
        if rope.get(key, value) != value:
            raise ValueError(f"This example needs a model whose {key} is {value!r}, not {rope[key]!r}.")
    heads = given["num_attention_heads"]
    return Config(
        layers=given["num_hidden_layers"],
        kv_heads=given.get("num_key_value_heads") or heads,
        head_size=given.get("head_dim") or given["hidden_size"] // heads,
        rope_base=rope.get("rope_theta", 10000),
        epsilon=given["rms_norm_eps"],
        max_positions=given["max_position_embeddings"],
    )


def load_weights(folder, bits=None):
    """Matrices stay as narrow as the file has them, or get narrower. All arithmetic is in float32."""

    def place(name, array):
        if bits is None or array.ndim == 1:
            return vktrace.device_put(array)
        # Four bits cost the most accuracy in the tables of tokens, so those keep eight.
        is_small = bits == 4 and ".layers." in name
        return (quantize(array, 4, group_size=32) if is_small else quantize(array, 8)).astype(np.float32)

    return vktrace.io.load_checkpoint(folder, transform=place)


def rms_norm(config, x, weight):
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + config.epsilon) * weight


def rotate(config, x, positions):
    speeds = config.rope_base ** -np.linspace(0, 1, config.head_size // 2, endpoint=False)
    angles = positions[:, None, None] * speeds.astype(np.float32)
    (first, second), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def block(config, weights, prefix, x, cached, positions):
    def linear(name, x):
        return x @ weights[f"{prefix}.{name}_proj.weight"].T

    h = rms_norm(config, x, weights[f"{prefix}.input_layernorm.weight"])
    q, k, v = (linear(f"self_attn.{name}", h).reshape(len(x), -1, config.head_size) for name in "qkv")
    keys = lax.dynamic_update_slice(cached[0], rotate(config, k, positions), (positions[0], 0, 0))
    values = lax.dynamic_update_slice(cached[1], v, (positions[0], 0, 0))
    visible = jnp.arange(len(keys)) <= positions[:, None]
    mixed = nn.dot_product_attention(rotate(config, q, positions), keys, values, mask=visible)
    x += linear("self_attn.o", mixed.reshape(len(x), -1))

    h = rms_norm(config, x, weights[f"{prefix}.post_attention_layernorm.weight"])
    return x + linear("mlp.down", nn.silu(linear("mlp.gate", h)) * linear("mlp.up", h)), (keys, values)


def forward(config, weights, cache, tokens, start, wanted):
    """The logits after `tokens[wanted]`, and the cache with `tokens` written from position `start` on."""
    table = weights["model.embed_tokens.weight"]
    x, positions, updated = table[tokens].astype(np.float32), start + jnp.arange(len(tokens)), []
    for layer, cached in enumerate(cache):
        x, cached = block(config, weights, f"model.layers.{layer}", x, cached, positions)
        updated.append(cached)
    x = rms_norm(config, x[wanted], weights["model.norm.weight"])
    return x @ weights.get("lm_head.weight", table).T, updated


def empty_cache(config, length):
    shape = (length, config.kv_heads, config.head_size)
    return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(config.layers)]


@functools.partial(vktrace.jit, static_argnames="config", donate_argnames="cache")
def step(config, weights, cache, tokens, start, last, key, temperature):
    logits, cache = forward(config, weights, cache, tokens, start, last)
    noise = random.gumbel(random.fold_in(key, start + last), logits.shape)
    return jnp.argmax(logits + temperature * noise), cache


class Generator:
    """Continues lists of tokens. What a list shares with the one before is not computed again."""

    def __init__(self, config, weights, context, temperature=0.0, seed=0):
        self.config, self.weights, self.context = config, weights, min(context, config.max_positions)
        self.sampling = random.key(seed), float(temperature)
        # The spare chunk takes the padding of a prompt that nearly fills the context.
        self.cache, self.cached_tokens = empty_cache(config, self.context + CHUNK), []

    def feed(self, tokens, size):
        padded = np.pad(np.array(tokens, np.int32), (0, size - len(tokens)))
        start, last = len(self.cached_tokens), len(tokens) - 1
        token, self.cache = step(self.config, self.weights, self.cache, padded, start, last, *self.sampling)
        self.cached_tokens += tokens
        return token

    def generate(self, prompt):
        """Yields tokens until the context is full."""
        if not 0 < len(prompt) < self.context:
            raise ValueError(
                f"The conversation has {len(prompt)} tokens, and the context holds {self.context}."
            )
        del self.cached_tokens[len(prompt) - 1 :]
        while self.cached_tokens != prompt[: len(self.cached_tokens)]:
            self.cached_tokens.pop()
        for start in range(len(self.cached_tokens), len(prompt), CHUNK):
            token = self.feed(prompt[start : start + CHUNK], CHUNK)
        yield int(token)
        while len(self.cached_tokens) + 1 < self.context:
            token = self.feed([int(token)], 1)
            yield int(token)


class Vocabulary:
    def __init__(self, folder):
        settings = json.loads((folder / "tokenizer_config.json").read_bytes())
        apart = folder / "chat_template.jinja"
        template = apart.read_text(encoding="utf-8-sig") if apart.exists() else settings.get("chat_template")
        if not template:
            raise ValueError(f"The model in {folder} has no chat template. Use one that is tuned for chat.")
        special = {name: settings.get(name) or "" for name in ("bos_token", "eos_token")}
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        self.template = environment.from_string(template, globals=special)
        self.tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8-sig"))
        self.end = self.tokenizer.token_to_id(special["eos_token"])

    def encode(self, messages):
        text = self.template.render(messages=messages, add_generation_prompt=True)
        return self.tokenizer.encode(text, add_special_tokens=False).ids


def reply(generator, vocabulary, messages, max_tokens):
    """Prints the answer as it comes, and returns it."""
    stream, pieces, times = DecodeStream(skip_special_tokens=True), [], []
    for token in generator.generate(vocabulary.encode(messages)):
        times.append(time.perf_counter())
        if token == vocabulary.end:
            break
        pieces.append(stream.step(vocabulary.tokenizer, token) or "")
        print(pieces[-1], end="", flush=True)
        if len(pieces) == max_tokens:
            break
    print(flush=True)
    if len(times) > 2:  # The median leaves out compiling.
        print(f"[{len(pieces)} tokens, {1 / np.median(np.diff(times)):.1f} a second]", file=sys.stderr)
    return "".join(pieces)


def find_model(name):
    if Path(name).is_dir():
        return Path(name)
    files = ["config.json", "tokenizer*.json", "chat_template.jinja", "model*.safetensors*"]
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))


def questions():
    while True:
        try:
            yield input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("--prompt", help="answer this and stop; without it, read questions from the keyboard")
    parser.add_argument("--quantize", nargs="?", const="int8", choices=["int8", "int4"])
    parser.add_argument("--temperature", type=float, default=0.0, help="0 always takes the likeliest token")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-tokens", type=int, default=256, help="the longest answer")
    parser.add_argument("--context", type=int, default=1024, help="the longest conversation, in tokens")
    options = parser.parse_args()
    if min(options.max_tokens, options.context) < 1 or not options.temperature >= 0:
        parser.error("--max-tokens and --context must be positive, and --temperature cannot be negative")

    folder = find_model(options.model)
    config, vocabulary = read_config(folder), Vocabulary(folder)
    weights = load_weights(folder, {"int8": 8, "int4": 4}.get(options.quantize))
    generator = Generator(config, weights, options.context, options.temperature, options.seed)
    messages = []
    for question in questions() if options.prompt is None else [options.prompt]:
        messages.append({"role": "user", "content": question})
        messages.append(
            {"role": "assistant", "content": reply(generator, vocabulary, messages, options.max_tokens)}
        )


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError, vktrace.VktraceError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
