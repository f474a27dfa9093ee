"""Each complex function in both precisions, against NumPy in long double. `pytest -rP` shows the errors.

An error is the distance from the exact result, in spacings of the parts' dtype at the result's magnitude.
On Windows and on Apple's chips long double is only float64, so mpmath judges wherever NumPy disagrees.
"""

import functools
import operator

import mpmath
import numpy as np
import pytest

import vktrace
from tests.kernels.sweeps import all_pairs, any_floats, assert_same, on_device, without_subnormals
from vktrace.core.options import exact_dtypes
from vktrace.ops import complex as parts
from vktrace.ops import elementwise as ops
from vktrace.ops import transcendental
from vktrace.runtime.devices import numpy_device

COUNT, WIDE = 1000, np.clongdouble
each_precision = pytest.mark.parametrize("real", [np.float32, np.float64])

# The bounds, which docs/numerics.md repeats.
BOUNDS = {
    **dict.fromkeys(["magnitude", "sign", "sqrt", "log", "log2", "log10", "log1p"], 4),
    **dict.fromkeys(["rsqrt", "exp", "exp2", "expm1", "sin", "cos", "sinh", "cosh"], 6),
    **dict.fromkeys(["arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh"], 6),
    **dict.fromkeys(["tan", "tanh", "logistic"], 10),
}
FUNCTIONS = {name: getattr(transcendental, name, None) for name in BOUNDS}
FUNCTIONS |= {"magnitude": parts.magnitude, "sign": ops.sign}
# C99 says what these give for infinities and NaN.
STANDARD = [name for name in BOUNDS if name not in ("sign", "rsqrt", "exp2", "expm1", "logistic")]


def joined(x, y):
    return np.stack(np.broadcast_arrays(x, y), -1).view(np.result_type(x, 1j))[..., 0]


def _log1p(z):
    """NumPy's adds 1 first."""
    x, y = z.real, z.imag
    return np.where(
        abs(z) < 0.5,
        joined(np.log1p(x * (2 + x) + y * y) / 2, np.arctan2(y, 1 + x)),
        np.log(joined(1 + x, y)),
    )


def _exp(z):
    """Windows' makes inf * 0 of a real argument's angle."""
    result = np.exp(z)
    return joined(result.real, np.where(z.imag == 0, z.imag, result.imag))


def _cosh(z):
    """It is even, and Windows' has the wrong sign at -inf."""
    return np.cosh(np.where(np.signbit(z.real), -z, z))


REFERENCES = {
    "exp": _exp,
    "cosh": _cosh,
    "cos": lambda z: _cosh(joined(-z.imag, z.real)),
    "magnitude": np.abs,
    "sign": lambda z: np.where(z == 0, z, z / abs(z)),
    "rsqrt": lambda z: 1 / np.sqrt(z),
    "log1p": _log1p,
    "logistic": lambda z: np.where(z.real < 0, np.exp(z) / (1 + np.exp(z)), 1 / (1 + np.exp(-z))),
}
IS_WIDER = np.finfo(WIDE).nmant > np.finfo(np.float64).nmant
BY_MPMATH = {
    "magnitude": abs,
    "rsqrt": lambda z: 1 / mpmath.sqrt(z),
    "exp2": lambda z: 2**z,
    "log2": lambda z: mpmath.log(z, 2),
    "logistic": lambda z: 1 / (1 + mpmath.exp(-z)),
}


def exact(name, z):
    return (REFERENCES.get(name) or getattr(np, name))(z.astype(WIDE))


def finite_floats(rng, count, real):
    return np.nan_to_num(any_floats(rng, count, real))


@functools.cache
def arguments(real):
    rng, limits = np.random.default_rng(0), np.finfo(real)
    edge = np.log(limits.max)
    sizes = [
        limits.tiny,
        1e-20,
        1e-5,
        0.5,
        1 - limits.epsneg,
        1,
        1 + limits.eps,
        2,
        30,
        edge + 0.2,
        1e20,
        limits.max,
    ]
    turns, nudges = np.exp(2j * np.pi * rng.random(COUNT)), 2 ** rng.uniform(-limits.nmant, 0, COUNT)
    near = np.concatenate([turns * (1 + nudges), rng.choice([0, 1, -1, 1j, -1j], COUNT) + turns * nudges])
    pairs = {
        "spread": np.concatenate(
            [
                finite_floats(rng, 2 * COUNT, real).reshape(2, -1),
                *(rng.uniform(-width, width, (2, COUNT)) for width in (1.5, 12, 1.1 * edge)),
                (near.real, near.imag),
            ],
            axis=1,
        ),
        # Both axes are among these, with either zero, and so are all of the branch cuts.
        "grid": all_pairs([sign * size for size in [0, *sizes] for sign in (1, -1.0)]),
        "special": all_pairs([sign * size for size in (0, 0.5, 2, 30, np.inf, np.nan) for sign in (1, -1.0)]),
    }
    return {name: joined(*without_subnormals(pair, real)) for name, pair in pairs.items()}


