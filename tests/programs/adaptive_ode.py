"""A pendulum by an adaptive Runge-Kutta solver, with forward sensitivities and dynamics from a Lagrangian."""

import jax
import jax.numpy as jnp
from jax import lax


def lagrangian(q, v, length):
    return 0.5 * (length * v) ** 2 + 9.81 * length * jnp.cos(q)


def field(y, length):
    q, v = y
    return jnp.array([v, jax.grad(lagrangian)(q, v, length) / jax.hessian(lagrangian, 1)(q, v, length)])


def solve(y, length, end=1.0):
    def attempt(state):
        t, y, dt, count = state
        dt = jnp.minimum(dt, end - t)
        k1 = field(y, length)
        k2 = field(y + dt * k1, length)
        good = lax.stop_gradient(jnp.abs(k2 - k1).max() * dt) < 0.05
        t, y = lax.cond(good, lambda: (t + dt, y + dt * (k1 + k2) / 2), lambda: (t, y))
        return t, y, jnp.clip(dt * jnp.where(good, 1.25, 0.5), min=1e-3, max=0.25), count + 1

    _, y, _, count = lax.while_loop(lambda state: state[0] < end, attempt, (0.0, y, 0.125, 0))
    return y, count


def main():
    starts = jnp.array([[0.3, 0.0], [1.0, 0.5], [jnp.pi / 2, -1]])
    sensitivities = jax.jacfwd(solve, argnums=(0, 1), has_aux=True)
    return jax.jit(jax.vmap(sensitivities, in_axes=(0, None)))(starts, 2.0)
