"""Every distribution gives JAX's numbers for the same key. `test_statistics.py` has the exceptions."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import vktrace
from tests import parity
from tests.parity import Row, between, normal
from vktrace import random

call = parity.calls_of(lambda library: library.random)
KEY = np.array([7, 2**31 + 5], np.uint32)
SHAPES, LOGITS = between(0.2, 5, 33), normal(4, 6)
COVARIANCE = np.array([[2, 0.5, -0.3], [0.5, 1, 0.2], [-0.3, 0.2, 1.5]], np.float32)


def row(name, *args, **options):
    return call(name, KEY, *args, **options)


def by_rejection(name, *args, **options):
    """Such samples have the derivative of their quantile, which is not that of their formula."""
    return row(name, *args, smooth=False, tolerance=1e-4, **options)


ROWS = [
    row("split", (2, 3)),
    row("fold_in", np.array(-3, np.int32)),
    row("fold_in", 2**32 - 1),
    row("clone"),
    *(row("bits", (5, 13), dtype) for dtype in (None, np.uint8, np.uint16)),
    *(row("uniform", (5, 13), dtype, tolerance=0) for dtype in (None, np.float16, ml_dtypes.bfloat16)),
    row("uniform", (3, 33), minval=-2, maxval=SHAPES),
    *(
        row(name, (3, 33))
        for name in ["normal", "exponential", "gumbel", "laplace", "logistic", "maxwell", "rademacher"]
    ),
    row("normal", (0, 3)),
    row("normal", (33,), np.complex64),
    row("cauchy", (65,), tolerance=1e-4),
    row("gumbel", (65,), mode="high"),
    row("truncated_normal", -1, SHAPES, (2, 33)),
    *(row(name, SHAPES) for name in ("lognormal", "pareto", "rayleigh")),
    row("wald", between(0.5, 2, 33), tolerance=1e-4),
    row("weibull_min", 2.0, SHAPES, (33,)),
    row("triangular", -1, SHAPES, 6.0),
    *(by_rejection(name, SHAPES) for name in ("gamma", "chisquare", "t")),
    by_rejection("gamma", 1.0, (2000,)),
    by_rejection("loggamma", SHAPES / 100),
    *(by_rejection(name, SHAPES, 2.0) for name in ("beta", "f")),
    by_rejection("dirichlet", SHAPES[:4], (5,)),
    by_rejection("generalized_normal", 1.5, (33,)),
    by_rejection("ball", 3, 2, (9,)),
    row("bernoulli", 0.3, (5, 33)),
    row("bernoulli", between(0, 1, 65), mode="high"),
    row("randint", (2, 33), -5, np.arange(33, dtype=np.int32) - 7),
    row("randint", (65,), -(2**31), 2**31 - 1),
    row("randint", (65,), 0, 100_003, np.uint32),
    row("randint", (65,), 0, 256, np.uint8),
    row("randint", (65,), -500, 500, np.int8),
    row("geometric", between(0.05, 0.9, 65)),
    by_rejection("poisson", np.array([0, 0.5, 3, 9.9, 10, 50, 400], np.float32), (9, 7)),
    by_rejection("binomial", np.array([0, 5, 30, 100, 300, -1], np.float32), between(0.05, 0.95, 9, 1)),
    by_rejection("multinomial", 50, np.array([0.2, 0.5, 0.3], np.float32), shape=(5, 3)),
    row("categorical", LOGITS),
    row("categorical", LOGITS, 0, (5, 6)),
    row("categorical", LOGITS, shape=(3, 4), replace=False),
    row("permutation", 2000),
    row("permutation", LOGITS, 1),
    row("permutation", LOGITS, independent=True),
    row("choice", 10, (4, 5)),
    row("choice", LOGITS, (2, 2), False, axis=1),
    row("choice", SHAPES, (65,), p=between(0, 1, 33)),
    row("choice", 33, (9,), False, between(0, 1, 33)),
    Row(
        "multivariate_normal",
        lambda m, key, mean, root: m.random.multivariate_normal(key, mean, root @ root.T, (5,)),
        (KEY, normal(3), COVARIANCE),
    ),
    row("orthogonal", 9, (2,), tolerance=1e-4),
    row("orthogonal", 3, m=5),
]
KEY_FUNCTIONS = {"KeyArray", "key", "PRNGKey", "key_data", "key_impl", "wrap_key_data"}
every_row = pytest.mark.parametrize("case", ROWS, ids=parity.ids(ROWS))


def test_every_function_has_a_row():
    assert set(random.__all__) - KEY_FUNCTIONS == set(parity.ids(ROWS))


@every_row
def test_matches_jax(case):
    parity.check_against_jax(case)


@every_row
def test_composes_with_vmap_and_derivatives(case):
    parity.check_vmap(case)
    parity.check_derivatives(case)


@pytest.mark.parametrize("name", ["gamma", "loggamma"])
def test_a_gamma_sample_moves_with_its_quantile(name):
    a = np.repeat(np.array([0.2, 0.9, 1, 4, 30, 900], np.float32), 20)
    sample, slope = vktrace.jit(
        lambda a: vktrace.jvp(lambda a: getattr(random, name)(KEY, a), (a,), (a * 0 + 1,))
    )(a)
    sample, a = np.asarray(sample, np.float64), a.astype(np.float64)
    x = sample if name == "gamma" else np.exp(sample)
    ahead, behind = (
        scipy.special.gammaincinv(a * step, scipy.special.gammainc(a, x)) for step in (1 + 1e-6, 1 - 1e-6)
    )
    np.testing.assert_allclose(
        slope, (ahead - behind) / (2e-6 * a) / (1 if name == "gamma" else x), rtol=1e-3
    )


def test_reverse_mode_passes_through_rejection_sampling():
    def gradient(m, key, a):
        return m.grad(lambda a: m.random.beta(key, a, 2 * a).sum())(a)

    parity.check_against_jax(Row("beta", gradient, (KEY, SHAPES), tolerance=1e-3))


def test_impossible_parameters_end_the_rejection_loops():
    bad = np.array([np.nan, -1, np.inf], np.float32)
    gamma, poisson, binomial = vktrace.jit(
        lambda x: (random.gamma(KEY, x), random.poisson(KEY, x), random.binomial(KEY, 10, x))
    )(bad)
    assert np.isnan(np.asarray(gamma)[:2]).all()
    assert poisson.tolist()[:2] == [-1, -1]
    assert np.isnan(np.asarray(binomial)).all()


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: random.normal(0), "Expected a random key"),
        (lambda: random.normal(random.split(KEY)), "single key"),
        (lambda: random.normal(KEY, (2,), np.int32), "floating-point dtype"),
        (lambda: random.normal(KEY, (-2, -1)), "negative length"),
        (lambda: random.uniform(KEY, (3,), maxval=SHAPES), "do not broadcast"),
        (lambda: random.randint(KEY, (3,), 0, 5, np.float32), "integer dtype"),
        (lambda: random.choice(KEY, 3, (4,), replace=False), "without replacement"),
        (lambda: random.choice(KEY, 3, p=SHAPES), "each of 3"),
        (lambda: random.permutation(KEY, 2.5), "array or an integer"),
        (lambda: random.gumbel(KEY, mode="best"), "mode must be"),
        (lambda: random.multivariate_normal(KEY, normal(3), COVARIANCE, method="lu"), "method='lu'"),
    ],
)
def test_bad_arguments_name_their_cause(draw, message):
    with pytest.raises(vktrace.VktraceError, match=message):
        vktrace.eval_shape(draw)
