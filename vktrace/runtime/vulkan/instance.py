"""The process's one Vulkan instance, and the messages of its validation layer."""

import atexit
import functools
import os
import sys

from vktrace.core.environment import is_set
from vktrace.core.errors import DeviceError
from vktrace.runtime.vulkan import api
from vktrace.runtime.vulkan.api import Handle, ffi, lib, new, struct, vk
from vktrace.runtime.vulkan.loader import DRIVER_CURE

FORK_MESSAGE = (
    "Vulkan cannot be used in a process that was forked after its parent had started to use it. "
    'Start workers with `multiprocessing.get_context("spawn")`, or fork before the first use of a device.'
)
_VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
_PORTABILITY = "VK_KHR_portability_enumeration"
_FAST_MATH, _NEVER, _ON_DEMAND = "MVK_CONFIG_FAST_MATH_ENABLED", "0", "2"


class Instance:
    def __init__(self, validate: bool) -> None:
        self.validation_messages: list[str] = []
        self._process = os.getpid()
        # Before 1.4, MoltenVK uses fast math even where a kernel asks to keep NaN. It reads this as it loads.
        if sys.platform == "darwin" and os.environ.get(_FAST_MATH) != _NEVER:
            os.environ[_FAST_MATH] = _ON_DEMAND
        offered = api.list_of("VkExtensionProperties", lib.vkEnumerateInstanceExtensionProperties, ffi.NULL)
        # Without this extension and its flag, the loader hides MoltenVK.
        portable = any(api.text(entry.extensionName) == _PORTABILITY for entry in offered)
        extensions = [_PORTABILITY] * portable + ["VK_EXT_debug_utils"] * validate
        layers = [_VALIDATION_LAYER] * validate
        # This is the newest version that we may use, and older devices still work under it.
        application = struct(
            "VkApplicationInfo", pEngineName=ffi.new("char[]", b"vktrace"), apiVersion=api.VERSION_1_3
        )
        info = struct(
            "VkInstanceCreateInfo",
            flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portable else 0,
            pApplicationInfo=application,
            enabledLayerCount=len(layers),
            ppEnabledLayerNames=api.strings(layers),
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=api.strings(extensions),
        )
        created = new("VkInstance *")
        result = lib.vkCreateInstance(info, ffi.NULL, created)
        if result == vk.VK_ERROR_INCOMPATIBLE_DRIVER:
            raise DeviceError(f"No Vulkan driver is installed. {DRIVER_CURE}")
        if result == vk.VK_ERROR_LAYER_NOT_PRESENT:
            raise DeviceError(
                "VKTRACE_VALIDATE=1 needs the Khronos validation layer, which could not be loaded. "
                "Install the Vulkan SDK, or `apt install vulkan-validationlayers`."
            )
        api.check(result, "start")
        self.handle = created[0]
        if validate:
            self._listen()

    def function(self, name: str) -> Handle:
        """An extension's function, which the loader does not export."""
        return ffi.cast(f"PFN_{name}", lib.vkGetInstanceProcAddr(self.handle, name.encode()))

    def refuse_if_forked(self) -> None:
        if os.getpid() != self._process:
            raise DeviceError(FORK_MESSAGE)

    def _listen(self) -> None:
        self._callback = ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT", self._on_message)
        info = struct(
            "VkDebugUtilsMessengerCreateInfoEXT",
            messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
            | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
            messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT
            | vk.VK_DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT,
            pfnUserCallback=self._callback,
        )
        created = new("VkDebugUtilsMessengerEXT *")
        result = self.function("vkCreateDebugUtilsMessengerEXT")(self.handle, info, ffi.NULL, created)
        api.check(result, "listen to the validation layer")
        # The layer outlives the interpreter, and must not call into it then.
        atexit.register(self._stop_listening, created[0])

    def _stop_listening(self, messenger: Handle) -> None:
        if os.getpid() == self._process:
            self.function("vkDestroyDebugUtilsMessengerEXT")(self.handle, messenger, ffi.NULL)

    def _on_message(self, severity: int, kinds: int, data: Handle, user: Handle) -> int:
        message = api.text(data.pMessage)
        self.validation_messages.append(message)
        print(f"Vulkan validation: {message}", file=sys.stderr)
        return vk.VK_FALSE


@functools.cache
def shared_instance() -> Instance:
    return Instance(validate=is_set("VKTRACE_VALIDATE"))
