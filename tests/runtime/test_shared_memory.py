"""Other devices' heaps, faked on this one, and when the host may touch memory that the device uses."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.runtime import programs as p
from vktrace.core.errors import OutOfMemoryError
from vktrace.runtime.vulkan.adapter import Adapter
from vktrace.runtime.vulkan.api import ffi, lib, struct, vk
from vktrace.runtime.vulkan.commands import Commands
from vktrace.runtime.vulkan.heaps import CACHED, FOR_HOST_READS, LOCAL, MAPPABLE
from vktrace.runtime.vulkan.sharing import WORTH_A_TRIP
from vktrace.runtime.vulkan.staging import SECTION_BYTES, SECTIONS
from vktrace.runtime.vulkan.stream import INBOX_BYTES

MIB = 1 << 20
AMD_COHERENT = 0x40
DISCRETE, INTEGRATED = "discrete GPU", "integrated GPU"
# Each heap's size in MiB, and each type's properties and heap.
AMD_ON_WINDOWS = (
    [16, 64, 8],
    [
        (LOCAL | MAPPABLE | AMD_COHERENT, 0),
        (LOCAL, 0),
        (MAPPABLE, 1),
        (LOCAL | MAPPABLE, 2),
        (MAPPABLE | CACHED, 1),
    ],
)
APPLE = [128], [(LOCAL, 0), (LOCAL | MAPPABLE | CACHED, 0)]
UNCACHED = [128], [(LOCAL, 0), (LOCAL | MAPPABLE, 0), (LOCAL | MAPPABLE | CACHED, 0)]
NOTHING_LOCAL = [64], [(MAPPABLE, 0)]


@pytest.fixture
def pretend(hardware, open_device, monkeypatch):
    """Makes the driver report other heaps, and refuse what overflows one. All are really host memory."""
    real_type = hardware.adapter.heaps.types_for(FOR_HOST_READS, ~0, 1)[0]
    allocate, free, require = lib.vkAllocateMemory, lib.vkFreeMemory, lib.vkGetBufferMemoryRequirements
    properties = lib.vkGetPhysicalDeviceProperties

    def pretend(kind, sizes, types):
        taken = {}

        def list_heaps(handle, memory):
            memory.memoryHeapCount, memory.memoryTypeCount = len(sizes), len(types)
            for number, size in enumerate(sizes):
                memory.memoryHeaps[number].size = size * MIB
            for number, (flags, heap) in enumerate(types):
                memory.memoryTypes[number].propertyFlags, memory.memoryTypes[number].heapIndex = flags, heap

        def describe(handle, found):
            properties(handle, found)
            found.deviceType = getattr(vk, f"VK_PHYSICAL_DEVICE_TYPE_{kind.upper().replace(' ', '_')}")

        def allow_all(device, buffer, needs):
            require(device, buffer, needs)
            needs.memoryTypeBits = (1 << len(types)) - 1

        def allocate_within_heap(device, info, allocator, created):
            flags, heap = types[info.memoryTypeIndex]
            assert not flags & AMD_COHERENT and info.allocationSize <= sizes[heap] * MIB
            if (
                info.allocationSize + sum(n for where, n in taken.values() if where == heap)
                > sizes[heap] * MIB
            ):
                return vk.VK_ERROR_OUT_OF_DEVICE_MEMORY
            info.memoryTypeIndex = real_type
            result = allocate(device, info, allocator, created)
            taken[created[0]] = heap, info.allocationSize
            return result

        def give_back(device, memory, allocator):
            taken.pop(memory, None)
            free(device, memory, allocator)

        monkeypatch.setattr(lib, "vkGetPhysicalDeviceMemoryProperties", list_heaps)
        monkeypatch.setattr(lib, "vkGetPhysicalDeviceProperties", describe)
        monkeypatch.setattr(lib, "vkGetBufferMemoryRequirements", allow_all)
        monkeypatch.setattr(lib, "vkAllocateMemory", allocate_within_heap)
        monkeypatch.setattr(lib, "vkFreeMemory", give_back)
        device = open_device(non_coherent=False, minimal=False)
        device.adapter = Adapter(hardware.adapter.instance, hardware.adapter.handle)
        return device

    return pretend


@pytest.fixture
def copies(monkeypatch):
    """The size of each copy that the device is asked for."""
    sizes, copy = [], Commands.copy
    monkeypatch.setattr(Commands, "copy", lambda *arguments: (sizes.append(arguments[-1]), copy(*arguments)))
    return sizes


def test_an_apu_fills_all_of_its_heaps(pretend):
    apu = pretend(INTEGRATED, *AMD_ON_WINDOWS)
    assert apu.memory_stats()["bytes_limit"] == apu.target.memory_bytes == 88 * MIB
    # The first is larger than the device's own heap, and all but the last leave too little of the host's.
    hosts = [p.words(size * MIB // 4, start=size) for size in (30, 14, 15, 4)]
    arrays = [apu.upload(host) for host in hosts]
    for host, array in zip(hosts, arrays, strict=True):
        assert np.array_equal(p.read(array), host)
    with pytest.raises(OutOfMemoryError, match=r"no room for 8\.0 MiB"):
        apu.upload(p.words(2 * MIB))


def test_a_discrete_card_keeps_its_arrays_on_its_side_of_the_bus(pretend):
    card = pretend(DISCRETE, *AMD_ON_WINDOWS)
    assert card.memory_stats()["bytes_limit"] == 16 * MIB
    kept = card.upload(p.words(3 * MIB))
    with pytest.raises(OutOfMemoryError, match="no room"):
        card.upload(p.words(3 * MIB))
    assert np.array_equal(p.read(kept), p.words(3 * MIB))


def test_a_device_with_no_memory_of_its_own_uses_the_hosts(pretend):
    device = pretend("virtual GPU", *NOTHING_LOCAL)
    assert device.describe()["Memory"].startswith("64.0 MiB")
    assert_array_equal(p.read(device.load(p.tripler())([device.upload(p.words())])[0]), 3 * p.words())


def test_a_device_with_no_memory_at_all_says_so(pretend):
    assert pretend(DISCRETE, [], []).adapter.problem == "it has no memory for arrays"


@pytest.mark.parametrize(
    ("kind", "heaps", "staged"), [(INTEGRATED, APPLE, 0), (INTEGRATED, UNCACHED, 1), (DISCRETE, APPLE, 2)]
)
def test_shared_memory_is_written_in_place_and_read_there_if_it_is_cached(
    pretend, copies, kind, heaps, staged
):
    device, host = pretend(kind, *heaps), p.words(16 << 10)
    array = device.upload(host)
    assert_array_equal(p.read(device.load(p.tripler(host.size))([array])[0]), 3 * host)
    assert copies == [host.nbytes] * staged


@pytest.mark.parametrize("size", [256, WORTH_A_TRIP, SECTIONS * SECTION_BYTES + MIB])
def test_the_host_leaves_freed_memory_alone_while_work_still_reads_it(pretend, copies, monkeypatch, size):
    device = pretend(INTEGRATED, *APPLE)
    triple, old = device.load(p.tripler()), device.upload(p.words(size // 4))
    address, context, submit = old.address, device._opened().context, lib.vkQueueSubmit
    # The device starts on this call only once the host has gone to sleep on it.
    latch = context.create("Semaphore", pNext=struct("VkSemaphoreTypeCreateInfo", semaphoreType=1))
    latches, one, stage = (
        ffi.new("VkSemaphore[]", [latch]),
        ffi.new("uint64_t *", 1),
        ffi.new("uint32_t *", 1 << 16),
    )
    values = struct("VkTimelineSemaphoreSubmitInfo", waitSemaphoreValueCount=1, pWaitSemaphoreValues=one)
    held = struct("VkSubmitInfo", pNext=values, waitSemaphoreCount=1, pWaitSemaphores=latches)
    held.pWaitDstStageMask = stage
    signals, wait = [struct("VkSemaphoreSignalInfo", semaphore=latch, value=1)], lib.vkWaitSemaphores

    def release_and_wait(*arguments):
        while signals:
            lib.vkSignalSemaphore(context.device, signals.pop())
        return wait(*arguments)

    def submit_behind_latch(queue, count, info, fence):
        monkeypatch.setattr(lib, "vkQueueSubmit", submit)
        held.commandBufferCount, held.pCommandBuffers = info.commandBufferCount, info.pCommandBuffers
        submit(queue, 1, held, fence)
        info.commandBufferCount = 0
        return submit(queue, count, info, fence)

    monkeypatch.setattr(lib, "vkWaitSemaphores", release_and_wait)
    monkeypatch.setattr(lib, "vkQueueSubmit", submit_behind_latch)
    (tripled,) = triple([old])
    del old
    new = device.upload(~p.words(size // 4))
    has_waited = not signals
    assert_array_equal(p.read(tripled), 3 * p.words())
    assert new.address == address and np.array_equal(p.read(new), ~p.words(size // 4))
    # Only an upload that staging would hold up anyway may wait.
    assert (has_waited, copies) == ((True, []) if size > SECTIONS * SECTION_BYTES else (False, [size]))


@pytest.fixture
def events(monkeypatch):
    """What the queue has been given, as letters: a Kernel, a Copy, or a barrier for the Host's writes."""
    recorded, log = {}, []

    def watch(name, note):
        real = getattr(lib, name)
        monkeypatch.setattr(lib, name, lambda *arguments: (note(*arguments), real(*arguments))[1])

    def barrier(commands, before, after, flags, count, memory, *others):
        if after & vk.VK_PIPELINE_STAGE_HOST_BIT and memory.dstAccessMask & vk.VK_ACCESS_HOST_WRITE_BIT:
            recorded[commands] += "H"

    def submit(queue, count, info, fence):
        log.append("".join(recorded[each] for each in info.pCommandBuffers[0 : info.commandBufferCount]))

    watch("vkBeginCommandBuffer", lambda commands, usage: recorded.update({commands: ""}))
    watch("vkCmdDispatch", lambda commands, *groups: recorded.update({commands: recorded[commands] + "K"}))
    watch("vkCmdCopyBuffer", lambda commands, *others: recorded.update({commands: recorded[commands] + "C"}))
    watch("vkCmdPipelineBarrier", barrier)
    watch("vkQueueSubmit", submit)
    return log


