"""Beam search and nucleus sampling from a bigram model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

END, WORDS, BEAMS, LONGEST = 0, 9, 3, 6


class Search(NamedTuple):
    position: int
    tokens: jnp.ndarray
    scores: jnp.ndarray
    finished: jnp.ndarray


def beam_search(table, first):
    def extend(state):
        following = table[state.tokens[:, state.position - 1]]
        padding = jnp.full(WORDS, -jnp.inf).at[END].set(0)
        following = jnp.where(state.finished[:, jnp.newaxis], padding, following)
        scores, best = lax.top_k((state.scores[:, None] + following).ravel(), BEAMS)
        beam, word = jnp.divmod(best, WORDS)
        tokens = state.tokens[beam].at[:, state.position].set(word)
        return Search(state.position + 1, tokens, scores, state.finished[beam] | (word == END))

    tokens = jnp.zeros((BEAMS, LONGEST), jnp.int32).at[:, 0].set(first)
    start = Search(1, tokens, jnp.array([0.0] + [-1e9] * (BEAMS - 1)), jnp.zeros(BEAMS, bool))
    end = lax.while_loop(lambda s: (s.position < LONGEST) & ~s.finished.all(), extend, start)
    penalty = ((5 + jnp.count_nonzero(end.tokens, axis=1)) / 6) ** 0.6
    return end, jnp.argsort(end.scores / penalty, descending=True)


def nucleus(key, logits, mass=0.8):
    ordered = jnp.sort(logits)[::-1]
    kept = jnp.sum(jnp.cumsum(jax.nn.softmax(ordered)) < mass)
    return jax.random.categorical(
        key, jnp.where(logits >= ordered[kept], logits, jnp.finfo(logits.dtype).min)
    )


def main():
    table = jax.nn.log_softmax(2 * np.random.default_rng(1).normal(size=(WORDS, WORDS)))
    found, order = jax.jit(jax.vmap(beam_search, (None, 0)))(table, jnp.arange(1, 5))
    print(found.tokens[0], found.finished.tolist())
    return found, order, jax.jit(jax.vmap(nucleus))(jax.random.split(jax.random.PRNGKey(3), WORDS), table)
