"""Abstract values: everything about an array except its data."""

from __future__ import annotations

import math
import operator
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from vktrace.core import dtypes
from vktrace.core.errors import ShapeError
from vktrace.core.key_dtype import KEY, WORDS_PER_KEY

Shape = tuple[int, ...]

_interned: weakref.WeakValueDictionary[tuple[Any, ...], ArrayType] = weakref.WeakValueDictionary()
_interning = threading.RLock()


class ArrayType:
    """A shape and a dtype. Equal types are one object, so that the call path compares them at no cost.

    A weak type belongs to a Python scalar, and gives way to the dtype of whatever it meets.
    """

    __slots__ = ("__weakref__", "dtype", "nbytes", "ndim", "shape", "size", "weak_type")
    shape: Shape
    dtype: np.dtype
    weak_type: bool
    ndim: int
    size: int
    nbytes: int

    def __new__(cls, shape: Iterable[int], dtype: Any, weak_type: bool = False) -> ArrayType:
        shape = tuple(shape)
        found = _interned.get((shape, dtype, weak_type))
        if found is not None:
            return found
        shape, dtype = tuple(map(operator.index, shape)), dtypes.exact(dtype)
        if any(length < 0 for length in shape):
            raise ShapeError(f"The shape {shape} has a negative length.")
        made, size = super().__new__(ShapeDtypeStruct), math.prod(shape)
        weak_type = weak_type and dtype in dtypes.NUMBERS
        fields = {"shape": shape, "dtype": dtype, "weak_type": weak_type, "ndim": len(shape), "size": size}
        for name, field in {**fields, "nbytes": size * dtype.itemsize}.items():
            object.__setattr__(made, name, field)
        with _interning:
            return _interned.setdefault((shape, dtype, weak_type), made)

    def with_shape(self, shape: Iterable[int]) -> ArrayType:
        """The same dtype, weak or not, in another shape."""
        return ArrayType(shape, self.dtype, self.weak_type)

    def with_dtype(self, dtype: np.dtype) -> ArrayType:
        """The same shape in another dtype, which is not weak."""
        return ArrayType(self.shape, dtype)

    def as_words(self) -> ArrayType:
        """For keys, the type of the same bytes as uint32. Any other type stays as it is."""
        return ArrayType((*self.shape, WORDS_PER_KEY), dtypes.UINT32) if self.dtype is KEY else self

    def matches(self, other: ArrayType) -> bool:
        """Whether shape and dtype agree, weak or not."""
        return self.shape == other.shape and self.dtype == other.dtype

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("An ArrayType cannot be changed.")

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayType, (self.shape, self.dtype, self.weak_type)

    def __str__(self) -> str:
        return f"{dtypes.short_name(self.dtype)}[{','.join(map(str, self.shape))}]"

    def __repr__(self) -> str:
        weak = ", weak_type=True" if self.weak_type else ""
        return f"ShapeDtypeStruct(shape={self.shape}, dtype={self.dtype}{weak})"


# Every ArrayType is of this class. Only the constructors differ: the compiler's takes a dtype as it is.
class ShapeDtypeStruct(ArrayType):
    """A shape and a dtype with no data. As for an array, float64 needs `jax_enable_x64`."""

    __slots__ = ()

    def __new__(cls, shape: Iterable[int], dtype: Any, weak_type: bool = False) -> Any:
        return ArrayType(shape, dtypes.canonical(dtype), weak_type)
