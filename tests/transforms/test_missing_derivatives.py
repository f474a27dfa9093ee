"""A value with no derivative gets no zeros in its place, which an infinite slope would turn into NaN."""

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from vktrace import lax


def halved_by_rule(x, norm):
    function = vktrace.custom_jvp(lambda x, norm: x / 2)
    function.defjvp(lambda primals, tangents: (function(*primals), tangents[0] / 2))
    return function(x, norm)


def halved_by_backward_rule(x, norm):
    function = vktrace.custom_vjp(lambda x, norm: x / 2)
    function.defvjp(lambda x, norm: (x / 2, None), lambda _, cotangent: (cotangent / 2, None))
    return function(x, norm)


# Each is x / 2, and is also given the norm of x.
IGNORING = {
    "cond": lambda x, norm: lax.cond(norm < 1, lambda x, _: x / 2, lambda x, _: x, x, norm),
    "closure": lambda x, norm: lax.cond(norm < 1, lambda: x / 2 + jnp.floor(norm), lambda: x),
    "switch": lambda x, norm: lax.switch(norm.astype(int), [lambda x, _: x / 2, lambda x, _: x] * 2, x, norm),
    "handed on": lambda x, norm: lax.cond(norm < 1, lambda x, y: (x / 2, y), lambda *xs: xs, x, norm)[0],
    "unread carry": lambda x, norm: lax.fori_loop(0, 1, lambda _, c: (c[0] / 2, c[1] * 3), (x, norm))[0],
    "replaced carry": lambda x, norm: lax.fori_loop(0, 2, lambda _, c: x / 2, jnp.full(3, norm)),
    "no steps": lambda x, norm: lax.scan(lambda c, _: (c * norm, None), x / 2, None, length=0)[0],
    "unread row": lambda x, norm: lax.scan(lambda c, _: (c / 2, None), x, norm[None])[0],
    "cond in a loop": lambda x, norm: lax.fori_loop(0, 1, lambda _, y: IGNORING["cond"](y, norm), x),
    "checkpoint": lambda x, norm: vktrace.checkpoint(IGNORING["cond"])(x, norm),
    "custom_jvp": halved_by_rule,
    "custom_vjp": halved_by_backward_rule,
}


@pytest.mark.parametrize("name", IGNORING)
def test_an_ignored_operand_gets_no_cotangent(name):
    def total(x):
        return IGNORING[name](x, jnp.linalg.norm(x)).sum()

    zeros = jnp.zeros((2, 3))
    np.testing.assert_array_equal(vktrace.grad(total)(zeros[0]), 0.5)
    np.testing.assert_array_equal(vktrace.vmap(vktrace.grad(total))(zeros), 0.5)
    np.testing.assert_array_equal(vktrace.grad(lambda xs: vktrace.vmap(total)(xs).sum())(zeros), 0.5)


# Each is zero, whatever x is.
CONSTANT = {
    "cond": lambda x: lax.cond(x > 0, lambda: (x, 0.0), lambda: (-x, 0.0))[1],
    "replaced carry": lambda x: lax.fori_loop(0, 2, lambda _, c: 0.0, x),
    "no steps": lambda x: lax.fori_loop(0, 0, lambda _, c: c + x, 0.0),
    "other carry": lambda x: lax.while_loop(lambda c: c[0] < 3, lambda c: (2 * c[0], c[1]), (x, 0.0))[1],
    "checkpoint": lambda x: vktrace.checkpoint(lambda x: (x, jnp.floor(x / 9)))(x)[1],
}


@pytest.mark.parametrize("name", CONSTANT)
def test_a_constant_result_gets_no_tangent(name):
    assert float(vktrace.jvp(lambda x: x + jnp.sqrt(CONSTANT[name](x)), (1.0,), (1.0,))[1]) == 1


@pytest.mark.parametrize("name", ["cond", "other carry", "checkpoint"])
def test_a_constant_result_may_pass_through_a_while_loop_under_grad(name):
    def scaled(x):
        return x * lax.while_loop(lambda y: y < 3, lambda y: y + 1, CONSTANT[name](x))

    assert float(vktrace.grad(scaled)(1.0)) == 3
