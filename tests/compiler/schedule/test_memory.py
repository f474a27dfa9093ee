"""The memory plan, barriers, updates in place, and the checker that watches over them."""

import re
from dataclasses import replace

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.compiler.lowering import LAYERS, f32, lower, predict
from vktrace import lax
from vktrace.compiler.program import Barrier, Binding, Dispatch, Repeat, Space, While
from vktrace.compiler.schedule.hazards import HazardError, check_hazards
from vktrace.testing import assert_matches_numpy


def tower(x, w, depth=20):
    for _ in range(depth):
        x = jnp.tanh(x @ w)
    return x


def looped(x, w):
    x = lax.scan(lambda x, _: (tower(x, w, 2), None), x, length=6)[0]
    return lax.while_loop(lambda x: x.sum() < 9, lambda x: lax.cond(x[0, 0] > 0, tower, jnp.dot, x, w), x)


SQUARES = f32(32, 32), f32(32, 32)


def test_scratch_is_reused_by_lifetime():
    assert lower(tower, *SQUARES).scratch_bytes == 2 * SQUARES[0].nbytes


def test_independent_branches_share_their_steps():
    program = lower(lambda xs, w: [tower(x, w, 3) for x in xs], [f32(32, 32)] * 4, f32(32, 32))
    assert (program.dispatch_count, program.barrier_count) == (12, 2)


def without_each_barrier(steps):
    for number, step in enumerate(steps):
        if isinstance(step, Barrier):
            yield (*steps[:number], *steps[number + 1 :])
        elif isinstance(step, Repeat | While):
            for body in without_each_barrier(step.body):
                yield (*steps[:number], replace(step, body=body), *steps[number + 1 :])


def training_step(layers, x):
    return vktrace.grad(lambda layers: vktrace.nn.log_softmax(predict(layers, x))[:, 0].mean())(layers)


@pytest.mark.parametrize(
    ("function", "args"), [(tower, SQUARES), (training_step, (LAYERS, f32(128, 784))), (looped, SQUARES)]
)
def test_every_barrier_is_needed_and_the_checker_misses_none(function, args):
    program = lower(function, *args)
    variants = list(without_each_barrier(program.steps))
    assert len(variants) == program.barrier_count > 3
    for steps in variants:
        with pytest.raises(HazardError, match="races"):
            check_hazards(replace(program, steps=steps))


def test_the_checker_catches_a_read_of_bytes_that_nothing_wrote():
    program = lower(tower, *SQUARES)
    with pytest.raises(HazardError, match=r"kernel \w+ reads scratch.*nothing has written"):
        check_hazards(replace(program, steps=program.steps[1:]))
    with pytest.raises(HazardError, match=r"caller reads result.*nothing has written"):
        check_hazards(replace(program, steps=program.steps[:-1]))


def test_the_checker_believes_the_glsl_over_the_bindings():
    program = lower(tower, *SQUARES)
    steps = [
        replace(step, bindings=tuple(Binding(b.region, False, False) for b in step.bindings))
        for step in program.steps
        if isinstance(step, Dispatch)
    ]
    with pytest.raises(HazardError, match="races"):
        check_hazards(replace(program, steps=tuple(steps)))


def test_the_checker_catches_a_write_to_the_callers_array_and_one_out_of_bounds():
    program = lower(lambda x: x.at[1].set(0), f32(9), donate_argnums=0)
    with pytest.raises(HazardError, match="not the program's to change"):
        check_hazards(replace(program, donated=frozenset()))
    with pytest.raises(HazardError, match="out of bounds"):
        check_hazards(replace(program, argument_sizes=(8,)))


def test_every_program_in_the_tests_is_checked(monkeypatch):
    monkeypatch.setattr("vktrace.compiler.schedule.assembly.place_barriers", lambda steps: tuple(steps[::2]))
    with pytest.raises(HazardError):
        lower(tower, *SQUARES)


@pytest.mark.parametrize(
    "update",
    [lambda x, i: x.at[i].set(1), lambda x, i: x.at[jnp.stack([i, i])].add(1)],
    ids=["window", "scatter"],
)
def test_an_update_needs_no_copy_of_a_donated_array(update):
    program = lower(update, f32(1000, 64), 0, donate_argnums=0)
    assert program.outputs[0].space is Space.ARGUMENT
    assert program.result_sizes == () and program.scratch_bytes < 4096
    assert lower(update, f32(1000, 64), 0).result_sizes == (f32(1000, 64).nbytes,)


