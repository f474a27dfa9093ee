"""Hidden states, mixtures and random walks."""

import numpy as np
from cases import Case, Tolerance

from programs.kit import Array, Kit, Tree


def hmm_posteriors(kit: Kit) -> Case:
    """The forward-backward algorithm with 32 states, on 512 sequences of 500 symbols."""
    jnp, nn, scan = kit.jnp, kit.nn, kit.lax.scan
    sequences, length, states, symbols = kit.size((512, 500, 32, 64), (3, 6, 4, 5))

    def posteriors(moves: Array, emissions: Array, seen: Array) -> Array:
        moves, evidence = nn.log_softmax(moves), nn.log_softmax(emissions).T[seen]

        def forward(prior: Array, clue: Array) -> Tree:
            belief = nn.log_softmax(prior + clue)
            return nn.logsumexp(belief[:, None] + moves, axis=0), belief

        def backward(future: Array, clue: Array) -> Tree:
            return nn.log_softmax(nn.logsumexp(moves + future + clue, axis=1)), future

        _, pasts = scan(forward, jnp.zeros(states), evidence)
        _, futures = scan(backward, jnp.zeros(states), evidence, reverse=True)
        return nn.softmax(pasts + futures)

    model = kit.normal(states, states, scale=2), kit.normal(states, symbols, scale=2)
    seen = kit.integers(sequences, length, below=symbols)
    return kit.case(kit.jax.vmap(posteriors, (None, None, 0)), *model, seen, tolerance=Tolerance(2e-5))


def mixture_em(kit: Kit) -> Case:
    """Ten rounds of expectation and maximisation, with 32 Gaussians among 200,000 points."""
    jnp = kit.jnp
    count, features, components, rounds = kit.size((200_000, 16, 32, 10), (60, 3, 2, 2))

    def fit(points: Array, means: Array) -> Tree:
        def improve(_: Array, mixture: Tree) -> Tree:
            weights, means, variances = mixture
            surprise = ((points[:, None] - means) ** 2 / variances + jnp.log(variances)).sum(axis=-1) / 2
            shares = kit.nn.softmax(jnp.log(weights) - surprise)
            sizes = shares.sum(axis=0)
            means = shares.T @ points / sizes[:, None]
            return sizes / count, means, shares.T @ points**2 / sizes[:, None] - means**2 + 1e-3

        start = jnp.full(components, 1 / components), means, jnp.ones_like(means)
        return kit.lax.fori_loop(0, rounds, improve, start)

    centres = kit.normal(components, features)
    points = centres[kit.integers(count, below=components)] + kit.normal(count, features)
    guesses = centres + kit.normal(components, features, scale=0.5)
    return kit.case(fit, points, guesses, tolerance=Tolerance(1e-4, 5e-3))


def pagerank(kit: Kit) -> Case:
    """20 steps of PageRank, on a million pages with eight million links, most of them to a few."""
    jnp, segment_sum = kit.jnp, kit.jax.ops.segment_sum
    pages, links, steps = kit.size((1_000_000, 8_000_000, 20), (30, 100, 3))

    def rank(sources: Array, targets: Array) -> Array:
        degrees = segment_sum(jnp.ones(links), sources, pages)

        def walk(_: Array, ranks: Array) -> Array:
            arriving = 0.85 * segment_sum((ranks / jnp.maximum(degrees, 1))[sources], targets, pages)
            return arriving + (1 - arriving.sum()) / pages

        return kit.lax.fori_loop(0, steps, walk, jnp.full(pages, 1 / pages))

    targets = kit.rng.permutation(pages)[(pages * kit.rng.random(links) ** 3).astype(np.int32)]
    return kit.case(
        rank, kit.integers(links, below=pages), targets.astype(np.int32), tolerance=Tolerance(2e-4)
    )
