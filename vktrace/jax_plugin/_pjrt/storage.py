"""The bytes behind JAX's arrays, and how they get to and from the host."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

from vktrace.core.errors import OutOfMemoryError, UnsupportedError
from vktrace.jax_plugin._pjrt import native
from vktrace.jax_plugin._pjrt.records import Record, address_of, ffi, integers_in
from vktrace.runtime.device import Buffer, Device

# An array of at most this size waits on the host, and rides along with each call that reads it. That saves
# the submission that would upload it, and most such arrays are Python numbers that one call reads.
MAX_HOST_BYTES = 64

TOKEN = 23
# PJRT's numbers for the dtypes that we compute with.
TYPE_CODES: dict[np.dtype, int] = {
    np.dtype(dtype): code
    for code, dtype in {
        1: np.bool_,
        2: np.int8,
        3: np.int16,
        4: np.int32,
        5: np.int64,
        6: np.uint8,
        7: np.uint16,
        8: np.uint32,
        9: np.uint64,
        10: np.float16,
        11: np.float32,
        12: np.float64,
        13: ml_dtypes.bfloat16,
        14: np.complex64,
        15: np.complex128,
    }.items()
}
# Arrays of the other dtypes can be held and moved. They all take a byte on the host.
_ITEM_BYTES = {**{code: dtype.itemsize for dtype, code in TYPE_CODES.items()}, TOKEN: 0}


class HostBytes(np.ndarray):
    """An array in the host's memory, or a small one that has not been uploaded. Nothing writes to it."""

    shared = False


Storage = Buffer | HostBytes
Result = TypeVar("Result")


def making_room(action: Callable[..., Result], *arguments: Any) -> Result:
    """A device that runs short collects Python's garbage, but JAX's arrays then only reach the trash."""
    try:
        return action(*arguments)
    except OutOfMemoryError:
        if not native.empty_trash():
            raise
    return action(*arguments)


def size_of(buffer: Record) -> int:
    return math.prod(integers_in(buffer.shape)) * _ITEM_BYTES.get(buffer.type, 1)


def _host_memory(address: int, size: int) -> np.ndarray:
    return np.frombuffer(ffi.buffer(ffi.cast("char *", address), size), np.uint8)


def source_of(upload: Record) -> np.ndarray:
    """A view of the host array that is being uploaded, with items of the right size but of no meaning."""
    shape, strides = integers_in(upload.shape), integers_in(upload.byte_strides)
    item, size = _ITEM_BYTES.get(upload.type, 1), size_of(upload.buffer)
    if not size:
        return np.empty(0, np.uint8)
    if len(strides) not in (0, len(shape)):
        raise UnsupportedError(f"An array of shape {shape} cannot have the strides {strides}.")
    dtype = np.dtype(f"u{item}" if item <= 8 else f"V{item}")
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=False)]
    before = -sum(reach for reach in reaches if reach < 0)
    extent = sum(map(abs, reaches)) + item if strides else size
    memory = _host_memory(address_of(upload.data) - before, extent)
    return np.ndarray(shape, dtype, memory, before, strides or None)


def store(device: Device, host: np.ndarray, stays_on_host: bool = False) -> Storage:
    """A copy of the bytes of `host`."""
    if (stays_on_host or host.nbytes <= MAX_HOST_BYTES) and device.platform == "vulkan":
        return np.array(host, order="C").view(HostBytes)
    return device.upload(host)


def read_into(storage: Storage, destination: np.ndarray) -> None:
    if isinstance(storage, HostBytes):
        destination[:] = storage.reshape(-1).view(np.uint8)
    else:
        storage.read_into(destination)


def moved_to_host(buffer: Buffer, size: int) -> Storage:
    """Waits for the buffer. The NumPy device's are there already."""
    if buffer.device.platform != "vulkan":
        return buffer
    host = np.empty(size, np.uint8)
    if size:
        buffer.read_into(host)
    return host.view(HostBytes)


def download(storage: Storage, address: int, size: int) -> None:
    if size:
        read_into(storage, _host_memory(address, size))
