"""`custom_jvp` and `custom_vjp`. The rules here are deliberately not the true derivatives."""

import functools

import numpy as np
import pytest

import vktrace
from tests import parity
from tests.parity import Row, normal
from vktrace import numpy as jnp

X, Y = normal(4), normal(4)


def jvp_with_trees(m, x, y):
    @functools.partial(m.custom_jvp, nondiff_argnums=(1,))
    def f(pair, function, count=2):
        return {"value": function(pair[0]) * pair[1] * count, "sign": pair[0] > 0}

    @f.defjvp
    def rule(function, primals, tangents):
        result = f(primals[0], function, primals[1])
        flag = np.zeros(result["sign"].shape, m.dtypes.float0 if m is not vktrace else bool)
        return result, {"value": 3 * tangents[0][0] + result["value"] * tangents[0][1], "sign": flag}

    def loss(x, y):
        return m.vmap(lambda v: f((v, y), function=m.numpy.sin)["value"])(x).sum()

    return m.grad(loss, (0, 1))(x, y), m.hessian(loss, 1)(x, y), m.jvp(loss, (x, y), (y, x))


def vjp_under_vmap(m, x, y):
    @functools.partial(m.custom_vjp, nondiff_argnums=(0,))
    def f(scale, x, others, count):
        return scale * x * others["y"].sum() * count

    def forward(scale, x, others, count):
        return f(scale, x, others, count), (x, others["y"])

    def backward(scale, saved, g):
        return m.numpy.clip(g, -0.5, 0.5), {"y": scale * g * saved[0] * saved[1], "z": None}, None

    f.defvjp(forward, backward)

    def loss(x, y):
        return (m.vmap(m.vmap(lambda v: f(3.0, v, {"y": y, "z": y}, 2)))(x.reshape(2, 2)) ** 2).sum()

    return m.grad(loss, (0, 1))(x, y), m.vmap(m.grad(loss, 1), (None, 0))(x, m.numpy.stack([x, y]))


def rules_from_a_loop(m, x, y):
    def chain(x):
        for factor in (2, 3, 5):
            f = m.custom_jvp(lambda x: x)
            state["factor"] = factor
            f.defjvp(lambda primals, tangents: (primals[0], state["factor"] * tangents[0]))
            x = f(x)
        return x.sum()

    state = {}
    return m.grad(chain)(x)


def fixed_point_solver(m, x, y):
    @m.custom_vjp
    def root(a):
        return m.lax.while_loop(lambda r: abs(r * r - a) > 1e-5, lambda r: (r + a / r) / 2, a)

    root.defvjp(lambda a: (root(a),) * 2, lambda r, g: (g / (2 * r),))
    return m.vmap(m.grad(m.grad(root)))(x * x + 1)


def pullback_as_residual(m, x, y):
    def body(x, y):
        return m.numpy.sin(x * y)

    f = m.custom_vjp(body)
    f.defvjp(lambda x, y: m.vjp(body, x, y), lambda pull, g: pull(2 * g))
    return m.grad(lambda x, y: m.vmap(f, (0, None))(x, y).sum(), (0, 1))(x, y)


@pytest.mark.parametrize(
    "program", [pullback_as_residual, jvp_with_trees, vjp_under_vmap, rules_from_a_loop, fixed_point_solver]
)
def test_matches_jax(program):
    parity.check_against_jax(Row(program.__name__, program, (X, Y)))


def scaled_exponential(x, rate):
    """The rule, but not the function, closes over `rate`."""

    @vktrace.custom_vjp
    def f(x):
        return jnp.exp(x)

    f.defvjp(lambda x: (f(x), None), lambda _, g: (rate * g,))
    return f(x)


def test_a_rule_may_close_over_a_value_whose_trace_has_ended():
    def loss(x, rate):
        return vktrace.vmap(vktrace.jit(scaled_exponential))(x, rate).sum()

    parity.assert_trees_close(vktrace.jit(vktrace.grad(loss, (0, 1)))(X, Y), (Y, 0 * Y))


def test_a_closed_over_value_may_be_a_residual():
    def scale(x, rate):
        f = vktrace.custom_vjp(lambda x: x * rate)
        f.defvjp(lambda x: (x, rate), lambda saved, g: (3 * saved * g,))
        return f(x)

    parity.assert_trees_close(vktrace.vmap(vktrace.grad(vktrace.jit(scale)))(X, Y), 3 * Y)


def test_closures_survive_derivatives_of_any_order():
    @vktrace.jit
    def grow(x, rate, gain):
        @vktrace.custom_jvp
        def f(x):
            return jnp.exp(rate * x)

        f.defjvps(lambda tangent, out, x: gain * rate * out * tangent)
        return f(x)

    third = vktrace.vmap(vktrace.grad(vktrace.grad(vktrace.grad(grow))))(X, Y, np.full(4, 2.0))
    parity.assert_trees_close(third, 8 * Y**3 * np.exp(X * Y), 1e-4)


def test_rules_may_read_values_outside_jit():
    seen = []

    @vktrace.custom_vjp
    def f(x):
        return x if x > 0 else -x

    def backward(saved, g):
        seen.append(float(g))
        return (jnp.full(saved["shape"], 7.0) if g > 1 else g,)

    f.defvjp(lambda x: (f(x), {"shape": x.shape}), backward)
    assert float(vktrace.grad(lambda x: 3 * f(x))(-2.0)) == 7
    assert seen == [3]


def with_backward(backward):
    f = vktrace.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), backward)
    return f


def with_jvp(rule, function=lambda x: x):
    f = vktrace.custom_jvp(function)
    f.defjvp(rule)
    return f


def test_a_faulty_rule_is_harmless_until_it_is_needed():
    assert float(vktrace.jit(with_jvp(lambda primals, tangents: 1 / 0))(2.0)) == 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (vktrace.custom_jvp(jnp.sin), "has no rule"),
        (with_jvp(lambda p, t: t[0]), r"must return \(result, tangent\)"),
        (with_jvp(lambda p, t: (p, t)), "has the structure"),
        (with_jvp(lambda p, t: (p[0], jnp.ones(2))), r"tangent f32\[2\]"),
        (with_backward(lambda _, g: g), "a cotangent per argument"),
        (with_backward(lambda _, g: (g, g)), "a cotangent per argument"),
        (with_backward(lambda _, g: (jnp.ones(2),)), r"cotangent f32\[2\]"),
        (lambda y: with_jvp(lambda p, t: (p[0], t[0]), lambda x: x * y)(1.0), "closes over"),
    ],
)
def test_faulty_rules_name_their_cause(function, message):
    with pytest.raises(vktrace.VktraceError, match=message):
        vktrace.make_graph(vktrace.grad(function))(1.0)
