"""The common part of `jax.scipy`: solvers, special functions, the normal distribution and convolution."""

from vktrace.scipy import linalg, signal, special, stats

__all__ = ["linalg", "signal", "special", "stats"]
