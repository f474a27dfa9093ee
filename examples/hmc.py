"""Bayesian logistic regression by Hamiltonian Monte Carlo, with all the chains run at once by `vmap`."""

from functools import partial

import numpy as np

import vktrace as jax
import vktrace.numpy as jnp
from vktrace import lax, random

TRUE_WEIGHTS = np.array([1.5, -1.0, 0.5])


def log_posterior(weights, x, y):
    return jnp.sum(jax.nn.log_sigmoid(jnp.where(y, 1, -1) * (x @ weights))) - weights @ weights / 8


def transition(log_density, position, key, step_size=0.06, steps=5):
    def leapfrog(_, state):
        q, p = state
        q = q + step_size / 2 * p
        p = p + step_size * jax.grad(log_density)(q)
        return q + step_size / 2 * p, p

    def energy(q, p):
        return p @ p / 2 - log_density(q)

    momentum_key, accept_key = random.split(key)
    start = position, random.normal(momentum_key, position.shape)
    end = lax.fori_loop(0, steps, leapfrog, start)
    accept = jnp.log(random.uniform(accept_key)) < energy(*start) - energy(*end)
    position = jnp.where(accept, end[0], position)
    return position, (position, accept)


@jax.jit
@partial(jax.vmap, in_axes=(0, None, None))
def run_chain(key, x, y):
    step = partial(transition, partial(log_posterior, x=x, y=y))
    _, (samples, accepted) = lax.scan(step, jnp.zeros(x.shape[1]), random.split(key, 100))
    return samples[20:], accepted


def main():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(200, 3))
    y = generator.logistic(size=200) < x @ TRUE_WEIGHTS
    samples, accepted = run_chain(random.split(random.key(0), 4), x, y)
    print(f"accepted {accepted.sum()} of {accepted.size} proposals")
    for truth, mean, spread in zip(TRUE_WEIGHTS, samples.mean((0, 1)), samples.std((0, 1)), strict=True):
        print(f"weight {truth:+.2f}: estimated {mean:+.2f} +- {spread:.2f}")
    return samples, accepted


if __name__ == "__main__":
    main()
