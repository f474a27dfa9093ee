"""Lays out the bytes that tell a program's kernels where this call's arrays are.

    header | addresses of arguments and results | other addresses | mirror list | small host arguments

The header is four 32-bit words: the length of the whole, the start of the mirror list (both in units of
16 bytes), the number of mirrors, and padding. prologue.comp and epilogue.comp read it.
"""

import struct
from collections.abc import Sequence

from vktrace.compiler.program import Dispatch, Program, Region, Space
from vktrace.core.errors import UnsupportedError
from vktrace.runtime.vulkan.blocks import align
from vktrace.runtime.vulkan.stream import OUTBOX_BYTES

HEADER_BYTES = 16
MAX_MIRROR_BYTES = 32 << 10
_MAX_SLOTS = 1 << 16
# `struct` packs pointers twice as fast as 64-bit integers.
_ADDRESS = "P" if struct.calcsize("P") == 8 else "Q"


class Mirror:
    """An output's copy in the outbox. It is made only once the host has been seen to read that output."""

    __slots__ = ("_owner", "offset", "since", "size", "slot")

    def __init__(self, owner: "MirrorList", slot: int, size: int) -> None:
        self._owner, self.slot, self.size = owner, slot, size
        self.offset = 0
        # The first submission that makes this copy.
        self.since: float = float("inf")

    def switch_on(self, serial: int) -> None:
        owner = self._owner
        if self.since > serial and owner.used_bytes + self.size <= OUTBOX_BYTES:
            self.offset = owner.used_bytes
            owner.used_bytes += align(self.size)
            owner.entries += struct.pack("4I", self.slot, self.offset // 16, align(self.size, 16) // 16, 0)
            self.since = serial


class MirrorList:
    """The mirrors that are switched on, as epilogue.comp reads them."""

    def __init__(self) -> None:
        self.entries = b""
        self.used_bytes = 0


class Table:
    """One program's layout. Argument `i` has slot `i`, and the results follow the arguments."""

    def __init__(self, program: Program, address: int) -> None:
        self._address = address
        self._arguments = len(program.argument_sizes)
        arrays = self._arguments + len(program.result_sizes)
        regions = dict.fromkeys(b.region[:3] for dispatch in program.dispatches for b in dispatch.bindings)
        moving = [key for key in regions if key[0] in (Space.ARGUMENT, Space.RESULT)]
        # Places inside an argument or a result, as that array's slot and an offset.
        self._interior = [
            (self.array_slot(space, index), offset) for space, index, offset in moving if offset
        ]
        self._fixed = [key for key in regions if key[0] not in (Space.ARGUMENT, Space.RESULT)]
        later = [key for key in moving if key[2]] + self._fixed
        self._slots = {key: self.array_slot(*key[:2]) for key in moving}
        self._slots.update({key: slot for slot, key in enumerate(later, arrays)})
        slot_count = arrays + len(later)
        if slot_count > _MAX_SLOTS:
            raise UnsupportedError(
                f"This function uses {slot_count:,} separate arrays, and the limit is {_MAX_SLOTS:,}.",
                "turn long Python loops into `lax.scan`, or stack small arrays into one.",
            )
        self._pack = struct.Struct(f"4I{arrays + len(self._interior)}{_ADDRESS}").pack
        self._fixed_addresses = b""
        self._padding = slot_count % 2 * 8
        self._mirror_start = HEADER_BYTES + 8 * slot_count + self._padding
        self.mirror_list = MirrorList()
        sizes = {self.array_slot(region.space, region.index): region.size for region in program.outputs}
        self.mirrors = {
            slot: Mirror(self.mirror_list, slot, size)
            for slot, size in sizes.items()
            if 0 < size <= MAX_MIRROR_BYTES
        }
        # Where small host arguments go.
        self.inline_start = align(self._mirror_start + 16 * min(len(self.mirrors), OUTBOX_BYTES // align(1)))

    def array_slot(self, space: Space, index: int) -> int:
        return index if space is Space.ARGUMENT else self._arguments + index

    def push_constants(self, dispatch: Dispatch) -> bytes:
        """The table's address, then a 16-bit slot for each binding, as prelude.glsl expects."""
        assert len(dispatch.bindings) <= dispatch.most_bindings
        slots = [self._slot(binding.region) for binding in dispatch.bindings]
        if dispatch.first_group is not None:
            slots += [0] * (dispatch.most_bindings - len(slots))
            slots += [dispatch.first_group & 0xFFFF, dispatch.first_group >> 16]
        slots += [0] * (len(slots) % 2)
        return struct.pack(f"Q{len(slots)}H", self._address + HEADER_BYTES, *slots)

    def _slot(self, region: Region) -> int:
        return self._slots[region[:3]]

    def set_bases(self, bases: dict[Space, Sequence[int]]) -> None:
        """Say where the constants, scratch segments and control words now are."""
        addresses = [bases[space][index] + offset for space, index, offset in self._fixed]
        self._fixed_addresses = struct.pack(f"{len(addresses)}Q{self._padding}x", *addresses)

    def pack(self, addresses: list[int], inline: bytes) -> bytes:
        """The table for one call, given the addresses of its arguments and results."""
        if self._interior:
            addresses = addresses + [addresses[slot] + offset for slot, offset in self._interior]
        mirrors = self.mirror_list.entries
        length = self.inline_start + len(inline)
        head = self._pack(length >> 4, self._mirror_start >> 4, len(mirrors) >> 4, 0, *addresses)
        return (head + self._fixed_addresses + mirrors).ljust(self.inline_start) + inline
