"""Reverse mode transposes the tangents of a `custom_jvp` rule, and takes the results from it too."""

import jax
import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.parity import assert_trees_close, normal
from vktrace import lax

BOX, POINTS = normal(3, 3), normal(4, 3)


def energy(m):
    """As in molecular dynamics, the derivative for the points is not the true one."""

    @m.custom_jvp
    def transform(box, points):
        return points @ box

    @transform.defjvp
    def rule(primals, tangents):
        return transform(*primals), tangents[1] + transform(tangents[0], primals[1])

    return lambda box, points: m.numpy.sin(transform(box, points)).sum()


TRANSFORMS = {
    "grad": lambda m, f: m.grad(f, (0, 1)),
    "jit": lambda m, f: m.jit(m.grad(m.jit(f), (0, 1))),
    "hessian": lambda m, f: m.hessian(f, (0, 1)),
    "third order": lambda m, f: m.jacrev(m.jacrev(m.grad(f), 1)),
    "vmap of grad": lambda m, f: m.vmap(m.grad(f, (0, 1)), (None, 0)),
    "grad of vmap": lambda m, f: m.grad(lambda *xs: m.vmap(f, (None, 0))(*xs).sum(), (0, 1)),
    "grad of jvp": lambda m, f: m.grad(lambda *xs: m.jvp(f, xs, xs)[1], (0, 1)),
    "scan": lambda m, f: m.grad(lambda box, xs: m.lax.map(lambda x: f(box, x), xs).sum(), (0, 1)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_rule_may_apply_its_own_function_to_a_tangent(name):
    ours, theirs = (TRANSFORMS[name](m, energy(m))(BOX, POINTS) for m in (vktrace, jax))
    assert_trees_close(ours, theirs, 1e-4)


def with_slope(slope):
    """Tripling, with `slope(itself, tangent)` as its rule."""
    triple = vktrace.custom_jvp(lambda x: 3 * x)
    triple.defjvp(lambda primals, tangents: (triple(*primals), slope(triple, *tangents)))
    return triple


@pytest.mark.parametrize(
    "slope",
    [
        lambda f, t: lax.fori_loop(0, 2, lambda _, t: f(t), t),
        lambda f, t: lax.cond(jnp.array(True), f, jnp.negative, t),
        lambda f, t: vktrace.checkpoint(f)(t),
        lambda f, t: vktrace.vmap(lambda t, k: lax.cond(k > 0, lambda: f(t) / k, lambda: t))(
            t, jnp.arange(2)
        ),
        lambda f, t: 5 * lax.stop_gradient(t),
        lambda f, t: with_slope(lambda _, t: 7 * t)(t),
        lambda f, t: t.at[jnp.array([0, 0])].multiply(2),
    ],
)
def test_reverse_mode_agrees_with_forward_mode(slope):
    function, x = with_slope(slope), jnp.ones(2)
    forward = np.stack([vktrace.jvp(function, (x,), (t,))[1] for t in jnp.eye(2)], 1)
    np.testing.assert_array_equal(vktrace.jacrev(function)(x), forward)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("cleaned", [jnp.nan_to_num, jnp.nansum, lambda t: jnp.where(jnp.isinf(t), 0, t)])
def test_a_rule_may_replace_what_is_not_finite(cleaned, dtype):
    assert vktrace.grad(with_slope(lambda _, t: cleaned(3 * t)))(jnp.ones((), dtype)) == 3


@pytest.mark.parametrize(
    "slope",
    [
        abs,
        lambda t: jnp.where(t == 0, 0, t),
        lambda t: t * t,
        lambda t: jnp.clip(t, -1, 1),
        lambda t: t % 3,
        lambda t: jnp.where(t > 0, t, 0),
    ],
)
def test_a_rule_that_is_not_linear_is_refused(slope):
    with pytest.raises(vktrace.VktraceError, match=r"(?s)must be linear in its tangents.*custom_vjp"):
        vktrace.grad(with_slope(lambda _, t: slope(t)))(1.0)


def test_linear_transpose_transposes_the_function_and_not_its_rule():
    backward = vktrace.custom_vjp(lambda x: 3 * x)
    backward.defvjp(lambda x: (3 * x, None), lambda _, cotangent: (7 * cotangent,))
    for triple in (with_slope(lambda _, t: 7 * t), backward):
        assert float(vktrace.linear_transpose(triple, 1.0)(1.0)[0]) == 3


def test_linear_transpose_refuses_a_remainder():
    with pytest.raises(vktrace.VktraceError, match="`remainder` is not linear"):
        vktrace.linear_transpose(lambda x: lax.rem(x, 3.0), 1.0)


@pytest.mark.parametrize(
    "use",
    [
        lambda m, f: m.value_and_grad(f)(2.0),
        lambda m, f: m.linearize(f, 2.0)[0],
        lambda m, f: m.grad(m.grad(f))(2.0),
        lambda m, f: m.value_and_grad(m.checkpoint(f))(2.0),
    ],
)
def test_the_result_comes_from_the_rule(use):
    def squared(m):
        function = m.custom_jvp(m.numpy.sin)
        function.defjvp(lambda primals, tangents: (m.numpy.cos(*primals), 5 * tangents[0]))
        return lambda x: function(x) ** 2

    assert_trees_close(use(vktrace, squared(vktrace)), use(jax, squared(jax)))


def test_an_eager_gradient_compiles_nothing_the_second_time(device, monkeypatch):
    gradient = vktrace.grad(with_slope(lambda triple, t: triple(t)))
    gradient(jnp.array(1.0))
    monkeypatch.setattr(type(device), "compile", None)
    assert float(gradient(jnp.array(2.0))) == 3
