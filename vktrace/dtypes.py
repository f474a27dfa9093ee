"""Questions about dtypes, as in `jax.dtypes`."""

from typing import Any

import numpy as np

from vktrace.core import dtypes as _dtypes
from vktrace.core.errors import ArgumentError, DTypeError
from vktrace.core.key_dtype import KEY, extended, prng_key
from vktrace.core.tensor import Tensor, type_of
from vktrace.core.types import ArrayType
from vktrace.numpy import bfloat16, finfo, iinfo, issubdtype

__all__ = [
    "bfloat16", "canonicalize_dtype", "extended", "finfo", "iinfo", "issubdtype", "itemsize_bits", "prng_key",
    "result_type", "scalar_type_of",
]  # fmt: skip


def canonicalize_dtype(dtype: Any, allow_extended_dtype: bool = False) -> np.dtype:
    """The dtype that host data of this one takes: 32 bits for 64, unless `jax_enable_x64` is on."""
    found = _dtypes.exact(dtype)
    if found is KEY and not allow_extended_dtype:
        raise DTypeError(f"{found} is the dtype of keys.", "pass `allow_extended_dtype=True`.")
    return found if found is KEY else _dtypes.of_host(found)


def _dtype_and_weakness(x: Any) -> tuple[np.dtype, bool]:
    if x is None or (isinstance(x, type) and x in _dtypes.PYTHON_TYPES):
        return _dtypes.default(x or float), x is not bool
    if isinstance(x, Tensor | ArrayType | np.ndarray | np.generic | int | float | complex):
        return type_of(x).dtype, type_of(x).weak_type
    return canonicalize_dtype(x, allow_extended_dtype=True), False


def result_type(*args: Any, return_weak_type_flag: bool = False) -> Any:
    """The dtype that these arrays, numbers and dtypes promote to, and if asked, whether it is weak."""
    if not args:
        raise ArgumentError("result_type needs at least one array or dtype.")
    dtype, is_weak = _dtypes.promote(frozenset(map(_dtype_and_weakness, args)))
    return (dtype, is_weak) if return_weak_type_flag else dtype


def scalar_type_of(x: Any) -> type:
    """`bool`, `int`, `float` or `complex`, for an array, a number or a dtype."""
    dtype = result_type(x)
    families = {bool: {_dtypes.BOOL}, int: _dtypes.INTEGERS, float: _dtypes.FLOATS, complex: _dtypes.COMPLEX}
    for python_type, family in families.items():
        if dtype in family:
            return python_type
    raise DTypeError(f"No Python type holds a {dtype}.")


def itemsize_bits(dtype: Any) -> int:
    """The number of bits that one element takes."""
    return 8 * _dtypes.exact(dtype).itemsize
