"""The elementwise family, and its members for arithmetic, comparison, logic and conversion."""

import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vktrace.core.dtypes import (
    ALL,
    BITS,
    BOOL,
    COMPLEX,
    COMPUTED_IN_FLOAT32,
    FLOAT64,
    FLOATS,
    INEXACT,
    INTEGERS,
    NUMBERS,
    REAL_NUMBERS,
    SIGNED,
)
from vktrace.core.errors import ArgumentError, DTypeError
from vktrace.core.key_dtype import KEY
from vktrace.core.primitive import Primitive, Rule
from vktrace.core.reference import widened
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.ops.checks import check_dtype, check_same_dtype, check_same_shape
from vktrace.ops.views import cut_axis, full, reshape, restore_axes, zeros


@dataclass(frozen=True, eq=False, repr=False)
class Elementwise(Primitive):
    # A GLSL expression for each dtype of the last operand. Operands are {x}, {y}, {z} and {w}, their GLSL
    # type is {T} and their dtype's width is {bits}. Functions named np_* come from kernels/maths.
    # Complex operands need none, because compiler/passes/complex/ takes them apart.
    glsl: Mapping[np.dtype, str] = field(default_factory=dict)
    # Roughly how many additions it is worth, for deciding between computing a value twice and storing it.
    cost: int = 1


def elementwise(
    name: str,
    *,
    dtypes: Collection[np.dtype],
    numpy: Callable[..., Any],
    glsl: str | Mapping[Any, str],
    jvp: tuple[Rule | None, ...] = (),
    result: np.dtype | None = None,
    cost: int = 1,
    on_words: Rule | None = None,
) -> Elementwise:
    """A primitive over operands of one shape and dtype. `glsl` may map sets of dtypes to expressions."""

    def infer(*operands: ArrayType) -> ArrayType:
        if len(operands) != arity:
            raise ArgumentError(f"{name} takes {arity} operands, but got {len(operands)}.")
        check_same_shape(name, operands)
        check_same_dtype(name, operands)
        if not (on_words and operands[0].dtype is KEY):
            check_dtype(name, operands[0], dtypes)
        weak = result is None and all(operand.weak_type for operand in operands)
        return ArrayType(operands[0].shape, result or operands[0].dtype, weak)

    by_family = {frozenset(dtypes): glsl} if isinstance(glsl, str) else glsl
    arity = sum(any(f"{{{letter}}}" in text for text in by_family.values()) for letter in "xyzw")
    primitive: Elementwise = Elementwise(
        name,
        infer,
        numpy=lambda *operands: numpy(*map(widened, operands)),
        jvp=jvp,
        transpose=jvp,  # The Jacobian is diagonal.
        batch=lambda *operands: primitive(*operands),
        glsl={dtype: text for family, text in by_family.items() for dtype in family},
        cost=cost,
        on_words=on_words,
    )
    return primitive


BOOLS = frozenset({BOOL})

add = elementwise(
    "add",
    dtypes=NUMBERS,
    numpy=np.add,
    glsl="{x} + {y}",
    jvp=(lambda tangent, out, x, y: tangent, lambda tangent, out, x, y: tangent),
)
subtract = elementwise(
    "subtract",
    dtypes=NUMBERS,
    numpy=np.subtract,
    glsl="{x} - {y}",
    jvp=(lambda tangent, out, x, y: tangent, lambda tangent, out, x, y: negative(tangent)),
)
multiply: Elementwise = elementwise(
    "multiply",
    dtypes=NUMBERS,
    numpy=np.multiply,
    glsl="{x} * {y}",
    jvp=(lambda tangent, out, x, y: multiply(tangent, y), lambda tangent, out, x, y: multiply(x, tangent)),
)


