"""The benchmark's programs. Each is ordinary JAX code, and runs unchanged under `jax` and `vktrace`.

A workload takes the library and returns a `Case`. Its weights are seeded, so both libraries get the same.
"""

import functools
from collections.abc import Callable
from typing import Any

import models
import more_models
import numpy as np
from cases import Case


def normal(seed: int, *shape: int, dtype: Any = np.float32, scale: float = 1.0) -> np.ndarray:
    return (np.random.default_rng(seed).standard_normal(shape, dtype=np.float32) * scale).astype(dtype)


def on_device(lib: Any, function: Callable[..., Any], *arguments: Any, tolerance: float = 1e-5) -> Case:
    return Case(lib.jit(function), lib.device_put(arguments), tolerance)


def mlp_layers() -> list[tuple[np.ndarray, np.ndarray]]:
    sizes = [(128, 784), (64, 128), (10, 64)]
    return [
        (normal(n, *size, scale=size[1] ** -0.5), normal(n, size[0], scale=0.1))
        for n, size in enumerate(sizes)
    ]


def mlp_b1(lib: Any) -> Case:
    predict, layers, x = (
        lib.jit(functools.partial(models.mlp, lib)),
        lib.device_put(mlp_layers()),
        normal(9, 1, 784),
    )
    return Case(predict, (layers, x), 2e-3, lambda: np.asarray(predict(layers, x)))


def mlp_train_b128(lib: Any) -> Case:
    def step(layers: Any, x: Any, labels: Any) -> Any:
        gradients = lib.grad(lambda layers: models.cross_entropy(lib, models.mlp(lib, layers, x), labels))(
            layers
        )
        return lib.tree.map(lambda weight, gradient: weight - 0.1 * gradient, layers, gradients)

    labels = np.random.default_rng(1).integers(0, 10, 128, dtype=np.int32)
    return on_device(lib, step, mlp_layers(), normal(9, 128, 784), labels, tolerance=2e-3)


def gelu(lib: Any) -> Case:
    return on_device(lib, lib.nn.gelu, normal(0, 1 << 26))


def softmax(lib: Any) -> Case:
    return on_device(lib, lib.nn.softmax, normal(0, 8192, 8192))


def layernorm(lib: Any) -> Case:
    return on_device(
        lib,
        functools.partial(models.layer_norm, lib),
        normal(0, 65536, 1024),
        (normal(1, 1024), normal(2, 1024)),
    )


def matmul_f32(lib: Any, precision: str = "highest") -> Case:
    multiply = functools.partial(lib.numpy.matmul, precision=precision)
    return on_device(lib, multiply, normal(0, 4096, 4096), normal(1, 4096, 4096))


def matmul_f16(lib: Any) -> Case:
    a, b = (normal(seed, 4096, 4096, dtype=np.float16) for seed in (0, 1))
    return on_device(lib, lambda a, b: a @ b, a, b, tolerance=1e-3)


def attention(lib: Any) -> Case:
    q, k, v = (normal(seed, 8, 1024, 12, 64, dtype=np.float16) for seed in range(3))
    return on_device(lib, functools.partial(models.causal_attention, lib), q, k, v, tolerance=3e-3)


def gpt2_tokens(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, models.VOCABULARY, shape, dtype=np.int32)


def gpt2_forward(lib: Any) -> Case:
    return on_device(
        lib, functools.partial(models.gpt2, lib), models.gpt2_weights(), gpt2_tokens(8, 1024), tolerance=1e-2
    )


def gpt2_grad(lib: Any) -> Case:
    def loss(weights: Any, tokens: Any, labels: Any) -> Any:
        # Scaled as in any float16 training, since the mean's gradients would underflow.
        return 1024 * models.cross_entropy(lib, models.gpt2(lib, weights, tokens), labels)

    tokens = gpt2_tokens(8, 1025)
    return on_device(
        lib, lib.grad(loss), models.gpt2_weights(), tokens[:, :-1], tokens[:, 1:], tolerance=3e-2
    )


def decoding(lib: Any, model: Any, weights: Any, host_cache: Any, tolerance: float) -> Case:
    """One step at the end of a full cache, which is donated. The host reads the token."""
    step, weights = lib.jit(functools.partial(model, lib), donate_argnums=1), lib.device_put(weights)
    cache, token, position = lib.device_put(host_cache), 17, np.int32(host_cache[0][0].shape[1] - 1)

    def call() -> Any:
        nonlocal cache, token
        chosen, logits, cache = step(weights, cache, np.int32(token), position)
        token = int(chosen)
        return logits

    return Case(step, (weights, lib.device_put(host_cache), np.int32(token), position), tolerance, call)


