"""How a loop is shared out among examples, if at all."""

import re

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.compiler.fuzzing import loop_nests
from tests.compiler.fuzzing.targets import RICHEST
from vktrace import lax, nn
from vktrace.compiler.pipeline import compile_graph
from vktrace.compiler.sizes import MAX_ITERATIONS
from vktrace.testing import assert_matches_numpy


def examples_of(function, *arguments):
    """For each loop's kernel, on a device with many cores."""
    program = compile_graph(vktrace.make_graph(function)(*arguments), RICHEST)
    loops = (each.kernel.source for each in program.dispatches if each.kernel.name == "loop")
    return [int(re.search(r"EXAMPLES = (\d+)", source)[1]) for source in loops]


def normal(rng, dtype, *shapes):
    return [(rng.standard_normal(shape) / 8).astype(dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(1, 64), (5, 33), (16, 24), (3, 17)])
def test_a_recurrent_network_takes_a_workgroup_for_each_example(rng, dtype, transposed, rows, width):
    def run(w, h, xs):
        def step(h, x):
            h = jnp.tanh(h @ (w.T if transposed else w) + x)
            return h, 2 * h

        return lax.scan(step, h, xs, reverse=transposed)

    arrays = normal(rng, dtype, (width, width), (rows, width), (11, rows, width))
    arrays[0] /= 4  # So that each step shrinks the rounding errors of those before.
    assert_matches_numpy(run, *arrays)
    assert examples_of(run, *arrays) == [rows]


def test_an_lstm_and_its_gradient(rng):
    def run(w, xs):
        def step(state, x):
            keep, admit, new, show = jnp.split(jnp.concatenate([state[0], x], 1) @ w, 4, 1)
            cell = nn.sigmoid(keep) * state[1] + nn.sigmoid(admit) * jnp.tanh(new)
            return (nn.sigmoid(show) * jnp.tanh(cell), cell), cell

        return lax.scan(step, (jnp.zeros((6, 16)),) * 2, xs)[1]

    arrays = normal(rng, np.float32, (24, 64), (9, 6, 8))
    assert_matches_numpy(run, *arrays)
    assert examples_of(run, *arrays) == [6]
    assert_matches_numpy(vktrace.grad(lambda w, xs: run(w, xs).sum(), (0, 1)), *arrays)


@pytest.mark.parametrize(
    "mix",
    [
        lambda h: h[::-1],
        lambda h: jnp.roll(h, 1, 0),
        lambda h: h.T,
        lambda h: h + h[0],
        lambda h: h[jnp.array([1] * 8)],
    ],
)
def test_rows_that_read_each_other_share_a_workgroup(rng, mix):
    def run(w, h):
        return lax.fori_loop(0, 10, lambda i, h: jnp.tanh(mix(h) @ w) + i / 10, h)

    arrays = normal(rng, np.float32, (8, 8), (8, 8))
    assert_matches_numpy(run, *arrays)
    assert examples_of(run, *arrays) == [1]


@pytest.mark.parametrize("count", [8, MAX_ITERATIONS - 1, MAX_ITERATIONS + 1, 100_000])
def test_a_long_loop_is_cut_into_dispatches(count):
    def run(state):
        def step(state, _):
            a, b, is_odd = state
            return ((a + b) % 1009, a * 1 + 1, ~is_odd), a

        return lax.scan(step, state, None, length=count)

    (a, b, is_odd), history = vktrace.jit(run)((1, 0, False))
    expected, (x, y) = [], (1, 0)
    for _ in range(count):
        expected.append(x)
        x, y = (x + y) % 1009, x + 1
    assert (int(a), int(b), bool(is_odd)) == (x, y, count % 2 == 1)
    np.testing.assert_array_equal(history, expected)
    assert examples_of(run, (1, 0, False))


def test_a_small_loop_inside_a_branch_and_a_loop(rng):
    def run(w, h, times):
        def inner(h):
            return lax.fori_loop(0, 9, lambda _, h: jnp.sin(w @ h) + 1, h)

        return lax.fori_loop(0, times, lambda i, h: lax.cond(i % 2 == 0, inner, jnp.negative, h), h)

    arrays = normal(rng, np.float32, (12, 12), (12,))
    assert_matches_numpy(run, *arrays, 4)
    assert set(examples_of(run, *arrays, 4)) == {1}


def test_a_large_loop_keeps_its_kernels():
    x = vktrace.ShapeDtypeStruct((512, 512), np.float32)
    assert not examples_of(lambda h: lax.fori_loop(0, 10, lambda _, h: jnp.tanh(h @ h), h), x)


def _floats(*shape):
    return vktrace.ShapeDtypeStruct(shape, np.float32)


def _compiled(function, *arguments):
    return compile_graph(vktrace.make_graph(function)(*arguments), RICHEST)


def test_an_example_may_test_whether_any_of_its_elements_goes_on():
    assert examples_of(vktrace.vmap(loop_nests.until_none), _floats(10_000, 4)) == [10_000] * 2


def test_a_barrier_follows_the_read_that_chooses_a_branch():
    """The next step stores the sum's parts again, and only one of the branches runs before that."""

    def run(x, data):
        def step(_, x):
            return lax.cond(jnp.sin(data * x).sum() > 0, lambda: (data[:3] * x).max(), lambda: x + 1)

        return lax.fori_loop(0, 9, step, x)

    (loop,) = _compiled(run, _floats(), _floats(4000)).dispatches
    assert re.search(r"barrier\(\);\s+if \(\w+ == 0\) {", loop.kernel.source)


def test_a_sort_that_never_changes_keeps_its_own_kernels():
    assert examples_of(loop_nests.order_in_a_branch, _floats(), _floats(100_000)) == [1]


def test_a_total_over_all_pairs_is_not_kept_for_each_pair():
    def run(x):
        return lax.fori_loop(0, 100, lambda i, total: total + jnp.exp(-i * (x[:, None] - x) ** 2).sum(), 0.0)

    assert sum(_compiled(run, _floats(8000)).scratch_segments) < 1 << 24


@pytest.mark.parametrize("examples", [1 << 21, 1 << 23])
def test_a_scatter_is_not_expanded_beyond_what_can_be_stored_and_counted(examples):
    def run(x, places):
        return lax.fori_loop(0, 3, lambda _, x: (x * x).at[places].add(x), x)

    shape = examples, 24
    program = _compiled(vktrace.vmap(run), _floats(*shape), vktrace.ShapeDtypeStruct(shape, np.int32))
    is_kernel = not any("for each step" in remark for remark in program.remarks)
    assert is_kernel == (examples * 24 * 24 < 1 << 32)
    assert not is_kernel or sum(program.scratch_segments) < examples * 24 * 24


def test_long_chains_of_views_are_cut_inside_a_loop_and_before_it():
    def step(y, x):
        for _ in range(28):
            x = jnp.concatenate([x[:, 7:], x[:, :7]], 1).T
        return x + y

    def run(x, y):
        for _ in range(400):
            y = jnp.pad(y[1:], ((0, 1), (0, 0)))
        return lax.fori_loop(0, 3, lambda _, x: step(y, x), x)

    assert examples_of(run, _floats(30, 30), _floats(30, 30)) == [1]
