"""Elementwise functions of a complex `z = x + iy`, from real ones.

None overflows before its result does. On a branch cut, the sign of a zero chooses the side, as in NumPy. The
inverse functions follow Kahan, "Branch Cuts for Complex Elementary Functions" (1987).
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from vktrace.compiler.passes.simplify import producer
from vktrace.core import dtypes
from vktrace.core.primitive import Primitive, Rule, constant
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops import transcendental as of
from vktrace.ops.complex import (
    divided,
    from_parts,
    imag,
    is_complex,
    magnitude_p,
    real,
    scaled,
    size_of,
    squared_magnitude,
)
from vktrace.ops.promotion import choose
from vktrace.ops.views import broadcast_p, full, reshape_p, zeros


def _parts(z: Tensor) -> tuple[Tensor, Tensor]:
    return real(z), imag(z)


def _is_infinite(x: Tensor) -> Tensor:
    return abs(x) == math.inf


def _with_sign_of(size: Tensor, source: Tensor) -> Tensor:
    """The reciprocal tells the two zeros apart."""
    return choose((source < 0) | (1 / source < 0), -size, size)


def _times(factor: Tensor, wave: Tensor) -> Tensor:
    """A sine that is zero stays so, even if the other factor has overflowed."""
    return choose((wave == 0) & ~ew.is_finite(factor), choose(factor < 0, -wave, wave), factor * wave)


def _turned(function: Rule, z: Tensor) -> Tensor:
    """`-i function(iz)`, which makes a circular function of an odd hyperbolic one, and the reverse."""
    x, y = _parts(function(from_parts(-imag(z), real(z))))
    return from_parts(y, -x)


def _larger_part(z: Tensor) -> Tensor:
    return ew.maximum(abs(real(z)), abs(imag(z)))


def _scale_for(z: Tensor) -> Tensor:
    """An even power of two, after which the squares of the parts neither overflow nor turn subnormal."""
    larger, step = _larger_part(z), np.finfo(z.dtype).maxexp // 16
    up, down = (full(larger.type, 2.0**power) for power in (11 * step, -11 * step))
    return choose(larger > 2.0 ** (6 * step), down, choose(larger < 2.0 ** (-6 * step), up, 1))


def _has_infinite_part(z: Tensor) -> Tensor:
    return _is_infinite(real(z)) | _is_infinite(imag(z))


def _unless_infinite(z: Tensor, size: Tensor) -> Tensor:
    """A number with an infinite part is infinitely large, even if the other is NaN."""
    return choose(_has_infinite_part(z), math.inf, size)


def _magnitude(z: Tensor) -> Tensor:
    scale = _scale_for(z)
    return _unless_infinite(z, of.sqrt(squared_magnitude(scaled(z, scale))) / scale)


def _multiply(z: Tensor, w: Tensor) -> Tensor:
    (a, b), (c, d) = _parts(z), _parts(w)
    return from_parts(a * c - b * d, a * d + b * c)


def _room_for(z: Tensor) -> Tensor:
    """A factor after which the parts' sum cannot overflow, and no term that matters is subnormal."""
    limits, larger = np.finfo(z.dtype), _larger_part(z)
    up = 4.0**limits.nmant
    inside = choose(larger < float(limits.tiny) * up, up, full(larger.type, 1))
    return choose(larger > float(limits.max) / 2, 0.5, inside)


def _is_known_zero(x: Tensor) -> bool:
    """As the imaginary part of a real operand is, after promotion and broadcasting."""
    while made := producer(x, broadcast_p) or producer(x, reshape_p):
        x = made.operand
    made = producer(x, constant)
    return made is not None and not x.ndim and not made.params["value"].to_host()


def _divide(z: Tensor, w: Tensor) -> Tensor:
    """Smith's method, which divides by the divisor's larger part first."""
    if _is_known_zero(imag(w)):
        return divided(z, real(w))
    z_room, w_room = _room_for(z), _room_for(w)
    (a, b), (c, d) = _parts(scaled(z, z_room)), _parts(scaled(w, w_room))
    is_flat = abs(c) >= abs(d)
    large, small = choose(is_flat, c, d), choose(is_flat, d, c)
    ratio = small / large
    above = choose(
        is_flat, from_parts(a + b * ratio, b - a * ratio), from_parts(a * ratio + b, b * ratio - a)
    )
    quotient = scaled(divided(above, large + small * ratio), w_room / z_room)
    return choose(large == 0, divided(z, abs(large)), quotient)


def _sign(z: Tensor) -> Tensor:
    near = scaled(z, _scale_for(z))
    return choose(z == 0, z, divided(near, of.sqrt(squared_magnitude(near))))


