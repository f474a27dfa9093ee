"""Transfers for a device that shares the host's memory: the host touches arrays itself where that is safe."""

import numpy as np

from vktrace.runtime.vulkan.commands import Place
from vktrace.runtime.vulkan.heaps import CACHED, MAPPABLE
from vktrace.runtime.vulkan.pool import Pool
from vktrace.runtime.vulkan.staging import SECTION_BYTES, SECTIONS, Staging
from vktrace.runtime.vulkan.stream import Stream

# A second copy of this much takes about as long as a trip to an idle device and back.
WORTH_A_TRIP = 1 << 20


class SharedTransfers(Staging):
    """Freed memory is reused at once, so work in flight may touch any array. The host waits for it all."""

    def __init__(self, stream: Stream, pool: Pool) -> None:
        super().__init__(stream)
        self._pool = pool

    def write(self, destination: Place, data: np.ndarray) -> int:
        mapped = self._mapped(destination, data.size, MAPPABLE)
        if mapped is None or not self._is_worth_settling(data.size):
            return super().write(destination, data)
        serial = self._stream.settle()
        # The next submission shows the device whatever the host has written by then.
        mapped[:] = data
        return serial

    def read(self, source: Place, data: np.ndarray) -> None:
        mapped = self._mapped(source, data.size, MAPPABLE | CACHED)
        if mapped is None:
            return super().read(source, data)
        self._stream.settle()
        data[:] = mapped
        return None

    def _is_worth_settling(self, size: int) -> bool:
        """An upload lets the host run ahead of the device, unless it overflows the staging area."""
        stream = self._stream
        if size > SECTIONS * SECTION_BYTES:
            return True
        return (stream.is_settling or size >= WORTH_A_TRIP) and stream.poll(stream.submitted, 0.0)

    def _mapped(self, place: Place, size: int, needed: int) -> np.ndarray | None:
        self._stream.context.require_working()
        block = self._pool.block_of(place)
        if not size or block is None or block.flags & needed != needed:
            return None
        return np.frombuffer(block.mapped, np.uint8, size, place.offset)
