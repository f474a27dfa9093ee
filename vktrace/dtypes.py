"""Telling typed random keys from other arrays, as in `jax.dtypes`."""

from vktrace.core.key_dtype import extended, prng_key
from vktrace.numpy import issubdtype

__all__ = ["extended", "issubdtype", "prng_key"]
