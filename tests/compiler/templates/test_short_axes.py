"""Reductions, products and stacks along short axes fuse with their neighbours."""

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.compiler.lowering import f32, lower
from vktrace import nn
from vktrace.testing import assert_matches_numpy

DIRECTIONS = np.array([(x, y) for x in (0, 1, -1) for y in (0, 1, -1)])


def length(x, axis=-1):
    return jnp.linalg.norm(x, axis=axis, keepdims=True)


def springs(x):
    pulls = (jnp.roll(x, step, (0, 1)) - x for step in [(0, 1), (1, 0), (-1, 0), (1, -1)])
    return x + sum(d * (length(d) - 1) / length(d) for d in pulls)


def collide(f, axis):
    """A step of a lattice gas, whose nine directions lie along `axis`."""
    speeds = DIRECTIONS.astype(np.float32)
    density = abs(f).sum(axis, keepdims=True)
    flow = jnp.moveaxis(jnp.tensordot(f, speeds, (axis, 0)), -1, axis) / density
    along = jnp.moveaxis(jnp.tensordot(flow, speeds, (axis, 1)), -1, axis)
    return density * (along + along**2 - (flow**2).sum(axis, keepdims=True)) - f


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x: x / length(x), [(301, 3)]),
        (lambda x: x / length(x, 1), [(2, 3, 9, 20)]),
        (lambda x, y: jnp.cross(x / length(x), y / length(y)), [(129, 3), (129, 3)]),
        (lambda a, b: jnp.tanh(a @ b) @ a.mT, [(130, 3, 3), (130, 3, 3)]),
        (lambda x, m: (jnp.clip(x @ m, 0, 1) @ m).max(-1), [(20, 21, 3), (3, 3)]),
        (lambda x: x.at[:, 1].set(abs(x[:, 1])).at[:, 0].add(1) / length(x), [(100, 3)]),
        (nn.softmax, [(5000, 10)]),
        (lambda x, w: (jnp.tanh(x) * w).sum(1), [(70, 50, 3), (70, 50, 1)]),
        (springs, [(19, 20, 3)]),
        (vktrace.grad(lambda x: (length(x) ** 3).sum()), [(77, 4)]),
        (lambda f: collide(f, 2), [(70, 60, 9)]),
        (lambda f: collide(f, 0), [(9, 70, 60)]),
        (lambda x: jnp.stack([jnp.roll(x[:, n], n) for n in range(19)], -1), [(100, 19)]),
    ],
)
def test_one_kernel_does_it_all(rng, function, shapes):
    arrays = [rng.standard_normal(shape, dtype=np.float32) for shape in shapes]
    assert_matches_numpy(function, *arrays)
    program = lower(function, *arrays)
    assert (program.dispatch_count, program.scratch_bytes) == (1, 0)


def test_what_the_elements_share_is_computed_once():
    (kernel,) = lower(lambda x: x / length(x), f32(1000, 3)).kernels
    assert kernel.count("= np_sqrt(") == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8, np.bool_])
def test_bundles_that_pass_through_shared_memory_keep_their_order(rng, dtype):
    x = rng.integers(-3, 4, (70004, 6)).astype(dtype)
    assert_matches_numpy(lambda x: jnp.where(x == x.max(-1, keepdims=True), x[:, ::-1], x), x)


def test_special_values_survive_unrolling():
    x = np.float32([[-0.0, -0.0], [np.inf, -np.inf], [np.nan, 1], [1, np.nan], [np.inf, 1]])
    assert_matches_numpy(lambda x: (x.sum(1), x.max(1), x.min(1), x.prod(1), x @ np.float32([0, 1])), x)
    assert not np.signbit(np.asarray(jnp.sum(x, 1))[0])


def test_a_sum_of_products_rounds_them_first():
    a = np.float32([[1 / 3, 1 / 3]])
    assert vktrace.jit(lambda a, b: (a * b).sum(1))(a, a * np.float32([1, -1])) == 0


def test_the_slope_of_a_negative_power_overflows_no_sooner_than_it_must():
    x = np.float32([1e-4, 2, -3])
    np.testing.assert_allclose(vktrace.grad(lambda x: (x**-6).sum())(x), -6 * np.float64(x) ** -7, rtol=1e-5)


def test_a_roll_is_one_load():
    (kernel,) = lower(lambda x: jnp.roll(x, (1, 4), (0, 1)), f32(200, 200)).kernels
    assert kernel.count("ReadQuad(") == 1 and "ReadWord(" not in kernel


def test_products_with_long_sides_keep_their_tiles():
    (dispatch,) = lower(jnp.matmul, f32(4096, 16), f32(16, 4096)).dispatches
    assert dispatch.kernel.name.startswith("matmul")
