"""Each function against long double or mpmath, over all of float64. `pytest -rP` shows the errors."""

import mpmath
import numpy as np
import pytest

from tests.kernels import sweeps
from tests.kernels.sweeps import (
    all_pairs,
    assert_same,
    assert_special_literals_within,
    assert_within,
    on_device,
)
from tests.kernels.test_arithmetic import TEMPTATIONS
from vktrace.ops import elementwise as ops
from vktrace.ops import transcendental

COUNT = 10_000
F64, WIDE = np.float64, np.longdouble
# On Windows and on Apple's chips, long double is only float64.
if np.finfo(WIDE).nmant < 63:
    from numpy_quaddtype import QuadPrecDType

    WIDE = QuadPrecDType()
SPECIAL, HUGE = sweeps.special_values(F64), np.finfo(F64).max

# The bounds in ULP, which docs/numerics.md repeats.
ELEMENTARY = {
    **dict.fromkeys(["exp", "exp2", "log2", "log10", "cbrt"], 1),
    **dict.fromkeys(["expm1", "log", "log1p", "sin", "cos", "cosh", "arctan", "rsqrt"], 2),
    **dict.fromkeys(
        ["logistic", "tan", "sinh", "tanh", "arcsin", "arccos", "arcsinh", "arccosh", "arctanh"], 3
    ),
    "sqrt": 0.51,
}
REFERENCES = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: np.where(x < 0, np.exp(x) / (1 + np.exp(x)), 1 / (1 + np.exp(-x))),
}
# Where the functions change method, overflow or vanish.
SEAMS = [1e-290, 1e-200, 1e-17, 1e-8, 0.1875, 0.34657359027997264, 0.4375, 0.5, 0.55, 0.6875, 0.9375, 1, 2]
SEAMS += [0.5**0.5, 2**0.5, 20, 37.43, 40, 708.3964185322641, 709.782712893384, 710.4758600739439, 745.13]
SEAMS += [800, 1022, 1024, 2000, 2**20, 1e17, 1e154, 1e200]
# The float64 that is nearest to a multiple of pi / 2, and the like among those that take the short path.
NEAR_RIGHT_ANGLES = [6381956970095103 * 2.0**797, 45.553093477052, 91.106186954104, 642615.9188844458]


def any_floats(rng, count):
    return sweeps.any_floats(rng, count, F64)


def around(points, steps=32):
    return sweeps.around(points, steps, F64)


def flushed(x):
    return sweeps.without_subnormals(x, F64)


def by_mpmath(function, x):
    with mpmath.workprec(90):
        values = [mpmath.mpf(function(mpmath.mpf(float(each)))) for each in x]
        return np.array([mpmath.nstr(value, 22) for value in values], WIDE)


@pytest.fixture(scope="module")
def x():
    rng = np.random.default_rng(0)
    dense = [rng.uniform(-width, width, COUNT) for width in (1, 4, 40, 1100, 2e6)]
    near_one = 1 + rng.choice([-1, 1], COUNT) * 2 ** rng.uniform(-53, 0, COUNT)
    small = rng.choice([-1, 1], COUNT) * 2 ** rng.uniform(-60, 0, COUNT)
    right_angles = around([*np.arange(1, 1000) * np.pi / 2, *NEAR_RIGHT_ANGLES], steps=1)
    parts = [SPECIAL, any_floats(rng, 2 * COUNT), *dense, near_one, small, around(SEAMS), right_angles]
    return flushed(np.concatenate(parts))


@pytest.fixture
def operands(rng):
    cases = [all_pairs(SPECIAL), any_floats(rng, 4 * COUNT).reshape(2, -1), rng.normal(size=(2, COUNT))]
    return np.concatenate(cases, axis=1)


def test_every_function_has_a_bound():
    names = {each.name for each in vars(transcendental).values() if isinstance(each, ops.Elementwise)}
    others = {"select", "round_even", "erf", "erfc", "erf_inv", "lgamma", "arctan2", "power"}
    assert names - others == set(ELEMENTARY)


@pytest.mark.parametrize("name", ELEMENTARY)
def test_elementary_function(x, name):
    reference, primitive = REFERENCES.get(name) or getattr(np, name), getattr(transcendental, name)
    assert_within(ELEMENTARY[name], on_device(lambda x: primitive(x), x), reference(x.astype(WIDE)), x)


