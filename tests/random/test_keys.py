"""Typed and raw keys."""

import jax
import numpy as np
import pytest

import vktrace
from tests import parity
from vktrace import random


@pytest.mark.parametrize("seed", [0, 42, -1, 2**32 - 1, 2**40 + 3, np.uint8(9)])
def test_seeds_give_jax_s_keys(seed):
    expected = jax.random.PRNGKey(seed)
    parity.assert_trees_close([random.PRNGKey(seed), random.key_data(random.key(seed))], [expected] * 2)


def test_typed_keys_pass_through_the_transformations():
    def program(m, seed):
        keys = m.random.split(m.random.key(seed), 6)

        def step(key, own):
            key, drawn = m.random.split(key)
            return key, m.random.uniform(drawn) + m.random.uniform(own)

        last, sums = m.lax.scan(step, keys[-1], keys[1:])
        grid = m.vmap(m.random.split, out_axes=-1)(keys[:3])
        columns = m.vmap(lambda pair: m.random.uniform(pair[1]), in_axes=-1)(grid)
        picked = m.lax.cond(sums[0] > 1, lambda: keys[0], lambda: m.random.fold_in(last, 3))
        others = [picked, grid, keys.reshape(2, 3)[..., 1], m.random.wrap_key_data(m.random.PRNGKey(seed))]
        joined = [
            m.numpy.stack([*grid], -1),
            m.numpy.concatenate([keys, keys]),
            m.numpy.array([[last, picked]]),
        ]
        others += joined
        return sums, columns, keys == keys[2], [m.random.key_data(key) for key in others]

    parity.check_against_jax(parity.Row("keys", program, (np.array(5, np.int32),)))


def test_keys_look_like_an_array_of_scalars():
    keys = random.split(random.key(0), (2, 3))
    assert (keys.shape, keys.ndim, keys.size, len(keys)) == ((2, 3), 2, 6, 2)
    assert [row.shape for row in keys] == [(3,), (3,)]
    assert vktrace.eval_shape(random.split, keys[0, 0]).shape == (2,)
    assert random.key_impl(keys) == "threefry2x32"


def test_64_bit_draws_match_jax():
    def draw(m):
        key = m.random.PRNGKey(1)
        return m.random.bits(key, (5,), np.uint64), m.random.randint(key, (5,), -9, 2**40, np.int64)

    with jax.enable_x64():
        expected = draw(jax)
    with vktrace.default_device(parity.NUMPY):
        parity.assert_trees_close(draw(vktrace), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: random.key(1.5), "integer scalar"),
        (lambda: random.key(0, impl="rbg"), "only generator"),
        (lambda: [*random.key(0)], "single key"),
        (lambda: vktrace.vmap(random.normal)(random.key(0)), "axis 0 of key<fry>"),
        (lambda: vktrace.vmap(random.key, out_axes=1)(np.arange(2)), "no such axis"),
        (lambda: vktrace.lax.map(random.normal, random.key(0)), "leading axis"),
    ],
)
def test_misuse_raises(call, message):
    with pytest.raises(vktrace.VktraceError, match=message):
        vktrace.eval_shape(call)
