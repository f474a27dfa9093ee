"""An open Vulkan device: its handles, its lock, its health, and objects that wait to be destroyed."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from vktrace.core.errors import DeviceError
from vktrace.runtime.vulkan import api
from vktrace.runtime.vulkan.adapter import CORE, EXTENSIONS, Adapter, Feature
from vktrace.runtime.vulkan.api import Handle, ffi, lib, new, struct, vk
from vktrace.runtime.vulkan.counters import Counters
from vktrace.runtime.vulkan.settings import Settings

_PORTABILITY = "VK_KHR_portability_subset"


class Context:
    """Submissions are numbered from 1. That serial number says when anything they use is free again."""

    def __init__(
        self, adapter: Adapter, features: frozenset[Feature], settings: Settings, counters: Counters
    ) -> None:
        self.adapter, self.features, self.settings, self.counters = adapter, features, settings, counters
        # Guards the queue, the command pool, the memory pool and the address table.
        self.lock = threading.RLock()
        # Why the device can never be used again.
        self.failure: str | None = None
        self.submitted = 0
        self.completed = 0
        self.retired: deque[tuple[int, Callable[[], None]]] = deque()
        self._objects: dict[int, tuple[str, Handle]] = {}
        self.device = _open(adapter, features)
        queue = new("VkQueue *")
        lib.vkGetDeviceQueue(self.device, adapter.queue_family, 0, queue)
        self.queue = queue[0]
        self.command_pool = self.create(
            "CommandPool",
            flags=vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
            queueFamilyIndex=adapter.queue_family,
        )

    def require_working(self) -> None:
        if self.failure is not None:
            raise DeviceError(self.failure)

    def check(self, result: int, action: str) -> None:
        if result == vk.VK_ERROR_DEVICE_LOST:
            self.failure = (
                f"{self.adapter.name} was lost, with every array on it. Either a kernel outran the system's "
                "watchdog, or the driver failed. Restart the process to use the device again."
            )
            raise DeviceError(self.failure)
        api.check(result, action)

    def create(self, kind: str, **fields: Any) -> Handle:
        """Make a `Vk<kind>` from the fields of its `Vk<kind>CreateInfo`."""
        created = new(f"Vk{kind} *")
        info = struct(f"Vk{kind}CreateInfo", **fields)
        self.check(getattr(lib, f"vkCreate{kind}")(self.device, info, ffi.NULL, created), f"create a {kind}")
        return self.adopt(f"vkDestroy{kind}", created[0])

    def adopt(self, destructor: str, handle: Handle) -> Handle:
        """Make `handle` one that `destroy` or `close` will pass to the Vulkan function `destructor`."""
        # Handles of different kinds may be equal, so the Python object is the key.
        self._objects[id(handle)] = (destructor, handle)
        return handle

    def destroy(self, handle: Handle) -> None:
        destructor, _ = self._objects.pop(id(handle))
        getattr(lib, destructor)(self.device, handle, ffi.NULL)

    def retire(self, release: Callable[[], None]) -> None:
        """Call `release` once all work so far has finished. Takes no lock, so finalisers may use it."""
        self.retired.append((self.submitted, release))

    def collect(self) -> None:
        """Release what the device is known to have finished with. Needs the lock."""
        while self.retired and self.retired[0][0] <= self.completed:
            self.retired.popleft()[1]()

    def close(self) -> None:
        """Destroy every object and the device, which must be idle or lost. Needs the lock."""
        self.failure = f"{self.adapter.name} has been closed."
        for _, handle in reversed(list(self._objects.values())):
            self.destroy(handle)
        lib.vkDestroyDevice(self.device, ffi.NULL)


def _open(adapter: Adapter, features: frozenset[Feature]) -> Handle:
    groups: dict[str, dict[str, int]] = {}
    for name, field in sorted(features):
        groups.setdefault(name, {})[field] = vk.VK_TRUE
    extensions = [EXTENSIONS[name] for name in groups if name in EXTENSIONS]
    if _PORTABILITY in adapter.extensions:
        extensions.append(_PORTABILITY)
    queue = struct(
        "VkDeviceQueueCreateInfo",
        queueFamilyIndex=adapter.queue_family,
        queueCount=1,
        pQueuePriorities=ffi.new("float[]", [1.0]),
    )
    info = struct(
        "VkDeviceCreateInfo",
        queueCreateInfoCount=1,
        pQueueCreateInfos=queue,
        enabledExtensionCount=len(extensions),
        ppEnabledExtensionNames=api.strings(extensions),
    )
    core = struct(CORE, features=groups.pop(CORE, {}))
    api.chain(info, core, *(struct(name, **fields) for name, fields in groups.items()))
    created = new("VkDevice *")
    api.check(lib.vkCreateDevice(adapter.handle, info, ffi.NULL, created), f"open {adapter.name}")
    return created[0]
