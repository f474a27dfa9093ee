"""A notebook's look at a table of measurements, with no jit anywhere."""

import jax
import jax.numpy as jnp
import numpy as np


def main():
    raw = np.random.default_rng(0).normal([20, 50, 5], [3, 10, 1], (24, 3)).round(1)
    raw[[3, 11], [0, 2]] = np.nan
    table = jnp.array(raw)
    print(table.shape, table.dtype, table.ndim, len(table), table.nbytes, isinstance(table, jax.Array))
    print("missing:", jnp.isnan(table).sum(axis=0), "in rows", jnp.where(jnp.isnan(table).any(1))[0])
    table = jnp.where(jnp.isnan(table), jnp.nanmean(table, axis=0, keepdims=True), table)
    heat, damp, _ = table.T
    warm = heat[heat > 20]
    print(f"{warm.size} warm days, at most {float(warm.max()):.1f}, on day {int(heat.argmax())}")
    if (damp > 0).all():
        print(repr(jnp.arange(3)), repr(jnp.float32(2.5)), repr(jnp.asarray(1.0)), round(heat[0]))
    counts, edges = jnp.histogram(heat, bins=4)
    bands = jnp.digitize(damp, jnp.array([40, 50, 60]))
    names = ["dry", "fair", "damp", "wet"]
    print([names[band] for band in bands[:4]], dict(zip(names, np.bincount(bands).tolist(), strict=False)))
    return {
        "quartiles": jnp.percentile(heat, jnp.array([25, 50, 75])),
        "correlation": jnp.corrcoef(table, rowvar=False),
        "smooth": jnp.convolve(heat, jnp.ones(5) / 5, mode="valid"),
        "histogram": (counts, edges),
        "change": jnp.diff(heat, prepend=heat[0]),
        "columns": jnp.c_[heat[:3], damp[:3]],
        "host": np.mean(np.asarray(heat) * 2),
        "mixed": np.ones(24) + heat,
        "area": jnp.trapezoid(damp, dx=0.5),
    }
