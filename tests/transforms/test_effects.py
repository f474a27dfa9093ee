"""Reports inside control flow, under transformations that run a body again or for more examples."""

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from vktrace import debug, lax

ONCE = {
    "scan": lambda f, x: lax.fori_loop(0, 1, lambda _, x: f(x), x),
    "cond": lambda f, x: lax.cond(x > 0, f, jnp.cos, x),
    "checkpoint": lambda f, x: vktrace.checkpoint(f)(x),
}


@pytest.mark.parametrize("name", ONCE)
def test_each_half_of_a_custom_vjp_reports_once(name):
    seen = []

    def noting(word, x):
        debug.callback(lambda _: seen.append(word), x)
        return x

    sine = vktrace.custom_vjp(jnp.sin)
    sine.defvjp(lambda x: (jnp.sin(noting("there", x)), x), lambda x, g: (noting("back", g) * jnp.cos(x),))
    vktrace.jit(vktrace.grad(lambda x: ONCE[name](sine, x)))(1.0).block_until_ready()
    assert seen == ["there", "back"]


def total_from(table, start, stop):
    return lax.while_loop(lambda c: c[0] < stop, lambda c: (c[0] + 1, c[1] + table[c[0]]), (start, 0))[1]


def guarded_entry(table, start, stop):
    return lax.cond(start < stop, lambda: ONCE["scan"](lambda _: table[start], 0), lambda: 0)


@pytest.mark.parametrize(("function", "expected"), [(total_from, [6, 3, 0]), (guarded_entry, [1, 3, 0])])
def test_only_the_examples_that_run_a_body_are_checked(function, expected):
    mapped, table, starts = (
        vktrace.vmap(function, (None, 0, None)),
        jnp.array([1, 2, 3]),
        jnp.array([0, 2, 3]),
    )
    with debug.check_indices():
        np.testing.assert_array_equal(vktrace.jit(mapped)(table, starts, 3), expected)
        with pytest.raises(IndexError, match="The index 3 is out of range"):
            vktrace.jit(mapped)(table, starts, 4).block_until_ready()


def test_the_condition_of_an_uneven_loop_reports_once_for_each_test():
    seen = []

    def is_small(x):
        debug.callback(lambda x: seen.append(int(x)), x)
        return x < 2

    vktrace.vmap(lambda x: lax.while_loop(is_small, lambda x: x + 1, x))(
        jnp.array([0, 1])
    ).block_until_ready()
    assert seen == [0, 1, 1, 2, 2, 2]
