"""The game of life, an Ising sweep and a hash, in booleans and small integers."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np


def life(board, _):
    shifts = [shift for shift in itertools.product((-1, 0, 1), repeat=2) if any(shift)]
    neighbours = sum(jnp.roll(board, shift, (0, 1)).astype(jnp.uint8) for shift in shifts)
    return (neighbours == 3) | board & (neighbours == 2), board.sum()


def sweep(spins, key):
    black = jnp.indices(spins.shape).sum(0) % 2 == 0
    for colour, draws in zip((black, ~black), jax.random.uniform(key, (2, *spins.shape)), strict=True):
        padded = jnp.pad(spins, 1, mode="wrap")
        field = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
        spins = jnp.where(colour & (draws < jnp.exp(-0.8 * spins * field)), -spins, spins)
    return spins, spins.mean()


@jax.jit
def run(board, key):
    board, population = jax.lax.scan(life, board, length=8)
    spins, magnetism = jax.lax.scan(sweep, (2 * board - 1).astype("int8"), jax.random.split(key, 5))
    words = jnp.packbits(board).view(jnp.uint32)
    return population, spins, magnetism, (words ^ words >> 15) * jnp.uint32(0x85EBCA6B)


def main():
    return run(np.random.default_rng(0).random((8, 8)) < 0.4, jax.random.key(0))
