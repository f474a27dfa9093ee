"""Hands out device addresses from a few large blocks.

A freed address goes on the free list of its size class, from where the next call takes it in one step.
Only when a request finds no room are the lists emptied and neighbouring gaps merged.
"""

import bisect
import contextlib
import functools

from vktrace.core.errors import OutOfMemoryError
from vktrace.runtime.vulkan.blocks import ALIGNMENT, Block, align
from vktrace.runtime.vulkan.commands import Place
from vktrace.runtime.vulkan.context import Context

_MEBIBYTE = 1 << 20
# Small arrays have blocks of their own, so that a long-lived scalar cannot pin a huge block.
_SMALL_BYTES = _MEBIBYTE


@functools.lru_cache(maxsize=4096)
def size_class(size: int) -> int:
    """Round up by at most an eighth, and by at most 2 MiB. Even an empty array gets a real address."""
    step = min(max(1 << size.bit_length() >> 4, ALIGNMENT), 2 * _MEBIBYTE)
    return align(max(size, 1), step)


class _Gaps:
    """The unused ranges of some blocks, which merge with their neighbours in the same block."""

    def __init__(self, smallest_block: int, largest_block: int) -> None:
        self.smallest_block, self.largest_block = smallest_block, largest_block
        self.blocks: dict[int, Block] = {}
        self._by_size: list[tuple[int, int]] = []
        self._size_at: dict[int, int] = {}
        self._start_before: dict[int, int] = {}

    def take(self, size: int) -> int | None:
        """Carve `size` bytes from the smallest gap that fits."""
        index = bisect.bisect_left(self._by_size, (size, 0))
        if index == len(self._by_size):
            return None
        address = self._by_size[index][1]
        if rest := self._remove(address) - size:
            self._insert(address + size, rest)
        return address

    def give(self, address: int, size: int) -> None:
        # Gaps in different blocks never touch, because every block is followed by spare bytes.
        if address + size in self._size_at:
            size += self._remove(address + size)
        if address in self._start_before:
            address = self._start_before[address]
            size += self._remove(address)
        self._insert(address, size)

    def take_empty_blocks(self) -> list[Block]:
        empty = [block for block in self.blocks.values() if self._size_at.get(block.address) == block.size]
        for block in empty:
            self._remove(block.address)
            del self.blocks[block.address]
        return empty

    def _insert(self, address: int, size: int) -> None:
        self._size_at[address] = size
        self._start_before[address + size] = address
        bisect.insort(self._by_size, (size, address))

    def _remove(self, address: int) -> int:
        size = self._size_at[address]
        del self._by_size[bisect.bisect_left(self._by_size, (size, address))]
        del self._size_at[address], self._start_before[address + size]
        return size


class Pool:
    """Every method needs the context's lock, but anyone may append to a free list at any moment."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.limit: int | None = None
        self.reserved_bytes = 0
        self.peak_reserved_bytes = 0
        self.free_lists: dict[int, list[int]] = {}
        self._carved_bytes = 0
        self._peak_used_bytes = 0
        self._small = _Gaps(2 * _MEBIBYTE, 32 * _MEBIBYTE)
        self._large = _Gaps(16 * _MEBIBYTE, 256 * _MEBIBYTE)
        self._largest_block = context.adapter.largest_allocation // ALIGNMENT * ALIGNMENT - ALIGNMENT
        self._blocks: list[Block] = []
        self._block_by_buffer: dict[int, Block] = {}

    @property
    def used_bytes(self) -> int:
        return self._carved_bytes - sum(size * len(free) for size, free in self.free_lists.items())

    def note_peak(self) -> int:
        """The most bytes that were in use, now or at any `carve`. Taking from a free list is not counted."""
        self._peak_used_bytes = max(self._peak_used_bytes, self.used_bytes)
        return self._peak_used_bytes

    def carve(self, capacity: int) -> int:
        """The address of a new range, of a size class's `capacity`."""
        gaps, size = self._gaps(capacity), min(capacity, self._largest_block)
        address = gaps.take(size)
        if address is None:
            self._merge_free_lists()
            address = gaps.take(size)
        if address is None:
            # Whatever is empty has just proved too small.
            self._retire_empty_blocks(gaps)
            self._grow(gaps, size)
            address = gaps.take(size)
            assert address is not None
        self._carved_bytes += capacity
        self.note_peak()
        return address

    def trim(self) -> None:
        """Give every empty block back to the driver, once the work in flight has finished."""
        self._merge_free_lists()
        self._retire_empty_blocks(self._small)
        self._retire_empty_blocks(self._large)

    def place(self, address: int) -> Place:
        block = self._blocks[bisect.bisect_right(self._blocks, address, key=_start) - 1]
        return block.place(address - block.address)

    def block_of(self, place: Place) -> Block | None:
        return self._block_by_buffer.get(id(place.buffer))

    def _gaps(self, capacity: int) -> _Gaps:
        return self._small if capacity <= _SMALL_BYTES else self._large

    def _merge_free_lists(self) -> None:
        for capacity, free in self.free_lists.items():
            while free:
                self._gaps(capacity).give(free.pop(), min(capacity, self._largest_block))
                self._carved_bytes -= capacity

    def _grow(self, gaps: _Gaps, size: int) -> None:
        """Add a block with room to spare, since drivers are slow to allocate, or else one that just fits."""
        roomy = min(max(self.reserved_bytes // 4, gaps.smallest_block), gaps.largest_block)
        if self.limit is not None:
            roomy = min(roomy, self.limit // 8)
        if roomy > size:
            with contextlib.suppress(OutOfMemoryError):
                return self._add_block(gaps, align(roomy))
        return self._add_block(gaps, size)

    def _add_block(self, gaps: _Gaps, size: int) -> None:
        if self.limit is not None and self.reserved_bytes + size > self.limit:
            raise OutOfMemoryError("The memory limit has been reached.")
        block = Block(self._context, size)
        self.reserved_bytes += size
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, self.reserved_bytes)
        bisect.insort(self._blocks, block, key=_start)
        gaps.blocks[block.address] = self._block_by_buffer[id(block.buffer)] = block
        gaps.give(block.address, size)

    def _retire_empty_blocks(self, gaps: _Gaps) -> None:
        for block in gaps.take_empty_blocks():
            self._blocks.remove(block)
            del self._block_by_buffer[id(block.buffer)]
            self._context.retire(functools.partial(self._destroy, block))

    def _destroy(self, block: Block) -> None:
        block.destroy()
        self.reserved_bytes -= block.size


def _start(block: Block) -> int:
    return block.address
