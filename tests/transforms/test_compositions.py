"""Transformations compose in any order, over every primitive that holds a graph."""

import itertools

import numpy as np
import pytest

import vktrace
from tests import parity
from vktrace import lax
from vktrace import numpy as jnp

X = np.array([0.3, -0.7, 1.1], np.float32)


def plain(x):
    return jnp.sin(x * x[0]) * jnp.exp(x[1])


def scanned(x):
    _, ys = lax.scan(lambda scale, v: (scale, jnp.sin(v * x[0]) * scale), jnp.exp(x[1]), x, reverse=True)
    return ys


def nested_loops(x):
    def element(v):
        return lax.fori_loop(0, 2, lambda i, c: lax.switch(i, [lambda c: c * x[0], jnp.sin], c), v)

    return lax.map(element, x) * jnp.exp(x[1])


def branched(x):
    # The branch that is not taken would give NaN.
    return lax.cond(x[2] > -9, plain, lambda x: jnp.sqrt(-9 - x), x)


def checkpointed(x):
    return vktrace.checkpoint(lambda y: jnp.sin(y * x[0]))(x) * jnp.exp(x[1])


@vktrace.custom_jvp
def sine(x):
    return jnp.sin(lax.stop_gradient(x))


sine.defjvps(lambda tangent, out, x: tangent * sine(x + np.pi / 2))


def with_custom_jvp(x):
    return lax.map(sine, x * x[0]) * jnp.exp(x[1])


@vktrace.custom_vjp
def product(x, y):
    return lax.stop_gradient(x * y)


product.defvjp(lambda x, y: (x * y, (x, y)), lambda saved, g: (g * saved[1], g * saved[0]))


def with_custom_vjp(x):
    return lax.map(lambda v: product(jnp.sin(v * x[0]), jnp.exp(x[1])), x)


TRANSFORMS = {
    "jit": vktrace.jit,
    "grad": lambda f: vktrace.grad(lambda x: (f(x) ** 2 * X).sum()),
    "jvp": lambda f: lambda x: sum(vktrace.jvp(f, (x,), (jnp.cos(x),))),
    "vmap": lambda f: lambda x: vktrace.vmap(f, 1, 1)(jnp.stack([x, x / 2], 1)) @ X[:2],
    "checkpoint": vktrace.checkpoint,
}
SPELLINGS = [scanned, nested_loops, branched, checkpointed, with_custom_jvp, with_custom_vjp]
ORDERS = [*itertools.product(TRANSFORMS, repeat=2), *itertools.permutations(["grad", "jvp", "vmap"])]


def transformed(function, order):
    for name in order:
        function = TRANSFORMS[name](function)
    return function


@pytest.mark.parametrize("function", SPELLINGS)
@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_every_spelling_of_a_function_transforms_alike(function, order):
    derivatives = [name for name in order if name in ("grad", "jvp")]
    with vktrace.default_device(parity.NUMPY):
        if function is with_custom_vjp and derivatives[:1] == ["jvp"]:
            with pytest.raises(TypeError, match="only a custom_vjp"):
                transformed(function, order)(jnp.asarray(X))
        else:
            expected = vktrace.jit(transformed(plain, order))(X)
            parity.assert_trees_close(transformed(function, order)(jnp.asarray(X)), expected, 1e-4)


@pytest.mark.parametrize("function", SPELLINGS)
def test_batched_second_derivatives_run_on_the_device(function):
    order = ("grad", "vmap", "grad")
    with vktrace.default_device(parity.NUMPY):
        expected = vktrace.jit(transformed(plain, order))(X)
    parity.assert_trees_close(vktrace.jit(transformed(function, order))(X), expected, 1e-4)
