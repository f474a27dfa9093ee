"""Operations that are defined by how they round."""

import ml_dtypes

from vktrace.core import dtypes
from vktrace.core.tensor import Tensor
from vktrace.jax_plugin._translation.elementwise import as_bits, from_bits, like
from vktrace.jax_plugin._translation.operation import Operation
from vktrace.jax_plugin._translation.registry import rule
from vktrace.ops import elementwise as ew


@rule("stablehlo.reduce_precision")
def _reduce_precision(op: Operation, x: Tensor) -> Tensor:
    """Rounds the mantissa to even. An exponent that no longer fits gives an infinity or a zero."""
    own, bits = ml_dtypes.finfo(x.dtype), as_bits(x)
    dropped, exponent_bits = own.nmant - op["mantissa_bits"], op["exponent_bits"]
    if dropped <= 0 and exponent_bits >= own.nexp:
        return x
    if dropped > 0:
        bits = (bits + ((bits >> dropped) & 1) + ((1 << dropped - 1) - 1)) >> dropped << dropped
    if exponent_bits < own.nexp:
        bias, reach = (1 << own.nexp - 1) - 1, (1 << exponent_bits - 1) - 1
        exponent, zero = (bits >> own.nmant) & (2 * bias + 1), bits & like(bits, 1 << own.bits - 1)
        bits = ew.select(exponent > bias + reach, zero | ((2 * bias + 1) << own.nmant), bits)
        bits = ew.select(exponent <= bias - reach, zero, bits)
    return ew.select(ew.is_nan(x), x, from_bits(bits, x.dtype))


def _exact_sum(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The rounded sum, and what the rounding lost (Knuth)."""
    total = x + y
    from_y = total - x
    return total, (x - (total - from_y)) + (y - from_y)


def _upper_half(x: Tensor) -> Tensor:
    """Of float64's 53 bits, only a rounded half leaves a rest that is as short."""
    bits = as_bits(x)
    if x.dtype == dtypes.FLOAT32:
        return from_bits(bits >> 12 << 12, x.dtype)
    cut, rounded = (from_bits(each >> 27 << 27, x.dtype) for each in (bits, bits + (1 << 26)))
    return ew.select(ew.is_finite(rounded), rounded, cut)


def _exact_product(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The same for a product, from halves whose products are exact (Dekker)."""
    x_high, y_high = _upper_half(x), _upper_half(y)
    x_low, y_low, product = x - x_high, y - y_high, x * y
    return product, x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low


def _sum_rounded_to_odd(x: Tensor, y: Tensor) -> Tensor:
    """An inexact sum gets an odd last bit, so that a later rounding does not take it for a tie."""
    total, lost = _exact_sum(x, y)
    bits = as_bits(total, "i")
    neighbour = ew.select((lost > 0) == (total > 0), bits + 1, bits - 1)
    moves = (lost != 0) & ew.is_finite(lost) & ((bits & 1) == 0)
    return ew.select(moves, from_bits(neighbour, total.dtype), total)


@rule("stablehlo.fma")
def _fused_multiply_add(op: Operation, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """GLSL's `fma` may round twice. This rounds once, by the method of Boldo and Melquiond (2008)."""
    dtype = a.dtype
    if dtype in dtypes.COMPLEX:
        return a * b + c
    a, b, c = (ew.convert(x, dtypes.widened(dtype)) for x in (a, b, c))
    # A product just past the largest float may come back into range with the sum.
    scale = ew.select(ew.is_finite(a * b), like(a, 1), like(a, 0.25))
    product, product_lost = _exact_product(a * scale, b)
    if dtype in dtypes.HALVES:
        return ew.convert(_sum_rounded_to_odd(product, c * scale) / scale, dtype)
    total, sum_lost = _exact_sum(product, c * scale)
    rest = _sum_rounded_to_odd(sum_lost, product_lost)
    return ew.select(ew.is_finite(rest) & (rest != 0), total + rest, total) / scale
