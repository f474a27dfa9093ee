"""The functions of `jax.numpy`, as ordinary traced code."""

from vktrace.numpy import _methods  # noqa: F401
from vktrace.numpy._operators import matmul, maximum, where

__all__ = ["matmul", "maximum", "where"]