def test_error_functions(rng):
    spread = [rng.uniform(-6, 6, 600), rng.uniform(0, 27, 300), 10 ** rng.uniform(-300, 0, 50)]
    x = np.concatenate([*spread, around([0.5, 1, 26.5], 2), [np.inf, -np.inf, np.nan, -40]])
    erf, erfc = on_device(lambda x: [transcendental.erf(x), transcendental.erfc(x)], x)
    assert_within(2, erf, by_mpmath(mpmath.erf, x), x)
    assert_within(5, erfc, by_mpmath(mpmath.erfc, x), x)


def test_inverse_error_function(rng):
    spread = [rng.uniform(-1, 1, 300), 1 - 2 ** rng.uniform(-53, 0, 200), 10 ** rng.uniform(-300, 0, 50)]
    x, ends = (
        np.concatenate([*spread, around([0.1, 0.6], 2)]),
        np.array([0, -0.0, 1, -1, 1.5, np.inf, np.nan]),
    )
    actual = on_device(lambda x: transcendental.erf_inv(x), np.concatenate([ends, x]))
    assert_same(actual[:7], np.array([0, -0.0, np.inf, -np.inf, np.nan, np.nan, np.nan]), ends)
    # One step of Newton's method from a close answer gives the exact one.
    y = actual[7:]
    miss = np.where(abs(x) < 0.5, by_mpmath(mpmath.erf, y) - x, 1 - abs(x.astype(WIDE)))
    miss = np.where(abs(x) < 0.5, miss, np.sign(x) * (miss - by_mpmath(mpmath.erfc, abs(y))))
    assert_within(3, y, y - miss * np.exp(y.astype(WIDE) ** 2) * (np.pi**0.5 / 2), x)


def test_lgamma_and_digamma(rng):
    spread = [
        rng.uniform(0, 14, 600),
        10 ** rng.uniform(-300, 305, 100),
        around([0.5, 1, 1.5, 2, 2.5, 12], 2),
    ]
    right, left = (
        abs(np.concatenate(spread)),
        -np.concatenate([rng.uniform(0, 30, 300), 10.0 ** -np.arange(1, 30), 10.0 ** np.arange(15) + 0.3]),
    )
    poles = np.array([0, -0.0, -1, -7, -1e300, np.inf, -np.inf, HUGE])
    x = np.concatenate([right, left, poles])
    lgamma, digamma = on_device(lambda x: [transcendental.lgamma(x), transcendental.digamma(x)], x)
    assert (lgamma[-len(poles) :] == np.inf).all()
    x, lgamma, digamma = (each[: -len(poles)] for each in (x, lgamma, digamma))
    # Sums cancel near the zeros of both, so there the bounds are partly absolute.
    exact = by_mpmath(lambda x: mpmath.loggamma(x).real, x)
    assert_within(5, lgamma, exact, x, floor=np.where(x < 0, 16, 0))
    assert_within(5, digamma, by_mpmath(mpmath.digamma, x), x, floor=4)


def test_arithmetic(operands):
    x, y = operands
    names = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply, "remainder": np.fmod}
    *results, quotient = on_device(lambda x, y: [getattr(ops, n)(x, y) for n in [*names, "divide"]], x, y)
    for actual, reference in zip(results, names.values(), strict=True):
        assert_same(flushed(actual), flushed(reference(x, y)), x, y)
    exact = x.astype(WIDE) / y
    assert_within(1, quotient, exact, x, y)
    normal = abs(exact) >= np.finfo(F64).tiny
    assert_within(0.51, quotient[normal], exact[normal], x[normal], y[normal])


def test_remainders_by_significands_beside_a_power_of_two(rng):
    """Their residues, and the quotients on the way, are the numbers that split worst into halves."""
    significands = rng.choice([2.0**53 - 1, 2.0**52 + 9], (2, COUNT)) - rng.integers(0, 10, (2, COUNT))
    x, y = np.ldexp(significands, rng.integers(-1000, 970, (2, COUNT)))
    (rest,) = on_device(lambda x, y: [ops.remainder(x, y)], x, y)
    assert_same(flushed(rest), flushed(np.fmod(x, y)), x, y)


def test_representable_quotients_are_exact(rng):
    quotients, divisors = rng.integers(1, 2**26, (2, COUNT)) * 2.0 ** rng.integers(-480, 480, (2, COUNT))
    x = quotients * divisors
    actual, by_literal = on_device(lambda x, y, q: [x / y, q * 41 / 41], x, divisors, quotients)
    assert_same(actual, quotients, x, divisors)
    assert_same(by_literal, quotients, quotients)


