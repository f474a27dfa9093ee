"""Moves bytes between the host and the device, in pieces, through one bounded area of host memory."""

from collections import deque

import numpy as np

from vktrace.runtime.vulkan.blocks import MappedBlock, align
from vktrace.runtime.vulkan.commands import Place
from vktrace.runtime.vulkan.heaps import FOR_HOST_READS
from vktrace.runtime.vulkan.stream import Stream

# The host fills or empties one section while the device copies another.
SECTIONS = 4
SECTION_BYTES = 4 << 20


class Staging:
    """Every method needs the context's lock. Host data is a flat array of `uint8`."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._block = MappedBlock(stream.context, SECTIONS * SECTION_BYTES, FOR_HOST_READS)
        self._bytes = np.frombuffer(self._block.view, np.uint8)
        # The last submission that uses each section.
        self._serials = [0] * SECTIONS
        self._section = 0
        self._used = 0

    def _reserve(self, size: int) -> int:
        """Room for the very next submission."""
        context = self._stream.context
        context.require_working()
        if self._used + size > SECTION_BYTES:
            following = (self._section + 1) % SECTIONS
            # The serial is one too high if that submission failed.
            self._stream.wait(min(self._serials[following], context.submitted))
            self._section, self._used = following, 0
        offset = self._section * SECTION_BYTES + self._used
        self._used += align(size)
        self._serials[self._section] = context.submitted + 1
        return offset

    def write(self, destination: Place, data: np.ndarray) -> int:
        """Copy `data` before returning, and return the serial after which the device has it."""
        serial = 0
        for start in range(0, data.size, SECTION_BYTES):
            piece = data[start : start + SECTION_BYTES]
            offset = self._reserve(piece.size)
            self._bytes[offset : offset + piece.size] = piece
            self._block.flush(offset, piece.size)
            commands = self._stream.begin_transfer()
            target = Place(destination.buffer, destination.offset + start)
            commands.copy(self._block.place(offset), target, piece.size)
            serial = self._stream.submit_transfer(commands)
        return serial

    def read(self, source: Place, data: np.ndarray) -> None:
        """Fill `data` with what the device holds after all work so far."""
        pending: deque[tuple[int, int, np.ndarray]] = deque()
        for start in range(0, data.size, SECTION_BYTES):
            if len(pending) == SECTIONS - 1:
                self._receive(*pending.popleft())
            piece = data[start : start + SECTION_BYTES]
            offset = self._reserve(piece.size)
            commands = self._stream.begin_transfer()
            commands.copy(Place(source.buffer, source.offset + start), self._block.place(offset), piece.size)
            pending.append((self._stream.submit_for_host(commands), offset, piece))
        for entry in pending:
            self._receive(*entry)

    def _receive(self, serial: int, offset: int, piece: np.ndarray) -> None:
        self._stream.wait(serial)
        self._block.invalidate(offset, piece.size)
        piece[:] = self._bytes[offset : offset + piece.size]
