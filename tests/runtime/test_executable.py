"""Calls to a loaded program: its arguments, results, scratch memory and mirrors."""

import dataclasses
import gc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.runtime import programs as p
from vktrace.compiler.program import Barrier, Kernel, Program, Region, Space
from vktrace.core.errors import ArgumentError, DeviceError, UnsupportedError
from vktrace.runtime.vulkan.stream import INBOX_BYTES, SLOTS


@pytest.mark.parametrize("count", [64, INBOX_BYTES // 8, INBOX_BYTES // 4, 100_032])
def test_host_and_device_arguments_mix(either_gpu, count):
    add = either_gpu.load(p.adder(count))
    x, y = p.words(count), p.words(2 * count, 7)[::-2]
    for arguments in ([x, y], [either_gpu.upload(x), y], [either_gpu.upload(x), either_gpu.upload(y)]):
        assert_array_equal(p.read(add(arguments)[0]), x + y)


def test_results_survive_later_calls_and_changes_to_host_arguments(either_gpu):
    triple, x, results = either_gpu.load(p.tripler()), p.words(), []
    p.read(triple([x])[0])
    for _ in range(3 * SLOTS):
        results += triple([x])
        x += 1
    for step, result in enumerate(results):
        assert_array_equal(p.read(result), 3 * p.words(start=step))


def test_a_repeated_call_and_its_read_are_one_submission_and_nothing_else(either_gpu):
    triple = either_gpu.load(p.tripler())
    p.read(triple([p.words()])[0])
    before = dataclasses.replace(either_gpu.counters)
    for step in range(100):
        assert_array_equal(p.read(triple([p.words(start=step)])[0]), 3 * p.words(start=step))
    assert either_gpu.counters == dataclasses.replace(before, submissions=before.submissions + 100)


def test_results_from_before_the_first_read_are_not_taken_from_the_outbox(gpu):
    triple = gpu.load(p.tripler())
    results = [triple([p.words(start=step)])[0] for step in range(3)]
    for step, result in enumerate(results):
        assert_array_equal(p.read(result), 3 * p.words(start=step))


def test_more_small_results_than_the_outbox_holds(either_gpu):
    count, size = 24, 1024
    steps = [p.dispatch(p.ADD, p.result(i, size), *[p.argument(i, size)] * 2) for i in range(count)]
    double = either_gpu.load(p.program(steps, [size] * count, [size] * count))
    for call in range(3):
        arguments = [p.words(size, 100 * call + i) for i in range(count)]
        for result, x in zip(double(arguments), arguments, strict=True):
            assert_array_equal(p.read(result), 2 * x)


def test_regions_inside_arguments_results_and_several_scratch_segments(gpu):
    first, second = p.scratch(0, start=64), p.scratch(1, start=128)
    steps = [
        p.dispatch(p.ADD, first, p.argument(0, start=64), p.constant(0)),
        p.dispatch(p.ADD, second, p.argument(0), p.constant(1)),
        Barrier(),
        p.dispatch(p.ADD, p.result(0), first, first),
        p.dispatch(p.ADD, p.result(0, start=64), first, second),
    ]
    x, a, b = p.words(128), p.words(start=1000), p.words(start=5000)
    run = gpu.load(p.program(steps, [128], [128], constants=(a, gpu.upload(b)), scratch_segments=(512, 768)))
    expected = np.concatenate([2 * (x[64:] + a), x[64:] + a + x[:64] + b])
    assert_array_equal(p.read(run([x])[0]), expected)


def test_a_table_larger_than_the_inbox(either_gpu):
    count = INBOX_BYTES // 8 + 5
    add = p.dispatch(p.ADD, p.result(0), p.argument(0), p.argument(count - 1))
    run = either_gpu.load(p.program([add], [64] * count, [64]))
    same = [either_gpu.upload(p.words())] * (count - 1)
    for step in range(3):
        assert_array_equal(p.read(run([*same, p.words(start=step)])[0]), p.words() + p.words(start=step))


def test_programs_share_one_arena_that_grows(gpu):
    small, large = gpu.load(p.tripler()), gpu.load(p.tripler(6400))
    results = [small([p.words()]), large([p.words(6400)]), small([p.words(start=9)])]
    for (result,), x in zip(results, (p.words(), p.words(6400), p.words(start=9)), strict=True):
        assert_array_equal(p.read(result), 3 * x)
    assert gpu.memory_stats()["scratch_bytes"] == 4 * 6400


def test_a_donated_buffer_is_updated_in_place(gpu):
    increment, x = gpu.load(p.in_place([p.dispatch(p.INCREMENT, p.argument(0))])), gpu.upload(p.words())
    for step in range(1, 4):
        assert increment([x]) == [x] and not x.shared
        assert_array_equal(p.read(x), p.words(start=step))


def test_donating_shared_captured_or_host_data_leaves_it_whole(gpu):
    increment = gpu.load(p.in_place([p.dispatch(p.INCREMENT, p.argument(0))]))
    host, shared, captured = p.words(), gpu.upload(p.words()), gpu.upload(p.words())
    shared.shared = True
    gpu.load(p.program([], [], [], constants=(captured,)))
    for x in (host, shared, captured):
        assert_array_equal(p.read(increment([x])[0]), p.words(start=1))
    for kept in (host, p.read(shared), p.read(captured)):
        assert_array_equal(kept, p.words())


def test_outputs_that_have_another_holder_are_shared(gpu):
    outputs = [p.argument(0), p.argument(1), p.result(0), p.result(0)]
    run, x = gpu.load(dataclasses.replace(p.adder(), outputs=tuple(outputs))), gpu.upload(p.words())
    results = run([x, p.words(start=5)])
    assert results[0] is x and results[2] is results[3]
    assert all(result.shared for result in results)
    assert_array_equal(p.read(results[1]), p.words(start=5))
    assert not gpu.load(p.adder())([x, x])[0].shared


def test_empty_arrays_and_programs_submit_nothing(gpu):
    outputs = (Region(Space.RESULT, 0, 0, 0), Region(Space.ARGUMENT, 0, 0, 0))
    for result in gpu.load(Program((), (0,), (0,), outputs))([np.zeros((0, 3), np.float32)]):
        result.wait()
        assert result.read((0, 3), np.dtype(np.float32)).shape == (0, 3)
    assert gpu.counters.submissions == 0


def test_wrong_arguments_are_refused(gpu, open_device):
    add, foreign = gpu.load(p.adder()), open_device().upload(p.words())
    with pytest.raises(ArgumentError, match="Expected 2 arguments"):
        add([p.words()])
    with pytest.raises(ArgumentError, match="Argument 1 has 8 bytes"):
        add([p.words(), p.words(2)])
    with pytest.raises(ArgumentError, match="Argument 1 is on"):
        add([p.words(), foreign])
    with pytest.raises(ArgumentError, match="A captured array is on"):
        gpu.load(p.program([], [], [], constants=(foreign,)))


def test_programs_past_the_limits_are_refused(gpu):
    too_wide = dataclasses.replace(p.dispatch(p.INCREMENT, p.argument(0)), groups=(1, 2**32, 1))
    with pytest.raises(UnsupportedError, match="workgroups"):
        gpu.load(p.in_place([too_wide]))
    with pytest.raises(UnsupportedError, match="65,536"):
        gpu.load(p.program([], [1] * 65537, []))


def test_a_compile_error_names_the_kernel_and_the_line(gpu):
    broken = Kernel("broken", "#version 450\nvoid main() { nonsense; }")
    with pytest.raises(DeviceError, match=r"(?s)broken does not compile.*:2:.*nonsense"):
        gpu.load(p.in_place([p.dispatch(broken, p.argument(0)), p.dispatch(p.INCREMENT, p.argument(0))]))


def test_pipelines_are_shared_and_go_with_their_last_executable(gpu):
    first = gpu.load(p.adder())
    built = gpu.counters.pipelines
    second = gpu.load(p.tripler())
    assert gpu.counters.pipelines == built
    (result,) = second([p.words()])
    del first, second
    gc.collect()
    assert_array_equal(p.read(result), 3 * p.words())
    gpu.load(p.adder())
    assert gpu.counters.pipelines == built + 1


def test_a_kernel_gets_the_subgroup_size_that_the_target_promises(gpu):
    size = gpu.target.subgroup_size
    if size is None:
        pytest.skip("the device promises no subgroup size")
    extension = "#extension GL_KHR_shader_subgroup_arithmetic : require"
    count = p.kernel("count", "WORDS(0)[i] = subgroupAdd(1u);", 128, extension, size)
    run = gpu.load(
        p.program([dataclasses.replace(p.dispatch(count, p.result(0, 128)), groups=(1, 1, 1))], [], [128])
    )
    assert_array_equal(p.read(run([])[0]), size)


def test_a_kernel_gets_spirv_1_6_if_it_needs_it_and_the_device_has_it(open_device, hardware):
    newer = p.kernel(
        "newer", "WORDS(0)[i] += 1;", extensions="#extension GL_NV_cooperative_matrix2 : require"
    )
    program = p.in_place([p.dispatch(newer, p.argument(0))])
    with pytest.raises(DeviceError, match="newer does not compile"):
        open_device(minimal=True, matmul="").load(program)
    if not hardware.adapter.runs_spirv_1_6:
        pytest.skip("the device is older than Vulkan 1.3")
    (result,) = open_device(minimal=False).load(program)([p.words()])
    assert_array_equal(p.read(result), p.words(start=1))


def test_profile_times_each_dispatch_and_spares_donated_arguments(gpu):
    increment = p.dispatch(p.INCREMENT, p.argument(0))
    run = gpu.load(p.in_place([p.repeat(0, increment), increment, Barrier(), p.repeat(5000, increment)]))
    x = gpu.upload(p.words())
    timings = run.profile([x], repeats=3)
    assert [dispatch for dispatch, _ in timings] == [increment] * 3
    assert [seconds > 0 for _, seconds in timings] == [False, True, True]
    assert_array_equal(p.read(x), p.words())
