"""Curve fitting by matrix-free Gauss-Newton steps on a flattened tree of parameters."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

TIMES = np.linspace(0, 3, 20)


def model(params):
    return params["scale"] * jnp.exp(-params["decay"] * TIMES) + jnp.polyval(params["trend"], TIMES)


def conjugate_gradients(multiply, b):
    def step(_, state):
        x, r, p = state
        product = multiply(p)
        alpha = jnp.dot(r, r) / jnp.dot(p, product)
        following = r - alpha * product
        return x + alpha * p, following, following + following.dot(following) / r.dot(r) * p

    return jax.lax.fori_loop(0, 2, step, (jnp.zeros_like(b), b, b))[0]


def main():
    observed = 2 * np.exp(-1.3 * TIMES) + 0.1 * TIMES
    flat, unravel = ravel_pytree({"scale": 1.0, "decay": 1.0, "trend": jnp.zeros(2)})

    @jax.jit
    def improve(flat):
        residual, push = jax.linearize(lambda v: model(unravel(v)) - observed, flat)
        pull = jax.linear_transpose(push, flat)
        step = conjugate_gradients(lambda v: pull(push(v))[0] + v, pull(residual)[0])
        return flat - step, residual @ residual

    for _ in range(3):
        flat, error = improve(flat)
    curvature = jax.jit(jax.hessian(lambda p: jnp.sum(model(p) ** 2)))(unravel(flat))
    return unravel(flat), error, curvature
