"""Functions of several steps round 16-bit floats only once, and so do their gradients."""

import ml_dtypes
import numpy as np
import pytest
import scipy

import vktrace
import vktrace.numpy as jnp
from tests.parity import NUMPY
from vktrace import lax, nn, optim
from vktrace.scipy import special
from vktrace.scipy.stats import norm

# More than the largest float16.
LENGTH = 70_000
KEPT = np.arange(LENGTH) % 50 > 0
halves = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])


def hidden(x):
    return np.where(KEPT, x, -np.inf)


def lse(x):
    return scipy.special.logsumexp(x)


def shares(x):
    return scipy.special.softmax(x)


# Our function, its value in float64, and the gradient of the value's element 1 (or its only one).
ONE = np.arange(LENGTH) == 1
CASES = {
    "logsumexp": (nn.logsumexp, lse, shares),
    "where": (lambda x: nn.logsumexp(x, where=KEPT), lambda x: lse(hidden(x)), lambda x: shares(hidden(x))),
    "b": (lambda x: special.logsumexp(x, b=-2, return_sign=True)[0], lambda x: lse(x) + np.log(2), shares),
    "logmeanexp": (nn.logmeanexp, lambda x: lse(x) - np.log(LENGTH), shares),
    "softmax": (special.softmax, shares, lambda x: shares(x)[1] * (ONE - shares(x))),
    "log_softmax": (nn.log_softmax, lambda x: x - lse(x), lambda x: ONE - shares(x)),
    "integer labels": (
        lambda x: optim.softmax_cross_entropy_with_integer_labels(x, 1),
        lambda x: lse(x) - x[1],
        lambda x: shares(x) - ONE,
    ),
    "probabilities": (
        lambda x: optim.softmax_cross_entropy(x, ONE.astype(x.dtype)),
        lambda x: lse(x) - x[1],
        lambda x: shares(x) - ONE,
    ),
}


def assert_rounded(found, expected, dtype):
    assert found.dtype == dtype
    limits = ml_dtypes.finfo(dtype)
    np.testing.assert_allclose(
        np.asarray(found).astype(float), expected, float(limits.eps), float(limits.smallest_subnormal)
    )


@halves
@pytest.mark.parametrize("on_numpy", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_long_row_and_its_gradient(device, rng, name, on_numpy, dtype):
    function, value, gradient = CASES[name]
    x = rng.uniform(0.2, 0.25, LENGTH).astype(dtype)

    def with_gradient(x):
        y, pull_back = vktrace.vjp(function, x)
        return y, *pull_back(ONE.astype(dtype) if y.ndim else jnp.ones_like(y))

    y, slope = vktrace.jit(with_gradient, device=NUMPY if on_numpy else device)(x)
    assert_rounded(y, value(x.astype(float)), dtype)
    assert_rounded(slope, gradient(x.astype(float)), dtype)


@halves
@pytest.mark.parametrize("function", [nn.softmax, nn.log_softmax, lambda x: nn.logsumexp(x, -1)])
def test_the_casts_cost_no_kernel(function, dtype):
    assert vktrace.jit(function).lower(np.zeros((64, 512), dtype)).dispatch_count == 1


@halves
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (nn.standardize, scipy.stats.zscore),
        (nn.squareplus, lambda x: (x + np.sqrt(x * x + 4)) / 2),
        (optim.l2_loss, lambda x: x * x / 2),
        (norm.logpdf, scipy.stats.norm.logpdf),
        (jnp.unwrap, np.unwrap),
        (lambda x: jnp.trapezoid(x * 128, dx=2**-10), lambda x: np.trapezoid(x / 8)),
        (vktrace.grad(lambda x: lax.cumlogsumexp(x / 64)[-1]), lambda x: shares(x / 64) / 64),
        (vktrace.grad(lambda x: nn.soft_sign(x).sum()), lambda x: 1 / (1 + x) ** 2),
    ],
)
def test_steps_that_would_overflow_or_cancel(rng, function, expected, dtype):
    x = rng.uniform(260, 340, 64).astype(dtype)
    with vktrace.default_device(NUMPY):
        assert_rounded(function(jnp.asarray(x)), expected(x.astype(float)), dtype)


def test_cross_entropy_has_a_slope_for_a_label_of_zero():
    logits = np.array([1, 2, 3], np.float32)
    slopes = vktrace.grad(optim.softmax_cross_entropy, 1)(logits, np.array([0, 1, 0], np.float32))
    np.testing.assert_allclose(slopes, -scipy.special.log_softmax(logits), rtol=1e-6)
