"""The verdict of the command that compiles for other chips. CI runs the command itself, with real drivers."""

import numpy as np
import other_chips
import pytest
from chips import lowering, verdict
from chips.worker import Built

import vktrace
from vktrace.compiler.families import FAMILIES
from vktrace.compiler.pipeline import compile_graph
from vktrace.compiler.program import Kernel
from vktrace.compiler.target import Target


@pytest.mark.parametrize(
    ("share", "others", "built", "fault"),
    [
        (0.5, 99, Built(seconds=4.9), None),
        (0.009, 99, Built(spills=7), None),
        (0.011, 99, Built(spills=7), "7 spills"),
        (0.011, 99, Built(scratch_bytes=64), "64 bytes of scratch"),
        (0.009, 49, Built(spills=7), "1 of 50 kernels spill"),
        (0.0, 99, Built(seconds=5.1), "5.1 s"),
        (0.0, 99, Built(error="It crashed."), "It crashed."),
    ],
)
def test_each_bound_is_held(share, others, built, fault):
    kernel, sound = Kernel("map", "ours"), {Kernel("map", str(n)): Built() for n in range(others)}
    found = verdict.faults([verdict.Use(kernel, "label", share)], {kernel: built, **sound})
    assert [fault in line for line in found] == [True] * bool(fault)


def test_a_loops_kernels_count_once_for_each_step():
    def steps(x):
        return vktrace.lax.fori_loop(0, 1000, lambda _, x: x[::-1] * 2, vktrace.numpy.exp(x))

    graph = vktrace.make_graph(steps)(vktrace.ShapeDtypeStruct((1 << 22,), np.float32))
    first, *looping = verdict.uses_in("steps", compile_graph(graph, Target()))
    assert first.share < 0.001 and sum(use.share for use in looping) > 0.999


def test_a_workload_is_lowered_at_full_size_for_the_target_given():
    target = Target(1024, 48 << 10, model=FAMILIES["intel-xe"])
    pieces = lowering.lower("matmul_f16", target).dispatches
    assert sum(piece.flops for piece in pieces) == pytest.approx(2 * 4096**3)
    assert pieces[0].choice[1] in target.model.tiles


def test_a_missing_driver_is_no_success(tmp_path, capsys):
    (tmp_path / "empty/usr").mkdir(parents=True)
    assert other_chips.main(["gelu", "--chips", "m1", "--suites", "empty", "--drivers", str(tmp_path)]) == 2
    assert "None of these suites has a driver for m1" in capsys.readouterr().err
