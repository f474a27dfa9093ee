"""One record for each dtype: what kind of number it is, and how kernels hold, spell and convert it.

Kernels compute in 32 bits or more: 16-bit floats as `float`, and narrow integers extended to `int` or `uint`.
They move elements in words: a `uint`, or for wider ones a vector of those. They only load and store complex
numbers, which are otherwise pairs of real ones. Functions named np_* are in kernels/maths.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import ml_dtypes
import numpy as np


@dataclass(frozen=True)
class Feature:
    """Something that not every device has. `name` is the field of `Target` that says whether one does."""

    name: str
    extension: str
    # A regular expression that finds its use in GLSL.
    sign: str
    # For the error on a device that lacks it.
    description: str
    remedy: str


@dataclass(frozen=True, kw_only=True)
class DTypeRecord:
    # How memory holds an element, on the host and on the device alike.
    dtype: np.dtype
    # NumPy's letter, except that bfloat16 is a float too.
    kind: Literal["b", "i", "u", "f", "c"]
    # The dtypes that promote to this one in one step. Python's weakly typed scalars go by their types' names.
    promoted_from: tuple[str, ...]
    feature: Feature | None = None

    # The dtype that kernels compute in, its GLSL type, and the vector of four of those.
    arithmetic: np.dtype
    glsl: str
    vector: str
    # The GLSL type of an element in a user's kernel, and in a cooperative matrix if it can be in one.
    user_element: str
    matrix_element: str | None = None

    # The GLSL for a scalar of this dtype.
    literal: Callable[[np.ndarray], str]
    # The element with this number in a word, and the word that holds these elements.
    from_bits: Callable[[str, int], str]
    to_bits: Callable[[Sequence[str]], str]
    # Expressions of an arithmetic value {x}: rounded or wrapped to one that the dtype has, and as a boolean.
    rounding: str = "{x}"
    is_nonzero: str


INT64_FEATURE = Feature(
    name="int64",
    extension="GL_EXT_shader_explicit_arithmetic_types_int64",
    sign=r"int64_t|np_to_u?int64",
    description="64-bit integers",
    remedy="use int32 or uint32.",
)
FLOAT64_FEATURE = Feature(
    name="float64",
    extension="GL_EXT_shader_explicit_arithmetic_types_float64",
    sign=r"float64_t|f64vec|Double2x32",
    description="float64 (Vulkan's shaderFloat64)",
    remedy="use float32 or complex64, or turn `jax_enable_x64` off.",
)


def _packed(elements: Sequence[str], bits: int) -> str:
    return " | ".join(f"(uint({x}) & {(1 << bits) - 1:#x}u) << {n * bits}" for n, x in enumerate(elements))


def _boolean() -> DTypeRecord:
    return DTypeRecord(
        dtype=np.dtype(np.bool_),
        kind="b",
        promoted_from=(),
        arithmetic=np.dtype(np.bool_),
        glsl="bool",
        vector="bvec4",
        user_element="uint8_t",  # GLSL has no boolean of one byte.
        literal=lambda x: "true" if x else "false",
        from_bits=lambda word, part: f"({word} & {0xFF << part * 8:#x}u) != 0u",
        to_bits=lambda elements: _packed(elements, 8),
        is_nonzero="{x} != false",
    )


def _integer(name: str, *promoted_from: str) -> DTypeRecord:
    """An integer of at most 32 bits."""
    dtype = np.dtype(name)
    bits, is_signed = 8 * dtype.itemsize, dtype.kind == "i"
    glsl = "int" if is_signed else "uint"

    def literal(x: np.ndarray) -> str:
        if not is_signed:
            return f"{int(x)}u"
        return str(int(x)) if x >= 0 else f"int({int(x) % 2**32:#x}u)"

    def from_bits(word: str, part: int) -> str:
        whole = f"int({word})" if is_signed else word
        return whole if bits == 32 else f"bitfieldExtract({whole}, {part * bits}, {bits})"

    return DTypeRecord(
        dtype=dtype,
        kind="i" if is_signed else "u",
        promoted_from=promoted_from,
        arithmetic=np.dtype(f"{glsl}32"),
        glsl=glsl,
        vector=f"{dtype.kind}vec4",
        user_element=glsl if bits == 32 else f"{name}_t",
        literal=literal,
        from_bits=from_bits,
        to_bits=lambda elements: f"uint({elements[0]})" if bits == 32 else _packed(elements, bits),
        rounding="{x}" if bits == 32 else f"bitfieldExtract({{x}}, 0, {bits})",
        is_nonzero=f"{{x}} != {literal(np.zeros((), dtype))}",
    )


def _wide_integer(name: str, *promoted_from: str) -> DTypeRecord:
    dtype, glsl = np.dtype(name), f"{name}_t"
    return DTypeRecord(
        dtype=dtype,
        kind="i" if dtype.kind == "i" else "u",
        promoted_from=promoted_from,
        feature=INT64_FEATURE,
        arithmetic=dtype,
        glsl=glsl,
        vector=f"{dtype.kind}64vec4",
        user_element=glsl,
        literal=lambda x: f"{glsl}({int(x) % 2**64:#x}ul)",
        from_bits=lambda word, part: f"{glsl}(packUint2x32({word}))",
        to_bits=lambda elements: f"unpackUint2x32(uint64_t({elements[0]}))",
        is_nonzero=f"{{x}} != {glsl}(0x0ul)",
    )


def _float_literal(x: np.ndarray) -> str:
    """GLSL cannot spell infinities and NaN, and its compilers may lose -0 and the smallest numbers."""
    single = x.astype(np.float32)
    if np.isfinite(single) and (abs(single) > 1e-37 or single.view(np.uint32) == 0):
        return f"{single!s}" if single >= 0 else f"({single!s})"
    return f"uintBitsToFloat({int(single.view(np.uint32)):#x}u)"


_FLOAT32 = DTypeRecord(
    dtype=np.dtype(np.float32),
    kind="f",
    promoted_from=("float16", "bfloat16"),
    arithmetic=np.dtype(np.float32),
    glsl="float",
    vector="vec4",
    user_element="float",
    matrix_element="float",
    literal=_float_literal,
    from_bits=lambda word, part: f"uintBitsToFloat({word})",
    to_bits=lambda elements: f"floatBitsToUint({elements[0]})",
    # By its bits, because a driver may take NaN or a subnormal number for 0.
    is_nonzero="(floatBitsToUint({x}) << 1) != 0u",
)


def _half(dtype: np.dtype, suffix: str, user_element: str) -> DTypeRecord:
    """A 16-bit float, which is a float32 except in memory. Its functions' names end in `suffix`."""

    def to_bits(elements: Sequence[str]) -> str:
        if len(elements) == 1:
            return f"np_to_{suffix}({elements[0]})"
        return f"np_pack_{suffix}(vec2({elements[0]}, {elements[1]}))"

    return replace(
        _FLOAT32,
        dtype=dtype,
        promoted_from=("float",),
        user_element=user_element,
        matrix_element=f"{dtype.name}_t",
        from_bits=lambda word, part: f"np_unpack_{suffix}({word}).{'xy'[part]}",
        to_bits=to_bits,
        rounding=f"np_round_{suffix}({{x}})",
    )