@functools.cache
def results(name, real):
    groups = arguments(real)
    actual = on_device(functools.partial(FUNCTIONS[name]), np.concatenate(list(groups.values())))
    return dict(zip(groups, np.split(actual, np.cumsum([len(z) for z in groups.values()])), strict=False))


def _error_by_mpmath(function, actual, *operands):
    # mpmath has one zero. All of these functions commute with conjugation, which picks a cut's side.
    if np.signbit(operands[0].imag):
        actual, *operands = (np.conj(x) for x in (actual, *operands))
    limits = np.finfo(actual.dtype)
    with mpmath.workprec(1200):
        wanted = mpmath.mpc(function(*(mpmath.mpc(complex(x)) for x in operands)))
        if max(abs(wanted.real), abs(wanted.imag)) >= float(limits.max * (1 - 8 * limits.eps)):
            return 0.0
        spacing = mpmath.ldexp(1, mpmath.frexp(abs(wanted))[1] - limits.nmant - 1)
        return float(max(abs(complex(actual) - wanted) - 2 * float(limits.tiny), 0) / spacing)


def assert_near(bound, actual, wanted, *operands, condition=1, function=None):
    """Only where the exact result is in range. A part below the smallest normal number may be zero."""
    limits = np.finfo(actual.dtype)
    fits = np.maximum(abs(wanted.real), abs(wanted.imag)) < limits.max * (1 - np.longdouble(8 * limits.eps))
    spacing = np.ldexp(np.longdouble(1), np.frexp(abs(wanted))[1] - limits.nmant - 1)
    errors = np.maximum(abs(actual - wanted) - 2 * limits.tiny, 0) / spacing / condition
    errors = np.where(fits, np.nan_to_num(errors, nan=np.inf, posinf=np.inf), 0)
    if function and not IS_WIDER:
        for n in np.flatnonzero((errors > bound) & np.isfinite(actual)):
            error = _error_by_mpmath(function, actual[n], *(operand[n] for operand in operands))
            errors[n] = error / np.broadcast_to(condition, errors.shape)[n]
    worst = errors.argmax()
    where = ", ".join(str(operand[worst]) for operand in operands)
    report = f"{errors[worst]:.2f} ULP at {where}: {actual[worst]!s} for {wanted[worst]!s}"
    print(report)
    assert errors[worst] <= bound, report


@each_precision
@pytest.mark.parametrize("name", BOUNDS)
def test_accuracy(name, real):
    z, actual = (np.concatenate([x["spread"], x["grid"]]) for x in (arguments(real), results(name, real)))
    wanted = exact(name, z)
    # Its angle is a rounded product, and the logistic function's divisor cancels near a pole.
    condition = {"exp2": np.maximum(abs(z.imag), 1), "logistic": np.maximum(abs(wanted), 1)}.get(name, 1)
    function = BY_MPMATH.get(name) or getattr(mpmath, name.replace("arc", "a"))
    assert_near(BOUNDS[name], actual, wanted, z, condition=condition, function=function)


def _kinds(x):
    """NaN, or else a sign and whether it is zero, finite or infinite."""
    return np.where(np.isnan(x), 0, np.copysign(1 + (x != 0) + 1.0 * np.isinf(x), x))


def _assert_same_kinds(z, actual, wanted, is_checked, kinds=_kinds):
    is_wrong = is_checked & (
        (kinds(actual.real) != kinds(wanted.real)) | (kinds(actual.imag) != kinds(wanted.imag))
    )
    cases = list(zip(*(x[is_wrong].tolist() for x in (z, actual, wanted)), strict=True))
    assert not cases, f"{len(cases)} wrong, such as (z, actual, expected): {cases[:5]}"


@each_precision
@pytest.mark.parametrize("name", STANDARD)
def test_zeros_keep_their_signs_and_choose_the_side_of_a_cut(name, real):
    z, actual = arguments(real)["grid"], results(name, real)["grid"]
    wanted = exact(name, z).astype(actual.dtype)
    _assert_same_kinds(
        z, actual, wanted, (z.real == 0) | (z.imag == 0), lambda x: np.signbit(x) + 2 * np.isnan(x)
    )


@each_precision
@pytest.mark.parametrize("name", STANDARD)
def test_infinities_and_nan(name, real):
    z, actual = arguments(real)["special"], results(name, real)["special"]
    wanted = exact(name, z).astype(actual.dtype)
    # Beside a NaN, C99 sometimes keeps the other part, which may be NaN here. It leaves many signs open.
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(wanted))
    _assert_same_kinds(z, actual, wanted, ~np.isnan(wanted), lambda x: abs(_kinds(x)))
    is_settled = ~np.isnan(z) & ~np.isnan(wanted) & (wanted != 0) & (name not in ("tan", "tanh"))
    _assert_same_kinds(z, actual, wanted, is_settled)
    assert_near(BOUNDS[name], actual, exact(name, z), z)


