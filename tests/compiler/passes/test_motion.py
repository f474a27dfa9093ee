"""What leaves a loop and what stays. The random graphs check the values, with fuzzing/recurrences.py."""

from dataclasses import replace

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.compiler.lowering import f32
from vktrace import lax
from vktrace.compiler.pipeline import compile_graph
from vktrace.compiler.program import Dispatch, Repeat, While, walk
from vktrace.compiler.target import Target
from vktrace.quantization import quantize

ROOMY = Target(memory_bytes=16 << 30)
# So wide that no loop fits in one kernel.
STEPS, BATCH, WIDTH = 32, 64, 2048
STACK_BYTES = 4 * STEPS * BATCH * WIDTH
STEP_FLOPS = 2 * BATCH * WIDTH * WIDTH
H, XS, W = f32(BATCH, WIDTH), f32(STEPS, BATCH, WIDTH), f32(WIDTH, WIDTH)


def compiled(function, *args, target=ROOMY):
    return compile_graph(vktrace.make_graph(function)(*args), target)


def in_loops(program):
    loops = [step for step in program.steps if isinstance(step, Repeat | While)]
    return [[step for step in walk(loop.body) if isinstance(step, Dispatch)] for loop in loops]


def products_in_a_step(program):
    """For each loop, whose body is written out twice."""
    return [sum(dispatch.flops for dispatch in body) / (2 * STEP_FLOPS) for body in in_loops(program)]


def operations_in_loops(program):
    return {name for body in in_loops(program) for dispatch in body for name in dispatch.operations}


def gradient(cell):
    def loss(w, h, xs):
        return lax.scan(lambda h, x: (cell(w, h, x),) * 2, h, xs)[1].sum()

    return vktrace.grad(loss, (0, 2))


def joined(w, h, x):
    return jnp.tanh(jnp.concatenate([x, h], -1) @ w)


CELLS = {
    "joined": joined,
    "apart": lambda w, h, x: jnp.tanh(x @ w[:WIDTH] + h @ w[WIDTH:]),
    "mapped": vktrace.vmap(lambda w, h, x: jnp.tanh(w.T @ jnp.concatenate([h, x])), (None, 0, 0)),
}


@pytest.mark.parametrize("name", CELLS)
def test_each_direction_of_a_recurrent_net_keeps_one_product(name):
    assert products_in_a_step(compiled(gradient(CELLS[name]), f32(2 * WIDTH, WIDTH), H, XS)) == [1, 1]


@pytest.mark.parametrize("prevent_cse", [True, False])
def test_a_checkpoint_stacks_only_the_carry(prevent_cse):
    cell = vktrace.checkpoint(joined, prevent_cse=prevent_cse)
    assert products_in_a_step(compiled(gradient(cell), f32(2 * WIDTH, WIDTH), H, XS)) == [1, 6]


@pytest.mark.parametrize("stacks", [0, 10])
def test_a_program_that_fills_the_device_takes_on_nothing(stacks):
    target = replace(ROOMY, memory_bytes=stacks * STACK_BYTES)
    program = compiled(gradient(joined), f32(2 * WIDTH, WIDTH), H, XS, target=target)
    assert products_in_a_step(program) == [2, 6]


def test_formulas_are_not_stacked_for_another_loop():
    def run(h):
        stacks = lax.scan(lambda h, _: (jnp.roll(h, 1), (jnp.exp(h), 1 - h, h * h)), h, length=STEPS)[1]
        return lax.scan(lambda g, row: (jnp.roll(g, 1) * row[0] + row[1] * row[2], None), h, stacks)[0]

    assert compiled(run, H).scratch_bytes < 1.5 * STACK_BYTES


def test_an_input_that_a_counter_picks_is_multiplied_beforehand():
    def run(w, h, xs):
        return lax.fori_loop(0, STEPS, lambda i, h: jnp.tanh(xs[i] @ w + h @ w), h)

    assert products_in_a_step(compiled(run, W, H, XS)) == [1]


def test_sums_within_each_example_stay():
    def run(x):
        return lax.fori_loop(0, 99, lambda _, c: (jnp.sin(c[0]), c[1] + c[0].sum(1)), (x, x[:, 0]))[1]

    assert compiled(run, f32(1024, 32)).scratch_bytes < 8 * 4 * 1024 * 32


def test_a_large_field_is_not_stacked_for_its_sum():
    def run(u):
        return lax.scan(lambda u, _: (jnp.roll(u, 1, 0), u.sum()), u, length=STEPS)[1]

    assert compiled(run, W).scratch_bytes < 3 * W.nbytes


@pytest.mark.parametrize("is_counted", [True, False])
def test_what_never_changes_is_hoisted(is_counted):
    def run(w, h, n):
        def step(_, h):
            return h @ jnp.exp(w - w.max(0)) * jnp.cos(jnp.arange(WIDTH) / 7)

        return lax.fori_loop(0, STEPS if is_counted else n, step, h)

    assert operations_in_loops(compiled(run, W, H, 3)).isdisjoint({"exp", "reduce_max", "cos"})


def test_quantised_weights_stay_packed():
    w = vktrace.eval_shape(lambda w: quantize(w, 4, group_size=64), W)
    program = compiled(lambda w, x: lax.fori_loop(0, 9, lambda _, x: x @ w.T, x), w, f32(1, WIDTH))
    assert program.scratch_bytes < W.nbytes / 8


def test_a_16_bit_total_is_at_least_as_exact_as_its_steps(rng):
    xs = rng.uniform(0, 1, (300, 4, 24)).astype(np.float16)

    def gram(xs):
        return lax.scan(lambda total, x: (total + x.T @ x, None), jnp.zeros((24, 24), np.float16), xs)[0]

    rows = xs.reshape(-1, 24).astype(np.float64)
    np.testing.assert_allclose(vktrace.jit(gram)(xs), rows.T @ rows, rtol=2**-10)
