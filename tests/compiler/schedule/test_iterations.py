"""What a step of a solver costs. The random graphs check the values, with fuzzing/solvers.py."""

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.compiler.fuzzing.targets import RICHEST
from tests.compiler.lowering import f32
from vktrace import lax
from vktrace.compiler.pipeline import compile_graph
from vktrace.compiler.program import Barrier, Dispatch, Repeat, While, walk

GRID = f32(1024, 1024)


def compiled(function, *args):
    return compile_graph(vktrace.make_graph(function)(*args), RICHEST)


def body_of(program):
    return list(walk(next(step for step in program.steps if isinstance(step, Repeat | While)).body))


def smooth(u):
    return jnp.roll(u, 1, 0) + jnp.roll(u, 1, 1)


def conjugate_gradients(b):
    def step(state):
        x, r, p, old = state
        alpha = old / jnp.vdot(p, smooth(p))
        r = r - alpha * smooth(p)
        new = jnp.vdot(r, r)
        return x + alpha * p, r, r + new / old * p, new

    return lax.while_loop(lambda state: state[3] > 1e-6, step, (b, b, b, jnp.vdot(b, b)))[0]


@pytest.mark.parametrize(
    ("function", "barriers"),
    [
        (conjugate_gradients, 3),
        (lambda u: lax.fori_loop(0, u[0, 0].astype(int), lambda i, u: smooth(u), u), 1),
        (lambda u: lax.fori_loop(0, 8, lambda i, u: smooth(u) + jnp.sin(jnp.exp(i / 9)), u), 1),
        (lambda u: lax.fori_loop(0, 8, lambda i, u: lax.cond(i % 2 == 0, smooth, jnp.abs, u), u), 1),
    ],
)
def test_scalars_and_gates_cost_no_barrier_and_no_carry_is_copied(function, barriers):
    two_steps = body_of(compiled(function, GRID))
    assert two_steps.count(Barrier()) == 2 * barriers
    assert not any("copy" in step.operations for step in two_steps if isinstance(step, Dispatch))


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_while_loop_ends_after_any_number_of_runs(is_nested):
    def fibonacci(n, pair):
        return lax.fori_loop(0, n, lambda _, pair: (pair[1], jnp.roll(pair[0], 1) + pair[1]), pair)

    @vktrace.jit
    def run(counts, pair):
        if is_nested:
            return lax.scan(lambda pair, n: (fibonacci(n, pair), None), pair, counts)[0]
        return fibonacci(counts.sum(), pair)

    for counts in [(0, 0), (1, 0), (1, 1), (40, 51), (0, 3), (2, 2)]:
        a, b = pair = (np.arange(5, dtype=np.int32),) * 2
        for _ in range(sum(counts)):
            a, b = b, np.roll(a, 1) + b
        np.testing.assert_array_equal(run(np.int32(counts), pair), (a, b))


def test_a_branch_updates_a_buffer_in_place():
    def run(u):
        def step(i, state):
            u, log = smooth(state[0]), state[1]
            return u, lax.cond(i % 10 == 0, lambda: log.at[i // 10].set(u), lambda: log)

        return lax.fori_loop(0, 500, step, (u, jnp.zeros((50, *u.shape))))[1]

    assert compiled(run, GRID).scratch_bytes < 4 * GRID.nbytes


def test_a_long_branch_is_left_out_unless_it_is_taken():
    @vktrace.jit
    def run(is_taken, x):
        return lax.cond(
            is_taken, lambda: lax.fori_loop(0, 301, lambda _, x: jnp.roll(x, 1), x), lambda: x + 1
        )

    x = np.arange(70_000, dtype=np.float32)
    assert any(isinstance(step, While) and step.is_once for step in run.lower(True, x).steps)
    for is_taken in (True, False, True):
        np.testing.assert_array_equal(run(is_taken, x), np.roll(x, 301) if is_taken else x + 1)


def test_a_donated_array_is_not_overwritten_while_its_total_is_folded():
    x = np.arange(600, dtype=np.float32)
    run = vktrace.jit(lambda x, y: x + (x * x[::-1]).max() * y[:1], donate_argnums=0)
    np.testing.assert_array_equal(run(jnp.asarray(x), x + 1), x + 299 * 300)
    reads_and_writes = (b.reads and b.writes for d in run.lower(x, x).dispatches for b in d.bindings)
    assert not any(reads_and_writes)
