"""Random indices against NumPy, and the operations that each kind of index becomes."""

import jax
import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from vktrace.core import reference

SHAPE = (3, 4, 2, 5)


def random_index(rng):
    """An index of SHAPE that is in range. Its arrays have the shapes (2,) and (3, 1), which broadcast."""
    items = []
    for length in SHAPE:
        bounds = [None if rng.random() < 0.4 else int(rng.integers(-6, 7)) for _ in range(2)]
        choices = [
            int(rng.integers(-length, length)),
            np.array(rng.integers(-length, length)),
            slice(None),
            slice(*bounds, int(rng.choice([1, 1, 2, -1, -3]))),
            rng.integers(-length, length, 2),
            rng.integers(-length, length, (3, 1)),
            rng.permutation(length) < 2,
        ]
        items.append(choices[rng.choice(len(choices), p=[0.15, 0.1, 0.15, 0.35, 0.1, 0.1, 0.05])])
    start, stop = sorted(rng.integers(0, 5, 2))
    if rng.random() < 0.5:
        items[start:stop] = [...]
    for _ in range(rng.integers(3)):
        items.insert(rng.integers(len(items) + 1), None)
    return tuple(items)


def reads_and_writes(x, index, values):
    return x[index], x.at[index].add(values), x.at[index].max(values), x.at[index].set(values)


def numpy_reads_and_writes(x, index, values):
    added, raised, replaced = x.copy(), x.copy(), x.copy()
    places = np.arange(x.size).reshape(x.shape)[index].ravel()
    np.add.at(added.reshape(-1), places, values.ravel())
    np.maximum.at(raised.reshape(-1), places, values.ravel())
    replaced.reshape(-1)[places] = values.ravel()
    return x[index], added, raised, replaced


def random_case(seed):
    rng = np.random.default_rng(seed)
    x, index = rng.integers(100, size=SHAPE, dtype=np.int32), random_index(rng)
    return x, index, rng.integers(100, size=x[index].shape, dtype=np.int32)


def assert_all_equal(actual, wanted, index):
    for ours, theirs in zip(actual, wanted, strict=True):
        np.testing.assert_array_equal(np.asarray(ours), theirs, strict=True, err_msg=str(index))


def test_random_indices_trace_to_what_numpy_does():
    for x, index, values in map(random_case, range(400)):
        graph = vktrace.make_graph(lambda x, values, index=index: reads_and_writes(x, index, values))(
            x, values
        )
        assert_all_equal(
            reference.evaluate(graph, [x, values]), numpy_reads_and_writes(x, index, values), index
        )


@pytest.mark.parametrize("seed", range(1000, 1012))
def test_random_indices_eagerly_on_the_device(seed):
    x, index, values = random_case(seed)
    actual = reads_and_writes(jnp.asarray(x), index, values)
    assert_all_equal(actual, numpy_reads_and_writes(x, index, values), index)


def primitives(function, *args):
    return {node.primitive.name for node in vktrace.make_graph(function)(*args).nodes}


X = np.arange(20, dtype=np.float32).reshape(4, 5)


def test_basic_indexing_is_only_views():
    assert primitives(lambda x: x[None, -1, 4:0:-2], X) <= {"slice", "reshape", "reverse"}


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (lambda x, i: x[i], "dynamic_slice"),
        (lambda x, i: x[1:, i], "dynamic_slice"),
        (lambda x, i: x.at[i].set(0), "update_slice"),
        (lambda x, i: x.at[1:3, i].add(1), "update_slice"),
        (lambda x, i: x.at[::2].set(i), "update_slice"),
    ],
)
def test_scalars_and_slices_neither_gather_nor_scatter(function, wanted):
    assert primitives(function, X, 1) & {"gather", "scatter", wanted} == {wanted}


def test_an_eager_loop_compiles_once(device, monkeypatch):
    x, compiled, compile_graph = jnp.asarray(X), [], type(device).compile

    def step(i):
        return (
            x[i] + i,
            x[i : i + 2],
            x.at[i].set(i),
            jnp.roll(x, i, 1),
            jnp.full(3, i),
            jnp.arange(i + 1, i + 3),
        )

    step(0)
    monkeypatch.setattr(type(device), "compile", lambda *args: compiled.append(1) or compile_graph(*args))
    for i in (1, 2):
        np.testing.assert_array_equal(step(i)[0], X[i] + i)
        np.testing.assert_array_equal(step(i)[1], X[i : i + 2])
    assert not compiled


def test_a_mask_sets_one_value_under_jit():
    np.testing.assert_array_equal(vktrace.jit(lambda x: x.at[x > 7].set(-1))(X), np.where(X > 7, -1, X))


def test_a_mask_works_under_a_bare_grad():
    np.testing.assert_array_equal(vktrace.grad(lambda x: (x[x > 7] ** 2).sum())(X), np.where(X > 7, 2 * X, 0))


@pytest.mark.parametrize("mode", [None, "clip", "fill"])
def test_the_gradient_of_a_read_out_of_range_is_jaxs(mode):
    def total(x):
        return x.at[np.array([1, 9, -9])].get(mode=mode, fill_value=0).sum()

    np.testing.assert_array_equal(vktrace.grad(total)(X), jax.grad(total)(X))


def test_huge_indices_stay_out_of_range():
    x, far = jnp.asarray(X), jnp.asarray([2**32 + 1], jnp.int64)
    np.testing.assert_array_equal(x[far], X[[3]])
    np.testing.assert_array_equal(x[2**40], X[3])
    np.testing.assert_array_equal(x.at[far].set(0), X)


def test_booleans_add_as_or():
    flags = jnp.array([False, True, False]).at[jnp.array([0, 0, 1])].add(jnp.array([True, True, False]))
    assert flags.tolist() == [True, True, False]


def test_indices_that_python_holds_equal_keep_their_meanings():
    x = jnp.asarray(X)
    for index in [1, True, (1, 0), (True, 0), np.s_[1:3], (1, 3, None), np.s_[1:, ::2], np.s_[True:3]]:
        np.testing.assert_array_equal(x[index], X[index], strict=True)
        np.testing.assert_array_equal(vktrace.jit(lambda x, index=index: x[index])(x), X[index], strict=True)
    for index in [1.0, np.s_[1.0:3]]:
        with pytest.raises(IndexError):
            x[index]
