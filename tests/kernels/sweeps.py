"""Arguments that cover float32, and the measure of a result's error."""

import numpy as np

import vktrace
import vktrace.numpy as jnp

TINY, HUGE = np.finfo(np.float32).tiny, np.finfo(np.float32).max
_MAGNITUDES = [0, TINY, 1e-20, 0.25, 0.5, 1, 1.5, 2, 3, 2**24 - 1, 2**24, 2**31, 1e20, HUGE, np.inf, np.nan]
SPECIAL = np.array([sign * value for value in _MAGNITUDES for sign in (1, -1.0)], np.float32)


def on_device(function, *arrays):
    """The results of the jitted function, on the host. Arguments keep their dtypes, even 64-bit ones."""
    results = vktrace.jit(function)(*(jnp.asarray(array, dtype=array.dtype) for array in arrays))
    return [np.asarray(each) for each in results] if isinstance(results, list) else np.asarray(results)


def without_subnormals(x):
    x = np.asarray(x, np.float32)
    return np.where(np.abs(x) < TINY, np.copysign(np.float32(0), x), x)


def any_floats(rng, count):
    """Random bit patterns, so that every exponent is as likely as any other."""
    x = rng.integers(0, 2**32, count, dtype=np.uint32).view(np.float32)
    return without_subnormals(np.where(np.isnan(x), np.float32(np.nan), x))


def around(points, steps=64):
    """Each point and its negative, with their nearest floats on both sides."""
    bits = np.abs(np.asarray(points, np.float32)).view(np.int32)[:, None] + np.arange(-steps, steps + 1)
    near = np.clip(bits, 0, 0x7F800000).astype(np.int32).view(np.float32).ravel()
    return without_subnormals(np.concatenate([near, -near]))


def all_pairs(values):
    x, y = np.meshgrid(values, values)
    return x.ravel(), y.ravel()


def ulp_errors(actual, exact, floor=0.0):
    """Errors in float32 spacings at `exact` (float64), or at `floor` if that is larger.

    A wrong NaN, infinity or sign of zero is infinitely wrong. A subnormal result may be zero instead.
    """
    with np.errstate(all="ignore"):
        rounded = exact.astype(np.float32)
        exponents = np.frexp(np.maximum(np.abs(exact), max(floor, TINY)))[1]
        errors = np.abs(actual - exact) / np.ldexp(1.0, exponents - 24)
        errors = np.where((np.abs(exact) < TINY * (1 + 1e-6)) & (actual == 0), 0, errors)
        is_special = ~np.isfinite(rounded) | ~np.isfinite(actual) | (exact == 0)
        errors = np.where(is_special, np.where(actual == rounded, 0, np.inf), errors)
        errors = np.where((actual == 0) & (np.signbit(actual) != np.signbit(exact)), np.inf, errors)
    return np.where(np.isnan(exact) & np.isnan(actual), 0, errors)


def assert_within(bound, actual, exact, *operands, floor=0.0):
    errors = ulp_errors(actual, exact, floor)
    worst = errors.argmax()
    where = ", ".join(str(operand[worst]) for operand in operands)
    report = f"{errors[worst]:.2f} ULP at ({where}): {actual[worst]!s} for {exact[worst]}"
    print(report)
    assert errors[worst] <= bound, report


def assert_same(actual, expected, *operands):
    """Equal dtypes and values, where NaN equals NaN and the two zeros differ."""
    assert actual.dtype == expected.dtype
    if actual.dtype.kind in "biu":
        is_wrong = actual != expected
    else:
        with np.errstate(invalid="ignore"):
            actual, expected = actual.astype(np.float32), expected.astype(np.float32)
        is_wrong = (actual.view(np.uint32) != expected.view(np.uint32)) & ~(
            np.isnan(actual) & np.isnan(expected)
        )
    cases = [
        tuple(each[i].item() for each in (*operands, actual, expected)) for i in np.flatnonzero(is_wrong)[:5]
    ]
    assert not cases, f"{is_wrong.sum()} wrong, such as (operands, actual, expected): {cases}"
