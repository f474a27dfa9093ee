"""Arguments that cover float32 or float64, and the measure of a result's error."""

import numpy as np

import vktrace
import vktrace.numpy as jnp
from vktrace.core.options import exact_dtypes
from vktrace.ops import transcendental
from vktrace.ops.views import full


def special_values(dtype):
    limits, whole = np.finfo(dtype), 2 ** (np.finfo(dtype).nmant + 1)
    small, large = [0, limits.tiny, 1e-20, 0.25, 0.5], [whole - 1, whole, 2**31, 1e20, limits.max]
    magnitudes = [*small, 1, 1.5, 2, 3, *large, np.inf, np.nan]
    return np.array([sign * value for value in magnitudes for sign in (1, -1.0)], dtype)


TINY, HUGE = np.finfo(np.float32).tiny, np.finfo(np.float32).max
SPECIAL = special_values(np.float32)


def on_device(function, *arrays):
    """The results of the jitted function, on the host. Arguments keep their dtypes, even 64-bit ones."""
    with exact_dtypes():
        results = vktrace.jit(function)(*(jnp.asarray(array, dtype=array.dtype) for array in arrays))
    return [np.asarray(each) for each in results] if isinstance(results, list) else np.asarray(results)


def without_subnormals(x, dtype=np.float32):
    x = np.asarray(x, dtype)
    return np.where(np.abs(x) < np.finfo(dtype).tiny, np.copysign(np.zeros_like(x), x), x)


def any_floats(rng, count, dtype=np.float32):
    """Random bit patterns, so that every exponent is as likely as any other."""
    bits = np.finfo(dtype).bits
    x = rng.integers(0, 2**bits, count, dtype=f"uint{bits}").view(dtype)
    return without_subnormals(np.where(np.isnan(x), np.nan, x), dtype)


def around(points, steps=64, dtype=np.float32):
    """Each point and its negative, with their nearest floats on both sides."""
    word = f"int{np.finfo(dtype).bits}"
    bits = np.abs(np.asarray(points, dtype)).view(word)[:, None] + np.arange(-steps, steps + 1)
    near = np.clip(bits, 0, np.array(np.inf, dtype).view(word)).astype(word).view(dtype).ravel()
    return without_subnormals(np.concatenate([near, -near]), dtype)


def all_pairs(values):
    x, y = np.meshgrid(values, values)
    return x.ravel(), y.ravel()


def ulp_errors(actual, exact, floor=0.0):
    """Errors in spacings of `actual`'s dtype at `exact`, which is wider, or at `floor` if that is larger.

    A wrong NaN, infinity or sign of zero is infinitely wrong. A subnormal result may be zero instead.
    """
    limits = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        rounded = exact.astype(actual.dtype)
        exponents = np.frexp(np.maximum(np.abs(exact), np.maximum(floor, limits.tiny)))[1]
        errors = np.abs(actual - exact) / np.ldexp(1.0, exponents - limits.nmant - 1)
        errors = np.where((np.abs(exact) < limits.tiny * (1 + 8 * limits.eps)) & (actual == 0), 0, errors)
        is_special = ~np.isfinite(rounded) | ~np.isfinite(actual) | (exact == 0)
        errors = np.where(is_special, np.where(actual == rounded, 0, np.inf), errors)
        errors = np.where((actual == 0) & (np.signbit(actual) != np.signbit(exact)), np.inf, errors)
    return np.where(np.isnan(exact) & np.isnan(actual), 0, errors)


def assert_within(bound, actual, exact, *operands, floor=0.0):
    errors = ulp_errors(actual, exact, floor)
    worst = errors.argmax()
    where = ", ".join(str(operand[worst]) for operand in operands)
    report = f"{errors[worst]:.2f} ULP at ({where}): {actual[worst]!s} for {exact[worst]!s}"
    print(report)
    assert errors[worst] <= bound, report


def assert_special_literals_within(bound, name, special, wide):
    """A driver simplifies a function around a literal, and must not lose its special cases."""
    primitive, literals = getattr(transcendental, name), [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, np.inf, np.nan]

    def cases(x, fill):
        return [pair for value in literals for pair in ((x, fill(value)), (fill(value), x))]

    results = on_device(lambda x: [primitive(*pair) for pair in cases(x, lambda c: full(x.type, c))], special)
    for actual, (x, y) in zip(results, cases(special, lambda c: np.full_like(special, c)), strict=True):
        assert_within(bound, actual, getattr(np, name)(x.astype(wide), y.astype(wide)), x, y)


def assert_same(actual, expected, *operands):
    """Equal dtypes and values, where NaN equals NaN and the two zeros differ."""
    assert actual.dtype == expected.dtype
    if actual.dtype.kind == "c":
        assert_same(actual.imag, expected.imag, *operands)
        actual, expected = actual.real, expected.real
    if actual.dtype.kind in "biu":
        is_wrong = actual != expected
    else:
        with np.errstate(invalid="ignore"):
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        is_wrong = (actual.view(np.uint64) != expected.view(np.uint64)) & ~(
            np.isnan(actual) & np.isnan(expected)
        )
    cases = [
        tuple(each[i].item() for each in (*operands, actual, expected)) for i in np.flatnonzero(is_wrong)[:5]
    ]
    assert not cases, f"{is_wrong.sum()} wrong, such as (operands, actual, expected): {cases}"
