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


@pytest.mark.parametrize(
    ("shape", "kernel"), [((6, 19), "rows"), ((1, 19), "rows"), ((2, 3, 19), "rows"), ((6, 7), "map")]
)
def test_the_gradient_of_a_cross_entropy_needs_no_scatter(rng, shape, kernel):
    logits, labels = rng.standard_normal(shape, dtype=np.float32), rng.integers(-7, 7, shape[:-1])
    gradient = vktrace.grad(
        lambda x, labels: jnp.take_along_axis(nn.log_softmax(x), labels[..., None], -1).sum()
    )
    assert_matches_numpy(gradient, logits, labels)
    assert {d.kernel.name for d in vktrace.jit(gradient).lower(logits, labels).dispatches} == {kernel}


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


def norm(x):
    wide = x.astype(np.float32)
    return ((wide - wide.mean(-1, keepdims=True)) / jnp.sqrt(wide.var(-1, keepdims=True) + 1e-5)).astype(
        x.dtype
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("rows", "width"), [(1, 768), (3, 100), (4, 17), (2, 1001)])
def test_the_norm_of_a_few_tokens_joins_the_products_that_read_it(rng, dtype, rows, width):
    def project(x, w, v):
        normal = norm(x)
        return normal @ w, jnp.tanh(normal @ v.T) + normal[:, :1]

    arrays = [(rng.standard_normal(s) / 8).astype(dtype) for s in [(rows, width), (width, 72), (33, width)]]
    assert_matches_numpy(project, *arrays)
    program = vktrace.jit(project).lower(*arrays)
    assert (program.dispatch_count, program.barrier_count, program.scratch_bytes) == (2, 0, 0)


def test_a_norm_keeps_its_own_kernel_where_others_need_it(rng):
    x, w = rng.standard_normal((2, 64), dtype=np.float32), rng.standard_normal((64, 64), dtype=np.float32)

    def also_returned(x, w):
        return norm(x), norm(x) @ w

    def overwritten_meanwhile(x, w):
        normal = norm(x)
        x = lax.dynamic_update_slice(x, x[:1] * 0 + 5, (1, 0))
        return x, normal @ (w + x.sum())

    for function in (also_returned, overwritten_meanwhile):
        expected = vktrace.jit(function, device=vktrace.devices()[-1])(x, w)
        for got, wanted in zip(
            vktrace.jit(function, donate_argnums=0)(jnp.array(x), w), expected, strict=True
        ):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize(("rows", "width"), [(1, 24), (3, 20), (5, 7), (300, 64)])
def test_keys_and_values_reach_their_caches_from_the_product(tier, rng, rows, width):
    @vktrace.jit(donate_argnums=0, device=tier)
    def append(caches, x, w, position):
        _, *new = jnp.split(x @ w + 1, 3, axis=-1)
        return [
            lax.dynamic_update_slice(c, y[:, None], (0, position, 0))
            for c, y in zip(caches, new, strict=True)
        ]

    x, w = (rng.integers(-2, 3, shape).astype(np.float16) for shape in [(rows, 320), (320, 3 * width)])
    caches = [np.full((rows, 6, width), number, np.float16) for number in (7, 8)]
    assert append.lower(caches, x, w, 4).dispatch_count == 1
    got = append([vktrace.device_put(cache, tier) for cache in caches], x, w, 4)
    for cache, part, ours in zip(caches, np.split(x @ w + 1, 3, -1)[1:], got, strict=True):
        cache[:, 4] = part
        np.testing.assert_array_equal(ours, cache)


def test_an_update_may_take_its_place_or_one_column_from_a_product(rng):
    def mark(x, w):
        y = x @ w
        placed = lax.dynamic_update_slice(jnp.zeros(9), jnp.ones(1), (y[11, 34].astype(np.int32) % 9,))
        return placed, lax.dynamic_update_slice(jnp.zeros((256, 4)), y[:, 34:35], (0, 2))

    x, w = (rng.integers(0, 4, shape).astype(np.float32) for shape in [(256, 257), (257, 257)])
    assert_matches_numpy(mark, x, w)


def test_a_stencil_is_one_kernel_a_step(rng):
    def relax(u):
        return u.at[1:-1, 1:-1].set(u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])

    u = rng.standard_normal((37, 44), dtype=np.float32)
    assert_matches_numpy(relax, u)
    assert_matches_numpy(lambda u: lax.dynamic_update_slice(u, -u[1:, 2:], (5, -9)), u)
    assert vktrace.jit(relax).lower(u).dispatch_count == 1


@pytest.mark.parametrize(("side", "stride"), [(7, 1), (14, 1), (28, 2), (30, 1), (56, 2)])
def test_a_depthwise_convolution_reads_what_the_product_before_it_finished(rng, side, stride):
    def block(x, expand, depthwise):
        x = nn.relu6(lax.conv_general_dilated(x, expand, (1, 1), "SAME"))
        return lax.conv_general_dilated(x, depthwise, (stride, stride), "SAME", feature_group_count=48)

    shapes = [(4, 8, side, side), (48, 8, 1, 1), (48, 1, 3, 3)]
    arrays = [rng.standard_normal(shape, dtype=np.float32) for shape in shapes]
    assert_matches_numpy(block, *arrays)
    product, window = vktrace.jit(block).lower(*arrays).dispatches
    assert "select" in product.operations and "select" not in window.operations
