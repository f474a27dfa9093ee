"""MLIR's types as vktrace's."""

import re

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from vktrace.core import dtypes
from vktrace.core.types import ArrayType
from vktrace.jax_plugin._translation.refusals import DYNAMIC_SHAPES

# A token orders effects, and holds nothing.
TOKEN = ArrayType((0,), dtypes.BOOL)

DTYPES = {
    "i1": dtypes.BOOL,
    **{dtypes.short_name(dtype).replace("u", "ui"): dtype for dtype in dtypes.REAL_NUMBERS},
    "complex<f32>": dtypes.COMPLEX64,
    "complex<f64>": dtypes.COMPLEX128,
}

_MISSING_KINDS = {
    r"f[468]E.*": "floats of 8 bits or fewer",
    r"u?i[1-7]": "integers of fewer than 8 bits",
    r"!quant\..*": "quantized types",
}


class MissingType(Exception):
    """Its argument names a kind of type that vktrace lacks. The parser adds which operation needs it."""


def array_types(type: ir.Type) -> tuple[ArrayType, ...]:
    """The arrays that a value of this type consists of: one, or for a tuple those of all its elements."""
    if isinstance(type, ir.TupleType):
        return tuple(each for n in range(type.num_types) for each in array_types(type.get_type(n)))
    if not isinstance(type, ir.ShapedType):
        if stablehlo.FutureType.isinstance(type):
            return tuple(each for held in stablehlo.FutureType(type).types for each in array_types(held))
        if str(type) == "!stablehlo.token":
            return (TOKEN,)
        raise MissingType(f"values of the type {type}")
    element = str(type.element_type)
    if element not in DTYPES:
        kinds = (kind for pattern, kind in _MISSING_KINDS.items() if re.fullmatch(pattern, element))
        raise MissingType(next(kinds, f"elements of the type {element}"))
    if not type.has_static_shape:
        raise MissingType(DYNAMIC_SHAPES)
    return (ArrayType(type.shape, DTYPES[element]),)
