"""Which of a device's memory types serves each purpose."""

from collections.abc import Iterator

from vktrace.runtime.vulkan.api import Handle, vk

LOCAL = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
VISIBLE = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT
COHERENT = vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
CACHED = vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
MAPPABLE = VISIBLE | COHERENT

# The memory properties for each purpose, best first.
Purpose = tuple[int, ...]
FOR_DEVICE = (LOCAL,)
# The host writes mapped device memory quickly, but reads it a thousand times more slowly.
FOR_HOST_WRITES = (LOCAL | MAPPABLE, MAPPABLE)
FOR_BOTH = (LOCAL | MAPPABLE,)
FOR_HOST_READS = (CACHED | MAPPABLE, CACHED | VISIBLE, MAPPABLE)
# What stands for `FOR_DEVICE` in each heap of a device that shares the host's memory.
_FOR_SHARED_DEVICE = (LOCAL | MAPPABLE, LOCAL, MAPPABLE, 0)


class Heaps:
    """`memory` is a `VkPhysicalDeviceMemoryProperties`.

    Where the device shares the host's memory, the heap that it calls its own may be as small as 512 MiB, and
    the others are about as quick. So arrays go in all of them. Over a bus, they stay in the device's own.
    """

    def __init__(self, memory: Handle, is_on_host: bool) -> None:
        types = memory.memoryTypes[0 : memory.memoryTypeCount]
        self.flags: list[int] = [each.propertyFlags for each in types]
        self._heap_of: list[int] = [each.heapIndex for each in types]
        self._sizes: list[int] = [heap.size for heap in memory.memoryHeaps[0 : memory.memoryHeapCount]]
        # Other properties, such as protection, need features that are not switched on.
        self._plain = [n for n, flags in enumerate(self.flags) if not flags & ~(LOCAL | MAPPABLE | CACHED)]
        local = {self._heap_of[n] for n in self._plain if self.flags[n] & LOCAL}
        self.are_shared = is_on_host or not local
        heaps = {self._heap_of[n] for n in self._plain} if self.are_shared else local
        ranked = sorted(heaps, key=lambda heap: (heap not in local, -self._sizes[heap], heap))
        self._for_arrays = ranked if self.are_shared else ranked[:1]
        sizes = [self._sizes[heap] for heap in self._for_arrays]
        # The room for all arrays, and for one.
        self.total_bytes, self.largest_bytes = sum(sizes), max(sizes, default=0)

    def types_for(self, purpose: Purpose, allowed_bits: int, size: int) -> list[int]:
        """The types to try in turn, of those that a buffer allows."""
        fitting = [n for n in self._plain if allowed_bits >> n & 1 and size <= self._sizes[self._heap_of[n]]]
        if purpose is not FOR_DEVICE:
            return list(dict.fromkeys(self._matches(purpose, fitting)))
        wanted = _FOR_SHARED_DEVICE if self.are_shared else FOR_DEVICE
        by_heap = ([n for n in fitting if self._heap_of[n] == heap] for heap in self._for_arrays)
        return [best for types in by_heap if (best := next(self._matches(wanted, types), None)) is not None]

    def _matches(self, purpose: Purpose, types: list[int]) -> Iterator[int]:
        """Drivers list the plainest type first, so only the first with each set of properties counts."""
        for wanted in purpose:
            yield from [n for n in types if self.flags[n] & wanted == wanted][:1]
