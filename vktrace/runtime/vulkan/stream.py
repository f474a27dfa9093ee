"""The device's one queue: a ring of slots through which work is submitted and waited for.

All work runs in order, behind a barrier. So memory that an earlier submission used can be handed to
a later one at once, and the one address table can be rewritten for every call.

The host may touch bytes that the device wrote only once they have *settled*: a barrier for the host has
followed them, and has finished. Until then a late write from the device's cache could undo the host's.
"""

import struct
from collections.abc import Sequence
from time import perf_counter

from vktrace.compiler.codegen.library import read_kernel_file
from vktrace.compiler.program import Kernel
from vktrace.core.errors import DeviceError, OutOfMemoryError
from vktrace.runtime.device import Timeline
from vktrace.runtime.vulkan import api
from vktrace.runtime.vulkan.api import Handle, ffi, lib, new, vk
from vktrace.runtime.vulkan.blocks import Block, MappedBlock
from vktrace.runtime.vulkan.commands import EVERYTHING, HOST_READS, KERNELS, ONCE, REPEATEDLY, Commands, Place
from vktrace.runtime.vulkan.context import Context
from vktrace.runtime.vulkan.heaps import FOR_BOTH, FOR_HOST_READS, FOR_HOST_WRITES
from vktrace.runtime.vulkan.pipelines import Pipelines

SLOTS = 32
# What a call can bring to the device, and back from it, in its own submission.
INBOX_BYTES = 64 << 10
OUTBOX_BYTES = 64 << 10
# Room for 65,536 addresses, the header and the list of mirrors.
TABLE_BYTES = 520 << 10
MAX_COMMAND_BUFFERS = 128

_PROLOGUE_GROUPS = (8, 1, 1)
_EPILOGUE_GROUPS = (4, 1, 1)
# Waking from a sleep takes tens of microseconds, which matters only after a short wait.
_POLL_SECONDS = 0.002
# Python handles Ctrl-C only between calls into the driver.
_SLEEP_NANOSECONDS = 50_000_000
_NO_FENCE = ffi.NULL


class _Slot:
    """What one submission needs. It is reused once that submission has finished."""

    def __init__(self, context: Context, index: int, semaphores: Handle) -> None:
        self.serial = 0
        self.inbox, self.outbox = index * INBOX_BYTES, index * OUTBOX_BYTES
        # A program's own, and then a prologue, an epilogue and a transfer.
        self.command_buffers = new("VkCommandBuffer[]", MAX_COMMAND_BUFFERS + 3)
        self.signal = new("uint64_t *")
        values = api.struct(
            "VkTimelineSemaphoreSubmitInfo", signalSemaphoreValueCount=1, pSignalSemaphoreValues=self.signal
        )
        self.info = api.struct(
            "VkSubmitInfo",
            pNext=values,
            pCommandBuffers=self.command_buffers,
            signalSemaphoreCount=1,
            pSignalSemaphores=semaphores,
        )
        self.prologue, self.epilogue, self.transfer = (Commands(context) for _ in range(3))
        self.settling_prologue = Commands(context)


