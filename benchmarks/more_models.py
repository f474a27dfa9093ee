"""The networks of the last four workloads. `lib` is `jax` or `vktrace`."""

import functools
import math
from typing import Any

import ml_dtypes
import models
import numpy as np

BFLOAT16 = ml_dtypes.bfloat16
PATCH, CLASSES = 16, 1000
LLAMA_WORDS, LLAMA_WIDTH, LLAMA_HIDDEN, LLAMA_LAYERS = 128256, 2048, 8192, 16
LLAMA_KEY_HEADS, LLAMA_HEAD_SIZE, LLAMA_CONTEXT = 8, 64, 2048
# Expansion, output channels, blocks and first stride.
MOBILENET_STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


@functools.cache
def vit_weights() -> dict[str, Any]:
    """ViT-B/16, whose blocks have the sizes of GPT-2 small's."""
    random, width = models.Random(BFLOAT16), models.WIDTH
    return {
        "patches": (random(0.02, PATCH, PATCH, 3, width), random(0.02, width)),
        "class": random(0.02, 1, 1, width),
        "positions": random(0.02, (224 // PATCH) ** 2 + 1, width),
        "blocks": [models.block_weights(random) for _ in range(models.LAYERS)],
        "norm": models.norm_weights(random),
        "head": (random(0.02, width, CLASSES), random(0.02, CLASSES)),
    }


def vit(lib: Any, weights: Any, images: Any) -> Any:
    jnp, (filters, bias) = lib.numpy, weights["patches"]
    layout = ("NHWC", "HWIO", "NHWC")
    x = lib.lax.conv_general_dilated(images, filters, (PATCH, PATCH), "VALID", dimension_numbers=layout)
    x = (x + bias).reshape(len(images), -1, len(bias))
    first = jnp.broadcast_to(weights["class"], (len(images), 1, len(bias)))
    x = jnp.concatenate([first, x], axis=1) + weights["positions"]
    for block in weights["blocks"]:
        q, k, v = models.heads(lib, block, x)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[-1])
        shares = lib.nn.softmax(scores.astype(np.float32)).astype(q.dtype)
        x = models.finish_block(lib, block, x, jnp.einsum("bhqk,bkhd->bqhd", shares, v))
    return models.dense(models.layer_norm(lib, x[:, 0], weights["norm"]), weights["head"])


@functools.cache
def llama_weights() -> dict[str, Any]:
    """The sizes of Llama 3.2 1B. Drawing a billion numbers is slow, so its matrices are cut from one pool."""
    random, rng = models.Random(BFLOAT16), np.random.default_rng(0)
    pool, keys = random(0.02, 2**24 - 3), LLAMA_KEY_HEADS * LLAMA_HEAD_SIZE

    def matrix(outputs: int, inputs: int) -> np.ndarray:
        return np.resize(np.roll(pool, rng.integers(pool.size)), (outputs, inputs))

    def block() -> dict[str, np.ndarray]:
        rows = {"q": LLAMA_WIDTH, "k": keys, "v": keys, "out": LLAMA_WIDTH}
        rows |= {"gate": LLAMA_HIDDEN, "up": LLAMA_HIDDEN}
        return {
            **{name: matrix(count, LLAMA_WIDTH) for name, count in rows.items()},
            **{name: random(0.02, LLAMA_WIDTH, mean=1.0) for name in ("norm1", "norm2")},
            "down": matrix(LLAMA_WIDTH, LLAMA_HIDDEN),
        }

    return {
        "words": matrix(LLAMA_WORDS, LLAMA_WIDTH),
        "blocks": [block() for _ in range(LLAMA_LAYERS)],
        "norm": random(0.02, LLAMA_WIDTH, mean=1.0),
    }


def llama_step(lib: Any, weights: Any, cache: Any, token: Any, position: Any) -> Any:
    """The next token, its logits, and the cache of [head, position, feature] keys and values."""
    jnp, updated = lib.numpy, []
    angles = position * 500_000.0 ** -(jnp.arange(0, LLAMA_HEAD_SIZE, 2) / LLAMA_HEAD_SIZE)
    cos, sin = jnp.cos(angles), jnp.sin(angles)

    def rms_norm(x: Any, scale: Any) -> Any:
        wide = x.astype(np.float32)
        return (wide * lib.lax.rsqrt((wide * wide).mean() + 1e-5)).astype(x.dtype) * scale

    def rotate(x: Any) -> Any:
        low, high = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1).astype(x.dtype)

    x = weights["words"][token]
    for block, (keys, values) in zip(weights["blocks"], cache, strict=True):
        normal = rms_norm(x, block["norm1"])
        q, k, v = ((block[name] @ normal).reshape(LLAMA_KEY_HEADS, -1, LLAMA_HEAD_SIZE) for name in "qkv")
        keys = lib.lax.dynamic_update_slice(keys, rotate(k), (0, position, 0))
        values = lib.lax.dynamic_update_slice(values, v, (0, position, 0))
        updated.append((keys, values))
        scores = jnp.einsum("hgd,hkd->hgk", rotate(q), keys) / math.sqrt(LLAMA_HEAD_SIZE)
        scores = jnp.where(jnp.arange(LLAMA_CONTEXT) <= position, scores, -jnp.inf)
        shares = lib.nn.softmax(scores.astype(np.float32)).astype(x.dtype)
        x = x + block["out"] @ jnp.einsum("hgk,hkd->hgd", shares, values).reshape(-1)
        normal = rms_norm(x, block["norm2"])
        x = x + block["down"] @ (lib.nn.silu(block["gate"] @ normal) * (block["up"] @ normal))
    logits = weights["words"] @ rms_norm(x, weights["norm"])
    return jnp.argmax(logits), logits, updated


@functools.cache
def mobilenet_weights() -> dict[str, Any]:
    """MobileNetV2, with its batch norms folded."""
    random = models.Random(np.float16)

    def conv(size: int, inputs: int, outputs: int, gain: float = 2.0) -> Any:
        scale = math.sqrt(gain / (size * size * inputs))
        return random(scale, outputs, inputs, size, size), random(0.02, outputs, 1, 1)

    stages, inputs = [], 32
    for expansion, outputs, count, _ in MOBILENET_STAGES:
        stages.append([])
        for _ in range(count):
            wide = expansion * inputs
            expand = conv(1, inputs, wide) if expansion > 1 else None
            stages[-1].append((expand, conv(3, 1, wide), conv(1, wide, outputs, gain=0.7)))
            inputs = outputs
    return {
        "stem": conv(3, 3, 32),
        "stages": stages,
        "last": conv(1, inputs, 1280),
        "head": (random(0.02, 1280, CLASSES), random(0.02, CLASSES)),
    }


def mobilenet(lib: Any, weights: Any, x: Any) -> Any:
    relu6 = lib.nn.relu6

    def conv(x: Any, weights: Any, stride: int = 1) -> Any:
        filters, bias = weights
        padding, groups = [(filters.shape[-1] // 2,) * 2] * 2, x.shape[1] // filters.shape[1]
        y = lib.lax.conv_general_dilated(x, filters, (stride, stride), padding, feature_group_count=groups)
        return y + bias

    x = relu6(conv(x, weights["stem"], 2))
    for blocks, (*_, stride) in zip(weights["stages"], MOBILENET_STAGES, strict=True):
        for number, (expand, depthwise, project) in enumerate(blocks):
            y = x if expand is None else relu6(conv(x, expand))
            y = conv(relu6(conv(y, depthwise, 1 if number else stride)), project)
            x = x + y if number else y
    return models.dense(relu6(conv(x, weights["last"])).mean((2, 3)), weights["head"])
