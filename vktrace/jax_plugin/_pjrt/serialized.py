"""What `serialize_executable` gives: the module itself, which is compiled again when it is loaded.

The kernels then come from the cache on disk, and the bytes suit any device. They are a header, and then
StableHLO's portable artifact.
"""

import struct
import zlib

from vktrace.core.errors import FileFormatError

_MAGIC, _VERSION = b"vktrace for JAX\n", 1
# The magic, the version, the number of the device that it was compiled for, and the module's CRC-32.
_HEADER = struct.Struct(f"<{len(_MAGIC)}sIII")


def pack(device: int, code: bytes) -> bytes:
    return _HEADER.pack(_MAGIC, _VERSION, device, zlib.crc32(code)) + code


def unpack(serialized: bytes) -> tuple[int, bytes]:
    """The device's number, and the module."""
    if len(serialized) < _HEADER.size or not serialized.startswith(_MAGIC):
        raise FileFormatError("These bytes are not a function that was compiled for the vulkan platform.")
    (_, version, device, checksum), code = _HEADER.unpack_from(serialized), serialized[_HEADER.size :]
    if version != _VERSION:
        raise FileFormatError(
            f"The compiled function has version {version} of its format, and this vktrace reads {_VERSION}."
        )
    if zlib.crc32(code) != checksum:
        raise FileFormatError("The compiled function is damaged: its checksum does not match.")
    return device, code
