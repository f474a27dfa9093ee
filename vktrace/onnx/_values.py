"""The values that flow through a model, and how ONNX's element types map to ours.

A value is a NumPy array while it is known at trace time, and a tensor otherwise. A sequence is a list,
and an empty optional is None.
"""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from vktrace import tree_util
from vktrace.core import dtypes
from vktrace.core.errors import DTypeError, UnsupportedError
from vktrace.core.primitive import literal
from vktrace.core.tensor import Tensor

Value = Any

FLOAT64 = np.dtype(np.float64)
_SMALL_FLOATS = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn")
# The dtypes that no device has, and the ones that hold their values exactly.
CARRIERS: dict[np.dtype, np.dtype] = {
    **{np.dtype(getattr(ml_dtypes, name)): dtypes.FLOAT16 for name in _SMALL_FLOATS},
    **{np.dtype(getattr(ml_dtypes, name)): dtypes.INT8 for name in ("int4", "uint4", "int2", "uint2")},
}


@dataclass(frozen=True)
class Carried:
    """Values of a dtype such as int4 or float8, in an array of a wider one."""

    data: Any
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape


tree_util.register_dataclass(Carried, data_fields=["data"], meta_fields=["dtype"])


def is_supported(dtype: np.dtype) -> bool:
    """No operator of the standard computes with complex numbers."""
    return dtype in CARRIERS or (dtype in dtypes.ALL and dtype not in dtypes.COMPLEX)


def declared_dtype(code: int) -> np.dtype:
    """The NumPy dtype for one of ONNX's element types."""
    try:
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise UnsupportedError(f"the element type number {code}") from None
    if not is_supported(dtype):
        raise UnsupportedError(f"the element type {onnx.TensorProto.DataType.Name(code).lower()}")
    return dtype


def working_dtype(dtype: np.dtype | int) -> np.dtype:
    """The dtype that stands in for a declared dtype, or for its number."""
    found = declared_dtype(dtype) if isinstance(dtype, int) else dtype
    return dtypes.FLOAT32 if found == FLOAT64 else found


def from_declared(data: np.ndarray, name: str) -> Value:
    """Host data of any supported ONNX type, as a value."""
    if data.dtype in CARRIERS:
        return Carried(data.astype(CARRIERS[data.dtype]), data.dtype)
    if data.dtype != FLOAT64:
        return data
    narrowed = dtypes.narrow(data, dtypes.FLOAT32)
    if (lost := np.isinf(narrowed) & np.isfinite(data)).any():
        raise DTypeError(
            f"{name!r} holds {data[lost][0]}, but models compute float64 as float32, which is too small."
        )
    return narrowed


def bare(value: Value) -> Value:
    return value.data if isinstance(value, Carried) else value


def is_known(value: Value) -> bool:
    return not any(isinstance(leaf, Tensor) for leaf in tree_util.tree_leaves(value))


def traced(value: Value) -> Value:
    """`value` with each NumPy array as a constant of the very same dtype."""
    if isinstance(value, Tensor):
        return value
    return tree_util.tree_map(lambda x: x if isinstance(x, Tensor) else literal(np.asarray(x)), value)


def integers(values: Any) -> list[int]:
    """A static input or an attribute as Python integers. One that is absent has none."""
    return [] if values is None else [int(value) for value in np.ravel(values)]
