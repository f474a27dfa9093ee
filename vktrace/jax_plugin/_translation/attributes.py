"""MLIR's attributes as Python values."""

import re
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from vktrace.core import dtypes
from vktrace.core.types import ArrayType
from vktrace.jax_plugin._translation.types import DTYPES

_SCALARS = (ir.BoolAttr, ir.IntegerAttr, ir.FloatAttr, ir.StringAttr, ir.FlatSymbolRefAttr)
_LISTS = (ir.DenseI64ArrayAttr, ir.DenseI32ArrayAttr, ir.DenseBoolArrayAttr)


def python_value(attribute: ir.Attribute) -> Any:
    """A number, a string, a tuple, a dictionary or a NumPy array. An enumeration gives its member's name.

    Anything else, such as dimension numbers, stays as it is, for the dialect's own class to read.
    """
    if isinstance(attribute, _SCALARS):
        return attribute.value
    if isinstance(attribute, _LISTS):
        return tuple(attribute)
    if isinstance(attribute, ir.DenseElementsAttr):
        return _dense(attribute)
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(map(python_value, attribute))
    if isinstance(attribute, ir.DictAttr):
        entries = (attribute[number] for number in range(len(attribute)))
        return {entry.name: python_value(entry.attr) for entry in entries}
    member = re.fullmatch(r"#\w+[<.]\w+[ <]([A-Z_0-9]+)>", str(attribute))
    return member[1] if member else attribute


def _dense(attribute: ir.DenseElementsAttr) -> np.ndarray:
    """If all elements are equal, the result has strides of zero. It may be a view of the context's memory."""
    type = ir.ShapedType(attribute.type)
    if DTYPES.get(str(type.element_type)) != dtypes.BFLOAT16:
        return np.asarray(attribute)
    # Python's buffers have no format for bfloat16.
    return _from_text(str(attribute), ArrayType(type.shape, dtypes.BFLOAT16))


def complex_value(constant: ir.Operation, type: ArrayType) -> np.ndarray:
    """A constant's elements. MLIR's bindings cannot return an attribute that is complex, but can print it."""
    entries = (constant.attributes[number] for number in range(len(constant.attributes)))
    return _from_text(next(repr(entry) for entry in entries if entry.name == "value"), type)


def _from_text(text: str, type: ArrayType) -> np.ndarray:
    """All but short arrays are printed as their bytes in hex."""
    text, dtype = text[text.index("dense<") + len("dense<") : text.index(">")], type.dtype
    if text.startswith('"0x'):
        raw = bytes.fromhex(text[3:-1])
    else:
        raw = b"".join(_float_bytes(word, dtypes.real_of(dtype)) for word in re.findall(r"[^][(), ]+", text))
    data = np.frombuffer(raw, dtype)
    return np.broadcast_to(data[0], type.shape) if data.size == 1 else data.reshape(type.shape)


def _float_bytes(word: str, dtype: np.dtype) -> bytes:
    is_bits = word.startswith("0x")
    return (
        np.array(int(word, 16), f"u{dtype.itemsize}") if is_bits else np.array(float(word), dtype)
    ).tobytes()
