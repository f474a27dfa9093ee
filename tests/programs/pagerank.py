"""PageRank, shortest paths, connected components and edge attention on an edge list."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ops import segment_max, segment_min, segment_sum

NODES = 14


@jax.jit
def analyse(source, target, weight):
    degree = jnp.bincount(source, length=NODES)

    def spread(state):
        rank, _ = state
        flow = jnp.zeros(NODES).at[target].add((rank / jnp.maximum(degree, 1))[source])
        return 0.15 / NODES + 0.85 * (flow + jnp.sum(rank, where=degree == 0) / NODES), rank

    start = jnp.ones(NODES) / NODES, jnp.zeros(NODES)
    rank, _ = lax.while_loop(lambda s: jnp.linalg.norm(s[0] - s[1], ord=1) > 1e-4, spread, start)
    distance = jnp.full(NODES, jnp.inf).at[0].set(0)
    distance = lax.fori_loop(0, NODES, lambda _, d: d.at[target].min(d[source] + weight), distance)

    def merge(_, label):
        return jnp.minimum(label, segment_min(label[source], target, NODES))

    label = lax.fori_loop(0, NODES, merge, jnp.arange(NODES))
    attention = jnp.exp(weight - segment_max(weight, target, NODES)[target])
    attention /= segment_sum(attention, target, NODES)[target]
    return rank, distance, jnp.unique(label, size=6, fill_value=-1, return_counts=True), attention


def main():
    rng = np.random.default_rng(2)
    return analyse(*rng.integers(0, NODES, (2, 25)), rng.random(25))
