"""Sorts around the sizes at which runs end and merging starts."""

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.compiler.lowering import f32, lower


@pytest.mark.parametrize(
    "shape", [(700, 2), (301, 3), (33, 64), (5, 65), (3, 513), (2, 1024), (3, 1025), (2, 8193), (70001,)]
)
def test_ties_keep_their_order(rng, shape):
    x = rng.choice(np.float32([-np.inf, -2, -0.0, 0.0, 1, 3, np.inf, np.nan]), shape)
    np.testing.assert_array_equal(jnp.argsort(x), np.argsort(x, kind="stable"))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_the_largest_key_is_not_taken_for_filling(rng, dtype):
    limits = np.iinfo(dtype)
    x = rng.choice(np.array([limits.min, 1, limits.max - 1, limits.max], dtype), (3, 1100))
    np.testing.assert_array_equal(
        vktrace.jit(jnp.argsort)(jnp.asarray(x, dtype)), np.argsort(x, kind="stable")
    )


def test_a_long_sort_of_values_keeps_zeros_in_their_order(rng):
    x, sort = (
        rng.choice(np.float16([-np.nan, -2, -0.0, 0.0, 1, np.inf, np.nan]), 270_001),
        vktrace.jit(jnp.sort),
    )
    found, expected = np.asarray(sort(x)), x[np.argsort(x, kind="stable")]
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[expected == 0]))


def test_short_rows_take_one_kernel():
    assert lower(lambda x: jnp.argsort(x * 2), f32(100, 1000)).dispatch_count == 1


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_16_bit_keys_tie_once_they_are_rounded(rng, dtype):
    x = rng.choice([-np.inf, -4096, -3, 0, 1, 2, 3, 40, np.inf, np.nan, -np.nan], 200).astype(dtype)
    rounded = (x.astype(np.float32) + 4096).astype(dtype).astype(np.float32)
    order = vktrace.jit(lambda x: jnp.argsort(x + 4096))(x)
    np.testing.assert_array_equal(order, np.argsort(rounded, kind="stable"))
