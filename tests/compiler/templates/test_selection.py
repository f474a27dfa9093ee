"""Sorts of which only a part is read are selections, and still give what the whole sort would."""

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.compiler.lowering import f32, lower
from vktrace import lax

AWKWARD = np.float32([-np.inf, -2, -0.0, 0.0, 1, 3, np.inf, np.nan])


def largest_stored(function, *args):
    program = lower(function, *args)
    return max(
        binding.region.size for step in program.dispatches for binding in step.bindings if binding.writes
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: lax.top_k(x, 10),
        lambda x: jnp.argsort(x)[:, 1:17],
        lambda x: jnp.sort(x)[:, -40:].mean(),
        lambda x: jnp.sort(x, descending=True)[:, 5],
        lambda x: jnp.argpartition(x, 20)[:, :20],
        lambda x: jnp.partition(x.T, 20, 0)[20],
        lambda x: jnp.median(x, 1),
        lambda x: jnp.nanpercentile(x, jnp.array([5, 50, 95]), 1),
        lambda x: jnp.quantile(x, x[0, 0]),
    ],
)
def test_no_whole_order_is_stored(function):
    assert largest_stored(function, f32(32, 1 << 16)) <= 32 << 16


def test_a_few_of_short_rows_take_two_kernels():
    assert lower(lambda x: lax.top_k(x, 4), f32(5000, 64)).dispatch_count <= 2


@pytest.mark.parametrize(("shape", "k"), [((50, 33), 3), ((2, 5003), 7)])
def test_top_k_gives_ties_to_the_first_and_puts_nan_on_top(rng, shape, k):
    x = rng.choice(AWKWARD, shape, p=[0.9, 0.09, 0.004, 0.004, 0.001, 0.0005, 0.0003, 0.0002])
    values, positions = lax.top_k(x, k)
    expected = shape[1] - 1 - np.argsort(x[:, ::-1], kind="stable")[:, ::-1][:, :k]
    np.testing.assert_array_equal(positions, expected)
    assert np.asarray(values).tobytes() == np.take_along_axis(x, expected, 1).tobytes()


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint32, np.int64, jnp.bfloat16])
def test_keys_like_the_padding_are_selected_by_position(dtype):
    extreme = np.iinfo(dtype).max if np.issubdtype(dtype, np.integer) else 1
    x = np.full(5003, extreme, dtype)
    x[-1] = 0
    order = vktrace.jit(lambda x: jnp.argsort(x)[:4])(jnp.asarray(x, dtype))
    np.testing.assert_array_equal(order, [5002, 0, 1, 2])


@pytest.mark.parametrize("shape", [(5, 65), (2, 3001), (1, 270_001)])
def test_a_rank_settles_ties_by_position(rng, shape):
    x, select = rng.choice(AWKWARD, shape), vktrace.jit(lambda x, rank: jnp.argsort(x)[:, rank])
    expected = np.argsort(x, kind="stable")
    for rank in (0, shape[1] // 3, shape[1] // 2, shape[1] - 1):
        np.testing.assert_array_equal(select(x, rank), expected[:, rank])


def test_the_gradient_of_the_largest_sorts_nothing_whole(rng):
    gradient, x = (
        vktrace.grad(lambda x: jnp.sort(x)[-3:] @ jnp.arange(1.0, 4)),
        rng.permutation(2000) * np.float32(1),
    )
    np.testing.assert_array_equal(vktrace.jit(gradient)(x), np.maximum(x - 1996, 0))
    assert "radix_counts" not in {step.kernel.name for step in lower(gradient, f32(1 << 20)).dispatches}
