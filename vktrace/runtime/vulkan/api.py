"""Raw access to Vulkan: the `vulkan` package's C functions, structs that stay valid, and result codes."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import cffi

from vktrace.core.errors import DeviceError, OutOfMemoryError
from vktrace.runtime.vulkan.loader import import_vulkan

vk = import_vulkan()

# A Vulkan handle, or a pointer to a C struct or array.
Handle = Any

ffi = vk.ffi
VERSION_1_2 = 1 << 22 | 2 << 12
VERSION_1_3 = 1 << 22 | 3 << 12

# cffi builds each C type on its first use, and aborts if a second thread starts on the same one meanwhile.
building_types = threading.RLock()


def new(ctype: str, *contents: Any) -> Handle:
    with building_types:
        return ffi.new(ctype, *contents)


class _Functions:
    """The loader's functions. The package's own wrappers cost several microseconds a call."""

    def __getattr__(self, name: str) -> Any:
        with building_types:
            function = getattr(vk.lib, name)
        setattr(self, name, function)
        return function


lib = _Functions()

# Structs that are newer than the package, with their `sType`. Every field is 32 bits wide.
_NEWER_STRUCTS = {
    "VkPhysicalDeviceCooperativeMatrix2FeaturesNV": (
        1000593000,
        "workgroupScope, flexibleDimensions, reductions, conversions, perElementOperations, "
        "tensorAddressing, blockLoads",
    ),
    "VkPhysicalDeviceShaderBfloat16FeaturesKHR": (1000141000, "type, dotProduct, cooperativeMatrix"),
}
_newer_ffi = cffi.FFI()
for _name, (_, _fields) in _NEWER_STRUCTS.items():
    _newer_ffi.cdef(f"typedef struct {{ uint32_t sType; void *pNext; uint32_t {_fields}; }} {_name};")

# C pointers own nothing, so each struct is given a hold on whatever its fields point to.
_referents: weakref.WeakKeyDictionary[Handle, object] = weakref.WeakKeyDictionary()


@functools.cache
def structure_type(name: str) -> int | None:
    with building_types:
        return getattr(getattr(vk, name)(), "sType", None)


def struct(name: str, **fields: Any) -> Handle:
    """A pointer to a new struct, with its `sType` filled in."""
    if name in _NEWER_STRUCTS:
        pointer = _newer_ffi.new(f"{name} *", {"sType": _NEWER_STRUCTS[name][0], **fields})
    else:
        tag = structure_type(name)
        pointer = new(f"{name} *", fields if tag is None else {"sType": tag, **fields})
    _referents[pointer] = fields
    return pointer


def chain(*structs: Handle) -> Handle:
    """Link structs through `pNext` and return the first, which keeps the others alive."""
    head, *others = structs
    for previous, following in zip(structs, others, strict=False):
        previous.pNext = following
    _referents[head] = (_referents[head], others)
    return head


def strings(names: list[str]) -> Handle:
    """A C array of C strings."""
    items = [ffi.new("char[]", name.encode()) for name in names]
    array = ffi.new("char *[]", items or [ffi.NULL])
    _referents[array] = items
    return array


def text(characters: Handle) -> str:
    return ffi.string(characters).decode(errors="replace")


def check(result: int, action: str) -> None:
    """Raise if `result` is an error code. `action` completes "Vulkan could not ..."."""
    if result >= 0:
        return
    name = ffi.string(ffi.cast("VkResult", result))
    exhausted = (
        vk.VK_ERROR_OUT_OF_HOST_MEMORY,
        vk.VK_ERROR_OUT_OF_DEVICE_MEMORY,
        vk.VK_ERROR_TOO_MANY_OBJECTS,
    )
    raise (OutOfMemoryError if result in exhausted else DeviceError)(f"Vulkan could not {action}: {name}.")


def list_of(item: str, function: Callable[..., int | None], *arguments: Any, tagged: bool = False) -> Handle:
    """Call a function that first gives a count and then fills an array. `tagged` items need an `sType`."""
    count = ffi.new("uint32_t *")
    check(function(*arguments, count, ffi.NULL) or 0, f"count each {item}")
    items = new(f"{item}[]", count[0])
    if tagged:
        for entry in items:
            entry.sType = structure_type(item)
    if count[0]:
        check(function(*arguments, count, items) or 0, f"list each {item}")
    return items