@each_precision
def test_expm1_of_an_angle_that_is_not_finite_is_nan(real):
    z, actual = arguments(real)["special"], results("expm1", real)["special"]
    np.testing.assert_array_equal(np.isnan(actual.real), ~np.isfinite(z.imag) | np.isnan(z.real))


@each_precision
def test_products_quotients_and_powers(rng, real):
    spread, grid = arguments(real)["spread"], arguments(real)["grid"]
    z = np.concatenate([spread, grid, *[grid] * 8])
    w = np.concatenate(
        [
            spread[:COUNT][::-1],
            rng.permutation(spread[COUNT:]),
            grid,
            *(rng.permutation(grid) for _ in range(8)),
        ]
    )
    product, quotient, power = on_device(lambda z, w: [z * w, z / w, transcendental.power(z, w)], z, w)
    a, b = z.astype(WIDE), w.astype(WIDE)
    assert_near(
        3, product, np.where(abs(a * b) < np.finfo(real).max, a * b, np.nan), z, w, function=operator.mul
    )
    assert_near(4, quotient, a / b, z, w, function=operator.truediv)
    assert_same(quotient[w == 0], (z / w)[w == 0], z[w == 0], w[w == 0])
    condition = np.maximum(abs(b * np.log(a)), 1)
    is_tame = (condition < 1000) | (z == 0) | (w == 0)
    assert_near(
        6,
        power,
        np.where(is_tame, a**b, np.nan),
        z,
        w,
        condition=np.nan_to_num(condition, nan=1, posinf=1),
        function=operator.pow,
    )


@each_precision
def test_comparisons_go_by_the_real_parts_first(real):
    z, w = all_pairs(joined(*all_pairs(np.array([-1, 0, 2, np.inf, np.nan], real))))
    names = ["equal", "not_equal", "less", "less_equal", "maximum", "minimum"]
    *actual, is_nan, is_finite = on_device(
        lambda z, w: [*(getattr(ops, name)(z, w) for name in names), ops.is_nan(z), ops.is_finite(z)], z, w
    )
    for name, result in zip(names, actual, strict=True):
        assert_same(result, getattr(np, name)(z, w), z, w)
    assert_same(is_nan, np.isnan(z), z)
    assert_same(is_finite, np.isfinite(z), z)


BINARY = {
    "multiply": ops.multiply,
    "divide": ops.divide,
    "power": transcendental.power,
    "arctan2": transcendental.arctan2,
}
DIFFERENTIABLE = {
    **{name: function for name, function in FUNCTIONS.items() if name != "sign"},
    **{
        name: lambda z, function=function: function(z, parts.conj(z) * 0.7 + 0.2j)
        for name, function in BINARY.items()
    },
    "inverse_power": lambda z: transcendental.inverse_power(z, count=3),
    "real": parts.real,
    "imag": parts.imag,
}


def test_derivatives_in_all_four_quadrants(rng):
    """The rules are the same on every device, and so NumPy's serves."""
    z = joined(*all_pairs(np.array([-2.3, -0.6, -0.1, 0.1, 0.6, 2.3])))
    tangent, step = joined(*rng.normal(size=(2, z.size))), 1e-6

    def derivatives(function, z, tangent):
        out, forward = vktrace.jvp(function, (z,), (tangent,))
        (backward,) = vktrace.vjp(function, z)[1](out)
        return (
            out,
            forward,
            backward,
            (function(z + step * tangent) - function(z - step * tangent)) / (2 * step),
        )

    for name, function in DIFFERENTIABLE.items():
        with exact_dtypes():
            jitted = vktrace.jit(functools.partial(derivatives, function), device=numpy_device())
            operands = (vktrace.numpy.asarray(x, x.dtype, device=numpy_device()) for x in (z, tangent))
            out, forward, backward, difference = map(np.asarray, jitted(*operands))
        np.testing.assert_allclose(forward, difference, rtol=1e-7, atol=1e-9, err_msg=name)
        np.testing.assert_allclose((backward * tangent).real, (out * forward).real, rtol=1e-11, err_msg=name)


@each_precision
@pytest.mark.parametrize("name", ["arcsin", "arcsinh"])
def test_the_smallest_normal_numbers_keep_both_parts(name, real):
    z, actual = arguments(real)["grid"], results(name, real)["grid"]
    is_tiny = abs(z) < 1e-19
    np.testing.assert_array_equal(actual[is_tiny], z[is_tiny])
