"""Meta-learning (MAML): differentiate through gradient descent, so that a few steps fit a new sine wave."""

from itertools import pairwise

import vktrace as jax
import vktrace.numpy as jnp
from vktrace import lax, random


def initialise(key, sizes=(1, 16, 1)):
    keys = random.split(key, len(sizes) - 1)
    glorot = jax.nn.initializers.glorot_normal()
    return [(glorot(k, shape), jnp.zeros(shape[1])) for k, shape in zip(keys, pairwise(sizes), strict=True)]


def error(params, x, y):
    for weight, bias in params[:-1]:
        x = jnp.tanh(x @ weight + bias)
    weight, bias = params[-1]
    return jnp.mean((x @ weight + bias - y) ** 2)


def descend(params, grads, rate):
    return jax.tree.map(lambda p, g: p - rate * g, params, grads)


def error_after_adapting(params, key):
    """Draw a wave, take two steps on ten of its points, and score ten others."""
    wave_key, points_key = random.split(key)
    amplitude, phase = random.uniform(wave_key, (2,), minval=0.5, maxval=2.0)
    x = random.uniform(points_key, (2, 10, 1), minval=-2, maxval=2)
    y = amplitude * jnp.sin(x + phase)
    params = lax.fori_loop(0, 2, lambda _, p: descend(p, jax.grad(error)(p, x[0], y[0]), 0.05), params)
    return error(params, x[1], y[1])


@jax.jit
def meta_step(params, key):
    def mean_error(params):
        return jax.vmap(error_after_adapting, in_axes=(None, 0))(params, random.split(key, 16)).mean()

    value, grads = jax.value_and_grad(mean_error)(params)
    return descend(params, grads, 0.05), value


def main():
    key = random.key(0)
    params = jax.jit(initialise)(key)
    errors = []
    for step in range(61):
        params, value = meta_step(params, random.fold_in(key, step))
        if step % 20 == 0:
            print(f"step {step:2d}: error after adapting {value:.2f}")
            errors.append(value)
    return params, errors


if __name__ == "__main__":
    main()
