"""How one element of each dtype is held, spelled and converted in GLSL.

Kernels compute in 32 bits or more: 16-bit floats as `float`, and narrow integers extended to `int` or `uint`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vktrace.core.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOATS, HALVES, INTEGERS, SIGNED
from vktrace.ops.elementwise import Elementwise, bitcast, convert_p, maximum, minimum, select

HALF_NAMES = {FLOAT16: "f16", BFLOAT16: "bf16"}


def glsl_type(dtype: np.dtype) -> str:
    if dtype not in INTEGERS:
        return "bool" if dtype == BOOL else "float"
    return ("int" if dtype in SIGNED else "uint") + ("64_t" if dtype.itemsize == 8 else "")


def constant(value: Any, dtype: np.dtype) -> str:
    number = np.asarray(value).astype(dtype)
    if dtype == BOOL:
        return "true" if number else "false"
    if dtype in FLOATS:
        single = number.astype(np.float32)
        if np.isfinite(single) and (abs(single) > 1e-37 or single.view(np.uint32) == 0):
            return f"{single!s}" if single >= 0 else f"({single!s})"
        return f"uintBitsToFloat({int(single.view(np.uint32)):#x}u)"
    if dtype.itemsize == 8:
        return f"{glsl_type(dtype)}({int(number) % 2**64:#x}ul)"
    if dtype not in SIGNED:
        return f"{int(number)}u"
    return str(int(number)) if number >= 0 else f"int({int(number) % 2**32:#x}u)"


# lavapipe 22 folds `x * 0.0` and `x + 0.0` whatever the shader asks, which loses NaN and the sign of zero.
# Grids have two dimensions, so `gl_WorkGroupID.z` is a zero that no driver can foresee.
_HIDDEN_CONSTANTS = {
    constant(value, FLOAT32): f"uintBitsToFloat(gl_WorkGroupID.z | {int(value.view(np.uint32)):#x}u)"
    for value in np.array([0.0, -0.0, np.inf, -np.inf], np.float32)
}


def with_minus_infinity_hidden(source: str) -> str:
    literal = constant(-np.inf, FLOAT32)
    return source.replace(literal, _HIDDEN_CONSTANTS[literal])


def wrapped(text: str, dtype: np.dtype) -> str:
    """An integer result, brought back into the range of its narrow dtype."""
    if dtype in INTEGERS and dtype.itemsize < 4:
        return f"bitfieldExtract({text}, 0, {dtype.itemsize * 8})"
    return text


def rounded(text: str, dtype: np.dtype) -> str:
    return f"np_round_{HALF_NAMES[dtype]}({text})" if dtype in HALVES else text


def from_bits(word: str, dtype: np.dtype, part: int = 0) -> str:
    """The element number `part` of a `uint`. For a 64-bit dtype, `word` is a `uvec2`."""
    bits = dtype.itemsize * 8
    if dtype == FLOAT32:
        return f"uintBitsToFloat({word})"
    if dtype in HALVES:
        return f"np_unpack_{HALF_NAMES[dtype]}({word}).{'xy'[part]}"
    if dtype == BOOL:
        return f"({word} & {0xFF << part * 8:#x}u) != 0u"
    if bits == 64:
        return f"{glsl_type(dtype)}(packUint2x32({word}))"
    whole = f"int({word})" if dtype in SIGNED else word
    return whole if bits == 32 else f"bitfieldExtract({whole}, {part * bits}, {bits})"


def to_bits(elements: Sequence[str], dtype: np.dtype) -> str:
    """Up to a word's worth of elements as a `uint`, or one 64-bit element as a `uvec2`."""
    bits, first = dtype.itemsize * 8, elements[0]
    if dtype == FLOAT32:
        return f"floatBitsToUint({first})"
    if dtype in HALVES:
        name = HALF_NAMES[dtype]
        return (
            f"np_to_{name}({first})"
            if len(elements) == 1
            else f"np_pack_{name}(vec2({first}, {elements[1]}))"
        )
    if bits >= 32:
        return f"uint({first})" if bits == 32 else f"unpackUint2x32(uint64_t({first}))"
    return " | ".join(f"(uint({x}) & {(1 << bits) - 1:#x}u) << {n * bits}" for n, x in enumerate(elements))


def _converted(x: str, source: np.dtype, result: np.dtype) -> str:
    kind = glsl_type(result)
    if result == BOOL:
        return f"(floatBitsToUint({x}) << 1) != 0u" if source in FLOATS else f"{x} != {constant(0, source)}"
    if result in FLOATS:
        return rounded(x if source in FLOATS else f"float({x})", result)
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
    if result in FLOATS and primitive not in (select, maximum, minimum):
        operands = [_HIDDEN_CONSTANTS.get(operand, operand) for operand in operands]
    names = dict(zip("xyzw", operands, strict=False))
    text = primitive.glsl[dtype].format(T=glsl_type(dtype), bits=dtype.itemsize * 8, **names)
    return wrapped(text, result)