def key_value_cache(layers: int, *shape: int, dtype: Any) -> list[tuple[np.ndarray, ...]]:
    return [tuple(normal(2 * n + i, *shape, dtype=dtype) for i in (0, 1)) for n in range(layers)]


def gpt2_token(lib: Any) -> Case:
    cache = key_value_cache(models.LAYERS, models.HEADS, models.CONTEXT, 64, dtype=np.float16)
    return decoding(lib, models.gpt2_step, models.gpt2_weights(), cache, 1e-2)


def resnet50(lib: Any, batch: int) -> Case:
    images = normal(0, batch, 224, 224, 3, dtype=np.float16)
    return on_device(
        lib, functools.partial(models.resnet50, lib), models.resnet50_weights(), images, tolerance=1e-2
    )


def rnn_scan(lib: Any) -> Case:
    def run(w: Any, h: Any, xs: Any) -> Any:
        def step(h: Any, x: Any) -> Any:
            h = lib.numpy.tanh(h @ w + x)
            return h, h

        return lib.lax.scan(step, h, xs)

    return on_device(
        lib,
        run,
        normal(0, 256, 256, scale=1 / 32),
        normal(1, 32, 256),
        normal(2, 1000, 32, 256),
        tolerance=2e-3,
    )


def vit_train(lib: Any) -> Case:
    def step(weights: Any, velocity: Any, images: Any, labels: Any) -> Any:
        gradients = lib.grad(lambda w: models.cross_entropy(lib, more_models.vit(lib, w, images), labels))(
            weights
        )
        velocity = lib.tree.map(lambda old, gradient: 0.9 * old + gradient, velocity, gradients)
        return lib.tree.map(lambda weight, change: weight - 0.01 * change, weights, velocity), velocity

    weights, images = more_models.vit_weights(), normal(0, 64, 224, 224, 3, dtype=more_models.BFLOAT16)
    labels = np.random.default_rng(1).integers(0, more_models.CLASSES, len(images), dtype=np.int32)
    return on_device(lib, step, weights, lib.tree.map(np.zeros_like, weights), images, labels, tolerance=6e-2)


def llama_token(lib: Any) -> Case:
    shape = more_models.LLAMA_KEY_HEADS, more_models.LLAMA_CONTEXT, more_models.LLAMA_HEAD_SIZE
    cache = key_value_cache(more_models.LLAMA_LAYERS, *shape, dtype=more_models.BFLOAT16)
    return decoding(lib, more_models.llama_step, more_models.llama_weights(), cache, 6e-2)


def mobilenet_b32(lib: Any) -> Case:
    network, images = (
        functools.partial(more_models.mobilenet, lib),
        normal(0, 32, 3, 224, 224, dtype=np.float16),
    )
    return on_device(lib, network, more_models.mobilenet_weights(), images, tolerance=1e-2)


def stencil(lib: Any) -> Case:
    def relax(_: Any, u: Any) -> Any:
        return u.at[1:-1, 1:-1].set(0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]))

    return on_device(lib, lambda u: lib.lax.fori_loop(0, 200, relax, u), normal(0, 2048, 2048))


# Each with its target on an H100, in milliseconds. Those with none are left out of the geometric means.
WORKLOADS: dict[str, tuple[Callable[[Any], Case], float | None]] = {
    "mlp_b1": (mlp_b1, 0.050),
    "mlp_train_b128": (mlp_train_b128, 0.080),
    "gelu": (gelu, 0.200),
    "softmax": (softmax, 0.200),
    "layernorm": (layernorm, 0.205),
    "matmul_f32": (matmul_f32, 3.4),
    "matmul_f16": (matmul_f16, 0.42),
    "attention": (attention, 0.11),
    "gpt2_forward": (gpt2_forward, 11.0),
    "gpt2_grad": (gpt2_grad, 45.0),
    "gpt2_token": (gpt2_token, 0.60),
    "resnet50_b1": (functools.partial(resnet50, batch=1), 0.90),
    "resnet50_b64": (functools.partial(resnet50, batch=64), 4.5),
    "rnn_scan": (rnn_scan, 6.0),
    "vit_train": (vit_train, None),
    "llama_token": (llama_token, None),
    "mobilenet_b32": (mobilenet_b32, None),
    "stencil": (stencil, None),
}
