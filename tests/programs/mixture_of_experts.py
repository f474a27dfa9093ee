"""A stack of mixture-of-experts layers with rotary attention, and weights stored as int8."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def rotate(x):
    angles = jnp.arange(x.shape[1])[:, None, None] / 100 ** (jnp.arange(0, x.shape[-1], 2) / x.shape[-1])
    even, odd = x[..., ::2], x[..., 1::2]
    pairs = [even * jnp.cos(angles) - odd * jnp.sin(angles), even * jnp.sin(angles) + odd * jnp.cos(angles)]
    return jnp.stack(pairs, axis=-1).reshape(x.shape)


def layer(x, weights):
    heads = rotate(x.reshape(1, -1, 2, 4))
    x = x + jax.nn.dot_product_attention(heads, heads, heads, is_causal=True).reshape(x.shape)
    x = x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)
    gates, chosen = lax.top_k(jnp.matmul(x, weights["router"], precision=lax.Precision.HIGHEST), k=2)
    experts = weights["experts"].astype(x.dtype) / 256
    mixed = jnp.einsum("...k,...kio,...i->...o", jax.nn.softmax(gates), experts[chosen], x)
    return x + mixed, jnp.zeros(3, jnp.int32).at[chosen.flatten()].add(1)


@jax.jit
def run(x, layers):
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
    block = jax.remat(layer, policy=jax.checkpoint_policies.dots_with_no_batch_dims_saveable)
    y, pull, load = jax.vjp(lambda x: lax.scan(block, x, stacked), x, has_aux=True)
    return y, pull(jnp.ones_like(y)), load


def main():
    rng = np.random.default_rng(0)
    layers = [
        {"router": rng.normal(size=(8, 3)), "experts": rng.integers(-127, 128, (3, 8, 8), dtype=np.int8)}
        for _ in range(2)
    ]
    x = rng.normal(size=(5, 8))
    print(jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype.name), jax.eval_shape(run, x, layers)))
    return run(x, layers)
