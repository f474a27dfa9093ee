"""Lost and stuck devices, Ctrl-C, exit, fork, threads, and long runs."""

import gc
import mmap
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

from tests.runtime import programs as p
from vktrace.core.errors import DeviceError, OutOfMemoryError
from vktrace.runtime.vulkan.api import lib, vk
from vktrace.runtime.vulkan.pool import size_class
from vktrace.runtime.vulkan.stream import SLOTS


def assert_works(device):
    triple = device.load(p.tripler())
    for step in range(SLOTS + 2):
        assert_array_equal(p.read(triple([p.words(start=step)])[0]), 3 * p.words(start=step))


def make_waits_report(patch, status, wait):
    patch.setattr(lib, "vkGetSemaphoreCounterValue", lambda *arguments: status)
    patch.setattr(lib, "vkWaitSemaphores", lambda *arguments: wait)


def press_ctrl_c_soon():
    # On Windows, `os.kill` would end the process.
    threading.Timer(0.1, signal.raise_signal, (signal.SIGINT,)).start()


def in_flight(device):
    """A result that the host has not waited for. An upload may need no submission."""
    return device.load(p.tripler())([p.words()])[0]


@pytest.mark.parametrize("where", ["submit", "wait"])
def test_a_lost_device_says_so_from_then_on(gpu, open_device, monkeypatch, where):
    triple, kept, lost = gpu.load(p.tripler()), gpu.upload(p.words()), vk.VK_ERROR_DEVICE_LOST
    with monkeypatch.context() as patch, pytest.raises(DeviceError, match="was lost"):
        if where == "submit":
            patch.setattr(lib, "vkQueueSubmit", lambda *arguments: lost)
        else:
            make_waits_report(patch, lost, lost)
        triple([kept])[0].wait()
    for use in (lambda: triple([kept]), lambda: p.read(kept), kept.wait, lambda: gpu.load(p.adder())):
        with pytest.raises(DeviceError, match="was lost"):
            use()
    # The loss was feigned, so the real work must end before the device is destroyed.
    lib.vkDeviceWaitIdle(gpu._opened().context.device)
    assert_works(open_device())


def test_a_refused_submission_loses_nothing(gpu, monkeypatch):
    triple, kept = gpu.load(p.tripler()), gpu.upload(p.words())
    triple([kept])
    with monkeypatch.context() as patch:
        patch.setattr(lib, "vkQueueSubmit", lambda *arguments: vk.VK_ERROR_OUT_OF_HOST_MEMORY)
        for attempt in (lambda: triple([kept]), lambda: p.read(kept), lambda: gpu.upload(p.words())):
            with pytest.raises(OutOfMemoryError, match=r"submit work: VK_ERROR_OUT_OF_HOST_MEMORY"):
                attempt()
    assert_array_equal(p.read(kept), p.words())
    assert_works(gpu)


def test_a_wait_that_never_ends_raises_and_can_be_tried_again(open_device, monkeypatch):
    device = open_device(timeout=0.05)
    buffer = in_flight(device)
    with monkeypatch.context() as patch, pytest.raises(DeviceError, match=r"0\.05 s.*VKTRACE_TIMEOUT"):
        make_waits_report(patch, vk.VK_SUCCESS, vk.VK_TIMEOUT)
        buffer.wait()
    lib.vkDeviceWaitIdle(device._opened().context.device)
    buffer.wait()


def test_ctrl_c_interrupts_a_wait_on_a_stuck_device(gpu, monkeypatch):
    buffer, wait = in_flight(gpu), lib.vkWaitSemaphores

    def wait_for_a_later_submission(device, wanted, timeout):
        wanted.pValues[0] = buffer.serial + 1
        return wait(device, wanted, timeout)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(lib, "vkGetSemaphoreCounterValue", lambda *arguments: vk.VK_SUCCESS)
        patch.setattr(lib, "vkWaitSemaphores", wait_for_a_later_submission)
        press_ctrl_c_soon()
        buffer.wait()
    assert_works(gpu)


def test_ctrl_c_interrupts_an_endless_loop(gpu):
    endless = gpu.load(p.in_place(p.count_up(p.argument(0), p.argument(1)), (64, 64), control_bytes=16))
    with pytest.raises(KeyboardInterrupt):
        press_ctrl_c_soon()
        endless([p.words(), ~p.words()])
    assert_array_equal(p.read(endless([p.words(), p.words(start=3)])[0]), p.words(start=3))


