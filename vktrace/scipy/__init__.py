"""The common part of `jax.scipy`: special functions, the normal distribution and convolution."""

from vktrace.scipy import signal, special, stats

__all__ = ["signal", "special", "stats"]
