"""A fixed-point layer differentiated implicitly, with other hand-written derivative rules."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np


def iterate(f, z):
    return jax.lax.while_loop(
        lambda s: jnp.abs(s[0] - s[1]).max() > 1e-6, lambda s: (f(s[0]), s[0]), (f(z), z)
    )[0]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def fixed_point(f, params, guess):
    return iterate(partial(f, params), guess)


def fixed_point_forward(f, params, guess):
    z = fixed_point(f, params, guess)
    return z, (params, z)


def fixed_point_backward(f, saved, cotangent):
    _, pull = jax.vjp(f, *saved)
    return pull(iterate(lambda u: cotangent + pull(u)[1], cotangent))[0], None


fixed_point.defvjp(fixed_point_forward, fixed_point_backward)


@jax.custom_jvp
def quantise(x):
    return jnp.round(x * 16) / 16


quantise.defjvps(lambda tangent, out, x: tangent * (jnp.abs(x) < 1))


def loss(weight, x):
    z = fixed_point(lambda p, z: jnp.tanh(p[0] @ z + p[1]), (quantise(weight), x), jnp.zeros_like(x))
    return jnp.sum(z**3)


def main():
    rng = np.random.default_rng(0)
    per_example = jax.vmap(jax.value_and_grad(loss, argnums=(0, 1)), in_axes=(None, 0))
    return jax.jit(per_example)(rng.normal(0, 0.15, (5, 5)), rng.normal(size=(3, 5)))
