"""The statistics of batch and group norms, and the sums of their gradients, take one pass each."""

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.compiler.fuzzing.training import batch_norm, group_norm, normalised, stem
from tests.compiler.lowering import f32, lower


def step(norm):
    def run(x, scale, bias, cotangent):
        out, pull_back = vktrace.vjp(norm, x, scale, bias)
        return out, *pull_back(cotangent)

    return run


def names(program):
    return [dispatch.kernel.name for dispatch in program.dispatches]


@pytest.mark.parametrize("norm", [batch_norm, group_norm])
def test_each_direction_sums_in_one_pass(norm):
    images = f32(16, 1024, 64)
    program = lower(step(norm), images, f32(64), f32(64), images)
    large = [d.kernel.name for d in program.dispatches if d.bytes_moved >= 16 * 1024 * 64 * 4]
    assert large.count("columns") == 2
    assert "rows" not in large


@pytest.mark.parametrize("norm, shape", [(batch_norm, (3, 1111, 22)), (group_norm, (2, 131, 520))])
def test_norms_and_their_gradients(rng, norm, shape):
    arrays = [rng.standard_normal(s, np.float32) for s in (shape, shape[-1], shape[-1], shape)]
    arrays[0] += 3
    assert "columns" in names(lower(step(norm), *arrays))
    expected = vktrace.jit(step(norm), device=vktrace.devices()[-1])(*arrays)
    for ours, theirs in zip(vktrace.jit(step(norm))(*arrays), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=5e-5 * np.abs(theirs).max())


def test_a_group_norm_after_a_convolution_keeps_its_channels_in_order():
    def loss(x, w):
        y = stem(x, w)
        groups = y.reshape(*y.shape[:3], 8, 8)
        scaled = (groups - groups.mean((1, 2, 4), keepdims=True)) / groups.std((1, 2, 4), keepdims=True)
        return jnp.tanh(scaled + normalised(groups, (1, 2, 4))).sum()

    program = lower(vktrace.grad(loss, 1), f32(4, 8, 64, 64), f32(3, 3, 8, 64))
    assert names(program).count("columns") == 2
    assert not any(
        d.kernel.name == "rows" and d.bytes_moved >= 4 * 32 * 32 * 64 * 4 for d in program.dispatches
    )


variance = vktrace.jit(lambda x: jnp.var(x, 0))


def test_a_large_mean_or_an_outlier_costs_no_accuracy(rng):
    x = rng.standard_normal((10_001, 8), np.float32) + np.float32([0, 1e2, 1e4, -1e4, 0, 0, 1e3, 0])
    x[0, 4], x[-1, 5], x[0, 6], x[:, 7] = 1e6, 1e6, 0, 0.5
    assert "columns" in names(variance.lower(x))
    # About the mean as the device rounds it, which is what the program asks for.
    centred = x.astype(np.float64) - np.asarray(vktrace.jit(lambda x: (x.mean(0), x.var(0)))(x)[0])
    np.testing.assert_allclose(variance(x), np.mean(centred**2, 0), rtol=1e-5)


def test_infinities_and_nan_are_those_of_two_passes(rng):
    x = rng.standard_normal((10_001, 8), np.float32)
    x[0, 0], x[77, 1], x[5, 2], x[:2, 3], x[:2, 4], x[9, 5] = (
        np.inf,
        -np.inf,
        np.nan,
        (3e38, -3e38),
        3e38,
        1e30,
    )
    np.testing.assert_array_equal(variance(x)[:6], [np.nan] * 3 + [np.inf] * 3)


def test_a_lone_sum_or_one_against_the_order_of_memory_stays_a_reduction():
    assert "columns" not in names(lower(lambda x: x.sum(0), f32(4096, 64)))
    assert "columns" not in names(lower(lambda x: x.T.var(0), f32(64, 4096)))
