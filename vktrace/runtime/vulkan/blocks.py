"""Allocations from the driver, each covered by one Vulkan buffer."""

import functools

from vktrace.core.errors import DeviceError, OutOfMemoryError
from vktrace.runtime.vulkan.api import Handle, ffi, lib, new, struct, vk
from vktrace.runtime.vulkan.commands import Place
from vktrace.runtime.vulkan.context import Context
from vktrace.runtime.vulkan.heaps import COHERENT, FOR_DEVICE, Purpose

# The start of every array. No device has a larger `nonCoherentAtomSize`.
ALIGNMENT = 256

_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
    | vk.VK_BUFFER_USAGE_INDIRECT_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)


def align(size: int, multiple: int = ALIGNMENT) -> int:
    return -(-size // multiple) * multiple


class Block:
    """`size` bytes from `address` on, which is aligned even where the driver's own address is not."""

    def __init__(self, context: Context, size: int, purpose: Purpose = FOR_DEVICE) -> None:
        self.context, self.size = context, size
        self.buffer = context.create("Buffer", size=size + ALIGNMENT, usage=_USAGE)
        try:
            self.memory, self.flags = self._allocate(purpose)
        except DeviceError:
            context.destroy(self.buffer)
            raise
        context.check(lib.vkBindBufferMemory(context.device, self.buffer, self.memory, 0), "bind memory")
        info = struct("VkBufferDeviceAddressInfo", buffer=self.buffer)
        base = lib.vkGetBufferDeviceAddress(context.device, info)
        self.address = align(base)
        self._start: int = self.address - base

    def _allocate(self, purpose: Purpose) -> tuple[Handle, int]:
        context = self.context
        needs = struct("VkMemoryRequirements")
        lib.vkGetBufferMemoryRequirements(context.device, self.buffer, needs)
        heaps = context.adapter.heaps
        addressable = struct("VkMemoryAllocateFlagsInfo", flags=lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        created = new("VkDeviceMemory *")
        failure = OutOfMemoryError(f"{context.adapter.name} has no memory of a suitable type.")
        for index in heaps.types_for(purpose, needs.memoryTypeBits, needs.size):
            info = struct(
                "VkMemoryAllocateInfo", pNext=addressable, allocationSize=needs.size, memoryTypeIndex=index
            )
            try:
                context.check(
                    lib.vkAllocateMemory(context.device, info, ffi.NULL, created), "allocate memory"
                )
            except OutOfMemoryError as error:
                failure = error.with_traceback(None)
                continue
            context.counters.driver_allocations += 1
            return context.adopt("vkFreeMemory", created[0]), heaps.flags[index]
        raise failure

    @functools.cached_property
    def mapped(self) -> memoryview:
        """The whole buffer, by a `Place`'s offsets. The host must be able to see this type of memory."""
        pointer, size = ffi.new("void **"), self.size + ALIGNMENT
        self.context.check(
            lib.vkMapMemory(self.context.device, self.memory, 0, size, 0, pointer), "map memory"
        )
        return memoryview(ffi.buffer(pointer[0], size))

    def place(self, offset: int = 0) -> Place:
        return Place(self.buffer, self._start + offset)

    def destroy(self) -> None:
        self.context.destroy(self.buffer)
        self.context.destroy(self.memory)


class MappedBlock(Block):
    """A block that the host sees as `view`. Unless it is `coherent`, flush writes and invalidate reads."""

    def __init__(self, context: Context, size: int, purpose: Purpose) -> None:
        super().__init__(context, size, purpose)
        self._mapped = self.mapped[self._start : self._start + size]
        forced = context.settings.non_coherent
        self.coherent = bool(self.flags & COHERENT) and not forced
        # A separate copy stands in for the CPU's cache, so that a missing flush shows on any driver.
        self.view = memoryview(bytearray(size)) if forced else self._mapped
        self._range = struct("VkMappedMemoryRange", memory=self.memory)

    def flush(self, offset: int, size: int) -> None:
        if self.coherent:
            return
        if self.view is not self._mapped:
            self._mapped[offset : offset + size] = self.view[offset : offset + size]
        result = lib.vkFlushMappedMemoryRanges(self.context.device, 1, self._atoms(offset, size))
        self.context.check(result, "flush memory")

    def invalidate(self, offset: int, size: int) -> None:
        if self.coherent:
            return
        result = lib.vkInvalidateMappedMemoryRanges(self.context.device, 1, self._atoms(offset, size))
        self.context.check(result, "invalidate memory")
        if self.view is not self._mapped:
            self.view[offset : offset + size] = self._mapped[offset : offset + size]

    def _atoms(self, offset: int, size: int) -> Handle:
        first = (self._start + offset) // ALIGNMENT * ALIGNMENT
        self._range.offset, self._range.size = first, align(self._start + offset + size) - first
        return self._range
