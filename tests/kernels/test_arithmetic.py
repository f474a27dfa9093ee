"""Float arithmetic, comparisons and rounding follow IEEE 754, whatever the driver would like to assume."""

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.kernels.sweeps import (
    SPECIAL,
    all_pairs,
    any_floats,
    around,
    assert_same,
    assert_within,
    on_device,
    without_subnormals,
)
from vktrace.core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from vktrace.ops import elementwise as ops

each_float = pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16, BFLOAT16], ids=str)


@pytest.fixture
def operands(rng):
    cases = [all_pairs(SPECIAL), any_floats(rng, 200_000).reshape(2, -1), rng.normal(size=(2, 50_000))]
    return np.concatenate(cases, axis=1, dtype=np.float32)


def test_sums_and_products_round_correctly(operands):
    x, y = operands
    results = on_device(lambda x, y: [ops.add(x, y), ops.subtract(x, y), ops.multiply(x, y)], x, y)
    for actual, reference in zip(results, (np.add, np.subtract, np.multiply), strict=True):
        assert_within(0.5, actual, reference(x, y, dtype=np.float64), x, y)


def test_quotients(operands):
    x, y = operands
    actual, exact = on_device(lambda x, y: ops.divide(x, y), x, y), np.divide(x, y, dtype=np.float64)
    assert_within(3, actual, exact, x, y)
    usual = (np.abs(x) > 1e-29) & (np.abs(exact) > 1e-29)
    assert_within(0.501, actual[usual], exact[usual], x[usual], y[usual])


def test_representable_quotients_are_exact(rng):
    quotients, divisors = rng.integers(1, 4096, (2, 50_000)) * 2.0 ** rng.integers(-40, 40, (2, 50_000))
    same = np.abs(any_floats(rng, 50_000))
    same = same[np.isfinite(same) & (same > 0)]
    x, y = np.concatenate([(quotients * divisors, divisors), (same, same)], axis=1, dtype=np.float32)
    assert_same(on_device(lambda x, y: ops.divide(x, y), x, y), x / y, x, y)


def test_representable_quotients_by_a_literal_are_exact():
    divisors = [3, 7, 10, 41, 255]
    x = np.arange(-3000, 3000, dtype=np.float32)
    for actual in on_device(lambda x: [x * divisor / divisor for divisor in divisors], x):
        assert_same(actual, x, x)


@pytest.mark.parametrize("literal", [1, 20, -3, 0.1, 1e17, 3e-17, 1e30])
def test_quotients_with_a_literal_keep_the_bounds(operands, literal):
    x, literal = operands[0], float(np.float32(literal))
    by_literal, of_literal = on_device(lambda x: [x / literal, literal / x], x)
    wide = x.astype(np.float64)
    for actual, exact in (by_literal, wide / literal), (of_literal, literal / wide):
        assert_within(3, actual, exact, x)
        usual = (np.abs(x) > 1e-29) & (np.abs(exact) > 1e-29)
        assert_within(0.501, actual[usual], exact[usual], x[usual])


def test_powers_with_a_literal_exponent_keep_the_bound(operands):
    x, exponents = operands[0], [-2.0, -1.5, -1.0, -0.5, 0.5, 1.0, 1.5, 2.0, 3.0]
    results = on_device(lambda x: [vktrace.lax.pow(x, exponent) for exponent in exponents], x)
    for actual, exponent in zip(results, exponents, strict=True):
        assert_within(3, actual, np.power(x.astype(np.float64), np.full(x.shape, exponent)), x)


def test_remainders_are_exact(operands):
    x, y = operands
    assert_within(0, on_device(lambda x, y: ops.remainder(x, y), x, y), np.fmod(x, y, dtype=np.float64), x, y)