def test_arctan2(operands):
    y, x = operands
    actual = on_device(lambda y, x: transcendental.arctan2(y, x), y, x)
    assert_within(2, actual, np.arctan2(y.astype(WIDE), x), y, x)


def test_power(rng, operands):
    bases = np.concatenate([np.abs(any_floats(rng, COUNT)), rng.uniform(0.5, 2, COUNT), around([1])])
    whole = np.array([(base, n) for base in range(-99, 100) for n in range(54) if abs(base**n) <= 2**53], F64)
    whole = np.concatenate([whole, [(2, n) for n in range(-1022, 1024)], [(n * n, 0.5) for n in range(300)]])
    cases = [
        whole.T,
        operands,
        (bases, rng.uniform(-750, 750, bases.size) / np.log(bases)),  # Results of every size.
        (rng.uniform(-9, 9, COUNT), rng.integers(-300, 300, COUNT)),
    ]
    x, y = flushed(np.concatenate(cases, axis=1))
    actual, exact = on_device(lambda x, y: transcendental.power(x, y), x, y), np.power(x.astype(WIDE), y)
    assert_within(2, actual, exact, x, y)
    assert_same(actual[: len(whole)], exact[: len(whole)].astype(F64), x, y)


def test_results_that_users_expect_to_be_exact():
    whole, exponents = np.arange(1.0, 200_000, 97), np.arange(-1022.0, 1024)
    cases = {
        "sqrt": ((whole * 400 + 1) ** 2, whole * 400 + 1),
        "cbrt": (-(whole**3), -whole),
        "exp": ([0], [1]),
        "exp2": (exponents, 2**exponents),
        "log2": (2**exponents, exponents),
        "log10": ([float(10**n) for n in range(23)], range(23)),
        "cos": ([0], [1]),
        "cosh": ([0], [1]),
        "tanh": ([-HUGE, -20, 20], [-1, -1, 1]),
        "erf": ([-HUGE, -6, -0.0, 0, 6], [-1, -1, -0.0, 0, 1]),
        "logistic": ([-800, 0, 40], [0, 0.5, 1]),
    }
    xs = [np.array(x, F64) for x, _ in cases.values()]
    results = on_device(
        lambda *xs: [getattr(transcendental, n)(x) for n, x in zip(cases, xs, strict=True)], *xs
    )
    for actual, x, (_, expected) in zip(results, xs, cases.values(), strict=True):
        assert_same(actual, np.array(expected, F64), x)


@pytest.mark.parametrize("name", ["power", "arctan2"])
def test_special_literals_in_either_place(name):
    assert_special_literals_within(2, name, SPECIAL, WIDE)


def test_comparisons_signs_classes_and_rounding(rng):
    names = ["equal", "not_equal", "less", "less_equal", "maximum", "minimum"]
    x, y = all_pairs(np.concatenate([SPECIAL, around([1], 1)]))
    results = on_device(lambda x, y: [getattr(ops, name)(x, y) for name in names], x, y)
    for name, actual in zip(names, results, strict=True):
        np.testing.assert_array_equal(actual, getattr(np, name)(x, y), err_msg=name)
    references = {name: getattr(np, name) for name in ("negative", "absolute", "sign", "floor", "ceil")}
    references |= {"round_even": np.rint, "is_nan": np.isnan, "is_finite": np.isfinite}
    halves = around([*np.arange(0.5, 9, 0.5), 2**31 + 0.5, 2**51 + 0.5, 2**52], steps=2)
    x = np.concatenate([SPECIAL, halves, any_floats(rng, 5000)])
    results = on_device(lambda x: [getattr(ops, name)(x) for name in references], x)
    for actual, reference in zip(results, references.values(), strict=True):
        assert_same(actual, reference(x), x)


def test_the_driver_does_not_apply_the_algebra_of_real_numbers():
    functions = [*TEMPTATIONS.values(), lambda x, y: x * 1e300 * 1e-300, lambda x, y: x * x - y * 3]
    x, y = all_pairs(np.concatenate([SPECIAL, [0.1, 3.3]]))
    results = on_device(lambda x, y: [function(x, y) for function in functions], x, y)
    for actual, function in zip(results, functions, strict=True):
        assert_same(flushed(actual), flushed(function(x, y)), x, y)
