"""Typed keys are arrays: leaves of trees, which can be moved about but are not numbers."""

import copy
import pickle

import jax
import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests import parity
from vktrace import lax, random
from vktrace.compiler.pipeline import compile_graph
from vktrace.compiler.target import Target

MASK = np.array([True, False, True])


def words(m, tree):
    def unwrapped(x):
        return m.random.key_data(x) if m.dtypes.issubdtype(x.dtype, m.dtypes.prng_key) else x

    return m.tree.map(unwrapped, tree)


def grid(m):
    return m.random.split(m.random.key(0), (2, 3))


def assert_same_keys(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(random.key_data(actual), random.key_data(expected))


def with_custom_rules(m, keys, i):
    noisy = m.custom_vjp(lambda x, key: x * m.random.uniform(key))
    noisy.defvjp(lambda x, key: (x, key), lambda key, g: (g * m.random.normal(key), None))
    scaled = m.custom_jvp(lambda x, key: x * m.random.uniform(key))
    scaled.defjvp(lambda p, t: (scaled(*p), t[0] * m.random.normal(p[1])))
    return [m.vmap(m.grad(f), (None, 0))(2.0, keys[i]) for f in (noisy, scaled)]


def gradient_through_loop(m, keys, i):
    @m.checkpoint
    def step(carry, own):
        key, x = carry
        x = m.lax.cond(i > 0, lambda k: x * m.random.uniform(k), lambda k: x, own)
        return (m.random.fold_in(key, i), x * m.random.uniform(key)), key

    def loss(x):
        (key, x), seen = m.lax.scan(step, (keys[0, 0], x), keys[1])
        return x, (key, seen)

    return m.grad(loss, has_aux=True)(1.0), m.jvp(loss, (1.0,), (1.0,))[0]


def uneven_loops(m, keys, i):
    def run(key, count):
        state = m.lax.while_loop(
            lambda s: s[0] < count, lambda s: (s[0] + 1, m.random.split(s[1])[0]), (0, key)
        )
        return m.lax.switch(count, [lambda k: k, lambda k: m.random.fold_in(k, 1)], state[1])

    return m.vmap(run)(keys[0], m.numpy.arange(3) * i)


MOVES = {
    "tree_map": lambda m, k, i: m.tree.map(lambda a, b: m.numpy.where(MASK, a, b), {"k": k[0]}, {"k": k[1]}),
    "select": lambda m, k, i: [m.lax.select(MASK, k[0], k[1]), m.lax.select_n(i, k, k[::-1])],
    "joins": lambda m, k, i: [
        m.numpy.concatenate([k, k], None),
        m.numpy.vstack([k, k[0]]),
        m.numpy.hstack([k, k]),
        m.numpy.stack([k, k[::-1]], -1),
        m.numpy.append(k, k[0, 0]),
        m.lax.concatenate([k, k], 1),
        m.numpy.array([k[0, 1], k[1, 0]]),
    ],
    "splits": lambda m, k, i: [m.numpy.split(k, 3, 1), m.numpy.unstack(k), list(k)],
    "indexing": lambda m, k, i: [
        k[i],
        k[:, ::-2],
        k[None, ..., i],
        k[np.array([1, 0]), i],
        k[:, MASK],
        k[:0],
    ],
    "fill": lambda m, k, i: [k.at[i + 5].get(mode="fill"), m.numpy.take(k, np.array([1, 9]) * i)],
    "at": lambda m, k, i: [
        k.at[i].set(k[0, 0]),
        k.at[:, ::2].set(k[1, 1]),
        k.at[np.array([0, 5]) + i, 2].set(k[0, :2]),
        k.at[:, MASK].set(k[0, 1]),
    ],
    "shapes": lambda m, k, i: [
        k.reshape(3, 2),
        k.T.ravel(),
        m.numpy.tile(k, (2, 1, 2)),
        m.numpy.repeat(k, 2, 1),
        m.numpy.roll(k, i, 1),
        m.numpy.atleast_3d(k),
        m.numpy.broadcast_arrays(k, k[0]),
        m.numpy.tril(k),
        m.numpy.diagonal(k),
        m.lax.broadcast_in_dim(k, (2, 4, 3), (0, 2)),
    ],
    "windows": lambda m, k, i: [
        m.lax.dynamic_slice(k, (i, i), (1, 2)),
        m.lax.dynamic_update_slice(k, k[:1, :2], (i, i)),
        m.lax.dynamic_index_in_dim(k, i, 1),
        m.numpy.take_along_axis(k, np.array([[2], [0]]), 1),
        m.vmap(lambda n: m.lax.dynamic_update_slice(k[0], k[1, :1], (n,)))(m.numpy.arange(3)),
    ],
    "like": lambda m, k, i: [
        m.numpy.zeros_like(k),
        m.numpy.ones_like(k[0, 0]),
        m.numpy.empty_like(k),
        m.numpy.zeros(2, k.dtype),
        m.numpy.full(2, k[0, 1]),
        m.numpy.full_like(k, k[1, 1]),
        m.numpy.asarray(k, k.dtype),
        m.numpy.copy(k),
        m.numpy.full_like(k, 3),
        m.numpy.full(2, 0, k.dtype),
        m.lax.full_like(k, 0),
        m.lax.stop_gradient(k),
    ],
    "equality": lambda m, k, i: [
        k == k[i],
        k != k[0, 0],
        m.numpy.array_equal(k, k),
        m.random.key(1) == m.random.key(i + 1),
        m.random.key(1) != m.random.key(i + 1),
    ],
    "map": lambda m, k, i: m.lax.map(m.random.split, k.ravel(), batch_size=4),
    "fori_loop": lambda m, k, i: m.lax.fori_loop(0, 3, lambda n, k: k.at[0, n].set(k[1, 2 - n]), k),
    "custom_rules": with_custom_rules,
    "gradient_through_loop": gradient_through_loop,
    "uneven_loops": uneven_loops,
}


@pytest.mark.parametrize("name", MOVES)
def test_keys_move_as_in_jax(name):
    def run(m, jit):
        return words(m, jit(lambda keys, i: MOVES[name](m, keys, i))(grid(m), m.numpy.asarray(1)))

    expected = run(jax, jax.jit)
    parity.assert_trees_close(run(vktrace, vktrace.jit), expected)
    with vktrace.default_device(parity.NUMPY):
        parity.assert_trees_close(run(vktrace, lambda f: f), expected)


def test_keys_pad_keys():
    k = grid(vktrace)[0]
    assert_same_keys(lax.pad(k[:2], k[2], [(1, 0, 1)]), k[np.array([2, 0, 2, 1])])


def test_a_key_is_a_leaf_and_an_array():
    keys = grid(vktrace)
    (leaf,) = vktrace.tree.leaves({"keys": keys})
    assert leaf is keys and isinstance(keys, vktrace.Array) and isinstance(keys, random.KeyArray)
    assert not isinstance(random.PRNGKey(0), random.KeyArray)
    assert repr(keys) == str(keys) == f"{keys}" == repr(grid(jax))
    assert str(keys.dtype) == "key<fry>" and keys.dtype == "key<fry>" and keys.nbytes == 48
    assert jnp.result_type(keys) == jnp.result_type(keys.dtype) == keys.dtype
    assert not any(jnp.issubdtype(keys.dtype, kind) for kind in (jnp.floating, jnp.number, jnp.uint32))
    assert_same_keys(random.KeyArray(random.key_data(keys)), keys)


def test_keys_have_shape_dtype_structs():
    struct = vktrace.ShapeDtypeStruct((), random.key(0).dtype)
    assert repr(vktrace.eval_shape(random.split, struct)) == "ShapeDtypeStruct(shape=(2,), dtype=key<fry>)"
    assert vktrace.jit(random.split).lower(struct).dispatch_count == 1


def test_keys_need_no_64_bit_integers():
    graph = vktrace.make_graph(lambda k, i: (k.at[i].set(k[0]), k == k[i]))(grid(vktrace), 1)
    assert compile_graph(graph, Target(int64=False)).dispatch_count


@pytest.mark.parametrize(
    "carry",
    [
        copy.deepcopy,
        lambda keys: pickle.loads(pickle.dumps(keys)),
        vktrace.device_get,
        lambda keys: vktrace.device_put(vktrace.device_get(keys), vktrace.devices()[0]),
        lambda keys: vktrace.device_put(keys, vktrace.devices()[-1]),
        lambda keys: vktrace.jit(lambda: keys)(),
        lambda keys: vktrace.jit(lambda: keys, device=vktrace.devices()[-1])(),
        lambda keys: vktrace.jit(lambda x: x, device=vktrace.devices()[-1])(keys),
        lambda keys: vktrace.jit(lambda x: x, donate_argnums=0)(pickle.loads(pickle.dumps(keys))),
        vktrace.distributed.broadcast,
        lambda keys: vktrace.distributed.all_gather([keys, 1.0])[0][0],
    ],
)
@pytest.mark.parametrize("shape", [(), (3,), (0,)])
def test_keys_survive_being_carried_about(carry, shape):
    keys = random.split(random.key(4), shape)
    assert_same_keys(carry(keys), keys)


def test_donating_keys_leaves_their_words_alone():
    keys = random.split(random.key(0), 3)
    data = random.key_data(keys)
    updated = vktrace.jit(lambda keys: keys.at[0].set(random.key(9)), donate_argnums=0)(keys)
    assert keys.is_deleted() and bool(updated[0] == random.key(9))
    np.testing.assert_array_equal(data, jax.random.key_data(jax.random.split(jax.random.key(0), 3)))


def test_debugging_tools_see_keys(capsys):
    keys, seen = grid(vktrace), []

    def report(keys):
        vktrace.debug.print("{}", keys[0, 0])
        lax.scan(lambda _, row: (vktrace.debug.callback(seen.append, row), None), None, keys)

    report(keys)
    vktrace.jit(report)(keys)
    assert capsys.readouterr().out == f"{keys[0, 0]}\n" * 2
    assert_same_keys(jnp.stack(seen), jnp.tile(keys, (2, 1)))
    vktrace.testing.assert_matches_numpy(random.split, keys[0, 0])
    with vktrace.debug.check_nans(), pytest.raises(FloatingPointError, match="log"):
        vktrace.jit(lambda keys: (keys, jnp.log(-random.uniform(keys[0, 0]))))(keys)


@pytest.mark.parametrize(
    "use",
    [
        lambda k: k + 1,
        lambda k: k * k,
        lambda k: -k,
        lambda k: k < k,
        lambda k: k == 0,
        lambda k: k @ k.T,
        lambda k: k.astype(jnp.uint32),
        lambda k: k.view(jnp.uint32),
        lambda k: k.at[0].add(k[1]),
        lambda k: k.at[np.array([0])].max(k[1]),
        lambda k: k.at[0].set(1),
        lambda k: jnp.zeros(3).at[0].set(k[0, 0]),
        lambda k: jnp.where(True, k, 0),
        lambda k: jnp.asarray([1, 2], k.dtype),
        lambda k: jnp.ones(2).astype(k.dtype),
        lambda k: jnp.pad(k, 1),
        lambda k: bool(k[0, 0]),
        lambda k: int(k[0, 0]),
        lambda k: k.tolist(),
        lambda k: k[0, 0].item(),
        np.asarray,
        jnp.sin,
        jnp.sum,
        jnp.mean,
        jnp.max,
        jnp.argmax,
        jnp.cumsum,
        jnp.sort,
        vktrace.distributed.all_sum,
        vktrace.grad(lambda k: 1.0),
    ],
)
def test_keys_are_not_numbers(use):
    with pytest.raises(TypeError, match=r"key<fry>|random keys") as caught:
        use(grid(vktrace))
    assert isinstance(caught.value, vktrace.VktraceError)


def test_an_integer_fills_a_read_and_a_raw_key_replaces_a_typed_one():
    keys = random.split(random.key(0))
    assert random.key_data(keys.at[jnp.array([9])].get(mode="fill", fill_value=3)).tolist() == [[3, 3]]
    assert random.key_data(keys.at[0].set(random.PRNGKey(5))[0]).tolist() == [0, 5]
