"""Transfers, the pool, and running out of memory."""

import copy
import gc
from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.runtime import programs as p
from vktrace.compiler.target import Target
from vktrace.core.errors import ArgumentError, OutOfMemoryError
from vktrace.runtime.vulkan.api import lib, vk
from vktrace.runtime.vulkan.pool import size_class
from vktrace.runtime.vulkan.staging import SECTION_BYTES, SECTIONS

MIB = 1 << 20


def filled(device, size, value=1):
    return device.upload(np.full(size // 4, value, np.uint32))


def test_any_dtype_and_strides_come_back_unchanged(either_gpu):
    grid = np.arange(35).reshape(5, 7)
    arrays = [
        np.array(True),
        grid.astype(np.int8).T,
        grid.astype(ml_dtypes.bfloat16)[::-1, ::2],
        np.broadcast_to(np.float32(2.5), (3, 4)),
        np.zeros((2, 0), np.int64),
    ]
    for array, buffer in zip(arrays, [either_gpu.upload(array) for array in arrays], strict=True):
        assert_array_equal(buffer.read(array.shape, array.dtype), array, strict=True)


def test_arrays_larger_than_the_staging_area(either_gpu):
    sizes = (3, SECTION_BYTES, (SECTIONS + 1) * SECTION_BYTES + 1, SECTION_BYTES - 1)
    arrays = [np.frombuffer(np.random.default_rng(size).bytes(size), np.uint8) for size in sizes]
    for array, buffer in zip(arrays, [either_gpu.upload(array) for array in arrays], strict=True):
        assert np.array_equal(buffer.read(array.shape, array.dtype), array)


def test_size_classes_waste_little():
    for size in (*range(5000), *(int(1.37**power) for power in range(27, 72))):
        assert size_class(size) % 256 == 0
        assert 0 <= size_class(size) - size <= max(256, min(size // 8, 2 * MIB))


def test_live_buffers_never_overlap_and_all_memory_comes_back(gpu):
    rng, live = np.random.default_rng(0), {}
    assert gpu.memory_stats()["bytes_reserved"] == 0
    for _ in range(600):
        size = int(2 ** rng.uniform(0, 20))
        (live[rng.integers(40)],) = gpu.load(p.program([], [], [size]))([])
        spans = sorted((buffer.address, buffer.address + buffer.size) for buffer in live.values())
        assert all(end <= start for (_, end), (start, _) in pairwise(spans))
        assert all(start % 256 == 0 for start, _ in spans)
    assert gpu.memory_stats()["bytes_in_use"] == sum(size_class(buffer.size) for buffer in live.values())
    live.clear()
    gpu.release_memory()
    assert gpu.memory_stats()["bytes_in_use"] == gpu.memory_stats()["bytes_reserved"] == 0


def test_ever_larger_arrays_do_not_pile_up(gpu):
    for step in range(1, 200):
        gpu.load(p.program([], [], [step * MIB // 8]))([])
        filled(gpu, 4).wait()
    # The largest is 100 MiB. There is room for it, the one before, and a block for small arrays.
    assert gpu.memory_stats()["peak_bytes_reserved"] < 210 * MIB


def test_out_of_memory_names_the_sizes_and_loses_nothing(gpu):
    gpu.set_memory_limit(8 * MIB)
    kept, triple = filled(gpu, 5 * MIB, 7), gpu.load(p.tripler())
    with pytest.raises(OutOfMemoryError, match=r"no room for 4\.0 MiB.*take up 5\.0 MiB.*limit of 8\.0 MiB"):
        filled(gpu, 4 * MIB)
    with pytest.raises(OutOfMemoryError, match=r"no room for 2\.0 MiB"):
        gpu.load(p.tripler(MIB // 2))([p.words(MIB // 2)])
    assert_array_equal(p.read(triple([p.words()])[0]), 3 * p.words())
    assert (p.read(kept) == 7).all()
    assert gpu.memory_stats()["peak_bytes_reserved"] <= gpu.memory_stats()["bytes_limit"] == 8 * MIB
    gpu.set_memory_limit(None)
    assert (p.read(filled(gpu, 4 * MIB)) == 1).all()


def test_pressure_frees_scratch_free_lists_and_garbage(gpu):
    gpu.set_memory_limit(10 * MIB)
    triple, x = gpu.load(p.tripler(MIB // 2)), p.words(MIB // 2)
    gc.disable()
    try:
        cycle = [triple([x])]
        cycle.append(cycle)
        del cycle
        assert (p.read(filled(gpu, 10 * MIB)) == 1).all()
    finally:
        gc.enable()
    assert gpu.memory_stats()["scratch_bytes"] == 0
    assert np.array_equal(p.read(triple([x])[0]), 3 * x)


def test_calls_that_just_fit_the_limit_stop_allocating(gpu):
    gpu.set_memory_limit(6 * MIB)
    triple, x = gpu.load(p.tripler(MIB // 2)), gpu.upload(p.words(MIB // 2))
    for _ in range(5):
        triple([x])
    assert gpu.memory_stats()["bytes_reserved"] == 6 * MIB
    before = gpu.counters.driver_allocations
    triple([x])
    assert gpu.counters.driver_allocations == before


def test_a_refusal_from_the_driver_is_retried_once(gpu, monkeypatch):
    kept, allocate, refusals = filled(gpu, 256), lib.vkAllocateMemory, []

    def refusing(*arguments):
        return refusals.pop() if refusals else allocate(*arguments)

    monkeypatch.setattr(lib, "vkAllocateMemory", refusing)
    # Each attempt asks for a roomy block, and then for one that just fits.
    refusals += [vk.VK_ERROR_OUT_OF_DEVICE_MEMORY] * 4
    with pytest.raises(OutOfMemoryError, match=r"no room for 3\.0 MiB"):
        filled(gpu, 3 * MIB)
    refusals += [vk.VK_ERROR_OUT_OF_DEVICE_MEMORY] * 3
    assert (p.read(filled(gpu, 3 * MIB)) == 1).all() and not refusals
    assert (p.read(kept) == 1).all()


def test_an_array_past_the_devices_limit_is_refused_at_once(open_device):
    small = open_device(Target(max_allocation_bytes=MIB))
    with pytest.raises(OutOfMemoryError, match="past the limit of 1,048,576"):
        small.upload(np.broadcast_to(np.uint8(0), (2**40,)))
    with pytest.raises(OutOfMemoryError, match="past the limit of 1,048,576"):
        small.load(p.adder(MIB))


@pytest.mark.parametrize("limit", [-1, 1.5, "1GB"])
def test_a_bad_limit_is_refused(gpu, limit):
    with pytest.raises(ArgumentError, match="whole number of bytes"):
        gpu.set_memory_limit(limit)


def test_a_buffer_cannot_be_duplicated(gpu):
    with pytest.raises(TypeError, match="owns its address"):
        copy.copy(filled(gpu, 4))