@pytest.mark.parametrize("function", ["vkQueueSubmit", "vkBeginCommandBuffer"])
def test_ctrl_c_as_a_driver_call_returns_leaves_the_queue_whole(gpu, monkeypatch, function):
    assert_works(gpu)
    in_flight(gpu)
    real = getattr(lib, function)

    def interrupted(*arguments):
        real(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(lib, function, interrupted)
        gpu.upload(p.words())
    gpu.release_memory()
    assert_works(gpu)


def test_a_closed_device_refuses_work(gpu):
    triple, kept = gpu.load(p.tripler()), gpu.upload(p.words())
    gpu.close()
    for use in (lambda: triple([kept]), lambda: p.read(kept), lambda: gpu.upload(p.words())):
        with pytest.raises(DeviceError, match="has been closed"):
            use()


def test_exit_is_clean_with_work_in_flight(run_python):
    run = run_python("""
        import atexit, threading
        atexit.register(lambda: print(read(result)[0]))
        busy = current_device().load(in_place([repeat(3000, dispatch(INCREMENT, argument(0)))]))
        def keep_busy():
            while True:
                busy([words()])
        (result,) = busy([words()])
        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(4):
            busy([words()])
    """)
    assert (run.returncode, run.stdout, run.stderr) == (0, "3000\n", "")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_gets_a_message_and_the_parent_carries_on(run_python):
    run = run_python("""
        import threading
        from vktrace.core.errors import DeviceError
        device = current_device()
        triple, kept = device.load(tripler()), device.upload(words())
        # Another thread holds the device at the moment of the fork.
        lock, held, done = device._opened().context.lock, threading.Event(), threading.Event()
        def hold():
            with lock:
                held.set()
                done.wait()
        threading.Thread(target=hold).start()
        held.wait()
        if os.fork() == 0:
            uses = lambda: triple([kept]), kept.wait, lambda: device.load(adder()), device.sibling().describe
            for use in uses:
                try:
                    use()
                except DeviceError as error:
                    print("spawn" in str(error))
            sys.stdout.flush()
            os._exit(0)
        done.set()
        print(os.wait()[1], read(triple([kept])[0])[1])
    """)
    assert run.stdout == "True\n" * 4 + "0 3\n"


def test_eight_threads_load_call_and_read(gpu):
    shared, start = gpu.load(p.tripler()), threading.Barrier(8)

    def work(number):
        start.wait()
        step = p.kernel("step", f"WORDS(0)[i] += {number % 4};")
        own = gpu.load(p.in_place([p.dispatch(step, p.argument(0))]))
        for call in range(60):
            x = p.words(64 * (1 + call % 7), start=1000 * number + call)
            assert_array_equal(p.read(own(shared([x[:64]]))[0]), 3 * x[:64] + number % 4)
            assert_array_equal(p.read(gpu.load(p.tripler(x.size))([gpu.upload(x)])[0]), 3 * x)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)


class Footprint:
    """What a device holds. Command buffers are counted as the driver makes and frees them."""

    def __init__(self, device, monkeypatch):
        self.device, self.command_buffers = device, 0
        for name, change in (("vkAllocateCommandBuffers", 1), ("vkFreeCommandBuffers", -1)):
            monkeypatch.setattr(lib, name, self.counting(getattr(lib, name), change))

    def counting(self, function, change):
        def counted(*arguments):
            self.command_buffers += change
            return function(*arguments)

        return counted

    def measure(self):
        size_class.cache_clear()  # It is bounded, but takes thousands of sizes to fill.
        gc.collect()
        context, _, memory = self.device._opened()
        memory.stream.drain()
        on_device = (len(context._objects), self.command_buffers, self.device.memory_stats())
        status = Path("/proc/self/statm")
        resident = int(status.read_text().split()[1]) * mmap.PAGESIZE if status.exists() else 0
        return on_device, sys.getallocatedblocks(), resident

    def assert_flat_over(self, work):
        on_device, blocks, resident = self.measure()
        work()
        on_device_after, blocks_after, resident_after = self.measure()
        assert on_device_after == on_device
        assert blocks_after - blocks < 500
        assert resident_after - resident < 8 << 20


@pytest.mark.slow
def test_a_hundred_thousand_calls_leave_everything_flat(gpu, monkeypatch):
    footprint = Footprint(gpu, monkeypatch)
    add, one, total = gpu.load(p.adder()), p.words() * 0 + 1, [gpu.upload(p.words())]

    def call(times):
        for _ in range(times):
            total[:] = add([total[0], one])

    call(1000)
    footprint.assert_flat_over(lambda: call(99_000))
    assert_array_equal(p.read(total[0]), p.words(start=100_000))


def test_a_thousand_shapes_leave_everything_flat(run_python):
    """The heap of a process that has run many tests grows by megabytes for reasons of its own."""
    options = ["-q", "--numprocesses=0", "-p", "no:cacheprovider", "-o", "python_functions=alone_*", __file__]
    finished = run_python(f"import pytest; sys.exit(pytest.main({options!r}))")
    assert finished.returncode == 0 and "1 passed" in finished.stdout, finished.stdout + finished.stderr


def alone_with_a_thousand_shapes(gpu, monkeypatch):
    footprint, keeps_the_pipeline = Footprint(gpu, monkeypatch), gpu.load(p.adder())

    def run(counts):
        for count in counts:
            x = p.words(64 * count)
            assert (p.read(gpu.load(p.tripler(x.size))([x])[0]) == 3 * x).all()
            if count % 100 == 0:
                gpu.load(p.in_place([p.dispatch(p.kernel("own", f"WORDS(0)[i] = {count};"), p.argument(0))]))

    run([1000] * 40)
    footprint.assert_flat_over(lambda: run(range(1, 1001)))
    del keeps_the_pipeline
