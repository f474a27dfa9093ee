"""Small models are priced by their dispatches, so these count them."""

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from vktrace import lax, nn
from vktrace.testing import assert_matches_numpy


def test_an_optimisers_updates_share_kernels(rng):
    weights = [rng.standard_normal((n + 1, 7), dtype=np.float32) for n in range(40)]

    @vktrace.jit
    def step(weights, gradients):
        return [w - 0.1 * g for w, g in zip(weights, gradients, strict=True)]

    gradients = [w[::-1] for w in weights]
    for got, w, g in zip(step(weights, gradients), weights, gradients, strict=True):
        np.testing.assert_array_equal(got, w - np.float32(0.1) * g)
    program = step.lower(weights, gradients)
    assert (program.dispatch_count, program.barrier_count) == (2, 0)


def test_a_donated_cache_is_updated_in_place(rng):
    @vktrace.jit(donate_argnums=0)
    def append(caches, row, position):
        return [
            lax.dynamic_update_slice(cache, row[None] * n, (position, 0)) for n, cache in enumerate(caches)
        ]

    row = rng.standard_normal(8, dtype=np.float32)
    program = append.lower([np.zeros((50, 8), np.float32)] * 3, row, 4)
    assert (program.dispatch_count, program.result_sizes, program.scratch_bytes) == (1, (), 0)
    caches = append([jnp.ones((50, 8)) for _ in range(3)], row, 4)
    np.testing.assert_array_equal(caches[2][3:6], [np.ones(8), 2 * row, np.ones(8)])


@pytest.mark.parametrize("shape", [(6, 9), (1, 9), (2, 3, 9)])
def test_the_gradient_of_a_cross_entropy_needs_no_scatter(rng, shape):
    logits, labels = rng.standard_normal(shape, dtype=np.float32), rng.integers(-9, 9, shape[:-1])
    gradient = vktrace.grad(
        lambda x, labels: jnp.take_along_axis(nn.log_softmax(x), labels[..., None], -1).sum()
    )
    assert_matches_numpy(gradient, logits, labels)
    assert {d.kernel.name for d in vktrace.jit(gradient).lower(logits, labels).dispatches} == {"rows"}


@pytest.mark.parametrize(
    "rows", [lambda: jnp.arange(4), lambda: jnp.broadcast_to(jnp.arange(1), (4,)), lambda: jnp.arange(4) // 2]
)
@pytest.mark.parametrize("mode", ["set", "add", "max"])
def test_one_update_a_row_is_told_from_several(rows, mode):
    x, columns = np.arange(12.0, dtype=np.float32).reshape(4, 3), np.array([0, 2, 2, 7])
    assert_matches_numpy(lambda x, columns: getattr(x.at[rows(), columns], mode)(x[:, 0] + 5), x, columns)


@pytest.mark.parametrize("layout", [("NHWC", "HWIO", "NHWC"), ("NCHW", "HWIO", "NCHW")])
def test_a_depthwise_convolution_and_its_activation_are_one_kernel(rng, layout):
    x, w = (
        rng.standard_normal((2, 16, 16, 16), dtype=np.float32),
        rng.standard_normal((3, 3, 1, 16), dtype=np.float32),
    )

    @vktrace.jit
    def layer(x, w):
        return nn.relu(
            lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layout, feature_group_count=16)
        )

    images = x if layout[0] == "NHWC" else x.transpose(0, 2, 3, 1)
    padded = np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)])
    expected = np.maximum(
        sum(padded[:, i : i + 16, j : j + 16] * w[i, j, 0] for i in range(3) for j in range(3)), 0
    )
    np.testing.assert_allclose(
        layer(x, w), expected if layout[0] == "NHWC" else expected.transpose(0, 3, 1, 2), atol=1e-5
    )
    assert layer.lower(x, w).dispatch_count == 1
