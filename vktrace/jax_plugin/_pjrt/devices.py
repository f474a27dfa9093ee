"""The devices that JAX sees, and the threads that tell it when their work has finished."""

import atexit
import threading
import time

from vktrace.jax_plugin import _jax_internals
from vktrace.jax_plugin._pjrt import native
from vktrace.jax_plugin._pjrt.records import Arena, Record, address_of, ffi
from vktrace.jax_plugin._translation import ON_DEVICE
from vktrace.runtime.device import Device, Timeline

# How long a download waits in the caller's thread, before the watching thread takes it over.
_POLL_SECONDS = 200e-6
# How long exit waits for the watching thread, which a daemon could keep busy for ever.
_EXIT_SECONDS = 10.0
# JAX's names for them. Both kinds on the host are its ordinary memory.
_MEMORY_KINDS = (ON_DEVICE, "pinned_host", "unpinned_host")


class JaxDevice:
    """It opens its device on first use, so that a GPU which nobody uses stays asleep."""

    def __init__(self, device: Device, number: int) -> None:
        self.device, self._arena = device, Arena()
        self.assignment = _jax_internals.assignment_to(number)
        self.record = self._arena.new(
            "Device *",
            {
                "id": number,
                "name": self._arena.text(device.name),
                "label": self._arena.text(f"vulkan:{number}"),
                "text": self._arena.text(f"VulkanDevice(id={number})"),
                "assignment": self._arena.span("char", self.assignment),
            },
        )
        self.memories = {kind: self._new_memory(kind) for kind in _MEMORY_KINDS}
        self.record.memories = self._arena.span("Memory *", list(self.memories.values()))
        self.address = address_of(self.record)
        native.prepare(self.address)
        self._timeline: Timeline | None = None
        self._watcher = threading.Thread(target=self._watch, name=f"vktrace vulkan:{number}", daemon=True)
        self._opening, self._is_notifying = threading.Lock(), False

    def _new_memory(self, kind: str) -> Record:
        number, kind_id = self.record.id, _MEMORY_KINDS.index(kind)
        fields = {
            "device": self.record,
            "id": number * len(_MEMORY_KINDS) + kind_id,
            "kind_id": kind_id,
            "kind": self._arena.text(kind),
            "label": self._arena.text(f"vulkan:{number} {kind}"),
        }
        return self._arena.new("Memory *", fields)

    def open(self) -> Timeline:
        """Call this before a buffer with a serial exists."""
        if self._timeline is None:
            with self._opening:
                timeline, record = self.device.timeline, self.record
                function, handle, record.semaphore = timeline.counter_query
                record.read_counter = ffi.cast("void *", function)
                record.vulkan_device = ffi.cast("void *", handle)
                if self._watcher.ident is None:
                    self._watcher.start()
                    atexit.register(self._let_callbacks_end)
                self._timeline = timeline
        return self._timeline

    def finishes_soon(self, serial: int) -> bool:
        return self.open().poll(serial, _POLL_SECONDS)

    def _watch(self) -> None:
        timeline = self.device.timeline
        while True:
            earliest, failure = native.earliest_watched(self.address), None
            try:
                # One submission at a time, because JAX may start to wait for an earlier one meanwhile.
                timeline.wait(min(earliest, timeline.completed + 1))
            except Exception as error:
                failure = error
            self._is_notifying = True
            native.notify(self.address, timeline.completed, failure)
            self._is_notifying = False

    def _let_callbacks_end(self) -> None:
        """Python ends a daemon thread where it stands, which inside a callback of jaxlib aborts it all."""
        deadline = time.monotonic() + _EXIT_SECONDS
        while (self.record.watches or self._is_notifying) and self._watcher.is_alive():
            if time.monotonic() > deadline:
                return
            time.sleep(0.001)

    def report_memory(self, answer: Record) -> None:
        stats = self.device.memory_stats()
        answer.bytes_in_use = stats.get("bytes_in_use", 0)
        for field, _ in ffi.typeof(answer).item.fields[3:]:
            getattr(answer, field).is_set = field in stats
            getattr(answer, field).value = stats.get(field, 0)
