"""A residual convnet with batch normalisation, pooling, dropout and random crops."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random

conv = partial(lax.conv_general_dilated, padding="SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def augment(key, image):
    flip_key, crop_key = random.split(key)
    image = lax.cond(random.bernoulli(flip_key), jnp.fliplr, lambda x: x, image)
    top, left = random.randint(crop_key, (2,), 0, 3)
    return lax.dynamic_slice(
        jnp.pad(image, ((1, 1), (1, 1), (0, 0)), mode="reflect"), (top, left, 0), image.shape
    )


def network(params, running, images, key):
    x = conv(images.astype(jnp.float32) / 255, params["stem"], (1, 1))
    mean, variance = x.mean(axis=(0, 1, 2)), x.var(axis=(0, 1, 2))
    x = jax.nn.relu((x - mean) * lax.rsqrt(variance + 1e-5))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    x = x + jax.nn.silu(conv(x, params["depthwise"], (1, 1), feature_group_count=4))
    x = lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "SAME") / 4
    x = x.reshape(x.shape[0], -1)
    x = lax.select(random.bernoulli(key, 0.8, x.shape), x / 0.8, jnp.zeros_like(x))
    return jnp.dot(x, params["head"]), 0.9 * running + 0.1 * lax.stop_gradient(mean)


@jax.jit
def step(params, running, images, labels, key):
    key, *keys = random.split(key, len(images) + 1)
    images = jax.vmap(augment)(jnp.stack(keys), images)

    def loss(params):
        logits, updated = network(params, running, images, key)
        return jnp.mean(jax.nn.logsumexp(logits, axis=1) - logits[jnp.arange(len(labels)), labels]), updated

    return jax.value_and_grad(loss, has_aux=True)(params)


def main():
    rng = np.random.default_rng(0)
    shapes = {"stem": (3, 3, 2, 4), "depthwise": (3, 3, 1, 4), "head": (16, 3)}
    params = {name: rng.normal(0, 0.3, shape) for name, shape in shapes.items()}
    images = rng.integers(0, 256, (3, 8, 8, 2), dtype=np.uint8)
    return step(params, jnp.zeros(4), images, np.array([0, 2, 1]), random.key(0))
