"""Arrays past the limits of drivers. The data are whole numbers, so every answer is exact."""

import math
from dataclasses import replace

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp


def test_more_workgroups_than_one_dimension_holds(device):
    narrow = device.sibling(minimal=True)
    f = vktrace.jit(lambda x: x + jnp.arange(len(x)).astype(x.dtype), device=narrow)
    x = np.ones(65_536 * 128 + 1, np.uint8)
    (dispatch,) = f.lower(x).dispatches
    assert dispatch.groups[0] <= 65_535 < math.prod(dispatch.groups)
    assert np.array_equal(f(x), x + np.arange(len(x)).astype(np.uint8))
    narrow.close()


def test_an_array_past_128_mib():
    size = (32 << 20) + 4096
    x = vktrace.jit(lambda: jnp.arange(size))()
    tail, wrong = vktrace.jit(lambda x: (x[-3:], (x != jnp.arange(size)).sum()))(x)
    assert x.nbytes > 128 << 20
    assert (tail.tolist(), int(wrong)) == ([size - 3, size - 2, size - 1], 0)


@pytest.mark.parametrize(("shape", "axis"), [((3_000_001,), 0), ((200_003, 3), 0), ((130, 70_001), 1)])
def test_a_reduction_past_the_loop_cap_of_old_lavapipe(shape, axis, rng):
    x = rng.integers(0, 4, shape, dtype=np.int8)
    np.moveaxis(x, axis, 0)[-1] = 5
    total, position = vktrace.jit(lambda x: (x.sum(axis, dtype=jnp.float32), x.argmax(axis)))(x)
    np.testing.assert_array_equal(total, x.sum(axis))
    np.testing.assert_array_equal(position, shape[axis] - 1)


@pytest.mark.parametrize(("m", "k", "n"), [(1, 1_000_003, 1), (3, 300_001, 2), (17, 70_001, 18)])
def test_a_matmul_deeper_than_the_loop_cap_of_old_lavapipe(m, k, n, rng):
    a, b = rng.integers(0, 3, (m, k)).astype("f4"), rng.integers(0, 3, (k, n)).astype("f4")
    np.testing.assert_array_equal(vktrace.jit(jnp.matmul)(a, b), a @ b)


def test_a_running_total_and_a_sort_past_the_loop_cap(rng):
    x = rng.integers(-99, 99, 70_001)
    totals, order = vktrace.jit(lambda x: (x.cumsum(), x.argsort()))(x)
    np.testing.assert_array_equal(totals, x.cumsum())
    np.testing.assert_array_equal(order, x.argsort(kind="stable"))


@pytest.mark.parametrize("columns", [3, 7, 10, 21, 32])
def test_rows_so_many_that_few_lanes_share_each(device, columns, rng):
    x = rng.integers(-9, 9, (1024 * device.target.cores + 5, columns)).astype(np.float32)
    lowered, total = vktrace.jit(lambda x: (x - x.max(1, keepdims=True), x.sum(1)))(x)
    np.testing.assert_array_equal(lowered, x - x.max(1, keepdims=True))
    np.testing.assert_array_equal(total, x.sum(1))


@pytest.mark.parametrize("invocations", [192, 448, 896])
def test_the_largest_workgroup_need_not_be_a_power_of_two(device, rng, monkeypatch, invocations):
    monkeypatch.setattr(
        device,
        "_target",
        replace(device.target, max_invocations=min(invocations, device.target.max_invocations), cores=1),
    )
    x, keys = rng.integers(0, 9, (2, 30_000), np.int32), rng.standard_normal((900, 8), np.float32)
    total, order, attended = vktrace.jit(
        lambda x, keys: (x.sum(1), x[0, :700].argsort(), vktrace.nn.softmax(keys[:1] @ keys.T) @ keys)
    )(x, keys)
    np.testing.assert_array_equal(total, x.sum(1))
    np.testing.assert_array_equal(order, x[0, :700].argsort(kind="stable"))
    powers = np.exp(keys[:1] @ keys.T)
    np.testing.assert_allclose(attended, powers / powers.sum() @ keys, atol=1e-5)
