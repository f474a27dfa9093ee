"""The GLSL for single elements: constants, conversions and operations, from the records of their dtypes."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from vktrace.compiler.codegen.known_operands import cheaper_glsl
from vktrace.compiler.target import Target
from vktrace.core.dtype_records import RECORDS
from vktrace.core.dtypes import (
    BOOL,
    COMPUTED_IN_FLOAT32,
    FLOAT32,
    FLOAT64,
    FLOATS,
    HALVES,
    INTEGERS,
    short_name,
)
from vktrace.core.errors import UnsupportedError
from vktrace.ops.elementwise import Elementwise, bitcast, convert_p, maximum, minimum, select

HALF_NAMES = {dtype: short_name(dtype) for dtype in HALVES}
_FEATURES = {record.feature: re.compile(record.feature.sign) for record in RECORDS.values() if record.feature}


def glsl_type(dtype: np.dtype) -> str:
    return RECORDS[dtype].glsl


def extensions_for(source: str, target: Target) -> list[str]:
    """The lines that switch on the dtypes which `source` uses. It raises if the device lacks one."""
    used = [feature for feature, sign in _FEATURES.items() if sign.search(source)]
    for feature in used:
        if not getattr(target, feature.name):
            raise UnsupportedError(f"This device has no {feature.description}.", feature.remedy)
    return [f"#extension {feature.extension} : require" for feature in used]


def constant(value: Any, dtype: np.dtype) -> str:
    return RECORDS[dtype].literal(np.asarray(value).astype(dtype))


# lavapipe 22 folds `x * 0.0` and `x + 0.0` whatever the shader asks, which loses NaN and the sign of zero.
# Grids have two dimensions, so `gl_WorkGroupID.z` is a zero that no driver can foresee.
_HIDDEN_CONSTANTS = {
    constant(value, FLOAT32): f"uintBitsToFloat(gl_WorkGroupID.z | {int(value.view(np.uint32)):#x}u)"
    for value in np.array([0.0, -0.0, np.inf, -np.inf], np.float32)
} | {
    constant(
        value, FLOAT64
    ): f"packDouble2x32(uvec2(gl_WorkGroupID.z, {int(value.view(np.uint64)) >> 32:#x}u))"
    for value in np.array([0.0, -0.0, np.inf, -np.inf], np.float64)
}


def with_minus_infinity_hidden(source: str) -> str:
    for literal in (constant(-np.inf, dtype) for dtype in (FLOAT32, FLOAT64)):
        source = source.replace(literal, _HIDDEN_CONSTANTS[literal])
    return source


def wrapped(text: str, dtype: np.dtype) -> str:
    """An integer result, brought back into the range of its narrow dtype."""
    return RECORDS[dtype].rounding.format(x=text) if dtype in INTEGERS else text


def rounded(text: str, dtype: np.dtype) -> str:
    """A float without the precision that its dtype lacks. Unlike wrapping, this can wait for a store."""
    return RECORDS[dtype].rounding.format(x=text) if dtype in FLOATS else text


def from_bits(word: str, dtype: np.dtype, part: int = 0) -> str:
    """The element number `part` of a `uint`. For a 64-bit dtype, `word` is a `uvec2`."""
    return RECORDS[dtype].from_bits(word, part)


def to_bits(elements: Sequence[str], dtype: np.dtype) -> str:
    """Up to a word's worth of elements as a `uint`, or one 64-bit element as a `uvec2`."""
    return RECORDS[dtype].to_bits(elements)


def _converted(x: str, source: np.dtype, result: np.dtype) -> str:
    kind = glsl_type(result)
    if result == BOOL:
        return RECORDS[source].is_nonzero.format(x=x)
    if source == FLOAT64 and result in COMPUTED_IN_FLOAT32:
        return rounded(f"np_narrow_to_odd({x})", result) if result in HALVES else f"np_narrow({x})"
    if result in FLOATS:
        return rounded(x if glsl_type(source) == kind else f"{kind}({x})", result)
    if kind == "int64_t" and glsl_type(source) == "int":
        return f"np_extend_sign({x})"
    if source not in FLOATS:
        return wrapped(f"{kind}({x})", result)
    saturated = f"np_to_{kind.removesuffix('_t')}({x})"
    if result.itemsize >= 4:
        return saturated
    limits = np.iinfo(result)
    return f"clamp({saturated}, {constant(limits.min, result)}, {constant(limits.max, result)})"


def operation(primitive: Elementwise, operands: Sequence[str], dtype: np.dtype, result: np.dtype) -> str:
    """The expression for an elementwise primitive whose last operand has `dtype`."""
    if primitive is convert_p:
        return _converted(operands[0], dtype, result)
    if primitive is bitcast:
        return from_bits(f"({to_bits(operands, dtype)})", result)
    cheaper = cheaper_glsl(primitive, operands) if result in COMPUTED_IN_FLOAT32 else None
    if result in FLOATS and primitive not in (select, maximum, minimum):
        operands = [_HIDDEN_CONSTANTS.get(operand, operand) for operand in operands]
    names = dict(zip("xyzw", operands, strict=False))
    text = (cheaper or primitive.glsl[dtype]).format(T=glsl_type(dtype), bits=dtype.itemsize * 8, **names)
    return wrapped(text, result)


def multiply_add(x: str, y: str, total: str, dtype: np.dtype) -> str:
    """One more term of a product. It need not be rounded before it is added."""
    x, y = (_HIDDEN_CONSTANTS.get(operand, operand) for operand in (x, y))
    return f"fma({x}, {y}, {total})" if dtype in FLOATS else f"{x} * {y} + {total}"