def _divide_numpy(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return x / y if x.dtype.kind in "fc" else (x - np.fmod(x, y)) // y


# Integers divide towards zero, and the remainder takes the dividend's sign, as in C. Both are 0 for y = 0.
divide: Elementwise = elementwise(
    "divide",
    dtypes=NUMBERS,
    numpy=_divide_numpy,
    glsl="np_divide({x}, {y})",
    jvp=(lambda tangent, out, x, y: divide(tangent, y), lambda tangent, out, x, y: -tangent * (out / y)),
    cost=4,
)
remainder: Elementwise = elementwise(
    "remainder",
    dtypes=REAL_NUMBERS,
    numpy=np.fmod,
    glsl="np_fmod({x}, {y})",
    jvp=(lambda tangent, out, x, y: tangent, lambda tangent, out, x, y: -tangent * round_even((x - out) / y)),
    cost=16,
)
negative: Elementwise = elementwise(
    "negative",
    dtypes=NUMBERS,
    numpy=np.negative,
    glsl={FLOATS: "np_negative({x})", INTEGERS: "{T}(0) - {x}"},
    jvp=(lambda tangent, out, x: negative(tangent),),
)
absolute = elementwise(
    "absolute",
    dtypes=FLOATS | SIGNED,
    numpy=np.abs,
    glsl={FLOATS: "np_absolute({x})", SIGNED: "abs({x})"},
    jvp=(lambda tangent, out, x: select(x >= 0, tangent, -tangent),),
)
sign = elementwise(
    "sign",
    dtypes=NUMBERS,
    numpy=np.sign,
    glsl={FLOATS: "np_sign({x})", INTEGERS: "{T}({x} > {T}(0)) - {T}({x} < {T}(0))"},
)


def _rounding(name: str, numpy: np.ufunc, built_in: str) -> Elementwise:
    glsl = {COMPUTED_IN_FLOAT32: f"{built_in}({{x}})", frozenset({FLOAT64}): f"np_{name}({{x}})"}
    return elementwise(name, dtypes=FLOATS, numpy=numpy, glsl=glsl)


floor = _rounding("floor", np.floor, "floor")
ceil = _rounding("ceil", np.ceil, "ceil")
round_even: Elementwise = _rounding("round_even", np.rint, "roundEven")


def _share(tangent: Tensor, out: Tensor, own: Tensor, other: Tensor) -> Tensor:
    """The operand that won gets the derivative, and a tie splits it."""
    weight = select(other == out, full(out.type, 0.5), full(out.type, 1))
    return tangent * select(own == out, weight, zeros(out.type))


_EXTREME_JVP = (_share, lambda tangent, out, x, y: _share(tangent, out, y, x))
maximum = elementwise(
    "maximum",
    dtypes=ALL,
    numpy=np.maximum,
    glsl={FLOATS: "np_maximum({x}, {y})", INTEGERS: "max({x}, {y})", BOOLS: "{x} || {y}"},
    jvp=_EXTREME_JVP,
)
minimum = elementwise(
    "minimum",
    dtypes=ALL,
    numpy=np.minimum,
    glsl={FLOATS: "np_minimum({x}, {y})", INTEGERS: "min({x}, {y})", BOOLS: "{x} && {y}"},
    jvp=_EXTREME_JVP,
)


def _comparison(name: str, symbol: str, compare: Rule, on_words: Rule | None = None) -> Elementwise:
    glsl = {
        FLOATS: f"np_{name}({{x}}, {{y}})",
        INTEGERS: f"{{x}} {symbol} {{y}}",
        BOOLS: f"uint({{x}}) {symbol} uint({{y}})",
    }
    return elementwise(name, dtypes=ALL, numpy=compare, glsl=glsl, result=BOOL, on_words=on_words)


def _both_words(x: Tensor) -> list[Tensor]:
    return [reshape(cut_axis(x, -1, word, word + 1), x.shape[:-1]) for word in (0, 1)]


equal: Elementwise = _comparison(
    "equal", "==", operator.eq, lambda x, y: bitwise_and(*_both_words(equal(x, y)))
)
not_equal: Elementwise = _comparison(
    "not_equal", "!=", operator.ne, lambda x, y: bitwise_or(*_both_words(not_equal(x, y)))
)
less = _comparison("less", "<", operator.lt)
less_equal = _comparison("less_equal", "<=", operator.le)
is_nan = elementwise("is_nan", dtypes=INEXACT, numpy=np.isnan, glsl="np_isnan({x})", result=BOOL)
is_finite = elementwise("is_finite", dtypes=INEXACT, numpy=np.isfinite, glsl="np_isfinite({x})", result=BOOL)

bitwise_and: Elementwise = elementwise(
    "bitwise_and", dtypes=BITS, numpy=np.bitwise_and, glsl={INTEGERS: "{x} & {y}", BOOLS: "{x} && {y}"}
)
bitwise_or: Elementwise = elementwise(
    "bitwise_or", dtypes=BITS, numpy=np.bitwise_or, glsl={INTEGERS: "{x} | {y}", BOOLS: "{x} || {y}"}
)
bitwise_xor = elementwise(
    "bitwise_xor", dtypes=BITS, numpy=np.bitwise_xor, glsl={INTEGERS: "{x} ^ {y}", BOOLS: "{x} != {y}"}
)
bitwise_not = elementwise("bitwise_not", dtypes=BITS, numpy=np.invert, glsl={INTEGERS: "~{x}", BOOLS: "!{x}"})
# A count that is negative or past the width shifts every bit out. Signed values shift in their sign.
shift_left = elementwise("shift_left", dtypes=INTEGERS, numpy=np.left_shift, glsl="np_left_shift({x}, {y})")
shift_right = elementwise(
    "shift_right", dtypes=INTEGERS, numpy=np.right_shift, glsl="np_right_shift({x}, {y})"
)
population_count = elementwise(
    "population_count",
    dtypes=INTEGERS,
    numpy=lambda x: np.bitwise_count(x.view(f"uint{x.itemsize * 8}")),
    glsl="{T}(np_bit_count({x}, {bits}))",
)
stop_gradient = elementwise(
    "stop_gradient", dtypes=ALL, numpy=lambda x: x, glsl="{x}", cost=0, on_words=lambda x: x
)


def _select_type(condition: ArrayType, x: ArrayType, y: ArrayType) -> ArrayType:
    check_dtype("select", condition, BOOLS)
    check_same_shape("select", [condition, x, y])
    check_same_dtype("select", [x, y])
    return ArrayType(x.shape, x.dtype, x.weak_type and y.weak_type)


_SELECT_JVP = (
    None,
    lambda tangent, out, condition, x, y: select(condition, tangent, zeros(tangent.type)),
    lambda tangent, out, condition, x, y: select(condition, zeros(tangent.type), tangent),
)
select: Elementwise = Elementwise(
    "select",
    infer=_select_type,
    numpy=np.where,
    jvp=_SELECT_JVP,
    transpose=_SELECT_JVP,
    batch=lambda *operands: select(*operands),
    on_words=lambda condition, x, y: select(restore_axes(condition, [condition.ndim], x.shape), x, y),
    glsl=dict.fromkeys(ALL, "{x} ? {y} : {z}"),
)


def _convert_numpy(x: np.ndarray, dtype: np.dtype, weak_type: bool) -> np.ndarray:
    x = widened(x if dtype in COMPLEX or dtype == BOOL else x.real)
    if x.dtype.kind != "f" or dtype not in INTEGERS:
        return x  # The evaluator gives every result its declared dtype.
    limits, exact = np.iinfo(dtype), np.nan_to_num(x.astype(np.float64))
    inside = np.where((exact > limits.min) & (exact < limits.max), exact, 0).astype(dtype)
    ends = np.array([limits.min, limits.max], dtype)
    return np.where(exact <= limits.min, ends[0], np.where(exact >= limits.max, ends[1], inside))


def _convert_type(x: ArrayType, dtype: np.dtype, weak_type: bool) -> ArrayType:
    if dtype is KEY:
        raise DTypeError(
            f"{x} cannot be converted to random keys.", "use `random.key` or `random.wrap_key_data`."
        )
    return ArrayType(x.shape, dtype, weak_type)


# Floats saturate when they become integers, and NaN becomes 0. A complex number loses its imaginary part.
# The compiler writes this one's GLSL.
convert_p: Elementwise = Elementwise(
    "convert",
    infer=_convert_type,
    numpy=_convert_numpy,
    jvp=(lambda tangent, out, x, **params: convert(tangent, **params),),
    transpose=(lambda cotangent, out, x, **params: convert(cotangent, x.dtype, x.weak_type),),
    batch=lambda x, **params: convert(x, **params),
    cost=0,
)


def convert(x: Tensor, dtype: np.dtype, weak_type: bool = False) -> Tensor:
    if x.dtype == dtype and x.weak_type == weak_type:
        return x
    return convert_p(x, dtype=dtype, weak_type=weak_type)


def _bitcast_type(x: ArrayType, dtype: np.dtype) -> ArrayType:
    if x.dtype.itemsize != dtype.itemsize or not REAL_NUMBERS.issuperset((x.dtype, dtype)):
        raise DTypeError(f"bitcast needs real dtypes of one width, but got {x} and {dtype}.")
    return x.with_dtype(dtype)


bitcast: Elementwise = Elementwise(
    "bitcast",
    infer=_bitcast_type,
    # The reference may hold float32 as float64.
    numpy=lambda x, dtype: (x if x.itemsize == dtype.itemsize else x.astype(np.float32)).view(dtype),
    batch=lambda x, dtype: bitcast(x, dtype=dtype),
)