def _sqrt(z: Tensor) -> Tensor:
    (x, y), scale = _parts(z), _scale_for(z)
    near = scaled(z, scale)
    large = of.sqrt(0.5 * (abs(real(near)) + of.sqrt(squared_magnitude(near)))) / of.sqrt(scale)
    large = _unless_infinite(z, large)
    small = choose(large == 0, 0, 0.5 * (abs(y) / large))
    root = from_parts(choose(x < 0, small, large), _with_sign_of(choose(x < 0, large, small), y))
    return choose(_is_infinite(y), from_parts(abs(y), y), root)


def _log_of_magnitude(z: Tensor, excess: Tensor) -> Tensor:
    """`excess` is `|z|^2 - 1`, which is more accurate near the unit circle."""
    scale = _scale_for(z)
    far = 0.5 * of.log(squared_magnitude(scaled(z, scale))) - of.log(scale)
    return _unless_infinite(z, choose(abs(excess) < 0.75, 0.5 * of.log1p(excess), far))


def _log(z: Tensor) -> Tensor:
    x, y = _parts(z)
    large, small = ew.maximum(abs(x), abs(y)), ew.minimum(abs(x), abs(y))
    return from_parts(_log_of_magnitude(z, (large - 1) * (large + 1) + small * small), of.arctan2(y, x))


def _log1p(z: Tensor) -> Tensor:
    x, y = _parts(z)
    return from_parts(_log_of_magnitude(from_parts(1 + x, y), x * (2 + x) + y * y), of.arctan2(y, 1 + x))


def _grown(x: Tensor, growths: tuple[Rule, Rule], y: Tensor) -> Tensor:
    """`first(x) cos(y) + i second(x) sin(y)`. Far out, both functions grow as `exp(|x|)`, in two factors."""
    edge = math.floor(math.log(float(np.finfo(x.dtype).max)))
    beyond = choose((x > edge) | ((x < -edge) & (growths[0] is not of.exp)), abs(x) - edge, 0)
    near, rest = choose(beyond > 0, ew.sign(x) * edge, x), of.exp(beyond)
    waves = zip(growths, (of.cos(y), of.sin(y)), strict=True)
    return from_parts(*(_times(rest, _times(growth(near), wave)) for growth, wave in waves))


def _exp(z: Tensor) -> Tensor:
    x, y = _parts(z)
    return choose((x == -math.inf) & ~ew.is_finite(y), 0, _grown(x, (of.exp, of.exp), y))


def _expm1(z: Tensor) -> Tensor:
    (x, y), whole = _parts(z), _exp(z)
    near = of.expm1(x) * of.cos(y) - 2 * of.sin(0.5 * y) ** 2
    found = from_parts(choose(abs(x) < 1, near, real(whole) - 1), imag(whole))
    return choose(ew.is_finite(y), found, complex(math.nan, math.nan))  # As in NumPy and JAX, unlike `exp`.


def _exp2(z: Tensor) -> Tensor:
    size, angle = of.exp2(real(z)), imag(z) * math.log(2)
    return from_parts(size * of.cos(angle), _times(size, of.sin(angle)))


def _logistic(z: Tensor) -> Tensor:
    decay = _exp(choose(real(z) < 0, z, -z))
    return choose(real(z) < 0, decay, 1) / (1 + decay)


def _power(z: Tensor, w: Tensor) -> Tensor:
    at_zero = choose(real(w) > 0, zeros(z.type), complex(math.nan, math.nan))
    return choose(w == 0, 1, choose(z == 0, at_zero, _exp(w * _log(z))))


def _tanh(z: Tensor) -> Tensor:
    x, y = _parts(z)
    t, s = of.tan(y), of.sinh(x)
    beta = 1 + t * t
    near = divided(from_parts(beta * of.sqrt(1 + s * s) * s, t), 1 + beta * s * s)
    decay = of.exp(-2 * abs(x))
    far = from_parts(ew.sign(x), choose(ew.is_finite(y), 4 * t / beta, 0) * decay)
    is_far = (abs(x) > (20 if x.dtype == dtypes.FLOAT64 else 10)) & (ew.is_finite(y) | ~ew.is_finite(x))
    return choose(is_far, far, near)


