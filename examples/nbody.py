"""Three bodies under gravity: forces are the gradient of the energy, and the whole orbit is one call."""

from functools import partial
from typing import NamedTuple

import vktrace as jax
import vktrace.numpy as jnp


class Bodies(NamedTuple):
    position: jax.Array
    velocity: jax.Array
    mass: jax.Array


def potential(position, mass):
    i, j = jnp.triu_indices(len(mass), k=1)
    return -jnp.sum(mass[i] * mass[j] / jnp.linalg.norm(position[i] - position[j], axis=-1))


@jax.jit
def energy(bodies):
    kinetic = 0.5 * jnp.einsum("n,nd,nd->", bodies.mass, bodies.velocity, bodies.velocity)
    return kinetic + potential(bodies.position, bodies.mass)


def leapfrog(bodies, dt):
    position = bodies.position + dt / 2 * bodies.velocity
    velocity = bodies.velocity - dt * jax.grad(potential)(position, bodies.mass) / bodies.mass[:, None]
    return bodies._replace(position=position + dt / 2 * velocity, velocity=velocity)


@partial(jax.jit, static_argnames="steps")
def simulate(bodies, dt, steps):
    return jax.lax.fori_loop(0, steps, lambda _, bodies: leapfrog(bodies, dt), bodies)


def main():
    start = Bodies(
        position=jnp.array([[0.0, 0.0], [1.0, 0.0], [0.0, -2.0]]),
        velocity=jnp.array([[0.0, 0.0], [0.0, 1.0], [0.7, 0.0]]),
        mass=jnp.array([1.0, 0.01, 0.02]),
    )
    end = simulate(start, 0.03, steps=100)
    print(f"energy {energy(start):.5f} at the start, {energy(end):.5f} at the end")
    print("the inner planet ends at x = {:.2f}, y = {:.2f}".format(*end.position[1]))

    def final_x(mass):
        return simulate(start._replace(mass=mass), 0.03, steps=100).position[1, 0]

    sensitivity = jax.jit(jax.grad(final_x))(start.mass)
    print("its final x changes with each mass by", *(f"{slope:.2f}" for slope in sensitivity.tolist()))
    return end, sensitivity


if __name__ == "__main__":
    main()
