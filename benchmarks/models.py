"""The networks that the workloads run. `lib` is `jax` or `vktrace`."""

import functools
import math
from typing import Any

import numpy as np

VOCABULARY, WIDTH, HEADS, LAYERS, CONTEXT = 50257, 768, 12, 12, 1024
RESNET_STAGES = [(64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)]


def mlp(lib: Any, layers: Any, x: Any) -> Any:
    for w, b in layers[:-1]:
        x = lib.numpy.maximum(x @ w.T + b, 0)
    w, b = layers[-1]
    return x @ w.T + b


def cross_entropy(lib: Any, logits: Any, labels: Any) -> Any:
    log_probabilities = lib.nn.log_softmax(logits.astype(np.float32))
    return -lib.numpy.take_along_axis(log_probabilities, labels[..., None], axis=-1).mean()


def layer_norm(lib: Any, x: Any, weights: Any) -> Any:
    scale, bias = weights
    wide = x.astype(np.float32)
    normal = (wide - wide.mean(-1, keepdims=True)) / lib.numpy.sqrt(wide.var(-1, keepdims=True) + 1e-5)
    return normal.astype(x.dtype) * scale + bias


def causal_attention(lib: Any, q: Any, k: Any, v: Any) -> Any:
    jnp, length = lib.numpy, q.shape[1]
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[-1])
    scores = jnp.where(jnp.tril(jnp.ones((length, length), bool)), scores, -jnp.inf)
    weights = lib.nn.softmax(scores.astype(np.float32)).astype(q.dtype)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


class Random:
    def __init__(self, dtype: Any) -> None:
        self.rng, self.dtype = np.random.default_rng(0), dtype

    def __call__(self, scale: float, *shape: int, mean: float = 0.0) -> np.ndarray:
        return (self.rng.standard_normal(shape, dtype=np.float32) * scale + mean).astype(self.dtype)


def norm_weights(random: Random) -> Any:
    return random(0.02, WIDTH, mean=1.0), random(0.02, WIDTH)


def block_weights(random: Random) -> dict[str, Any]:
    sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    layers = {
        name: (random(0.02, inputs * WIDTH, outputs * WIDTH), random(0.02, outputs * WIDTH))
        for name, (inputs, outputs) in sizes.items()
    }
    return {**layers, "norm1": norm_weights(random), "norm2": norm_weights(random)}


@functools.cache
def gpt2_weights() -> dict[str, Any]:
    random = Random(np.float16)
    tables = {"words": random(0.02, VOCABULARY, WIDTH), "positions": random(0.02, CONTEXT, WIDTH)}
    return {**tables, "blocks": [block_weights(random) for _ in range(LAYERS)], "norm": norm_weights(random)}


def dense(x: Any, weights: Any) -> Any:
    return x @ weights[0] + weights[1]


def heads(lib: Any, block: Any, x: Any) -> list[Any]:
    qkv = dense(layer_norm(lib, x, block["norm1"]), block["qkv"])
    return [part.reshape(*x.shape[:-1], HEADS, -1) for part in lib.numpy.split(qkv, 3, axis=-1)]


def finish_block(lib: Any, block: Any, x: Any, attended: Any) -> Any:
    x = x + dense(attended.reshape(x.shape), block["out"])
    return x + dense(lib.nn.gelu(dense(layer_norm(lib, x, block["norm2"]), block["up"])), block["down"])


def gpt2(lib: Any, weights: Any, tokens: Any) -> Any:
    x = weights["words"][tokens] + weights["positions"][: tokens.shape[1]]
    for block in weights["blocks"]:
        x = finish_block(lib, block, x, causal_attention(lib, *heads(lib, block, x)))
    return layer_norm(lib, x, weights["norm"]) @ weights["words"].T


def gpt2_step(lib: Any, weights: Any, cache: Any, token: Any, position: Any) -> Any:
    """The next token, its logits, and the cache of [head, position, feature] keys and values."""
    jnp, updated = lib.numpy, []
    x = weights["words"][token] + weights["positions"][position]
    for block, (keys, values) in zip(weights["blocks"], cache, strict=True):
        q, k, v = heads(lib, block, x)
        keys = lib.lax.dynamic_update_slice(keys, k[:, None], (0, position, 0))
        values = lib.lax.dynamic_update_slice(values, v[:, None], (0, position, 0))
        updated.append((keys, values))
        scores = jnp.einsum("hd,hkd->hk", q, keys) / math.sqrt(q.shape[-1])
        scores = jnp.where(jnp.arange(CONTEXT) <= position, scores, -jnp.inf)
        attended = jnp.einsum("hk,hkd->hd", lib.nn.softmax(scores.astype(np.float32)).astype(q.dtype), values)
        x = finish_block(lib, block, x, attended)
    logits = layer_norm(lib, x, weights["norm"]) @ weights["words"].T
    return jnp.argmax(logits), logits, updated


@functools.cache
def resnet50_weights() -> dict[str, Any]:
    random = Random(np.float16)

    def conv(size: int, inputs: int, outputs: int, gain: float = 2.0) -> Any:
        return random(math.sqrt(gain / (size * size * inputs)), size, size, inputs, outputs), random(
            0.02, outputs
        )

    stages, inputs = [], 64
    for width, count, _ in RESNET_STAGES:
        stages.append([])
        for number in range(count):
            path = [conv(1, inputs, width), conv(3, width, width), conv(1, width, 4 * width, gain=0.2)]
            stages[-1].append((path, None if number else conv(1, inputs, 4 * width, gain=1.0)))
            inputs = 4 * width
    return {
        "stem": conv(7, 3, 64),
        "stages": stages,
        "head": (random(0.02, inputs, 1000), random(0.02, 1000)),
    }


def resnet50(lib: Any, weights: Any, x: Any) -> Any:
    relu = lib.nn.relu

    def conv(x: Any, weights: Any, stride: int = 1) -> Any:
        filters, bias = weights
        padding, layout = [(len(filters) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
        return (
            lib.lax.conv_general_dilated(x, filters, (stride, stride), padding, dimension_numbers=layout)
            + bias
        )

    x = relu(conv(x, weights["stem"], 2))
    x = lib.lax.reduce_window(
        x, -np.inf, lib.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), ((0, 0), (1, 1), (1, 1), (0, 0))
    )
    for blocks, (_, _, stride) in zip(weights["stages"], RESNET_STAGES, strict=True):
        for (narrow, middle, widen), shortcut in blocks:
            step = 1 if shortcut is None else stride
            y = conv(relu(conv(relu(conv(x, narrow)), middle, step)), widen)
            x = relu(y + (x if shortcut is None else conv(x, shortcut, step)))
    return dense(x.mean((1, 2)), weights["head"])
