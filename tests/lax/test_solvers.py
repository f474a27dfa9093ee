"""`custom_linear_solve` and `custom_root`, whose solvers here are loops that reverse mode cannot enter."""

import jax
import numpy as np
import pytest

import vktrace
from tests import parity
from vktrace import lax

_rng = np.random.default_rng(0)
A = (np.eye(3) + 0.15 * _rng.standard_normal((3, 3))).astype(np.float32)
B = _rng.uniform(0.5, 1.5, 3).astype(np.float32)


def iterate(m, f, x):
    """A zero of a function whose derivative is near the identity, and the number of steps."""

    def step(state):
        return m.tree.map(m.numpy.subtract, state[0], f(state[0])), state[1] + 1.0

    return m.lax.while_loop(lambda state: state[1] < 30, step, (x, np.float32(0)))


def linear(m, a, b, symmetric=False):
    def solve(matvec, b):
        return iterate(m, lambda x: {"x": matvec(x)["x"] - b["x"]}, b)

    a = (a + a.T) / 2 if symmetric else a
    x, steps = m.lax.custom_linear_solve(
        lambda x: {"x": a @ x["x"]}, {"x": b}, solve, None if symmetric else solve, symmetric, has_aux=True
    )
    return x["x"] * steps / 30


def symmetric(m, a, b):
    return linear(m, a, b, symmetric=True)


def root(m, a, b):
    def solve(matvec, y):
        return iterate(m, lambda x: matvec(x) - y, y)

    def tangent_solve(g, y):
        return m.lax.custom_linear_solve(g, y, solve, solve, has_aux=True)[0]

    def f(x):
        return a @ x + 0.1 * m.numpy.sin(x) - b

    x, steps = m.lax.custom_root(f, b, lambda f, x: iterate(m, f, x), tangent_solve, has_aux=True)
    return x * steps / 30


def to_second_order(m, function, a, b):
    def loss(a, b):
        return (function(m, a, b) ** 3).sum()

    def along(f):
        return lambda a, b: m.jvp(f, (a, b), (A.T, B[::-1]))[1]

    both = m.grad(loss, (0, 1))
    return [
        m.vmap(m.value_and_grad(loss), (0, None))(m.numpy.stack([a, a.T]), b),
        along(both)(a, b),
        m.grad(along(loss))(a, b),
        m.jacrev(m.grad(loss, 1))(a, b),
    ]


@pytest.mark.parametrize("function", [linear, symmetric, root])
def test_derivatives_match_jax(function):
    expected = jax.jit(lambda a, b: to_second_order(jax, function, a, b))(A, B)
    ours = vktrace.jit(lambda a, b: to_second_order(vktrace, function, a, b), device=parity.NUMPY)
    parity.assert_trees_close(ours(A, B), expected, 2e-4)


def test_a_gradient_runs_on_the_device_and_from_a_file(tmp_path):
    def loss(b):
        return linear(vktrace, A, b).sum() + lax.custom_root(lambda x: 2 * x - b[0], 0.0, secant, quotient)

    def secant(f, x):
        return x - f(x) / (f(x + 1) - f(x))

    vktrace.export(loss, B).save(tmp_path / "loss")
    found = vktrace.jit(vktrace.grad(vktrace.load(tmp_path / "loss")))(B)
    np.testing.assert_allclose(found, np.linalg.inv(A).sum(0) + np.array([0.5, 0, 0]), rtol=1e-5)


def quotient(g, y):
    return y / g(vktrace.numpy.ones_like(y))


def test_a_linear_solve_can_be_transposed():
    with vktrace.default_device(parity.NUMPY):

        def solve(b):
            return lax.custom_linear_solve(lambda x: A @ x, b, by_inverse(A), by_inverse(A.T))

        def by_inverse(a):
            return lambda _, b: np.linalg.inv(a) @ b

        np.testing.assert_allclose(vktrace.linear_transpose(solve, B)(B)[0], np.linalg.solve(A.T, B), 1e-5)


def scaled(b, solve=quotient, **options):
    return lax.custom_linear_solve(lambda x: 2 * x, b, solve, **options)


def halved(b, tangent_solve):
    return lax.custom_root(lambda x: 2 * x - b, b, lambda f, x: b / 2, tangent_solve)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (vktrace.grad(lambda b: scaled(b).sum()), "pass `transpose_solve`"),
        (lambda b: scaled(b, lambda f, b: b[:2]), r"`solve` must return something like `b`, f32\[3\]"),
        (lambda b: scaled(b, lambda f, b: [b]), "must return something like"),
        (lambda b: scaled(b, has_aux=True), r"\(value, aux\)"),
        (lambda b: scaled(b.astype(int)), "floating-point"),
        (lambda b: scaled(b, None), "needs functions"),
        (lambda b: halved(b, lambda g, y: y.sum()), "`tangent_solve` must return"),
        (vktrace.grad(lambda b: halved(b, lambda g, y: y * y).sum()), "not linear"),
    ],
)
def test_bad_arguments_name_their_cause(call, message):
    with pytest.raises(vktrace.VktraceError, match=message):
        vktrace.eval_shape(call, B)
