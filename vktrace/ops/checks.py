"""Checks that the shape rules share."""

from collections.abc import Collection, Sequence

import numpy as np

from vktrace.core import dtypes
from vktrace.core.errors import DTypeError, IndexingError, ShapeError
from vktrace.core.types import ArrayType

_FAMILIES: dict[Collection[np.dtype], str] = {
    dtypes.FLOATS: "floating-point",
    dtypes.INTEGERS: "integer",
    dtypes.NUMBERS: "numeric",
    dtypes.REAL_NUMBERS: "real",
    dtypes.COMPLEX: "complex",
    dtypes.INEXACT: "floating-point or complex",
    dtypes.INEXACT - dtypes.HALVES: "float32, float64 or complex",
    dtypes.BITS: "integer or boolean",
}


def listed(types: Sequence[ArrayType]) -> str:
    return " and ".join(map(str, types))


def check_dtype(operation: str, type: ArrayType, allowed: Collection[np.dtype]) -> None:
    if type.dtype not in allowed:
        family = _FAMILIES.get(allowed) or " or ".join(sorted(map(str, allowed)))
        raise DTypeError(
            f"{operation} needs {family} values, but got {type}.", "convert with `.astype(...)`."
        )


def check_real(operation: str, *types: ArrayType) -> None:
    for type in types:
        if type.dtype in dtypes.COMPLEX:
            raise DTypeError(f"{operation} needs real values, but got {type}.", "take `.real` or `abs(...)`.")


def check_same_dtype(operation: str, types: Sequence[ArrayType]) -> None:
    if any(type.dtype != types[0].dtype for type in types):
        raise DTypeError(
            f"{operation} needs one dtype, but got {listed(types)}.", "convert with `.astype(...)`."
        )


def check_same_shape(operation: str, types: Sequence[ArrayType]) -> None:
    if any(type.shape != types[0].shape for type in types):
        raise ShapeError(f"{operation} needs one shape, but got {listed(types)}.")


def check_axes(operation: str, type: ArrayType, axes: Sequence[int]) -> None:
    if len(set(axes)) != len(axes) or not all(0 <= axis < type.ndim for axis in axes):
        raise IndexingError(f"{operation} needs distinct axes of {type}, but got {tuple(axes)}.")


def replaced(items: Sequence[int], position: int, *new: int) -> tuple[int, ...]:
    return (*items[:position], *new, *items[position + 1 :])
