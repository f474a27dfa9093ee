"""What the gradient of a loop keeps, what a step of it costs, and how nests of loops grow."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.parity import assert_trees_close
from vktrace import lax
from vktrace.compiler.device_model import H100
from vktrace.compiler.program import Dispatch, Repeat, walk
from vktrace.compiler.target import Target
from vktrace.core.tracer import Trace
from vktrace.runtime.devices import current_device

ROWS, WIDTH = 100, 8
BUFFER_BYTES = 4 * ROWS * WIDTH


def set_row(m, i, b):
    return b.at[i].set(m.numpy.sin(b[i - 1]))


def several_updates(m, i, b):
    b = b.at[i].add(m.numpy.sin(b[i - 1] * b[0]))
    b = m.lax.dynamic_update_slice(b, m.numpy.cos(b[i] * b[1, 0])[None, :5], (i + 1, 2))
    return b.at[i - 1, 2:].multiply(m.numpy.cos(b[i + 1, 2:]))


def scattered(m, i, b):
    rows = m.numpy.stack([i, i, i + 3])
    return b.at[rows].add(m.numpy.sin(b[rows - 1]) / 4)


def one_row_of(m, i, b):
    return m.lax.fori_loop(
        1, WIDTH, lambda j, b: b.at[i, j].set(m.numpy.sin(b[i - 1, j] + b[i, j - 1] / 9)), b
    )


IN_PLACE = {
    "set": set_row,
    "several": several_updates,
    "scattered": scattered,
    "checkpoint": lambda m, i, b: m.checkpoint(functools.partial(set_row, m))(i, b),
}
UPDATES = {
    **IN_PLACE,
    "inner loop": one_row_of,
    "cond": lambda m, i, b: m.lax.cond(i % 3 > 0, lambda b: set_row(m, i, b), lambda b: b, b),
    "where": lambda m, i, b: m.numpy.where(i % 3 > 0, set_row(m, i, b), b),
    "maximum": lambda m, i, b: b.at[m.numpy.stack([i, i + 2])].max(m.numpy.sin(b[i - 1])),
    "columns": lambda m, i, b: b.T.at[:, m.numpy.stack([i, i + 2])].set(m.numpy.sin(b[i - 1])[:, None]).T,
    "read whole": lambda m, i, b: b.at[i].set(m.numpy.sin(m.numpy.cos(b @ b[i - 1]) @ b / ROWS)),
}


def filling(m, update):
    return lambda b: m.numpy.sin(m.lax.fori_loop(1, ROWS, functools.partial(update, m), b)).sum()


TRANSFORMS = {
    "grad": lambda m, f: m.grad(f),
    "vmap of grad": lambda m, f: lambda b: m.vmap(m.grad(f))(m.numpy.stack([b, b / 2])),
    "grad of vmap": lambda m, f: m.grad(lambda b: m.vmap(f)(m.numpy.stack([b, b / 2])).sum()),
    "grad of grad": lambda m, f: m.grad(lambda b: m.numpy.vdot(m.grad(f)(b), b)),
    "grad of jvp": lambda m, f: m.grad(lambda b: m.jvp(f, (b,), (b,))[1]),
}


@pytest.mark.parametrize(
    ("update", "transform"),
    [(update, "grad") for update in UPDATES]
    + [(update, transform) for update in ("several", "inner loop") for transform in list(TRANSFORMS)[1:]],
)
def test_only_the_replaced_parts_of_a_buffer_are_kept(rng, update, transform):
    b = rng.uniform(-1, 1, (ROWS, WIDTH)).astype(np.float32)
    ours, theirs = (m.jit(TRANSFORMS[transform](m, filling(m, UPDATES[update]))) for m in (vktrace, jax))
    assert_trees_close(ours(b), theirs(b), 2e-3)
    assert ours.lower(b).scratch_bytes < ROWS / 2 * BUFFER_BYTES


@pytest.mark.parametrize("batch_first", [False, True])
def test_examples_may_update_different_rows(rng, batch_first):
    def gradient(m, b, offsets):
        def loss(b, offset):
            return filling(m, lambda m, i, b: set_row(m, (i + offset) % ROWS, b))(b)

        if batch_first:
            return m.grad(lambda b: m.vmap(loss)(b, offsets).sum())(b)
        return m.vmap(m.grad(loss))(b, offsets)

    arrays = rng.uniform(-1, 1, (2, ROWS, WIDTH)).astype(np.float32), np.int32([0, 7])
    ours, theirs = (m.jit(functools.partial(gradient, m)) for m in (vktrace, jax))
    assert_trees_close(ours(*arrays), theirs(*arrays), 1e-3)
    assert ours.lower(*arrays).scratch_bytes < ROWS / 2 * BUFFER_BYTES


def most_workgroups_in_a_step(program):
    loops = [step for step in program.steps if isinstance(step, Repeat)]
    return max(step.groups[0] for step in walk(loops) if isinstance(step, Dispatch))


@pytest.mark.parametrize("transform", ["grad", "vmap of grad", "grad of grad"])
@pytest.mark.parametrize("update", IN_PLACE)
def test_a_step_of_the_gradient_costs_the_part_and_not_the_buffer(update, transform):
    gradient = vktrace.jit(TRANSFORMS[transform](vktrace, filling(vktrace, IN_PLACE[update])))
    assert most_workgroups_in_a_step(gradient.lower(np.zeros((200_000, WIDTH), np.float32))) < 50


def test_the_cotangent_of_an_array_that_a_loop_reads_in_parts_is_added_in_place(rng):
    def loss(m, table):
        def step(i, h):
            return m.numpy.sin(h + table[i] * table[m.numpy.stack([i, 2 * i])].sum(0) + table[3])

        return m.lax.fori_loop(0, 20, step, m.numpy.zeros(WIDTH)).sum()

    table = rng.uniform(-1, 1, (20_000, WIDTH)).astype(np.float32)
    gradient = vktrace.jit(vktrace.grad(functools.partial(loss, vktrace)))
    assert_trees_close(
        gradient(table), jax.grad(functools.partial(loss, jax))(jax.numpy.asarray(table)), 1e-4
    )
    assert most_workgroups_in_a_step(gradient.lower(table)) < 50


# Each step reads all of the field, and thin parts of it too.
STENCILS = {
    "rolls": lambda m, u: sum(m.numpy.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1)) / 4,
    "advection": lambda m, u: u - 0.3 * (u - m.numpy.roll(u, 1, 1)),
    "mirrored edges": lambda m, u: (
        m.numpy.concatenate([u[:1], u[:-1]]) * m.numpy.concatenate([u[1:], u[-1:]])
    ),
    "one row": lambda m, u: m.numpy.sin(u) * u[3],
}


@pytest.mark.parametrize("stencil", STENCILS)
def test_thin_cotangents_join_a_step_that_writes_the_whole_field(rng, stencil):
    def loss(m, u):
        return m.numpy.sin(m.lax.fori_loop(0, 6, lambda _, u: STENCILS[stencil](m, u), u)).sum()

    field = rng.uniform(0.5, 1, (256, 256)).astype(np.float32)
    gradient = vktrace.jit(vktrace.grad(functools.partial(loss, vktrace)))
    assert_trees_close(
        gradient(field), jax.grad(functools.partial(loss, jax))(jax.numpy.asarray(field)), 1e-4
    )
    assert "update_slice" not in str(vktrace.make_graph(gradient)(field))
    assert gradient.lower(field).dispatch_count <= 10


def test_a_loop_that_swaps_rows_does_not_copy_its_buffer(rng):
    def reverse_top(b):
        def swap(b, i):
            return b.at[i].set(b[9 - i]).at[9 - i].set(b[i]), b[i]

        return lax.scan(swap, b, jnp.arange(5))

    b = rng.standard_normal((20_000, WIDTH), np.float32)
    assert_trees_close(vktrace.jit(reverse_top)(b), (np.concatenate([b[9::-1], b[10:]]), b[:5]), 0)
    assert most_workgroups_in_a_step(vktrace.jit(reverse_top).lower(b)) < 50


def layer(m, w, h):
    return w, m.numpy.tanh(h @ w)


HANDING_ON = {
    "plain": layer,
    "checkpoint": lambda m, w, h: m.checkpoint(functools.partial(layer, m))(w, h),
    "inner loop": lambda m, w, h: m.lax.fori_loop(0, 2, lambda _, pair: layer(m, *pair), (w, h)),
    "cond": lambda m, w, h: m.lax.cond(h[0] > 0, functools.partial(layer, m), lambda w, h: (w, -h), w, h),
    "never read": lambda m, w, h: (w + m.numpy.outer(h, h), m.numpy.sin(h)),
    "never read in an inner loop": lambda m, w, h: m.lax.fori_loop(
        0, 2, lambda _, pair: (pair[0] / 2 + pair[1], m.numpy.sin(pair[1])), (w, h)
    ),
}


@pytest.mark.parametrize("name", HANDING_ON)
def test_a_carry_is_not_stacked_if_it_never_changes_or_is_never_read(rng, name):
    def loss(m, w, xs):
        w, h = m.lax.scan(lambda pair, x: (HANDING_ON[name](m, pair[0], pair[1] + x), None), (w, xs[0]), xs)[
            0
        ]
        return w.sum() + h.sum()

    w, xs = rng.standard_normal((64, 64), np.float32) / 16, rng.standard_normal((100, 64), np.float32)
    ours, theirs = (m.grad(functools.partial(loss, m), (0, 1)) for m in (vktrace, jax))
    assert_trees_close(ours(w, xs), theirs(w, xs), 1e-3)
    # The graph is what runs outside jit, where no compiler removes what is not needed.
    stacks = [x.type for node in vktrace.make_graph(ours)(w, xs).nodes for x in node.outputs]
    assert max(stack.nbytes for stack in stacks) == xs.nbytes


def test_a_counter_is_not_stacked_even_if_it_wraps_around():
    def loss(x):
        def step(state, _):
            return (state[0] + 100, jnp.sin(state[1] * state[0] / 100)), None

        return lax.scan(step, (np.int8(7), x), None, length=6)[0][1]

    x, slope = 0.5, 1
    for count in (7 + 100 * np.arange(6)).astype(np.int8) / 100:
        x, slope = np.sin(x * count), slope * np.cos(x * count) * count
    assert float(vktrace.grad(loss)(0.5)) == pytest.approx(slope, rel=1e-4)
    types = [x.type for node in vktrace.make_graph(vktrace.grad(loss))(0.5).nodes for x in node.outputs]
    assert [type.dtype for type in types if type.shape == (6,)] == [np.float32]


def test_a_carry_that_cannot_be_differentiated_spoils_no_other():
    def loss(x):
        def step(pair, _):
            return (jnp.sin(pair[0]), lax.while_loop(lambda y: y < 9, lambda y: 2 * y, pair[1])), None

        return lax.scan(step, (x, x), None, length=2)[0][0]

    assert float(vktrace.grad(loss)(1.0)) == pytest.approx(np.cos(np.sin(1)) * np.cos(1), rel=1e-5)


LEVELS = {
    "scan": lambda f, x: lax.scan(lambda c, _: (f(c) * 0.9, None), x, None, length=3)[0],
    "cond": lambda f, x: lax.cond(x[0] > 0, lambda x: f(x) * 0.9, jnp.cos, x),
    "checkpoint": lambda f, x: vktrace.checkpoint(f)(jnp.sin(x)),
    "scan of cond": lambda f, x: LEVELS["scan"](functools.partial(LEVELS["cond"], f), x),
    "while": lambda f, x: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(c[1]) * 0.9), (x[0], x))[
        1
    ],
}
NESTED = {
    "jit": (lambda f: f, 1),
    "vmap": (lambda f: lambda x: vktrace.vmap(f)(jnp.stack([x, -x])), 1),
    "jvp": (lambda f: lambda x: vktrace.jvp(f, (x,), (x,)), 1),
    "grad": (lambda f: vktrace.grad(lambda x: f(x).sum()), 2),
}


def nest(level, depth):
    return functools.reduce(lambda f, _: functools.partial(LEVELS[level], f), range(depth), jnp.sin)


@pytest.mark.parametrize(
    ("level", "transform"), [(x, y) for x in LEVELS for y in NESTED if (x, y) != ("while", "grad")]
)
def test_twice_the_depth_takes_a_fixed_multiple_of_the_tracing_and_the_kernels(monkeypatch, level, transform):
    # Free dispatches keep a shallow nest from becoming one kernel, which would leave nothing to compare with.
    monkeypatch.setattr(current_device(), "_target", Target(model=replace(H100, dispatch_time=0)))
    transformed, power = NESTED[transform]
    recorded, record = [], Trace.record
    monkeypatch.setattr(Trace, "record", lambda *arguments: recorded.append(1) or record(*arguments))

    def cost(depth):
        recorded.clear()
        program = vktrace.jit(transformed(nest(level, depth))).lower(np.ones(8, np.float32))
        return np.array([program.dispatch_count, len(recorded)])

    assert np.all(cost(8) / cost(4) < [1.25 * 2**power, 1.25 * 2 ** (power + 1)])


def test_a_deep_nest_runs_every_step():
    def expected(x, depth):
        for _ in range(3 * bool(depth)):
            x = 0.9 * expected(x, depth - 1)
        return x if depth else np.sin(x)

    x = np.linspace(0.5, 2, 8)
    np.testing.assert_allclose(vktrace.jit(nest("scan", 4))(x), expected(x, 4), rtol=1e-4)
