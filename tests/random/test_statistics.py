"""Samples follow SciPy's distributions in 16 bits and at extreme parameters, where JAX's do not."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special
from scipy import stats

import vktrace
from tests.parity import NUMPY
from vktrace import random

KEY, COUNT = np.array([3, 11], np.uint32), 100_000
SHAPE = (COUNT,)
halves = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])


def assert_follows(sample, cdf):
    """Kolmogorov's test, between neighbouring floats, so that rounding the sample costs nothing."""
    sample = np.asarray(sample)
    assert not np.isnan(sample).any()
    values, counts = np.unique(sample[np.isfinite(sample)].astype(np.float32), return_counts=True)
    values = values.astype(sample.dtype)
    with np.errstate(over="ignore"):
        edges = (
            values.astype(float) + np.nextafter(values, np.array(np.inf, values.dtype)).astype(float)
        ) / 2
    shares = (np.cumsum(counts) + (sample == -np.inf).sum()) / sample.size
    # Below the normal floats, a device may flush to zero.
    is_normal = abs(edges) > np.finfo(np.float32).tiny
    assert abs(shares - cdf(edges))[is_normal].max() < 2 / np.sqrt(sample.size)


def assert_shares(picks, probabilities):
    counts = np.bincount(np.asarray(picks).ravel(), minlength=len(probabilities))
    assert stats.chisquare(counts, probabilities / probabilities.sum() * counts.sum()).pvalue > 1e-4


CONTINUOUS = {
    "normal": ((), stats.norm()),
    "exponential": ((), stats.expon()),
    "gumbel": ((), stats.gumbel_r()),
    "laplace": ((), stats.laplace()),
    "logistic": ((), stats.logistic()),
    "cauchy": ((), stats.cauchy()),
    "maxwell": ((), stats.maxwell()),
    "truncated_normal": ((-4.0, 5.0), stats.truncnorm(-4, 5)),
    "lognormal": ((0.7,), stats.lognorm(0.7)),
    "pareto": ((3.0,), stats.pareto(3)),
    "rayleigh": ((2.0,), stats.rayleigh(scale=2)),
    "weibull_min": ((2.0, 1.5), stats.weibull_min(1.5, scale=2)),
    "triangular": ((0.0, 300.0, 1000.0), stats.triang(0.3, scale=1000)),
    "wald": ((2.0,), stats.invgauss(2)),
    "gamma": ((300.0,), stats.gamma(300)),
    "loggamma": ((0.3,), stats.loggamma(0.3)),
    "beta": ((200.0, 300.0), stats.beta(200, 300)),
    "chisquare": ((3.0,), stats.chi2(3)),
    "t": ((1e5,), stats.t(1e5)),
    "f": ((5.0, 9.0), stats.f(5, 9)),
    "generalized_normal": ((3.0,), stats.gennorm(3)),
}


@halves
@pytest.mark.parametrize("name", CONTINUOUS)
def test_a_16_bit_sample_follows_its_distribution(name, dtype):
    parameters, distribution = CONTINUOUS[name]
    sample = getattr(random, name)(KEY, *parameters, shape=SHAPE, dtype=dtype)
    assert sample.dtype == dtype
    assert_follows(sample, distribution.cdf)


@halves
def test_16_bit_vectors_and_counts_are_rounded_from_float32(dtype):
    def draw(dtype):
        mean, cov = np.ones(2, dtype), np.array([[300, 1], [1, 2]], dtype)
        return (
            random.dirichlet(KEY, np.array([300, 0.5, 40], dtype), (50,), dtype),
            random.ball(KEY, 3, 2, (50,), dtype),
            random.orthogonal(KEY, 5, dtype=dtype),
            random.multivariate_normal(KEY, mean, cov, (50,), dtype),
            random.binomial(KEY, np.array(1000, dtype), np.array(0.25, dtype), (50,), dtype),
        )

    with vktrace.default_device(NUMPY):
        for narrow, wide in zip(draw(dtype), draw(np.float32), strict=True):
            np.testing.assert_array_equal(narrow, np.asarray(wide).astype(dtype), strict=True)


@halves
@pytest.mark.parametrize(("low", "high"), [(0.0, 1.0), (-40_000.0, 40_000.0), (-3.0, -2.0)])
def test_a_16_bit_uniform_is_even_and_stays_below_its_end(dtype, low, high):
    sample = np.asarray(random.uniform(KEY, SHAPE, dtype, low, high)).astype(float)
    low, high = np.array([low, high], dtype).astype(float)
    assert low <= sample.min() and sample.max() < high
    assert abs((sample.mean() - low) / (high - low) - 0.5) < 0.003
    slope = vktrace.grad(lambda shift: random.uniform(KEY, (2000,), dtype, shift, shift + 1).mean())
    assert abs(slope(np.ones((), dtype)) - 1) < 0.01


@halves
@pytest.mark.parametrize("mode", ["low", "high"])
def test_a_rare_16_bit_event_stays_rare(dtype, mode):
    p = np.array(2e-4, dtype)
    hits = int(random.bernoulli(KEY, p, SHAPE, mode).sum())
    assert stats.binomtest(hits, COUNT, float(p)).pvalue > 1e-4


@halves
def test_one_likely_token_among_many_gets_its_share(dtype):
    logits = np.zeros(2000, dtype)
    logits[7] = 7.5
    share = scipy.special.softmax(logits.astype(float))
    keys = random.split(KEY, 1000)
    for draw in (
        lambda key: random.categorical(key, logits),
        lambda key: random.categorical(key, logits, shape=(2,), replace=False)[0],
        lambda key: random.choice(key, 2000, p=share.astype(dtype), replace=False),
    ):
        assert_shares(vktrace.jit(vktrace.vmap(draw))(keys) == 7, np.array([1 - share[7], share[7]]))


