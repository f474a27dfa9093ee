"""A Poisson hidden Markov model: the likelihood by a parallel scan, and the Viterbi path."""

import jax
import jax.numpy as jnp
import jax.scipy as jsp
from jax import lax


def emissions(rates, counts):
    return jsp.special.xlogy(counts[:, None], rates) - rates - jsp.special.gammaln(counts + 1)[:, None]


def log_likelihood(rates, moves, counts):
    def compose(a, b):
        return jsp.special.logsumexp(a[..., :, :, None] + b[..., None, :, :], axis=-2)

    products = lax.associative_scan(compose, moves + emissions(rates, counts)[:, None, :])
    return jsp.special.logsumexp(products[-1, 0])


def viterbi(rates, moves, counts):
    def forward(best, emission):
        options = best[:, None] + moves
        return options.max(0) + emission, options.argmax(0)

    best, pointers = lax.scan(forward, jnp.log(jnp.eye(2)[0]), emissions(rates, counts))
    return lax.scan(lambda state, row: (row[state], state), jnp.argmax(best), pointers, reverse=True)[1]


def main():
    arguments = (
        jnp.array([1.0, 6.0]),
        jnp.log(jnp.array([[0.9, 0.1], [0.2, 0.8]])),
        jnp.array([0.0, 1, 7, 5, 9, 0]),
    )
    path = jax.jit(viterbi)(*arguments)
    print("states:", path)
    return jax.jit(jax.value_and_grad(log_likelihood))(*arguments), path
