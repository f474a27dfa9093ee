"""Every function of `vktrace.scipy` against JAX and differences, and its hard arguments against SciPy."""

import numpy as np
import pytest
import scipy

import vktrace
from tests import parity
from tests.parity import between, integers, normal
from vktrace.scipy import signal, special
from vktrace.scipy.stats import norm

special_row = parity.calls_of(lambda library: library.scipy.special)
norm_row = parity.calls_of(lambda library: library.scipy.stats.norm)
signal_row = parity.calls_of(lambda library: library.scipy.signal)
X, CHANCE, A, B = 2 * normal(3, 7), between(0.01, 0.99, 3, 7), between(0.2, 12, 3, 7), between(0.2, 5, 7)
MODES = ["full", "same", "valid"]

ROWS = [
    *(special_row(name, X) for name in ["erf", "erfc", "ndtr", "log_ndtr", "expit", "gammasgn", "gamma"]),
    *(special_row(name, X) for name in ["softmax", "log_softmax", "logsumexp"]),
    *(special_row(name, CHANCE) for name in ["erfinv", "ndtri", "logit", "entr"]),
    *(special_row(name, A) for name in ["gammaln", "digamma", "factorial"]),
    *(special_row(name, A, B) for name in ["beta", "betaln", "xlogy", "xlog1py", "rel_entr", "kl_div"]),
    special_row("gammaln", integers(1, 9, 5)),
    special_row("erf", X.astype(np.float16)),
    special_row("multigammaln", A + 1, 3),
    *(norm_row(name, X, 0.5, B) for name in ["pdf", "logpdf", "cdf", "logcdf", "sf", "logsf"]),
    *(norm_row(name, CHANCE, loc=B, scale=2) for name in ["ppf", "isf"]),
    signal_row("convolve", B, normal(4)),
    signal_row("correlate", normal(3, 4, 5), normal(2, 2, 3), mode="same"),
    *(signal_row(name, X, normal(2, 3), mode) for name in ["convolve2d", "correlate2d"] for mode in MODES),
]
every_row = pytest.mark.parametrize("case", ROWS, ids=parity.ids(ROWS))


def test_every_function_has_a_row():
    assert set(parity.ids(ROWS)) == {*special.__all__, *norm.__all__, *signal.__all__}


@every_row
def test_matches_jax(case):
    parity.check_against_jax(case)


@every_row
def test_composes_with_vmap_and_derivatives(case):
    parity.check_vmap(case)
    parity.check_derivatives(case)


EDGES = np.array([0, 1, -1, 0.5, -2.5, np.inf], np.float32)
PAIRS = np.meshgrid([*EDGES[:-1], np.nan], [*EDGES[:-1], np.nan])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ndtri", [[0, 1, -0.1, 1.1, np.nan, 0.5, 0.049, 0.051, 1 - 1e-7, *np.logspace(-37, -1, 50)]]),
        ("log_ndtr", [[-np.inf, np.inf, -1e15, -300, -8.01, -7.99, *np.linspace(-20, 6, 53)]]),
        ("betaln", [[0.5, 3, 1e-3, 7.9, 8, 1e5], [1e7, 1e4, 9, 7.9, 8, 1e5]]),
        ("digamma", [[-1, -7, -1000.25, -0.999, 1e-3, 1e20]]),
        ("gamma", [[*EDGES, -0.0, -1.5, np.nan]]),
        ("entr", [EDGES]),
        ("rel_entr", [[1e-6, 1e30, 1e-30], [1.0001e-6, 1e-30, 1e30]]),
        *((name, PAIRS) for name in ["xlogy", "xlog1py", "rel_entr"]),
    ],
)
def test_tails_poles_and_zeros_match_scipy(name, arguments):
    arguments = [np.array(x, np.float32) for x in arguments]
    expected = getattr(scipy.special, name)(*(x.astype(np.float64) for x in arguments))
    np.testing.assert_allclose(getattr(special, name)(*arguments), expected, rtol=1e-5)


def test_a_formula_that_is_not_chosen_leaves_the_gradient_alone():
    x = np.array([-1e4, -30, -8, 0, 30], np.float32)
    expected = np.exp(scipy.stats.norm.logpdf(x.astype(float)) - scipy.special.log_ndtr(x.astype(float)))
    slopes = vktrace.jit(vktrace.vmap(vktrace.grad(special.log_ndtr)))(x)
    np.testing.assert_allclose(slopes, expected, rtol=2e-5, atol=1e-30)
    assert vktrace.grad(special.xlogy, argnums=1)(0.0, 0.0) == 0


@pytest.mark.parametrize(
    ("name", "point", "slopes"),
    [
        ("entr", [0], [np.inf]),
        ("entr", [-1], [0]),
        ("logit", [0], [np.inf]),
        ("logit", [1], [np.inf]),
        ("xlogy", [0, 0], [-np.inf, 0]),
        ("xlogy", [0, np.inf], [np.inf, 0]),
        ("xlogy", [0, 2], [np.log(2), 0]),
        ("xlogy", [2, 0], [-np.inf, np.inf]),
        ("xlog1py", [0, -1], [-np.inf, 0]),
        ("rel_entr", [0, 2], [0, 0]),
        ("rel_entr", [2, 2], [1, -1]),
        ("kl_div", [0, 2], [-1, 1]),
    ],
)
def test_slopes_at_the_edge_of_the_domain(name, point, slopes):
    function, point = getattr(special, name), list(map(float, point))
    for derivative in (vktrace.grad, vktrace.jacfwd):
        found = [derivative(function, number)(*point) for number in range(len(point))]
        np.testing.assert_allclose(found, slopes, rtol=1e-6)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", signal.__all__)
def test_a_filter_larger_than_the_signal_matches_scipy(name, mode):
    small, large = normal(2, 3), normal(4, 5)
    with vktrace.default_device(parity.NUMPY):
        found = getattr(signal, name)(small, large, mode)
    parity.assert_trees_close(found, getattr(scipy.signal, name)(small, large, mode))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: signal.convolve(B, B, method="fft"), "method='fft'"),
        (lambda: signal.convolve(X, B), "one rank"),
        (lambda: signal.convolve(X, X.T, "valid"), "fit inside"),
        (lambda: signal.convolve2d(X, X, boundary="wrap"), "boundary='wrap'"),
        (lambda: special.factorial(3, exact=True), "no exact"),
    ],
)
def test_bad_arguments_name_their_cause(call, message):
    with pytest.raises(vktrace.VktraceError, match=message):
        vktrace.eval_shape(call)