@halves
def test_choice_reaches_every_element(dtype):
    p = np.linspace(1, 100, 3000).astype(dtype)
    assert_shares(random.choice(KEY, 3000, (10 * COUNT,), p=p), p.astype(float))


def assert_counts_follow(sample, distribution):
    sample = np.asarray(sample).astype(float)
    edges = np.unique(np.floor(distribution.mean() + distribution.std() * np.linspace(-2.8, 2.8, 25)))
    assert_shares(np.searchsorted(edges, sample), np.diff(distribution.cdf(edges), prepend=0, append=1))
    assert abs(sample.var() / distribution.var() - 1) < 0.02


@pytest.mark.parametrize("rate", [10, 37.7, 1e4, 1e6, 3e7, 2e9])
def test_poisson_at_any_rate(rate):
    sample = random.poisson(KEY, float(rate), SHAPE)
    assert_counts_follow(sample, stats.poisson(float(np.float32(rate))))
    assert_shares(sample % 2, np.ones(2))


def test_poisson_fills_a_wide_dtype_and_saturates_a_narrow_one():
    sample = np.asarray(random.poisson(KEY, 2.0**44, SHAPE, np.int64))
    assert_follows((sample - 2**44).astype(np.float32), stats.norm(scale=2**22).cdf)
    assert random.poisson(KEY, np.array([3e9, 1e30, np.inf])).tolist() == [2**31 - 1] * 3
    assert random.poisson(KEY, 1e3, (2,), np.uint8).tolist() == [255, 255]


@pytest.mark.parametrize(
    ("n", "p"), [(25, 0.45), (1e6, 0.5), (1.6e7, 0.75), (2**33, 2**-29), (2**40, 2**-20)]
)
def test_binomial_at_any_size(n, p):
    assert_counts_follow(random.binomial(KEY, float(n), p, SHAPE), stats.binom(int(n), p))


def test_multinomial_keeps_a_tiny_share_after_a_large_one():
    p = np.array([1, 2e-8, 1e-8], np.float32)
    counts = np.asarray(random.multinomial(KEY, 2.0**30, p, shape=(COUNT, 3)))
    for category in (1, 2):
        assert_counts_follow(counts[:, category], stats.binom(2**30, float(p[category])))


@pytest.mark.parametrize(
    ("name", "parameters", "distribution"),
    [
        ("gamma", [2.0**24], stats.gamma(2.0**24)),
        ("gamma", [2.0**40], stats.norm(2.0**40, 2.0**20)),
        ("loggamma", [1e-2], stats.loggamma(1e-2)),
        ("chisquare", [1e8], stats.norm(1e8, np.sqrt(2e8))),
        ("beta", [2.0**34, 2.0**34], stats.norm(0.5, 2**-18.5)),
        ("beta", [1e-2, 1e6], stats.beta(1e-2, 1e6)),
        ("t", [0.02], stats.t(0.02)),
        ("t", [1e12], stats.norm()),
        ("f", [0.02, 0.02], None),
        ("f", [1e8, 1e8], stats.norm(1, 2e-4)),
        ("generalized_normal", [50.0], stats.gennorm(50)),
        ("truncated_normal", [3.6, 3.7], stats.truncnorm(3.6, 3.7)),
        ("truncated_normal", [6.0, np.inf], stats.truncnorm(6, np.inf)),
        ("truncated_normal", [-41.0, -40.0], stats.truncnorm(-41, -40)),
    ],
)
def test_extreme_parameters(name, parameters, distribution):
    def symmetric_f(x):
        """SciPy's own rounds x / (1 + x) to 1."""
        tail = scipy.special.betainc(0.01, 0.01, np.minimum(x, 1) / (1 + x))
        return np.where(x < 1, tail, 1 - tail)

    sample = getattr(random, name)(KEY, *parameters, shape=SHAPE)
    assert_follows(sample, distribution.cdf if distribution else symmetric_f)


@pytest.mark.parametrize("p", [0.02, 200.0])
def test_a_ball_of_any_norm_is_filled_evenly(p):
    assert_follows(random.ball(KEY, 1, p, SHAPE), stats.uniform(-1, 2).cdf)


def test_a_concentrated_dirichlet_keeps_its_spread():
    sample = random.dirichlet(KEY, np.full(2, 2.0**34), SHAPE)
    assert abs(np.asarray(sample)[:, 0].astype(float).std() / 2**-18.5 - 1) < 0.01


@pytest.mark.parametrize("a", [2e4, 1e8, 1e12])
def test_a_large_gamma_sample_moves_with_its_quantile(a):
    sample, slope = vktrace.jvp(lambda a: random.gamma(KEY, a, (50,)), (a,), (1.0,))
    # The quantile is a + z * sqrt(a) + (z * z - 1) / 3, up to terms that vanish.
    z = (np.asarray(sample).astype(float) - a) / np.sqrt(a)
    z -= (z * z - 1) / (3 * np.sqrt(a))
    np.testing.assert_allclose(slope, 1 + z / (2 * np.sqrt(a)), rtol=3e-6)


def test_a_far_truncated_normal_is_its_quantile_and_moves_with_its_bound():
    unit = np.asarray(random.uniform(KEY, (5000,))).astype(float)
    for low in (3.51, 5.0, 30.0):
        sample, slope = vktrace.jvp(
            lambda x: random.truncated_normal(KEY, x, np.inf, (5000,)), (low,), (1.0,)
        )
        here, ahead = (stats.truncnorm.ppf(unit, x, np.inf) for x in (low, low + 1e-5))
        np.testing.assert_allclose(sample, here, rtol=2e-6)
        np.testing.assert_allclose(slope[unit > 1e-3], (ahead - here)[unit > 1e-3] / 1e-5, rtol=1e-3)
