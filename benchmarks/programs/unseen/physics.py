"""Magnets, waves, plasmas and X-rays."""

import math

import numpy as np
from cases import Case, Tolerance

from programs.kit import Array, Kit, Tree


def _neighbours(kit: Kit, grid: Array) -> Array:
    return sum(kit.jnp.roll(grid, shift, axis) for shift in (1, -1) for axis in (0, 1))


def ising(kit: Kit) -> Case:
    """20 Metropolis sweeps over 2048 x 2048 spins, by the colours of a chessboard."""
    jnp, random = kit.jnp, kit.random
    side, sweeps = kit.size((2048, 20), (8, 2))

    def simulate(spins: Array, coldness: Array, key: Array) -> Array:
        colours = (jnp.arange(side)[:, None] + jnp.arange(side)) % 2

        def flip(step: Array, spins: Array) -> Array:
            chances = jnp.exp(-2 * coldness * spins * _neighbours(kit, spins))
            accepted = random.uniform(random.fold_in(key, step), spins.shape) < chances
            return jnp.where(accepted & (colours == step % 2), -spins, spins)

        return kit.lax.fori_loop(0, 2 * sweeps, flip, spins)

    spins = 2 * kit.integers(side, side, below=2) - 1
    return kit.case(
        simulate, spins, np.float32(0.42), random.PRNGKey(0), tolerance=Tolerance(0, outliers=1e-3)
    )


def seismic_grad(kit: Kit) -> Case:
    """How a survey's misfit depends on the speed of sound in 512 x 512 cells, over 400 steps."""
    jnp = kit.jnp
    side, steps = kit.size((512, 400), (12, 8))
    phase = np.square(np.linspace(-3, 17, steps, dtype=np.float32))
    wavelet = (1 - 2 * phase) * np.exp(-phase)

    def misfit(speeds: Array, observed: Array) -> Array:
        def advance(fields: Tree, pulse: Array) -> Tree:
            before, now = fields
            after = 2 * now - before + speeds**2 * (_neighbours(kit, now) - 4 * now)
            after = after.at[4, side // 2].add(pulse)
            return (now, after), after[2, ::2]

        _, traces = kit.lax.scan(advance, (jnp.zeros_like(speeds),) * 2, wavelet)
        return jnp.sum((traces - observed) ** 2)

    data = kit.uniform(side, side, low=0.45, high=0.55), kit.normal(steps, side // 2, scale=0.01)
    return kit.case(kit.jax.value_and_grad(misfit), *data, tolerance=Tolerance(1e-3))


def particle_in_cell(kit: Kit) -> Case:
    """20 steps of two streams of electrons: four million particles on 4,096 cells."""
    jnp = kit.jnp
    particles, cells, steps = kit.size((4_000_000, 4096, 20), (200, 16, 3))
    length, dt = 50.0, 0.1
    waves = 2 * np.pi * np.fft.rfftfreq(cells, length / cells)
    integral = np.concatenate([[0], 1 / (1j * waves[1:])]).astype(np.complex64)

    def simulate(places: Array, speeds: Array) -> Array:
        def push(_: Array, state: Tree) -> Tree:
            places, speeds = state
            position = places * (cells / length)
            below = jnp.floor(position).astype(jnp.int32)
            share, left, right = position - below, below % cells, (below + 1) % cells
            density = jnp.zeros(cells).at[left].add(1 - share).at[right].add(share) * (cells / particles)
            field = jnp.fft.irfft(jnp.fft.rfft(1 - density) * integral, cells)
            speeds = speeds - dt * ((1 - share) * field[left] + share * field[right])
            return (places + dt * speeds) % length, speeds

        return kit.lax.fori_loop(0, steps, push, (places, speeds))[1]

    places = kit.uniform(particles, high=length)
    streams = np.where(np.arange(particles) % 2, 3, -3) * (1 + 0.1 * np.sin(2 * np.pi * places / length))
    return kit.case(simulate, places, streams.astype("f4") + kit.normal(particles), tolerance=Tolerance(1e-5))


def tomography(kit: Kit) -> Case:
    """Filtered back-projection of a slice of 1024 x 1024 pixels, from 720 angles."""
    jnp = kit.jnp
    side, views = kit.size((1024, 720), (16, 6))

    def reconstruct(sinogram: Array, angles: Array) -> Array:
        spectrum = jnp.fft.rfft(sinogram, 2 * side) * jnp.fft.rfftfreq(2 * side)
        filtered, axis = jnp.fft.irfft(spectrum)[:, :side], jnp.arange(side) - (side - 1) / 2

        def smear(view: Array, angle: Array) -> Array:
            position = axis * jnp.cos(angle) + axis[:, None] * jnp.sin(angle) + (side - 1) / 2
            position = jnp.clip(position, 0, side - 1)
            left = jnp.minimum(position.astype(jnp.int32), side - 2)
            return view[left] + (position - left) * (view[left + 1] - view[left])

        return kit.jax.vmap(smear)(filtered, angles).sum(axis=0) * (math.pi / views)

    angles = np.linspace(0, np.pi, views, endpoint=False, dtype=np.float32)
    return kit.case(reconstruct, kit.uniform(views, side), angles, tolerance=Tolerance(5e-4))