def _arcsinh_of_dot(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
    """`arcsinh(a b + c d)`, for terms of one sign whose sum may be just out of range."""
    quarter = a * (0.25 * b) + c * (0.25 * d)
    is_huge = abs(quarter) > 1e20
    size = of.arcsinh(choose(is_huge, quarter, a * b + c * d))
    return choose(is_huge, size + ew.sign(quarter) * math.log(4), size)


def _roots_around(z: Tensor) -> tuple[Tensor, ...]:
    """The parts of `sqrt(1 - z)` and of `sqrt(1 + z)`."""
    x, y = _parts(z)
    return *_parts(_sqrt(from_parts(1 - x, -y))), *_parts(_sqrt(from_parts(1 + x, y)))


def _unless_far(z: Tensor, value: Tensor, limit: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    return choose(_has_infinite_part(z), limit(*_parts(z)), value)


def _infinite_like(y: Tensor) -> Tensor:
    return _with_sign_of(full(y.type, math.inf), y)


def _arcsin(z: Tensor) -> Tensor:
    a, b, c, d = _roots_around(z)
    value = from_parts(of.arctan2(real(z), a * c - b * d), _arcsinh_of_dot(a, d, -b, c))
    # The roots halve the imaginary part, which would flush the smallest numbers to zero.
    value = choose(size_of(z) < 1e-9, z, value)
    return _unless_far(z, value, lambda x, y: from_parts(of.arctan2(x, abs(y)), _infinite_like(y)))


def _arccos(z: Tensor) -> Tensor:
    a, b, c, d = _roots_around(z)
    value = from_parts(2 * of.arctan2(a, c), _arcsinh_of_dot(c, b, -d, a))
    return _unless_far(z, value, lambda x, y: from_parts(of.arctan2(abs(y), x), -_infinite_like(y)))


def _arccosh(z: Tensor) -> Tensor:
    angle, growth = _parts(_arccos(z))
    return from_parts(abs(growth), _with_sign_of(angle, imag(z)))


def _arctanh(z: Tensor) -> Tensor:
    x, y = _parts(z)
    distance = _magnitude(from_parts(1 - abs(x), y))
    # log(|1 + z| / |1 - z|) / 2, in a form that neither cancels nor overflows.
    close = 0.5 * (of.log(_magnitude(from_parts(1 + abs(x), y))) - of.log(distance))
    size = choose(distance < 0.5, close, 0.25 * of.log1p(4 * (abs(x) / distance / distance)))
    angle = 0.5 * (of.arctan2(y, 1 + x) + of.arctan2(y, 1 - x))
    angle = choose(_is_infinite(y), ew.sign(y) * (math.pi / 2), angle)
    return from_parts(_with_sign_of(choose(_is_infinite(distance), 0, size), x), angle)


def _arctan2(y: Tensor, x: Tensor) -> Tensor:
    return -1j * _log((x + 1j * y) / _sqrt(x * x + y * y))


def _equal(z: Tensor, w: Tensor) -> Tensor:
    return (real(z) == real(w)) & (imag(z) == imag(w))


def _ordered(compare: Rule, z: Tensor, w: Tensor) -> Tensor:
    """By the real parts, and then by the imaginary ones. A NaN in either makes it false."""
    (a, b), (c, d) = _parts(z), _parts(w)
    return choose(a == c, compare(b, d), (a < c) & ~ew.is_nan(b) & ~ew.is_nan(d))


def _convert(x: Tensor, dtype: np.dtype, weak_type: bool) -> Tensor:
    if dtype == dtypes.BOOL:
        return ew.convert(real(x), dtype) | ew.convert(imag(x), dtype)
    part = ew.convert(real(x), dtypes.real_of(dtype), weak_type)
    if dtype not in dtypes.COMPLEX:
        return part
    return from_parts(part, ew.convert(imag(x), part.dtype, weak_type) if is_complex(x) else zeros(part.type))


RULES: dict[Primitive, Rule] = {
    ew.multiply: _multiply,
    ew.divide: _divide,
    ew.sign: _sign,
    ew.convert_p: _convert,
    ew.equal: _equal,
    ew.not_equal: lambda z, w: ~_equal(z, w),
    ew.less: partial(_ordered, ew.less),
    ew.less_equal: partial(_ordered, ew.less_equal),
    ew.maximum: lambda z, w: choose(ew.is_nan(z) | ((z >= w) & ~ew.is_nan(w)), z, w),
    ew.minimum: lambda z, w: choose(ew.is_nan(z) | ((z <= w) & ~ew.is_nan(w)), z, w),
    ew.is_nan: lambda z: ew.is_nan(real(z)) | ew.is_nan(imag(z)),
    ew.is_finite: lambda z: ew.is_finite(real(z)) & ew.is_finite(imag(z)),
    magnitude_p: _magnitude,
    of.sqrt: _sqrt,
    of.rsqrt: lambda z: 1 / _sqrt(z),
    of.exp: _exp,
    of.exp2: _exp2,
    of.expm1: _expm1,
    of.logistic: _logistic,
    of.power: _power,
    of.log: _log,
    of.log2: lambda z: divided(_log(z), math.log(2)),
    of.log10: lambda z: divided(_log(z), math.log(10)),
    of.log1p: _log1p,
    of.sinh: lambda z: _grown(real(z), (of.sinh, of.cosh), imag(z)),
    of.cosh: lambda z: _grown(real(z), (of.cosh, of.sinh), imag(z)),
    of.tanh: _tanh,
    of.sin: partial(_turned, of.sinh),
    of.cos: lambda z: of.cosh(from_parts(-imag(z), real(z))),
    of.tan: partial(_turned, of.tanh),
    of.arcsin: _arcsin,
    of.arccos: _arccos,
    of.arctan: partial(_turned, _arctanh),
    of.arcsinh: partial(_turned, _arcsin),
    of.arccosh: _arccosh,
    of.arctanh: _arctanh,
    of.arctan2: _arctan2,
}
