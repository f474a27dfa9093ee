"""An imported model's weights, which may have been cast, quantised or replaced since it was loaded."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from vktrace.calls.jit import jit
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, DTypeError, ShapeError
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType, Shape
from vktrace.quantization import QuantizedArray, unpacked


def check_weight_dtype(dtype: np.dtype) -> None:
    if dtype not in dtypes.COMPUTED_IN_FLOAT32:
        raise DTypeError(f"A model's weights must be floats of at most 32 bits, not {dtype}.")


def recast_dtype(weights: Iterable[Any], types: Iterable[ArrayType]) -> np.dtype | None:
    """The dtype that weights of these types have been cast to, if they have."""
    found = next((x.dtype for x, type in zip(weights, types, strict=True) if x.dtype != type.dtype), None)
    if found is not None:
        check_weight_dtype(found)
    return found


_cast = jit(lambda weights, dtype: tuple(weight.astype(dtype) for weight in weights), static_argnums=1)


def cast_weights(weights: tuple[Any, ...], dtype: Any) -> tuple[Any, ...]:
    check_weight_dtype(dtype := dtypes.canonical(dtype))
    if lost := [x.dtype for x in weights if x.dtype in dtypes.COMPLEX]:
        raise DTypeError(f"The model has weights of {lost[0]}, which {dtype} cannot hold.")
    return _cast(weights, dtype)


def unpacked_weights(names: Iterable[str], weights: Iterable[Any]) -> dict[str, Tensor]:
    """The weights by name, as plain arrays for a trace to read."""
    plain = (unpacked(x, x.dtype) if isinstance(x, QuantizedArray) else x for x in weights)
    return dict(zip(names, plain, strict=True))


def of_matrices(axes: Mapping[str, int], types: Mapping[str, ArrayType]) -> dict[str, int]:
    """Those of `axes` that belong to weights which `quantization.quantize` can pack."""
    return {name: axes[name] for name, type in types.items() if name in axes and type.ndim >= 2}


def check_replacement(name: str, shape: Shape, types: Mapping[str, ArrayType], what: str = "weight") -> None:
    """Raise unless an array of this shape can take the place of the one of this name."""
    if name not in types:
        listing = "weights" if what == "weight" else "state"
        raise ArgumentError(f"The model has no {what} named {name!r}.", f"see `model.{listing}`.")
    if shape != types[name].shape:
        raise ShapeError(f"The {what} {name!r} has the shape {types[name].shape}, not {shape}.")
