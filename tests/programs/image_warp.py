"""Warp an image by bilinear sampling, then cut patches and paste them back with gather and scatter."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def warp(image, angle):
    grid = jnp.mgrid[: image.shape[0], : image.shape[1]] - 3.5
    rotation = jnp.array([[jnp.cos(angle), -jnp.sin(angle)], [jnp.sin(angle), jnp.cos(angle)]])
    points = jnp.tensordot(rotation, grid, axes=1) + 3.5
    fraction, (y, x) = points % 1, jnp.floor(points).astype(int)

    def corner(dy, dx):
        pixel = image.at[y + dy, x + dx].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return pixel * abs(1 - dy - fraction[0]) * abs(1 - dx - fraction[1])

    return sum(corner(dy, dx) for dy in (0, 1) for dx in (0, 1))


@jax.jit
def run(image, corners):
    warped, slope = jax.jvp(lambda angle: warp(image, angle), (0.3,), (1.0,))
    cut = lax.GatherDimensionNumbers(offset_dims=(1, 2), collapsed_slice_dims=(), start_index_map=(0, 1))
    patches = lax.gather(warped, corners, cut, slice_sizes=(3, 3), mode="clip")
    paste = lax.ScatterDimensionNumbers((1, 2), (), (0, 1))
    return slope, patches, lax.scatter_add(jnp.zeros_like(image), corners, patches, paste)


def main():
    return run(np.random.default_rng(0).random((8, 8)), np.array([[0, 0], [2, 1], [7, 4]]))
