"""Arithmetic, logic, comparison and conversion, element by element."""

from collections.abc import Callable

import numpy as np

from vktrace import lax
from vktrace.core import dtypes
from vktrace.core.tensor import Tensor
from vktrace.jax_plugin._translation.known import known_scalar
from vktrace.jax_plugin._translation.operation import Operation
from vktrace.jax_plugin._translation.registry import rule
from vktrace.ops import elementwise as ew
from vktrace.ops import transcendental as real
from vktrace.ops import views
from vktrace.ops.complex import from_parts, imag, is_complex, magnitude
from vktrace.ops.complex import real as real_part


def like(x: Tensor, number: float) -> Tensor:
    """An array of the type of `x` that holds `number` everywhere."""
    return views.full(x.type, number)


def as_bits(x: Tensor, kind: str = "u") -> Tensor:
    """The same bits as unsigned ("u") or signed ("i") integers."""
    return from_bits(x, np.dtype(f"{kind}{x.itemsize}"))


def from_bits(x: Tensor, dtype: np.dtype) -> Tensor:
    return x if x.dtype == dtype else ew.bitcast(x, dtype=dtype)


def _or_logical(numeric: ew.Elementwise, logical: ew.Elementwise) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda x, y: (logical if x.dtype == dtypes.BOOL else numeric)(x, y)


def _may_divide_by_zero(y: Tensor) -> bool:
    return y.dtype in dtypes.INTEGERS and not known_scalar(y)


def _divide(x: Tensor, y: Tensor) -> Tensor:
    """For integers, XLA defines `x / 0` as all bits set."""
    if not _may_divide_by_zero(y):
        return ew.divide(x, y)
    return ew.select(ew.equal(y, like(y, 0)), ew.bitwise_not(like(x, 0)), ew.divide(x, y))


def _remainder(x: Tensor, y: Tensor) -> Tensor:
    """For integers, XLA defines `x % 0` as `x`."""
    if not _may_divide_by_zero(y):
        return ew.remainder(x, y)
    return ew.select(ew.equal(y, like(y, 0)), x, ew.remainder(x, y))


def _sign(x: Tensor) -> Tensor:
    """A zero keeps its sign."""
    return ew.select(ew.equal(x, like(x, 0)), x, ew.sign(x)) if x.dtype in dtypes.FLOATS else ew.sign(x)


def _shift_right(kind: str) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda x, count: from_bits(ew.shift_right(as_bits(x, kind), as_bits(count, kind)), x.dtype)


def _clamp(low: Tensor, x: Tensor, high: Tensor) -> Tensor:
    return ew.minimum(ew.maximum(x, views.broadcast_to(low, x.shape)), views.broadcast_to(high, x.shape))


# The operations that have no attributes to read, by their names in StableHLO.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "add": _or_logical(ew.add, ew.bitwise_or),
    "subtract": ew.subtract,
    "multiply": _or_logical(ew.multiply, ew.bitwise_and),
    "divide": _divide,
    "remainder": _remainder,
    "power": real.power,
    "negate": ew.negative,
    "abs": magnitude,
    "sign": _sign,
    "maximum": ew.maximum,
    "minimum": ew.minimum,
    "clamp": _clamp,
    "select": lambda condition, x, y: ew.select(views.broadcast_to(condition, x.shape), x, y),
    "floor": ew.floor,
    "ceil": ew.ceil,
    "round_nearest_even": ew.round_even,
    "round_nearest_afz": lax.round,
    "is_finite": ew.is_finite,
    "complex": from_parts,
    "real": real_part,
    "imag": imag,
    "and": ew.bitwise_and,
    "or": ew.bitwise_or,
    "xor": ew.bitwise_xor,
    "not": ew.bitwise_not,
    "shift_left": ew.shift_left,
    "shift_right_arithmetic": _shift_right("i"),
    "shift_right_logical": _shift_right("u"),
    "popcnt": ew.population_count,
    "count_leading_zeros": lax.clz,
    "exponential": real.exp,
    "exp2": real.exp2,
    "exponential_minus_one": real.expm1,
    "log": real.log,
    "log2": real.log2,
    "log_plus_one": real.log1p,
    "logistic": real.logistic,
    "sqrt": real.sqrt,
    "rsqrt": real.rsqrt,
    "cbrt": real.cbrt,
    "sine": real.sin,
    "cosine": real.cos,
    "tan": real.tan,
    "tanh": real.tanh,
    "atan2": real.arctan2,
}


@rule(*(f"stablehlo.{name}" for name in _FUNCTIONS))
def _function(op: Operation, *operands: Tensor) -> Tensor:
    return _FUNCTIONS[op.name.removeprefix("stablehlo.")](*operands)


def total_order(x: Tensor) -> Tensor:
    """Integers that are ordered as IEEE 754 orders these floats: -NaN, -inf, ..., -0, 0, ..., inf, NaN."""
    bits = as_bits(x, "i")
    all_but_sign = like(bits, np.iinfo(bits.dtype).max)
    return ew.select(ew.less(bits, like(bits, 0)), ew.bitwise_xor(bits, all_but_sign), bits)


_COMPARISONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "EQ": ew.equal,
    "NE": ew.not_equal,
    "LT": ew.less,
    "LE": ew.less_equal,
    "GT": lambda x, y: ew.less(y, x),
    "GE": lambda x, y: ew.less_equal(y, x),
}


@rule("stablehlo.compare")
def _compare(op: Operation, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype in dtypes.FLOATS and op.get("compare_type") == "TOTALORDER":
        x, y = total_order(x), total_order(y)
    return _COMPARISONS[op["comparison_direction"]](x, y)


@rule("stablehlo.convert")
def _convert(op: Operation, x: Tensor) -> Tensor:
    return ew.convert(x, op.result_type.dtype)


@rule("stablehlo.bitcast_convert")
def _bitcast(op: Operation, x: Tensor) -> Tensor:
    dtype = op.result_type.dtype
    if x.shape == op.result_type.shape:
        return from_bits(x, dtype)
    if is_complex(x):
        sides = [views.reshape(part(x), (*x.shape, 1)) for part in (real_part, imag)]
        words = lax.bitcast_convert_type(views.concatenate(sides, x.ndim), dtypes.UINT32)
        words = views.reshape(words, (op.result_type.size, 2, dtype.itemsize // 8))
        parts = views.reshape(
            lax.bitcast_convert_type(words, dtypes.real_of(dtype)), (*op.result_type.shape, 2)
        )
        return from_parts(parts[..., 0], parts[..., 1])
    # A boolean is one bit wide here, and the lowest bit comes first.
    if dtype == dtypes.BOOL:
        shape = op.result_type.shape
        bits = views.restore_axes(as_bits(x), [x.ndim], shape)
        shifted = ew.shift_right(bits, ew.convert(views.iota(shape, -1), bits.dtype))
        return ew.convert(ew.bitwise_and(shifted, like(bits, 1)), dtype)
    if x.dtype == dtypes.BOOL:
        unsigned = np.dtype(f"u{dtype.itemsize}")
        placed = ew.shift_left(ew.convert(x, unsigned), ew.convert(views.iota(x.shape, -1), unsigned))
        return from_bits(lax.reduce_or(placed, [x.ndim - 1]), dtype)
    return lax.bitcast_convert_type(x, dtype)
