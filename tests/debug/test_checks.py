"""The checks for NaN and for indices out of range name the first operation at fault, and its line."""

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from vktrace import debug, grad, jit, lax, vmap
from vktrace.ops import transcendental


def logarithm(x):
    harmless = jnp.where(x < -9, jnp.sqrt(-x - 99), x)
    y = jnp.log(harmless)
    return jnp.sqrt(y) + 1


NAN_MAKERS = {
    "plain": logarithm,
    "vmap": lambda x: vmap(logarithm)(jnp.stack([-x * 9, x])),
    "vjp": lambda x: vktrace.vjp(logarithm, x)[0],
    "scan": lambda x: lax.scan(lambda c, _: (c - 2, logarithm(c)), x + 4, length=4)[1].sum(),
    "while": lambda x: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, logarithm(c[1])), (0, x))[1],
    "cond": lambda x: lax.cond(x < 0, logarithm, jnp.sqrt, x),
    "checkpoint": vktrace.checkpoint(logarithm),
}


@pytest.mark.parametrize("name", NAN_MAKERS)
def test_the_nan_that_reaches_the_result_is_traced_to_its_source(name):
    f = jit(NAN_MAKERS[name])
    f(-1.0)
    with debug.check_nans(), pytest.raises(FloatingPointError) as caught:
        f(-1.0)
    assert str(caught.value).startswith("log(-1.0)")
    assert "in logarithm: y = jnp.log(harmless)" in str(caught.value)
    assert np.isnan(np.asarray(vktrace.tree.leaves(f(-1.0))[0])).any()


def test_a_nan_in_a_gradient_names_the_forward_line():
    def norm(x):
        return jnp.sqrt((x * x).sum())

    with debug.check_nans(), pytest.raises(debug.NanError, match=r"in norm: return jnp\.sqrt"):
        jit(grad(norm))(np.zeros(3))


def test_a_discarded_nan_that_comes_back_in_the_gradient_is_found():
    with debug.check_nans(), pytest.raises(debug.NanError, match=r"(?s)sqrt\(-109.0\).*harmless = "):
        jit(grad(logarithm))(10.0)


def test_an_eager_operation_names_the_line_of_this_call():
    with debug.check_nans():
        jnp.log(jnp.ones(2))
        with pytest.raises(debug.NanError, match=r"(?s)log\(-1.0\) at \(0,\).*jnp\.log\(-jnp"):
            jnp.log(-jnp.ones(2))


def test_a_reduction_can_make_a_nan():
    with debug.check_nans(), pytest.raises(debug.NanError, match=r"reduce_sum\(f32\[2\]\)"):
        jit(lambda x: x.sum())(np.array([np.inf, -np.inf]))


def test_nans_that_were_given_or_asked_for_pass_but_hide_no_new_one():
    with debug.check_nans():
        assert np.isnan(float(jit(lambda x: jnp.log(x).sum())(np.array([np.nan, 1]))))
        jit(lambda x: (jnp.where(x > 0, jnp.nan, x), jnp.pad(x, 1, constant_values=jnp.nan)))(np.ones(2))
        with pytest.raises(debug.NanError, match=r"at \(1,\)"):
            jit(lambda x: jnp.log(x).sum())(np.array([np.nan, -1]))
        with debug.check_nans(False):
            jnp.log(-1.0)


def test_a_nan_that_only_the_device_makes_is_blamed_on_it(monkeypatch):
    monkeypatch.setitem(transcendental.tanh.glsl, np.dtype("f4"), "np_log({x})")
    with debug.check_nans(), pytest.raises(debug.NanError, match="where NumPy makes none"):
        jit(lambda x: jnp.tanh(x))(-1.0)


@pytest.mark.parametrize("check", [debug.check_nans, debug.check_indices])
def test_a_failed_check_leaves_a_donated_array_whole(check):
    x = jnp.zeros(100)
    with check(), pytest.raises(vktrace.VktraceError):
        jit(lambda x: x.at[0].set(jnp.log(x[100] - 1)), donate_argnums=0)(x)
    assert not np.asarray(x).any()


def lookup(table, i):
    return table[i]


INDEXERS = {
    "plain": lookup,
    "array": lambda table, i: lookup(table, jnp.stack([0, i])),
    "grad": grad(lookup),
    "vmap": lambda table, i: vmap(lookup, (None, 0))(table, jnp.stack([0, i])),
    "scan": lambda table, i: lax.map(lambda i: lookup(table, i), i + jnp.arange(-2, 1)),
    "while": lambda table, i: lax.fori_loop(0, i + 1, lambda i, total: total + lookup(table, i), 0.0),
    "cond": lambda table, i: lax.cond(i > 0, lookup, lambda table, i: table[99], table, i),
}


@pytest.mark.parametrize("name", INDEXERS)
def test_an_index_out_of_range_is_reported_only_under_the_check(name):
    f, table = jit(INDEXERS[name]), np.arange(5.0)
    unchecked = f(table, 4)
    with debug.check_indices():
        np.testing.assert_array_equal(f(table, 4), unchecked)
        with pytest.raises(IndexError) as caught:
            f(table, 5)
    assert "index 5 is out of range for an axis of length 5 of f32[5]" in str(caught.value)
    assert "in lookup: return table[i]" in str(caught.value)
    f(table, 5)


@pytest.mark.parametrize("wrap", [jit, lambda f: f], ids=["jit", "eager"])
def test_writes_and_constant_indices_are_checked_unless_a_mode_is_given(wrap):
    x = jnp.zeros((2, 3))
    with debug.check_indices():
        wrap(lambda x: (x[-2, -3], x[:, 1:9], x.at[7].get(mode="clip"), x.at[7].set(1, mode="drop")))(x)
        wrap(lambda x: x[np.zeros(0, int)])(x)
        for mistake in (lambda x: x[0, -4]), (lambda x: x.at[:, -4].add(1)), (lambda x: x.at[1, -4].get()):
            with pytest.raises(IndexError, match="index -4 is out of range for an axis of length 3"):
                wrap(mistake)(x)


def test_the_librarys_own_indexing_raises_no_alarm():
    def f(x, i):
        return [
            *(jnp.bincount(i, length=2), jnp.nonzero(x, size=2), jnp.unique(i, size=2), jnp.median(x)),
            *(jnp.histogram(x, 3, (0, 1)), jnp.interp(x + 9, x, x), jnp.repeat(x, i, total_repeat_length=3)),
            *(jnp.take(x, i + 9), jnp.searchsorted(x, x + 9), jnp.isin(i, i), jnp.insert(x, 4, 1)),
        ]

    with debug.check_indices(), vktrace.default_device(vktrace.devices()[-1]):
        assert len(jit(f)(np.arange(4.0), np.array([0, 3, 3, 1]))) == 11
