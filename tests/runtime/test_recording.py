"""Loops, gates and the splitting of long programs."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.runtime import programs as p
from vktrace.compiler.program import Barrier, While
from vktrace.runtime.vulkan import recording
from vktrace.runtime.vulkan.commands import Commands

X = p.argument(0)
INCREMENT, SCRAMBLE = p.dispatch(p.INCREMENT, X), p.dispatch(p.SCRAMBLE, X)


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(recording, "CHUNK_STEPS", 16)


def test_repeat_runs_exactly_its_count(gpu, short_chunks):
    keep = []
    for count in (0, 1, 7, 8, 9, 16, 23, 1100):
        keep.append(gpu.load(p.in_place([p.repeat(count, INCREMENT), INCREMENT])))
        assert_array_equal(p.read(keep[-1]([p.words()])[0]), p.words(start=count + 1))


@pytest.mark.parametrize(("outer", "inner"), [(2, 2), (9, 2), (2, 19), (13, 11)])
def test_nested_repeats_keep_their_order(gpu, short_chunks, outer, inner):
    run = gpu.load(p.in_place([p.repeat(outer, p.repeat(inner, INCREMENT), SCRAMBLE)]))
    expected = p.words()
    for _ in range(outer):
        expected = (expected + inner) * 3 + 1
    assert_array_equal(p.read(run([p.words()])[0]), expected)


def test_a_long_loop_has_a_short_recording(gpu, monkeypatch):
    gpu.load(p.adder())
    recorded, dispatch = [], Commands.dispatch
    monkeypatch.setattr(Commands, "dispatch", lambda *arguments: recorded.append(dispatch(*arguments)))
    gpu.load(p.in_place([p.repeat(10**6, p.repeat(10**6, INCREMENT))]))
    assert 0 < len(recorded) <= recording.CHUNK_STEPS


def test_a_loop_of_many_steps_goes_out_in_a_few_submissions(gpu):
    run, x = gpu.load(p.in_place([p.repeat(20_001, INCREMENT)])), gpu.upload(p.words())
    before = gpu.counters.submissions
    run([x])
    assert gpu.counters.submissions - before == 2
    assert_array_equal(p.read(x), p.words(start=20_001))


@pytest.mark.parametrize("cost", ["flops", "bytes_moved"])
def test_heavy_work_is_split_for_the_watchdog(either_gpu, cost):
    heavy = p.dispatch(p.ADD, X, X, p.argument(1), **{cost: 10**13})
    run = either_gpu.load(p.in_place([heavy, Barrier(), p.repeat(49, heavy)], (64, 64)))
    x = either_gpu.upload(p.words())
    for call in (1, 2):
        before = either_gpu.counters.submissions
        run([x, p.words()])
        assert either_gpu.counters.submissions - before == 50
        assert_array_equal(p.read(x), (1 + 50 * call) * p.words())


def test_while_stops_at_its_bound(either_gpu):
    run = either_gpu.load(p.in_place(p.count_up(X, p.argument(1)), (64, 64), control_bytes=16))
    for bound in (0, 1, 12, 13, 500, 3):
        x = either_gpu.upload(p.words())
        before = either_gpu.counters.submissions
        run([x, p.words(start=bound)])
        assert either_gpu.counters.submissions - before <= 9
        assert_array_equal(p.read(x), p.words(start=bound))


def test_while_nests_in_repeat_and_in_while(gpu):
    counter, bound, limit = (p.argument(index) for index in range(3))
    # Each outer run raises the bound by one, and the inner loop then catches up with it.
    inner = p.count_up(counter, bound, start=4)
    in_repeat = [p.repeat(5, p.dispatch(p.INCREMENT, bound), Barrier(), *inner)]
    in_while = p.count_up(bound, limit, also=inner)
    for steps, expected in ((in_repeat, 35), (in_while, 40)):
        program = p.program(steps, [64] * 3, [], [counter], donated=frozenset({0, 1}), control_bytes=32)
        (result,) = gpu.load(program)([p.words(), p.words(start=30), p.words(start=40)])
        assert_array_equal(p.read(result), p.words(start=expected))


def test_control_words_start_each_call_at_zero(gpu):
    # The pool hands this dirty memory to the control block.
    gpu.upload(np.ones(4, np.uint32))
    gated = p.dispatch(p.INCREMENT, X, gate=p.control(0, 3))
    steps = [gated, Barrier(), p.dispatch(p.COMPARE, p.control(0, 4), X, p.argument(1))]
    run = gpu.load(p.in_place(steps, (64, 64), control_bytes=16))
    never = gpu.load(p.in_place([While(p.control(3, 1), (gated, Barrier()))], (64, 64), control_bytes=16))
    for executable in (run, run, never):
        assert_array_equal(p.read(executable([p.words(), p.words(start=9)])[0]), p.words())
