"""Arrays in device memory: making, filling, reading and freeing them, and the shared scratch arena."""

import gc
import math
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest

import numpy as np

from vktrace.core.errors import OutOfMemoryError
from vktrace.runtime.device import Buffer, Device
from vktrace.runtime.vulkan.commands import Place
from vktrace.runtime.vulkan.pool import Pool, size_class
from vktrace.runtime.vulkan.sharing import SharedTransfers
from vktrace.runtime.vulkan.staging import Staging
from vktrace.runtime.vulkan.stream import Stream
from vktrace.runtime.vulkan.table import Mirror


class VulkanBuffer(Buffer):
    __slots__ = ("__del__", "_memory", "address", "mirror", "serial", "size")

    def __init__(self, memory: "Memory", address: int, size: int, free_list: list[int]) -> None:
        self.address = address
        # A finaliser with no Python frame, in which a Ctrl-C would be lost. It is one atomic step with no
        # lock and no global, so it is safe in any thread, and at exit.
        self.__del__ = partial(free_list.append, address)
        self._memory = memory
        self.device = memory.device
        self.size = size
        self.shared = False
        # The last submission that writes these bytes, and the copy that it may leave for the host.
        self.serial = 0
        self.mirror: Mirror | None = None

    def __reduce__(self) -> str:
        raise TypeError("A device buffer cannot be copied or pickled, because it owns its address.")

    def read(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        # A padded program leaves room after the array.
        size = math.prod(shape) * dtype.itemsize
        assert size <= self.size
        memory, mirror, serial = self._memory, self.mirror, self.serial
        stream = memory.stream
        with stream.context.lock:
            if mirror is not None:
                outbox = stream.outbox_of(serial)
                if outbox is not None and mirror.since <= serial:
                    stream.wait(serial)
                    outboxes, offset = stream.outboxes, outbox + mirror.offset
                    if not outboxes.coherent:
                        outboxes.invalidate(offset, self.size)
                    return np.ndarray(shape, dtype, outboxes.view, offset).copy()
                mirror.switch_on(stream.context.submitted + 1)
            data = np.empty(size, np.uint8)
            memory.staging.read(memory.place(self), data)
        return data.view(dtype).reshape(shape)

    def read_into(self, destination: np.ndarray) -> None:
        if self.mirror is not None:
            return super().read_into(destination)
        assert destination.size == self.size
        memory = self._memory
        with memory.stream.context.lock:
            return memory.staging.read(memory.place(self), destination)

    def wait(self) -> None:
        self._memory.stream.wait(self.serial)


class Memory:
    """Every method needs the context's lock."""

    def __init__(self, device: Device, stream: Stream) -> None:
        self.device, self.stream = device, stream
        self.pool = Pool(stream.context)
        is_shared = stream.context.adapter.heaps.are_shared and not stream.context.settings.non_coherent
        self.staging = SharedTransfers(stream, self.pool) if is_shared else Staging(stream)
        # Programs run one after another, so they all share these segments.
        self.scratch: list[VulkanBuffer] = []
        # Changes whenever `scratch` does.
        self.scratch_version = 0

    def allocate(self, size: int) -> VulkanBuffer:
        capacity = size_class(size)
        free_list = self.pool.free_lists.get(capacity)
        if free_list:
            return VulkanBuffer(self, free_list.pop(), size, free_list)
        address = self._carve(size, capacity)
        return VulkanBuffer(self, address, size, self.pool.free_lists.setdefault(capacity, []))

    def _carve(self, size: int, capacity: int) -> int:
        self.stream.context.require_working()
        self.require_allowed(size)
        try:
            return self.pool.carve(capacity)
        except OutOfMemoryError:
            pass
        gc.collect()  # Arrays may be waiting in reference cycles.
        self.release_unused()
        try:
            return self.pool.carve(capacity)
        except OutOfMemoryError:
            pool = self.pool
            limit = "" if pool.limit is None else f", under a limit of {describe_bytes(pool.limit)}"
            raise OutOfMemoryError(
                f"{self.device.name} has no room for {describe_bytes(size)}. Arrays take up "
                f"{describe_bytes(pool.used_bytes)} of the {describe_bytes(pool.reserved_bytes)} "
                f"reserved{limit}. Delete arrays, or work on smaller batches."
            ) from None

    def require_allowed(self, size: int) -> None:
        largest = self.device.target.max_allocation_bytes
        if size > largest:
            raise OutOfMemoryError(
                f"An array of {size:,} bytes is past the limit of {largest:,} for one array on "
                f"{self.device.name}. Split it into several."
            )

    def release_unused(self) -> None:
        """Give the scratch arena and every empty block back to the driver."""
        self.release_scratch()
        self.pool.trim()
        self.stream.drain()

    def release_scratch(self) -> None:
        self.scratch_version += 1
        self.scratch = []

    def reserve_scratch(self, sizes: Sequence[int]) -> None:
        """Grow the arena's segments to at least `sizes`."""
        held = [segment.size for segment in self.scratch]
        if len(held) >= len(sizes) and all(have >= size for have, size in zip(held, sizes, strict=False)):
            return
        # Keeping room for earlier programs stops two of them from undoing each other's growth.
        roomy = [max(pair) for pair in zip_longest(held, sizes, fillvalue=0)]
        self.release_scratch()
        try:
            segments = [self.allocate(size) for size in roomy]
        except OutOfMemoryError:
            if roomy == list(sizes):
                raise
            segments = []
        self.scratch = segments or [self.allocate(size) for size in sizes]

    def place(self, buffer: VulkanBuffer, offset: int = 0) -> Place:
        return self.pool.place(buffer.address + offset)

    def upload(self, host: np.ndarray) -> VulkanBuffer:
        buffer = self.allocate(host.nbytes)
        data = np.ascontiguousarray(host).reshape(-1).view(np.uint8)
        buffer.serial = self.staging.write(self.place(buffer), data)
        return buffer

    def copy(self, source: VulkanBuffer) -> VulkanBuffer:
        buffer = self.allocate(source.size)
        if source.size:
            commands = self.stream.begin_transfer()
            commands.copy(self.place(source), self.place(buffer), source.size)
            buffer.serial = self.stream.submit_transfer(commands)
        return buffer


def describe_bytes(size: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} bytes"
