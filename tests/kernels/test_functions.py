"""Each function of real analysis against float64, over all of float32. `pytest -rP` shows the errors."""

import numpy as np
import pytest
from scipy import special

import vktrace
from tests.kernels.sweeps import (
    HUGE,
    SPECIAL,
    all_pairs,
    any_floats,
    around,
    assert_same,
    assert_special_literals_within,
    assert_within,
    on_device,
    without_subnormals,
)
from vktrace.ops import transcendental
from vktrace.ops.elementwise import Elementwise

COUNT = 50_000

# The reference and the bound in ULP, which docs/numerics.md repeats.
UNARY = {
    "exp": (np.exp, 1.5),
    "exp2": (np.exp2, 1.5),
    "expm1": (np.expm1, 2.5),
    "log": (np.log, 1.5),
    "log2": (np.log2, 2.5),
    "log10": (np.log10, 1),
    "log1p": (np.log1p, 2),
    "sqrt": (np.sqrt, 3),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 2),
    "cbrt": (np.cbrt, 1),
    "logistic": (special.expit, 4),
    "sin": (np.sin, 3),
    "cos": (np.cos, 3),
    "tan": (np.tan, 4),
    "arcsin": (np.arcsin, 3),
    "arccos": (np.arccos, 2),
    "arctan": (np.arctan, 3),
    "sinh": (np.sinh, 3),
    "cosh": (np.cosh, 2),
    "tanh": (np.tanh, 3),
    "arcsinh": (np.arcsinh, 4),
    "arccosh": (np.arccosh, 4),
    "arctanh": (np.arctanh, 3),
    "erf": (special.erf, 2),
    "erfc": (special.erfc, 5),
    "erf_inv": (lambda x: np.copysign(special.erfinv(x), x), 4),
}
# Where the functions change method, overflow or vanish.
SEAMS = [1e-30, 1e-8, 0.25, 0.5, 0.70710678, 0.75, 0.9908, 1, 1.4142135, 1.5, 2, 4, 9.2, 10, 18, 87.33654]
SEAMS += [88.72284, 89.41599, 126, 128, 6400, 1e7, 1e8, 1e30, 1e38]
# Floats that lie unusually close to a multiple of pi / 2, so that reducing them cancels the most bits.
NEAR_RIGHT_ANGLES = [252.89821, 505.79642, 52516.434, 2.1999385e10, 7.729179e28]


@pytest.fixture(scope="module")
def x():
    rng = np.random.default_rng(0)
    dense = [rng.uniform(-width, width, COUNT) for width in (1, 4, 12, 130, 7000)]
    near_one = 1 + rng.choice([-1, 1], COUNT) * 2 ** rng.uniform(-24, 0, COUNT)
    right_angles = around([*np.arange(1, 4200) * np.pi / 2, *NEAR_RIGHT_ANGLES], steps=1)
    parts = [SPECIAL, any_floats(rng, 2 * COUNT), *dense, near_one, around(SEAMS), right_angles]
    return without_subnormals(np.concatenate(parts))


def test_every_function_has_a_bound():
    names = {each.name for each in vars(transcendental).values() if isinstance(each, Elementwise)}
    assert names - {"select", "round_even"} == {*UNARY, "lgamma", "arctan2", "power"}


@pytest.mark.parametrize("name", UNARY)
def test_unary_function(x, name):
    reference, bound = UNARY[name]
    primitive = getattr(transcendental, name)
    assert_within(bound, on_device(lambda x: primitive(x), x), reference(x.astype(np.float64)), x)


def test_lgamma(x):
    actual = on_device(lambda x: transcendental.lgamma(x), x)
    exact = np.where(np.isinf(x), np.inf, special.gammaln(x.astype(np.float64)))
    left = x < 0
    assert_within(5, actual[~left], exact[~left], x[~left])
    # The reflection formula cancels near the zeros on the left, so there the bound is partly absolute.
    assert_within(5, actual[left], exact[left], x[left], floor=16)


def test_arctan2(rng):
    cases = [all_pairs(SPECIAL), any_floats(rng, 2 * COUNT).reshape(2, -1), rng.normal(size=(2, COUNT))]
    y, x = np.concatenate(cases, axis=1, dtype=np.float32)
    actual = on_device(lambda y, x: transcendental.arctan2(y, x), y, x)
    assert_within(3, actual, np.arctan2(y, x, dtype=np.float64), y, x)


def test_power(rng):
    bases = np.concatenate([np.abs(any_floats(rng, COUNT)), rng.uniform(0.5, 2, COUNT), around([1])])
    cases = [
        all_pairs(SPECIAL),
        any_floats(rng, 2 * COUNT).reshape(2, -1),
        (bases, rng.uniform(-95, 95, bases.size) / np.log(bases)),  # Results of every size.
        (rng.uniform(-9, 9, COUNT), rng.integers(-40, 40, COUNT)),
    ]
    x, y = without_subnormals(np.concatenate(cases, axis=1))
    actual = on_device(lambda x, y: transcendental.power(x, y), x, y)
    assert_within(3, actual, np.power(x, y, dtype=np.float64), x, y)


WHOLE = np.arange(1.0, 4097)


@pytest.mark.parametrize(
    ("name", "arguments", "results"),
    [
        ("sqrt", WHOLE**2, WHOLE),
        ("cbrt", -(WHOLE[:256] ** 3), -WHOLE[:256]),
        ("exp", [0], [1]),
        ("exp2", np.arange(-126, 128), 2.0 ** np.arange(-126, 128)),
        ("log2", 2.0 ** np.arange(-149, 128), np.arange(-149, 128)),
        ("log10", 10.0 ** np.arange(11), np.arange(11)),
        ("cos", [0], [1]),
        ("cosh", [0], [1]),
        ("tanh", [-HUGE, -10, 10, 50, 100], [-1, -1, 1, 1, 1]),
        ("erf", [-HUGE, -4, 4, 100], [-1, -1, 1, 1]),
        ("logistic", [-200, 0, 20], [0, 0.5, 1]),
    ],
)
def test_results_that_users_expect_to_be_exact(name, arguments, results):
    x, primitive = np.array(arguments, np.float32), getattr(transcendental, name)
    assert_same(on_device(lambda x: primitive(x), x), np.array(results, np.float32), x)


def test_whole_powers_that_fit_are_exact():
    cases = [(base, n) for base in range(-300, 301) for n in range(25) if abs(base**n) <= 2**24]
    cases += [(2, n) for n in range(-126, 128)] + [(n * n, 0.5) for n in range(300)]
    x, y = np.array(cases, np.float32).T
    expected = np.power(x, y, dtype=np.float64).astype(np.float32)
    assert_same(on_device(lambda x, y: transcendental.power(x, y), x, y), expected, x, y)


@pytest.mark.parametrize("name", ["power", "arctan2"])
def test_special_literals_in_either_place(name):
    assert_special_literals_within(3, name, SPECIAL, np.float64)


@pytest.mark.parametrize("name", UNARY)
def test_accuracy_does_not_rest_on_optional_features(device, x, name):
    reference, bound = UNARY[name]
    primitive, plain = getattr(transcendental, name), device.sibling(minimal=True)
    x = x[np.isfinite(x) & (x != 0)]
    actual = np.asarray(vktrace.jit(lambda x: primitive(x), device=plain)(x))
    plain.close()
    assert_within(bound, actual, reference(x.astype(np.float64)), x)
