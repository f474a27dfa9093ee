"""Loops and branches: hard cases against JAX, long loops, and errors."""

import numpy as np
import pytest

import vktrace
from tests import parity
from tests.parity import Row, normal
from vktrace import lax
from vktrace import numpy as jnp

XS, WEIGHT = normal(5, 3), normal(3, 3)


def recurrent(m, xs, weight):
    def step(state, x):
        hidden = m.numpy.tanh(state["hidden"] @ weight + x)
        return {"hidden": hidden, "count": state["count"] + 1}, (hidden * state["count"], x > 0)

    return m.lax.scan(step, {"hidden": m.numpy.zeros(3), "count": 0}, xs, reverse=True)


def rotating_carry(m, xs, weight):
    """A derivative or a batch axis takes three steps to reach every carry."""
    zeros = m.numpy.zeros(3)
    return m.lax.scan(lambda c, x: ((c[2] * x, c[0], c[1] + 1), None), (weight[0], zeros, zeros), xs)[0][1]


def nested(m, xs, weight):
    def outer(total, x):
        return m.lax.scan(lambda c, w: (m.numpy.sin(c + w @ x), c), total, weight)

    return m.lax.scan(outer, 0, xs)


def no_steps(m, xs, weight):
    return m.lax.scan(lambda c, x: (c * x, c), weight[0], xs[:0]), m.lax.fori_loop(3, 1, lambda i, c: -c, xs)


def weak_carry(m, xs, weight):
    return m.lax.scan(lambda c, x: (c + x, c), 0, (xs[:, 0] > 0).astype(np.float16))


def branches_with_closures(m, xs, weight):
    def step(c, x):
        return m.lax.cond(x[0] > 0, lambda v: (v @ weight, 1), lambda v: (v * x, 2), c)

    return m.lax.scan(step, xs[0], xs)


def guarded_root(m, xs, weight):
    scale = weight[0, 0] ** 2
    return m.vmap(lambda x: m.lax.cond(x > 0, lambda: m.numpy.sqrt(x * scale), lambda: scale - x))(xs[:, 0])


def loop_beside_the_derivative(m, xs, weight):
    steps, _ = m.lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * xs), (0.0, xs))
    return steps * xs


def uneven_loops(m, xs, weight):
    def halve(x):
        return m.lax.while_loop(
            lambda c: abs(c[0]).sum() > 0.3, lambda c: (c[0] / 2, c[1] @ weight), (x, xs[0])
        )

    return m.jvp(m.vmap(halve), (xs,), (xs,))


def traced_bounds(m, xs, weight):
    def power(weight):
        return m.lax.fori_loop(1, (xs > 0).sum() % 3 + 2, lambda i, c: c @ weight + i, xs[0])

    return m.jacfwd(power)(weight)


REVERSIBLE = [
    *(recurrent, rotating_carry, nested, no_steps, weak_carry),
    *(branches_with_closures, guarded_root, loop_beside_the_derivative),
]


@pytest.mark.parametrize("program", [*REVERSIBLE, uneven_loops, traced_bounds])
def test_matches_jax(program):
    case = Row(program.__name__, program, (XS, WEIGHT), smooth=program in REVERSIBLE)
    parity.check_against_jax(case)
    parity.check_vmap(case)
    parity.check_derivatives(case)


@pytest.mark.parametrize("program", [recurrent, nested, branches_with_closures, guarded_root])
def test_gradients_match_jax(program):
    def gradients(m, *arrays):
        return m.grad(lambda *args: m.tree.leaves(program(m, *args))[program is recurrent].sum(), (0, 1))(
            *arrays
        )

    parity.check_against_jax(Row(program.__name__, gradients, (XS, WEIGHT)))


@pytest.mark.parametrize("program", [recurrent, branches_with_closures, uneven_loops])
def test_disable_jit_gives_the_same_values(program):
    with vktrace.default_device(parity.NUMPY):
        expected = program(vktrace, jnp.asarray(XS), jnp.asarray(WEIGHT))
        with vktrace.disable_jit():
            parity.assert_trees_close(program(vktrace, jnp.asarray(XS), jnp.asarray(WEIGHT)), expected)


def test_disable_jit_runs_bodies_as_python():
    seen = []
    with vktrace.disable_jit():
        lax.fori_loop(2, 5, lambda i, _: lax.cond(i % 2, lambda: None, lambda: seen.append(int(i))), None)
    assert seen == [2, 4]


def test_a_loop_of_100_000_steps():
    steps = np.arange(100_000, dtype=np.int32) % 7
    total, before = lax.scan(lambda total, x: (total + x, total), 0, steps)
    assert int(total) == steps.sum()
    np.testing.assert_array_equal(before, np.cumsum(steps) - steps)


def test_the_program_does_not_grow_with_the_trip_count():
    gradient = vktrace.jit(vktrace.grad(lambda weight, xs: recurrent(vktrace, xs, weight)[0]["hidden"].sum()))
    short, long = (
        gradient.lower(WEIGHT, vktrace.ShapeDtypeStruct((n, 3), np.float32)) for n in (100_000, 400_000)
    )
    assert len(short.kernels) == len(long.kernels) < 20


def test_an_eager_loop_compiles_once_for_new_weights(device, monkeypatch):
    def run(weight):
        return lax.scan(lambda c, x: (c @ weight + x, None), XS[0], XS)[0]

    run(jnp.asarray(WEIGHT))
    monkeypatch.setattr(type(device), "compile", None)
    np.testing.assert_allclose(run(jnp.asarray(0 * WEIGHT)), XS[-1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lax.scan(lambda c, x: c + x, 0.0, XS), r"must return \(carry, y\)"),
        (lambda: lax.scan(lambda c, x: ((c,), x), 0.0, XS), "carry of the structure"),
        (lambda: lax.scan(lambda c, x: ({"a": x}, x), {"a": 0.0}, XS), r"carry\['a'\] starts as f32\[\]"),
        (lambda: lax.scan(lambda c, x: (c / 2, x), np.int32(1), XS), "starts as i32"),
        (lambda: lax.scan(lambda c, x: (c, x), 0, (XS, WEIGHT)), "one length"),
        (lambda: lax.scan(lambda c, x: (c, x), 0), "nothing to loop over"),
        (lambda: lax.while_loop(lambda c: c, lambda c: c, 1), "one boolean scalar"),
        (lambda: lax.fori_loop(0.0, 2.0, lambda i, c: c, 1), "integer scalars"),
        (lambda: lax.cond(XS > 0, jnp.sin, jnp.cos, 1.0), "needs a scalar"),
        (lambda: lax.cond(True, lambda: 1, lambda: 1.0), "must agree"),
        (lambda: lax.cond(True, lambda: 1, lambda: [1]), "one structure"),
        (lambda: lax.cond(True, 1, 2), "needs functions"),
        (lambda: lax.switch(0, []), "at least one branch"),
        (
            lambda: vktrace.grad(lambda x: lax.while_loop(lambda c: c < 9, lambda c: c * x, x))(2.0),
            "lax.scan",
        ),
    ],
)
def test_mistakes_name_their_cause(call, message):
    with pytest.raises(vktrace.VktraceError, match=message):
        vktrace.eval_shape(call)
