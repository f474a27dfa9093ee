"""Probability distributions, as in `jax.scipy.stats`."""

from vktrace.scipy.stats import norm

__all__ = ["norm"]
