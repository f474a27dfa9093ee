"""Each kind of body runs in one kernel, with an invocation or a workgroup for an example."""

import re
from unittest import mock

import numpy as np
import pytest

import vktrace
from tests.compiler.fuzzing import loop_nests
from tests.compiler.fuzzing.cases import check_case, compile_case, directed_case
from vktrace.compiler.target import Target
from vktrace.core.options import overridden


def teams_of(program):
    loops = (each.kernel.source for each in program.dispatches if each.kernel.name == "loop")
    return [int(re.search(r"#define TEAM (\d+)", source)[1]) for source in loops]


@pytest.mark.parametrize("reason", loop_nests.DECLINED)
def test_a_loop_that_keeps_its_dispatches_says_why(device, reason):
    compiled = compile_case(directed_case(loop_nests.DECLINED[reason], 0, device.target))
    assert any(reason in remark for remark in compiled.remarks), compiled.remarks


@pytest.mark.parametrize("name", loop_nests.NESTS)
def test_a_nest_matches_the_reference(device, name):
    case = directed_case(loop_nests.NESTS[name], 0, device.target)
    compiled = compile_case(case)
    assert teams_of(compiled) and not any("for each step" in remark for remark in compiled.remarks)
    check_case(case, device)


@pytest.mark.parametrize("target", [loop_nests.lone, loop_nests.teams])
def test_the_targets_decide_the_team(device, target):
    program = vktrace.vmap(loop_nests.stencil), [(6, 37)], [np.int32], target
    (team,) = teams_of(compile_case(directed_case(program, 0, device.target)))
    assert (team == 1) == (target is loop_nests.lone)


def test_examples_of_a_while_loop_outlast_a_dispatch_by_different_amounts():
    def count_up(limit):
        return vktrace.lax.while_loop(lambda s: s[0] < limit, lambda s: (s[0] + 1, s[1] ^ s[0]), (0, 0))

    limits = np.array([[0, 1, 70_000], [29_999, 30_001, 5]], np.int32)
    count = vktrace.jit(vktrace.vmap(vktrace.vmap(count_up)))
    steps, mixed = count(limits)
    np.testing.assert_array_equal(steps, limits)
    np.testing.assert_array_equal(
        mixed.ravel(), [np.bitwise_xor.reduce(np.arange(n)) for n in limits.ravel()]
    )
    assert set(teams_of(count.lower(limits))) == {1}


def test_inner_loops_that_take_no_step_still_burn_fuel():
    """lavapipe 22 counts them among an invocation's iterations, and silently stops at 65,535."""

    def step(_, x):
        for bound in (-1, -2, -3):
            x = vktrace.lax.while_loop(lambda y, bound=bound: y[0] < bound, lambda y: y + 3, x)
        return x + 1

    run = vktrace.jit(lambda x, count: vktrace.lax.fori_loop(0, count, step, x))
    arguments = np.zeros(64, np.int32), np.int32(20_000)
    np.testing.assert_array_equal(run(*arguments), np.full(64, 20_000))
    assert teams_of(run.lower(*arguments))


@pytest.mark.parametrize("function", [lambda xp, x: xp.sin(x * 1e9), lambda xp, x: xp.fmod(x * 1e9, 0.7)])
def test_functions_of_float64_spend_none_of_a_long_loop_s_iterations(function):
    x, steps = np.linspace(1, 2, 8), 20_000

    def total(x):
        return vktrace.lax.fori_loop(0, steps, lambda i, y: y + abs(function(vktrace.numpy, x + i)), 0 * x)

    with overridden("jax_enable_x64", True):
        run = vktrace.jit(total)
        expected = abs(function(np, x + np.arange(steps)[:, None])).sum(0)
        np.testing.assert_allclose(run(x), expected, rtol=1e-12)
        assert teams_of(run.lower(x))


@pytest.mark.parametrize("limit", [0, 41, 70_001, 200_000])
def test_counted_loops_in_branches_are_one_kernel_however_far_their_bound(limit):
    def guarded(step):
        return lambda _, state: vktrace.lax.cond(state[0] < state[2], step, lambda state: state, state)

    def repeated(count, step):
        return lambda state: vktrace.lax.fori_loop(0, count, guarded(step), state)

    run = vktrace.jit(repeated(2, repeated(250, repeated(250, lambda s: (s[0] + 1, s[1] ^ s[0], s[2])))))
    state = np.int32(0), np.int32(0), np.int32(limit)
    steps, mixed, _ = run(state)
    expected = min(limit, 125_000)
    assert (int(steps), int(mixed)) == (expected, np.bitwise_xor.reduce(np.arange(expected)))
    assert not any("for each step" in remark for remark in run.lower(state).remarks)


def test_a_test_of_all_examples_is_not_taken_for_one_of_each():
    """Here an example that has passed the bound goes on while any other has not."""

    def run(x):
        step = lambda x: vktrace.numpy.where(x < 12, x + 1, x)  # noqa: E731
        return vktrace.lax.while_loop(lambda x: (x < 5).any(), step, x)

    x = np.arange(10, dtype=np.int32)
    np.testing.assert_array_equal(vktrace.jit(run)(x), np.minimum(x + 5, 12))


def test_a_dispatch_stays_within_the_budget_of_a_submission(device):
    def run(x):
        return vktrace.lax.fori_loop(0, 50_000, lambda _, x: vktrace.numpy.sin(x) + 1, x)

    with mock.patch.object(device, "_target", Target()):
        program = vktrace.jit(run).lower(vktrace.ShapeDtypeStruct((1 << 20,), np.float32))
    target = Target()
    assert "repeat" in str(program) and teams_of(program)
    assert (
        max(each.effort for each in program.dispatches)
        == target.cores * target.model.submission_flops_per_core
    )