@pytest.mark.parametrize("writer", ["prologue", "transfer"])
def test_the_host_overwrites_the_table_only_behind_a_barrier(pretend, events, monkeypatch, writer):
    device = pretend(DISCRETE, *APPLE)
    add = device.load(p.adder())

    def call():
        return add([p.words(), p.words(start=len(events))])[0]

    call().wait()
    if writer == "prologue":
        call()
        call().wait()
        assert events == ["K", "K", "KK"]
    else:
        many = INBOX_BYTES // 8
        wide = p.program([p.dispatch(p.INCREMENT, p.result(0))], (), (64,) * many)
        device.load(wide)([])[0].wait()
        assert events == ["K", "C", "K"]
    # The table is the device's until a barrier hands it back. After that, the host saves the prologue again.
    call().wait()
    last = call()
    assert events[3:] == ["KHK", "K"]
    assert_array_equal(p.read(last), p.words() + p.words(start=4))


def test_the_host_touches_shared_arrays_only_behind_a_barrier(pretend, events):
    device = pretend(INTEGRATED, *APPLE)
    words = WORTH_A_TRIP // 4
    add, x = device.load(p.adder(words)), device.upload(p.words(words))
    assert np.array_equal(p.read(add([x, x])[0]), 2 * p.words(words))
    assert events == ["K", "H"]
    add([x, x])[0].wait()
    assert np.array_equal(p.read(device.upload(p.words(words))), p.words(words))
    assert events[2:] == ["K", "H"]
