"""Scatters that combine their updates before the atomics."""

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp


def _places(rng, kind, count, size):
    if kind == "skewed":
        return (size ** rng.random(count)).astype(np.int32) - 1
    places = rng.integers(0, size + 2, count, dtype=np.int32)
    return np.sort(places) if kind == "sorted" else places


@pytest.mark.parametrize(("count", "size", "columns"), [(70_001, 7, 1), (70_001, 30_000, 2), (2001, 900, 64)])
def test_sums_are_right_however_places_repeat(rng, count, size, columns):
    add = vktrace.jit(lambda x, places: vktrace.ops.segment_sum(x, places, size))
    x = rng.integers(-3, 4, (count, columns)).astype(np.float32)
    for kind in ("uniform", "sorted", "skewed"):
        places, expected = _places(rng, kind, count, size), np.zeros((size + 2, columns))
        np.add.at(expected, places, x)
        np.testing.assert_array_equal(add(x, places), expected[:size])


@pytest.mark.parametrize("mode", ["max", "min"])
def test_extremes_keep_nan_of_either_sign(mode):
    numbers = np.float32([-np.nan, -np.inf, -2, -1e-40, 0, 3, np.inf, np.nan])
    old, new = (x.ravel() for x in np.meshgrid(numbers, numbers))
    joined = vktrace.jit(lambda x, y: getattr(x.at[jnp.arange(64)[::-1]], mode)(y[::-1]))(old, new)
    np.testing.assert_allclose(joined, getattr(np, f"{mode}imum")(old, new), rtol=0, atol=1e-39)


def test_a_place_with_no_update_keeps_its_negative_zero():
    result = vktrace.jit(lambda x, places: x.at[places].add(1.0))(
        np.float32([-0.0, -0.0]), np.ones(5000, np.int32)
    )
    assert np.asarray(result).tobytes() == np.float32([-0.0, 5000]).tobytes()


def test_whole_rows_are_set(rng):
    rows, places = rng.standard_normal((700, 24), np.float32), rng.permutation(900)[:700].astype(np.int32)
    expected = np.zeros((900, 24), np.float32)
    expected[places] = rows
    result = vktrace.jit(lambda rows, places: jnp.zeros((800, 24)).at[places].set(rows))(rows, places)
    np.testing.assert_array_equal(result, expected[:800])