def _double_literal(x: np.ndarray) -> str:
    bits = int(x.view(np.uint64))
    if np.isfinite(x) and (abs(x) > 1e-300 or bits == 0):
        return f"{float(x)!r}lf" if x >= 0 else f"({float(x)!r}lf)"
    return f"packDouble2x32(uvec2({bits % 2**32:#x}u, {bits >> 32:#x}u))"


_FLOAT64 = DTypeRecord(
    dtype=np.dtype(np.float64),
    kind="f",
    promoted_from=("float32",),
    feature=FLOAT64_FEATURE,
    arithmetic=np.dtype(np.float64),
    glsl="float64_t",
    vector="f64vec4",
    user_element="float64_t",
    literal=_double_literal,
    from_bits=lambda word, part: f"packDouble2x32({word})",
    to_bits=lambda elements: f"unpackDouble2x32({elements[0]})",
    is_nonzero="!np_is_zero({x})",
)


def _complex(part: DTypeRecord, glsl: str, *promoted_from: str) -> DTypeRecord:
    dtype = np.dtype(f"c{2 * part.dtype.itemsize}")
    words, halves = ("uvec2", ("x", "y")) if dtype.itemsize == 8 else ("uvec4", ("xy", "zw"))

    def pair(kind: str, spell: Callable[[str], str], fields: Sequence[str], whole: str) -> str:
        return f"{kind}({', '.join(spell(f'{whole}.{field}') for field in fields)})"

    return DTypeRecord(
        dtype=dtype,
        kind="c",
        promoted_from=(part.dtype.name, *promoted_from),
        feature=part.feature,
        arithmetic=dtype,
        glsl=glsl,
        vector="",
        user_element=glsl,
        literal=lambda x: f"{glsl}({part.literal(x.real)}, {part.literal(x.imag)})",
        from_bits=lambda word, _: pair(glsl, lambda half: part.from_bits(half, 0), halves, word),
        to_bits=lambda elements: pair(words, lambda half: part.to_bits([half]), "xy", elements[0]),
        is_nonzero=" || ".join(part.is_nonzero.format(x=f"{{x}}.{field}") for field in "xy"),
    )


RECORDS: dict[np.dtype, DTypeRecord] = {
    record.dtype: record
    for record in (
        _boolean(),
        _integer("uint8", "int"),
        _integer("uint16", "uint8"),
        _integer("uint32", "uint16"),
        _wide_integer("uint64", "uint32"),
        _integer("int8", "int"),
        _integer("int16", "int8", "uint8"),
        _integer("int32", "int16", "uint16"),
        _wide_integer("int64", "int32", "uint32"),
        _half(np.dtype(np.float16), "f16", user_element="float16_t"),
        # Most devices have no type for it, so a user's kernel sees its bits.
        _half(np.dtype(ml_dtypes.bfloat16), "bf16", user_element="uint16_t"),
        _FLOAT32,
        _FLOAT64,
        _complex(_FLOAT32, "vec2", "complex"),
        _complex(_FLOAT64, "f64vec2", "complex64"),
    )
}
