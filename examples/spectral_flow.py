"""Two shear layers roll up into vortices: the Navier-Stokes equations on a periodic square, solved by FFT.

It saves the vorticity as out/spectral_flow.png.
"""

import struct
import zlib
from functools import partial
from pathlib import Path

import numpy as np

import vktrace as jax
import vktrace.numpy as jnp


@partial(jax.jit, static_argnames="steps")
def simulate(vorticity, viscosity, dt, steps):
    n = len(vorticity)
    ky, kx = jnp.fft.fftfreq(n, 1 / n)[:, None], jnp.fft.rfftfreq(n, 1 / n)
    k2 = kx**2 + ky**2
    # Products of waves make shorter ones. Dropping the top third keeps those from posing as long ones.
    resolved = (abs(kx) < n / 3) & (abs(ky) < n / 3)
    # Viscosity is applied exactly, for half a step at a time.
    decay = jnp.exp(-viscosity * k2 * dt / 2)

    def advection(w):
        stream = w / jnp.maximum(k2, 1)
        u, v, wx, wy = jnp.fft.irfft2(1j * jnp.stack([ky * stream, -kx * stream, kx * w, ky * w]), (n, n))
        return -jnp.fft.rfft2(u * wx + v * wy) * resolved

    def step(_, w):
        middle = decay * (w + dt / 2 * advection(w))
        return decay * (decay * w + dt * advection(middle))

    return jnp.fft.irfft2(jax.lax.fori_loop(0, steps, step, jnp.fft.rfft2(vorticity)), (n, n))


def shear_layers(n, width=0.15):
    x = jnp.arange(n) * (2 * jnp.pi / n)
    y = x[:, None] + 0.05 * jnp.sin(2 * x) + 0.02 * jnp.cos(x)
    return (jnp.cosh((y - 1.5 * jnp.pi) / width) ** -2 - jnp.cosh((y - 0.5 * jnp.pi) / width) ** -2) / width


def save_picture(field, path):
    """A PNG file that is red where the field is positive, and blue where it is negative."""
    level = np.asarray(field / abs(field).max())[::-1, :, None]
    pixels = 255 - abs(level) * np.where(level > 0, [75, 235, 215], [225, 155, 80])
    rows = b"".join(b"\0" + row.tobytes() for row in pixels.astype(np.uint8))
    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 8, 2, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in chunks)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def main(n=128, steps=600, path=Path("out/spectral_flow.png")):
    start = shear_layers(n)
    end = simulate(start, viscosity=1e-3, dt=0.01, steps=steps)
    print(f"enstrophy {jnp.mean(start**2) / 2:.4f} at the start, {jnp.mean(end**2) / 2:.4f} at the end")
    save_picture(jax.image.resize(end, (4 * n, 4 * n), "cubic"), path)
    print(f"Saved {path}")
    return end


if __name__ == "__main__":
    main()
