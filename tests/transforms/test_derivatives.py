"""`grad`, `vmap`, Jacobians, `linearize` and `checkpoint` over pytrees, against JAX."""

import collections

import pytest

import vktrace
from tests import parity
from tests.parity import Row, normal
from vktrace import numpy as jnp

Layer = collections.namedtuple("Layer", "weight bias")
ARRAYS = normal(3, 2), normal(2), normal(3)


def model(m):
    def predict(layer, x):
        hidden = m.numpy.tanh(x @ layer.weight + layer.bias)
        return {"sum": hidden.sum(), "outer": hidden[:, None] * x}

    return predict


def with_aux(m):
    return lambda layer, x: (model(m)(layer, x)["sum"], (2 * x, 3))


def linearized(m, layer, x):
    value, slope, aux = m.linearize(with_aux(m), layer, x, has_aux=True)
    return value, aux, slope(layer, 2 * x), m.vmap(slope, (None, 0))(layer, m.numpy.eye(3))


def nested_vmap(m, layer, x):
    inner = m.vmap(model(m), (Layer(None, 0), None), {"sum": 0, "outer": -1})
    return m.vmap(lambda x: inner(layer._replace(bias=layer.weight), x), 1, 1)(layer.weight * x[:, None])


PROGRAMS = {
    "grad": lambda m, *args: m.value_and_grad(with_aux(m), (1, 0), has_aux=True)(*args),
    "jacfwd": lambda m, *args: m.jacfwd(model(m), (0, 1))(*args),
    "jacrev": lambda m, *args: m.jacrev(model(m), (1, 0))(*args),
    "jacfwd_aux": lambda m, *args: m.jacfwd(with_aux(m), 1, True)(*args),
    "hessian": lambda m, *args: m.hessian(with_aux(m), has_aux=True)(*args),
    "fourth_derivative": lambda m, _, x: m.grad(m.grad(m.grad(m.grad(m.numpy.tanh))))(x[0]),
    "linearize": linearized,
    "linearize_scan": lambda m, _, x: m.linearize(lambda x: m.lax.scan(lambda c, v: (c * v, c), 1.0, x), x)[
        1
    ](x),
    "pullback_through_jit": lambda m, *args: m.jit(lambda pull: pull(2.0))(
        m.jit(lambda: m.vjp(with_aux(m), *args, has_aux=True)[1])()
    ),
    "linearized_into_jit": lambda m, _, x: m.jit(lambda slope: slope(x))(m.linearize(m.numpy.sin, x)[1]),
    "nested_vmap": nested_vmap,
    "vmap_keywords": lambda m, _, x: m.vmap(lambda a, b: (a * b, 1.0), None)(x, b=x),
    "vmap_axis_size": lambda m, _, x: m.vmap(lambda: x, axis_size=2)(),
    "checkpoint": lambda m, _, x: m.grad(m.checkpoint(lambda x, n: (x[:n] ** n).sum(), static_argnums=1))(
        x, 2
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_matches_jax(name):
    def program(m, weight, bias, x):
        result = PROGRAMS[name](m, Layer(weight, bias), x)
        return {
            m.tree_util.keystr(path): m.numpy.asarray(leaf) for path, leaf in m.tree.leaves_with_path(result)
        }

    parity.check_against_jax(Row(name, program, ARRAYS))


def test_checkpoint_keeps_less_in_memory():
    def block(x, weight):
        for _ in range(4):
            x = jnp.tanh(x @ weight)
        return x

    def scratch(block):
        def loss(weight, x):
            for _ in range(6):
                x = block(x, weight)
            return x.sum()

        return vktrace.jit(vktrace.grad(loss)).lower(normal(16, 16), normal(4096, 16)).scratch_bytes

    assert scratch(vktrace.checkpoint(block)) < 0.6 * scratch(block)


def test_python_may_branch_on_values_outside_jit():
    def piecewise(x):
        return x**3 if x > 0 else -x

    assert [float(vktrace.hessian(piecewise)(x)) for x in (2.0, -2.0)] == [12, 0]
    assert float(vktrace.grad(vktrace.checkpoint(piecewise))(2.0)) == 12


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vktrace.grad(jnp.sin)(1), "floating-point arguments"),
        (lambda: vktrace.grad(jnp.sin)(jnp.ones(2)), "scalar"),
        (lambda: vktrace.grad(jnp.sin, 1)(1.0), "argnums"),
        (lambda: vktrace.jvp(jnp.sin, (1.0,), (jnp.ones(2),)), "shape of its value"),
        (lambda: vktrace.jacfwd(jnp.sin)(1), "floating-point arguments"),
        (lambda: vktrace.jacrev(jnp.argmax)(jnp.ones(2)), "floating-point results"),
        (lambda: vktrace.jacrev(jnp.sin, holomorphic=True)(1.0), "complex"),
        (lambda: vktrace.vmap(jnp.add)(jnp.ones(2), jnp.ones(3)), "one length"),
        (lambda: vktrace.vmap(jnp.sin, out_axes=None)(jnp.ones(2)), "differs between examples"),
        (lambda: vktrace.vmap(jnp.sin, (0, 0))(jnp.ones(2)), "does not fit"),
        (lambda: vktrace.vmap(jnp.sin, axis_name=["batch"]), "must be hashable"),
        (lambda: vktrace.checkpoint(jnp.sin, policy=print), "no policies but"),
    ],
)
def test_bad_arguments_name_their_cause(call, message):
    with pytest.raises(vktrace.VktraceError, match=message):
        vktrace.eval_shape(call)
