"""A particle filter for stochastic volatility, which resamples only when the weights degenerate."""

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax.scipy.special import logsumexp
from jax.scipy.stats import norm

COUNT = 48


def resample(key, particles, log_weights):
    points = (jr.uniform(key) + jnp.arange(COUNT)) / COUNT
    chosen = jnp.searchsorted(jnp.exp(log_weights).cumsum(), points)
    return particles[chosen], jnp.full_like(log_weights, -np.log(COUNT))


def step(carry, observation):
    key, particles, log_weights = carry
    key, move_key, resample_key = jr.split(key, 3)
    particles = 0.9 * particles + 0.5 * jr.normal(move_key, particles.shape)
    log_weights += norm.logpdf(observation, loc=0, scale=jnp.exp(particles / 2))
    evidence = logsumexp(log_weights)
    log_weights -= evidence
    effective = jnp.exp(-logsumexp(2 * log_weights))
    estimate = jnp.average(particles, weights=jnp.exp(log_weights))
    state = jax.lax.cond(
        effective < 0.7 * COUNT, resample, lambda _, *s: s, resample_key, particles, log_weights
    )
    return (key, *state), {"evidence": evidence, "effective": effective, "estimate": estimate}


def main():
    observations = np.random.RandomState(0).standard_t(3, 15)
    start = jr.key(7), jnp.zeros(COUNT), jnp.full((COUNT,), -jnp.log(COUNT))
    (key, particles, _), history = jax.lax.scan(step, start, observations)
    return jr.key_data(key), particles, history
