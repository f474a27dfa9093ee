"""Recover a plate's conductivity from its final temperature, through a checkpointed stencil."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.scipy.signal import convolve2d


def laplacian(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]


def evolve(u, conductivity):
    @partial(jax.checkpoint, policy=jax.checkpoint_policies.nothing_saveable, prevent_cse=False)
    def step(u, _):
        u = u.at[1:-1, 1:-1].add(conductivity * laplacian(u))
        u = u.at[0].set(u[1]).at[:, -1].multiply(0.5)
        return u + 0.01 * (jnp.roll(u, 1, axis=1) - u), u.max()

    return jax.lax.scan(step, u, None, length=20)


@jax.jit
def fit():
    x, y = jnp.meshgrid(jnp.linspace(-1, 1, 12), jnp.linspace(-1, 1, 10), indexing="ij")
    start = jnp.exp(-4 * ((x - 0.1) ** 2 + (y + 0.25) ** 2))
    target, peaks = evolve(start, 0.2)
    slope = jax.grad(lambda k: jnp.sum((evolve(start, k)[0] - target) ** 2))(0.1)
    sobel = jnp.outer(jnp.array([1, 2, 1]), jnp.array([1, 0, -1]))
    return peaks, slope, jnp.hypot(*jnp.gradient(target)), convolve2d(target, sobel, mode="same")


def main():
    return fit()