class Stream(Timeline):
    """Every method needs the context's lock, but for those of a `Timeline`."""

    def __init__(self, context: Context, pipelines: Pipelines) -> None:
        self.context = context
        try:
            self._mapped_table: MappedBlock | None = MappedBlock(context, TABLE_BYTES, FOR_BOTH)
        except OutOfMemoryError:  # Not every device lets the host see its memory.
            self._mapped_table = None
        self.table = self._mapped_table or Block(context, TABLE_BYTES)
        # The same, or None while the device has written to it since the last barrier for the host.
        self._settled_table = self._mapped_table
        # The last submission that ends with such a barrier.
        self._settling = 0
        self._inboxes = MappedBlock(context, SLOTS * INBOX_BYTES, FOR_HOST_WRITES)
        self.outboxes = MappedBlock(context, SLOTS * OUTBOX_BYTES, FOR_HOST_READS)
        # A driver that runs on the CPU needs the core that polling would take.
        self._poll_seconds = 0.0 if context.adapter.kind == "CPU" else _POLL_SECONDS
        kernels = [
            Kernel(name, read_kernel_file(f"runtime/{name}.comp")) for name in ("prologue", "epilogue")
        ]
        self._prologue, self._epilogue = pipelines.get(kernels).values()
        # Each submission sets it to its own serial.
        counting = api.struct("VkSemaphoreTypeCreateInfo", semaphoreType=vk.VK_SEMAPHORE_TYPE_TIMELINE)
        self._semaphore = context.create("Semaphore", pNext=counting)
        self._semaphores = new("VkSemaphore[]", [self._semaphore])
        # Threads may share this, since whatever one of them leaves in it has been reached.
        self._counter = new("uint64_t *")
        self._slots = [_Slot(context, index, self._semaphores) for index in range(SLOTS)]
        for slot in self._slots:
            self._record(slot)

    def _record(self, slot: _Slot) -> None:
        constants = struct.pack("QQ", self._inboxes.address + slot.inbox, self.table.address)
        for commands in (slot.prologue, slot.settling_prologue):
            commands.begin(REPEATEDLY).barrier(KERNELS)
            commands.dispatch(self._prologue, constants, _PROLOGUE_GROUPS)
            if commands is slot.settling_prologue:
                commands.barrier(HOST_READS)
            commands.barrier(KERNELS)
            commands.end()
        commands = slot.epilogue.begin(REPEATEDLY)
        commands.barrier(KERNELS)
        constants = struct.pack("QQ", self.table.address, self.outboxes.address + slot.outbox)
        commands.dispatch(self._epilogue, constants, _EPILOGUE_GROUPS)
        commands.barrier(HOST_READS)
        commands.end()

    def _next_slot(self) -> _Slot:
        context = self.context
        if context.failure is not None:
            raise DeviceError(context.failure)
        slot = self._slots[(context.submitted + 1) % SLOTS]
        if slot.serial > context.completed:
            self.wait(slot.serial)
        if context.retired:
            context.collect()
        return slot

    def begin_transfer(self) -> Commands:
        """Commands to fill and pass to `submit_transfer` at once. They run after all earlier work."""
        commands = self._next_slot().transfer.begin(ONCE)
        commands.barrier(EVERYTHING)
        return commands

    def submit_transfer(self, commands: Commands) -> int:
        """The wide barrier stands here, so that calls can start with a narrow one, which is quicker."""
        commands.barrier(EVERYTHING)
        return self.submit([commands.end()])

    def submit_for_host(self, commands: Commands) -> int:
        """Submit a transfer, and settle it with all earlier work."""
        commands.barrier(HOST_READS)
        serial = self.submit_transfer(commands)
        self.note_settling(serial)
        return serial

    def note_settling(self, serial: int) -> None:
        """The latest submission ends with a barrier for the host."""
        self._settling, self._settled_table = serial, self._mapped_table

    @property
    def is_settling(self) -> bool:
        """Whether all work so far settles as it finishes."""
        return self._settling == self.context.submitted

    def settle(self) -> int:
        """Wait until the host may read or write any memory that it can map. Returns the last serial."""
        if not self.is_settling:
            self.submit_for_host(self.begin_transfer())
        self.drain()
        return self._settling

    def table_for_transfer(self) -> Place:
        """Where a transfer may write the address table."""
        self._settled_table = None
        return self.table.place()

    def submit(self, command_buffers: Sequence[Handle], table: bytes = b"", mirror: bool = False) -> int:
        """Queue work and return its serial number.

        `table`, if given, is first moved into the address table. With `mirror`, the results that the
        table lists are copied to the slot's outbox at the end.
        """
        context, slot, settles_table = self.context, self._next_slot(), False
        if table:
            # An idle device does not read the table, so the host may write it and save the prologue.
            block, start = self._settled_table, 0
            if (is_busy := context.completed < context.submitted) or block is None:
                # Calls in a row need no barrier for the host. One after a wait pays it for those to come.
                settles_table = not is_busy and self._mapped_table is not None
                prologue = slot.settling_prologue if settles_table else slot.prologue
                block, start, self._settled_table = self._inboxes, slot.inbox, None
                command_buffers = [prologue.handle, *command_buffers]
            block.view[start : start + len(table)] = table
            if not block.coherent:
                block.flush(start, len(table))
        if mirror:
            command_buffers = [*command_buffers, slot.epilogue.handle]
        slot.info.commandBufferCount = count = len(command_buffers)
        slot.command_buffers[0:count] = command_buffers
        queue_submit = lib.vkQueueSubmit
        context.counters.submissions += 1
        # Ctrl-C strikes as a call returns. Counting just before this one keeps the count true then.
        slot.signal[0] = slot.serial = context.submitted = serial = context.submitted + 1
        if result := queue_submit(context.queue, 1, slot.info, _NO_FENCE):
            slot.serial, context.submitted = 0, serial - 1
            context.check(result, "submit work")
        if mirror:
            self._settling, self._settled_table = serial, self._mapped_table
        elif settles_table:
            self._settled_table = self._mapped_table
        return serial

    def next_outbox(self) -> int:
        """Where in `outboxes` the very next submission may write."""
        return self._next_slot().outbox

    def outbox_of(self, serial: int) -> int | None:
        """Where in `outboxes` a submission leaves its mirrors, unless its slot has been reused."""
        slot = self._slots[serial % SLOTS]
        return slot.outbox if slot.serial == serial else None

    @property
    def submitted(self) -> int:
        return self.context.submitted

    @property
    def completed(self) -> int:
        return self.context.completed

    @property
    def counter_query(self) -> tuple[int, int, int]:
        handles = lib.vkGetSemaphoreCounterValue, self.context.device, self._semaphore
        function, device, semaphore = (int(ffi.cast("uint64_t", handle)) for handle in handles)
        return function, device, semaphore

    def poll(self, serial: int, seconds: float) -> bool:
        context = self.context
        if context.failure is not None:
            raise DeviceError(context.failure)
        if serial <= context.completed:
            return True
        read, device, semaphore = lib.vkGetSemaphoreCounterValue, context.device, self._semaphore
        counter, deadline = self._counter, perf_counter() + min(seconds, self._poll_seconds)
        while not (result := read(device, semaphore, counter)):
            # Some drivers show a lost device as the largest count there is.
            if serial <= (reached := counter[0]) <= context.submitted:
                context.completed = reached
                return True
            if perf_counter() > deadline:
                break
        context.check(result, "ask how far the work has come")
        return False

    def wait(self, serial: int) -> None:
        if not self.poll(serial, _POLL_SECONDS):
            # One at a time, so that the time limit is on each submission and not on a long queue.
            while (completed := self.context.completed) < serial:
                self._sleep_until(completed + 1)

    def _sleep_until(self, serial: int) -> None:
        context, value = self.context, new("uint64_t *", serial)
        wanted = api.struct(
            "VkSemaphoreWaitInfo", semaphoreCount=1, pSemaphores=self._semaphores, pValues=value
        )
        deadline = perf_counter() + context.settings.timeout
        while (result := lib.vkWaitSemaphores(context.device, wanted, _SLEEP_NANOSECONDS)) == vk.VK_TIMEOUT:
            if perf_counter() > deadline:
                raise DeviceError(
                    f"{context.adapter.name} has not finished one piece of work in "
                    f"{context.settings.timeout:g} s. If it is slow rather than stuck, raise VKTRACE_TIMEOUT."
                )
        context.check(result, "wait for work")
        context.completed = max(context.completed, serial)

    def drain(self) -> None:
        """Wait for all work, and destroy what was waiting for it."""
        self.wait(self.context.submitted)
        self.context.collect()
