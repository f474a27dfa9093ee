"""Collectives over the named axes of `vmap`, against JAX."""

import jax
import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests import parity
from vktrace import lax

X = np.random.default_rng(0).standard_normal((3, 6, 3)).astype(np.float32)


def named(m, function, name="i", **options):
    return m.vmap(function, axis_name=name, **options)


def every_collective(m, x):
    def example(x):
        c = m.lax
        return [
            c.psum({"x": x, "flag": x > 0, "shared": X[0]}, "i"),
            c.pmean((x, (9 * x).astype(np.int32)), "i"),
            c.pmax(x, "i") - c.pmin(x, "i"),
            m.numpy.zeros((c.axis_size("i"), c.psum(1, "i"))) + c.axis_index("i"),
            [c.all_gather(x, "i", axis=axis, tiled=tiled) for axis in (0, 1) for tiled in (False, True)],
            [c.ppermute(x, "i", [(0, 1), (1, 2), (2, 0)]), c.pshuffle(x, "i", [2, 0, 1])],
            [c.psum_scatter(x, "i", tiled=True), c.psum_scatter(x, "i", scatter_dimension=1)],
            [c.all_to_all(x, "i", 1, 0), c.all_to_all(x, "i", 0, 1, tiled=True), c.pswapaxes(x, "i", 1)],
        ]

    return named(m, example)(x)


def nested(m, x):
    def example(x):
        c = m.lax
        unnamed = m.vmap(lambda y: y * c.psum(y, "i") + c.all_gather(y, "j")[1])(x)
        shadowed = named(m, lambda y: c.psum(y, "i") + c.axis_index("j"))(x)
        return (
            c.psum(x, "i"),
            c.pmax(x, "j"),
            c.pmean(x, ("i", "j")),
            c.axis_index(("j", "i")),
            unnamed,
            shadowed,
        )

    return named(m, named(m, example, "j"))(x)


def in_control_flow(m, x):
    spread = m.jit(lambda x: x - m.lax.pmean(x, "i"))

    def step(carry, row):
        row = m.lax.cond(row[0] > 0, lambda: m.lax.psum(row, "i"), lambda: row)
        return m.numpy.tanh(spread(carry * row)), m.lax.psum(carry, "i")

    def example(x):
        grown = m.lax.while_loop(lambda y: m.lax.pmax(y, "i") < 9, lambda y: 2 * y, abs(x[0, 0]))
        return m.lax.scan(step, x[0], x), grown

    return named(m, example)(x), named(m, spread)(x[:2])


def derivatives(m, x):
    def loss(w, x):
        def step(y, row):
            centred = y * row - m.lax.pmean(y * row, "i")
            return m.numpy.sin(centred + m.lax.all_gather(y, "i")[1]), None

        return m.lax.psum(m.lax.scan(m.checkpoint(step), w, x)[0].sum(), "i") * x[0, 0]

    w, shared = x[0, 0], {"in_axes": (None, 0)}
    inside = named(m, m.grad(loss, (0, 1)), **shared)(w, x)
    outside = m.grad(lambda w, x: named(m, loss, **shared)(w, x).sum(), (0, 1))(w, x)
    return inside, outside, named(m, m.hessian(loss), **shared)(w, x)


def in_a_custom_rule(m, x):
    @m.custom_vjp
    def synchronised(x):
        return x

    synchronised.defvjp(lambda x: (x, None), lambda _, cotangent: (m.lax.pmean(cotangent, "i"),))

    def loss(x):
        return (synchronised(x) ** 2).sum()

    return named(m, m.grad(loss))(x), m.grad(lambda x: named(m, loss)(x).sum())(x)


@pytest.mark.parametrize("function", [every_collective, nested, in_control_flow, derivatives])
def test_matches_jax(function):
    expected = jax.jit(lambda x: function(jax, x))(X)
    device = None if function is every_collective else parity.NUMPY
    parity.assert_trees_close(vktrace.jit(lambda x: function(vktrace, x), device=device)(X), expected, 1e-4)


def test_a_custom_rule_may_use_the_axis():
    with vktrace.default_device(parity.NUMPY):
        parity.assert_trees_close(in_a_custom_rule(vktrace, X), [np.broadcast_to(2 * X.mean(0), X.shape)] * 2)


def test_a_trace_is_not_reused_for_another_size():
    size = vktrace.jit(lambda x: x * lax.axis_size("i"))

    def body(_, x):
        return size(x) + lax.psum(x, "i")

    with vktrace.default_device(parity.NUMPY):
        for n in (2, 3, 2):
            found = named(vktrace, lambda x: lax.fori_loop(0, 1, body, x), out_axes=0)(jnp.ones(n))
            assert found.tolist() == [2 * n] * n
        with pytest.raises(NameError, match="unbound axis name 'i'"):
            size(jnp.ones(()))


def test_sums_are_shared_keys_move_and_gaps_are_zeros():
    keys = vktrace.random.split(vktrace.random.key(0), 3)

    def example(x, key):
        return lax.psum(x, "i"), lax.ppermute(x, "i", [(2, 0)]), lax.pshuffle(key, "i", [2, 1, 0])

    with vktrace.default_device(parity.NUMPY):
        total, sent, moved = named(vktrace, example, out_axes=(None, 0, 0))(jnp.arange(1, 4), keys)
        assert (total.tolist(), sent.tolist(), bool((moved == keys[::-1]).all())) == (6, [3, 0, 0], True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: lax.psum(x, "j"), "unbound axis name 'j'. The names here are 'i'"),
        (lambda x: lax.psum(x, ("i", "i")), "twice"),
        (lambda x: lax.pmean(x, "i", axis_index_groups=[[0, 1, 2]]), "axis_index_groups"),
        (lambda x: lax.ppermute(x, "i", [(0, 1), (2, 1)]), "destination twice"),
        (lambda x: lax.ppermute(x, "i", [(0, 3)]), "below 3"),
        (lambda x: lax.pshuffle(x, "i", [0, 1]), "permutation"),
        (lambda x: lax.psum_scatter(x, "i"), "equal to the 3 examples"),
        (lambda x: lax.all_to_all(x[1:], "i", 0, 0, tiled=True), "a multiple of"),
    ],
)
def test_bad_arguments_name_their_cause(call, message):
    with pytest.raises(vktrace.VktraceError, match=message):
        vktrace.eval_shape(named(vktrace, call), X)