@each_float
def test_comparisons_and_extremes(dtype):
    x, y = all_pairs(SPECIAL.astype(dtype))
    names = ["equal", "not_equal", "less", "less_equal", "maximum", "minimum"]
    results = on_device(lambda x, y: [getattr(ops, name)(x, y) for name in names], x, y)
    for name, actual in zip(names, results, strict=True):
        expected = getattr(np, name)(x.astype(np.float32), y.astype(np.float32))
        # Which zero wins a tie differs between NumPy's builds, so zeros compare equal here.
        np.testing.assert_array_equal(actual.astype(expected.dtype), expected, err_msg=name)


def test_nan_survives_negated_comparisons_and_literal_bounds():
    def function(x, y):
        return [~(x < y), ~(x <= y), x != x, x == x, ops.maximum(x, x * 2), x.clip(0, 1), x.clip(0, None)]

    x, y = all_pairs(SPECIAL)
    expected = [~(x < y), ~(x <= y), x != x, x == x, np.maximum(x, x * 2), x.clip(0, 1), x.clip(0, None)]
    for actual, wanted in zip(on_device(function, x, y), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


@each_float
def test_signs_classes_and_rounding(rng, dtype):
    references = {
        ops.negative: np.negative,
        ops.absolute: np.abs,
        ops.sign: np.sign,
        ops.floor: np.floor,
        ops.ceil: np.ceil,
        ops.round_even: np.rint,
        ops.is_nan: np.isnan,
        ops.is_finite: np.isfinite,
    }
    halves = around([*np.arange(0.5, 9, 0.5), 2**22 + 0.5, 2**23], steps=2)
    x = np.concatenate([SPECIAL, halves, any_floats(rng, 5000)]).astype(dtype)
    results = on_device(lambda x: [primitive(x) for primitive in references], x)
    for actual, reference in zip(results, references.values(), strict=True):
        expected = reference(x.astype(np.float32))
        assert_same(actual, expected if expected.dtype == bool else expected.astype(dtype), x)


TEMPTATIONS = {
    "(x + y) - y": lambda x, y: (x + y) - y,
    "(x + 1e8) - 1e8": lambda x, y: (x + 1e8) - 1e8,
    "x * 1e30 * 1e-30": lambda x, y: x * 1e30 * 1e-30,
    "x - x": lambda x, y: x - x,
    "x * 0": lambda x, y: x * 0,
    "x + 0": lambda x, y: x + 0,
    "0 - x": lambda x, y: 0 - x,
    "0 / x": lambda x, y: 0 / x,
    "x / 0": lambda x, y: x / 0,
    "x / inf": lambda x, y: x / np.inf,
    "x * inf": lambda x, y: x * np.inf,
    "x + nan": lambda x, y: x + np.nan,
    "x * -0.0": lambda x, y: x * -0.0,
    "x * (y > 0)": lambda x, y: x * (y > 0),
}


@pytest.mark.parametrize("expression", TEMPTATIONS)
def test_the_driver_does_not_apply_the_algebra_of_real_numbers(expression):
    function, (x, y) = TEMPTATIONS[expression], all_pairs(SPECIAL)
    assert_same(without_subnormals(on_device(function, x, y)), without_subnormals(function(x, y)), x, y)


@pytest.mark.parametrize("name", ["isinf", "tanh", "arctan"])
@pytest.mark.parametrize(
    "joined",
    [
        lambda m, x: m.where(m.arange(3) == 0, -np.inf, x),
        lambda m, x: m.pad(x, 1, constant_values=-np.inf),
        lambda m, x: m.concatenate([x, m.full(1, -np.inf, np.float32)]),
    ],
    ids=["where", "pad", "concatenate"],
)
def test_minus_infinity_among_squares_is_still_negative(name, joined):
    def function(m, x):
        return getattr(m, name)(joined(m, x * x))

    x = np.float32([-1, 0.5, 3])
    np.testing.assert_allclose(vktrace.jit(lambda x: function(jnp, x))(x), function(np, x), rtol=1e-6)
