"""k-means with k-means++ seeding, then one EM step of a Gaussian mixture."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special, stats


@functools.partial(jnp.vectorize, signature="(d),(k,d)->(k)")
def distances(point, centres):
    return jnp.sum(jnp.square(point - centres), axis=-1)


@functools.partial(jax.jit, static_argnums=(2,))
def cluster(key, points, k):
    def seed(i, centres):
        nearest = jnp.min(distances(points, centres), axis=1, where=jnp.arange(k) < i, initial=1e3)
        return centres.at[i].set(
            jax.random.choice(jax.random.fold_in(key, i), points, p=nearest / nearest.sum())
        )

    def improve(_, centres):
        members = jax.nn.one_hot(distances(points, centres).argmin(1), k, dtype=points.dtype)
        return members.T @ points / members.sum(0)[:, None]

    centres = jax.lax.fori_loop(0, k, seed, jnp.empty((k, points.shape[-1])))
    centres = jax.lax.fori_loop(0, 5, improve, centres)
    joint = stats.norm.logpdf(points[:, None], centres, 1.5).sum(-1) - jnp.log(k)
    responsibility = special.softmax(joint, axis=1)
    information = -special.xlogy(responsibility, responsibility).sum()
    return centres, responsibility.mean(axis=0), special.logsumexp(joint, axis=1).mean(), information


def main():
    rng = np.random.default_rng(0)
    points = np.concatenate([rng.normal(centre, 0.5, (15, 2)) for centre in ([0, 0], [4, 1], [-2, 3])])
    return cluster(jax.random.PRNGKey(0), points, 3)
