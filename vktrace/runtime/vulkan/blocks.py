"""Allocations from the driver, each covered by one Vulkan buffer."""

from vktrace.core.errors import DeviceError, OutOfMemoryError
from vktrace.runtime.vulkan.api import Handle, ffi, lib, new, struct, vk
from vktrace.runtime.vulkan.commands import Place
from vktrace.runtime.vulkan.context import Context

# The start of every array. No device has a larger `nonCoherentAtomSize`.
ALIGNMENT = 256

_LOCAL = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
_VISIBLE = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT
_COHERENT = vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
_CACHED = vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
    | vk.VK_BUFFER_USAGE_INDIRECT_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)

# The memory properties for each purpose, best first.
FOR_DEVICE = (_LOCAL,)
# The host writes mapped device memory quickly, but reads it a thousand times more slowly.
FOR_HOST_WRITES = (_VISIBLE | _LOCAL | _COHERENT, _VISIBLE | _COHERENT)
FOR_BOTH = (_VISIBLE | _LOCAL | _COHERENT,)
FOR_HOST_READS = (_VISIBLE | _CACHED | _COHERENT, _VISIBLE | _CACHED, _VISIBLE | _COHERENT)


def align(size: int, multiple: int = ALIGNMENT) -> int:
    return -(-size // multiple) * multiple


class Block:
    """`size` bytes from `address` on, which is aligned even where the driver's own address is not."""

    def __init__(self, context: Context, size: int, purpose: tuple[int, ...] = FOR_DEVICE) -> None:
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

    def _allocate(self, purpose: tuple[int, ...]) -> tuple[Handle, int]:
        context = self.context
        needs = struct("VkMemoryRequirements")
        lib.vkGetBufferMemoryRequirements(context.device, self.buffer, needs)
        types = context.adapter.memory.memoryTypes
        allowed = [index for index in range(len(types)) if needs.memoryTypeBits >> index & 1]
        addressable = struct("VkMemoryAllocateFlagsInfo", flags=lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        created = new("VkDeviceMemory *")
        failure = OutOfMemoryError(f"{context.adapter.name} has no memory of a suitable type.")
        for wanted in purpose:
            # Drivers list the plainest type first, so only the first match is tried.
            index = next((i for i in allowed if types[i].propertyFlags & wanted == wanted), None)
            if index is None:
                continue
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
            return context.adopt("vkFreeMemory", created[0]), types[index].propertyFlags
        raise failure

    def place(self, offset: int = 0) -> Place:
        return Place(self.buffer, self._start + offset)

    def destroy(self) -> None:
        self.context.destroy(self.buffer)
        self.context.destroy(self.memory)


class MappedBlock(Block):
    """A block that the host sees as `view`. Unless it is `coherent`, flush writes and invalidate reads."""

    def __init__(self, context: Context, size: int, purpose: tuple[int, ...]) -> None:
        super().__init__(context, size, purpose)
        pointer = ffi.new("void **")
        result = lib.vkMapMemory(context.device, self.memory, 0, size + ALIGNMENT, 0, pointer)
        context.check(result, "map memory")
        self._mapped = memoryview(ffi.buffer(ffi.cast("char *", pointer[0]) + self._start, size))
        forced = context.settings.non_coherent
        self.coherent = bool(self.flags & _COHERENT) and not forced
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