def test_a_loop_updates_its_carry_in_place():
    program = lower(lambda x: lax.fori_loop(0, 1000, lambda i, x: x.at[i].set(i), x), f32(1000, 64))
    assert program.scratch_bytes < 4096


@pytest.mark.parametrize("rows", [2, 21000])
def test_a_batched_loop_writes_only_the_updated_elements_of_long_rows(rows):
    def record(x, start):
        return lax.fori_loop(0, 100, lambda i, x: x.at[start + i].set(i).at[start - i].add(x[i]), x)

    program = lower(vktrace.vmap(record), f32(rows, 12000), np.zeros(rows, np.int32))
    assert program.scratch_bytes < f32(rows, 12000).nbytes / 4


@pytest.mark.parametrize("length", [1024, 1025])
@pytest.mark.parametrize(
    ("mode", "dtype"), [("set", "bool"), ("add", "float16"), ("max", "int8"), ("multiply", "float32")]
)
def test_one_update_in_each_row(rng, length, mode, dtype):
    x, updates = (rng.integers(-3, 4, shape).astype(dtype) for shape in [(5, length), 5])
    columns = np.array([7, 7, -1, length, 0], np.int32)
    expected, kept = x.copy(), np.array([0, 1, 2, 4])
    combine = {"set": lambda old, new: new, "add": np.add, "max": np.maximum, "multiply": np.multiply}[mode]
    expected[kept, columns[kept]] = combine(x[kept, columns[kept]], updates[kept])
    update = vktrace.jit(vktrace.vmap(lambda row, at, new: getattr(row.at[at], mode)(new)), donate_argnums=0)
    np.testing.assert_array_equal(np.asarray(update(jnp.asarray(x), columns, updates)), expected)


OVERLAPS = {
    "reads what it overwrites": lambda x: x.at[1:].set(x[:-1]),
    "old value needed later": lambda x: (y := x.at[0].set(9), y + x[::-1]),
    "old value is a result": lambda x: (x, x.at[0].set(9)),
    "two updates of one array": lambda x: (x.at[0].set(9), x.at[1].add(9)),
    "scatter of itself": lambda x: x.at[np.array([2, 0, 1, 5, 3, 4])].add(x),
    "scatter of its own reshape": lambda x: x.reshape(3, 2).at[np.array([2, 0, 1])].add(x.reshape(3, 2)),
    "indexed by itself": lambda x: x.at[x.reshape(2, 3)].add(x.reshape(2, 3)),
    "start from itself": lambda x: lax.dynamic_update_slice(x, jnp.full(2, 7), (x[0],)),
    "carries that swap": lambda x: lax.fori_loop(0, 3, lambda i, c: (c[1], c[0] + 1), (x, x)),
    "carry and constant": lambda x: lax.fori_loop(0, 3, lambda i, c: c.at[i].set(x[i - 1]), x),
}


@pytest.mark.parametrize("name", OVERLAPS)
def test_an_update_in_place_reads_the_old_values(name):
    function, x = OVERLAPS[name], np.array([3, 0, 4, 1, 5, 2], np.int32)
    assert_matches_numpy(function, x)
    kept = vktrace.jit(function)(x)
    donated = vktrace.jit(function, donate_argnums=0)(jnp.asarray(x))
    np.testing.assert_array_equal(np.asarray(donated), np.asarray(kept))


def test_deterministic_scatters_use_no_float_atomics_and_repeat(device, rng):
    strict = device.sibling(deterministic=True)
    f = vktrace.jit(lambda i, x: jnp.zeros(3).at[i].add(x), device=strict)
    i, x = rng.integers(0, 3, 500), rng.standard_normal(500) * 10.0 ** rng.integers(-3, 4, 500)
    # The sort counts with integer atomics, whose order changes nothing.
    assert not any(re.search("atomic_float|atomicCompSwap", source) for source in f.lower(i, x).kernels)
    assert len({np.asarray(f(i, x)).tobytes() for _ in range(10)}) == 1
    np.testing.assert_allclose(f(i, x), np.bincount(i, x), rtol=1e-4)
    strict.close()
