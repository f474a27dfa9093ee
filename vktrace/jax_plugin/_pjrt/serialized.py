"""A compiled function as bytes, for `serialize_executable` and for JAX's persistent cache.

They are a header, StableHLO's portable artifact and, unless the function calls Python, a pickle of its
program. Only the same source of vktrace reads that, for an equal device. Any other compiles the module again.
JAX pickles around these bytes too, and tells its users to load only what they trust.
"""

import functools
import hashlib
import pickle
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import vktrace
from vktrace.compiler.codegen.library import kernel_folder
from vktrace.compiler.program import Program
from vktrace.core.errors import FileFormatError
from vktrace.jax_plugin._translation import Signature

_MAGIC, _VERSION = b"vktrace for JAX\n", 1
# The magic, the version, and the CRC-32 of all that follows.
_HEADER = struct.Struct(f"<{len(_MAGIC)}sII")
# The number of the device, the digest of the source that wrote the pickle, and the module's size.
_CONTENTS = struct.Struct("<I32sQ")


class Compiled(NamedTuple):
    compiles_as: object
    signature: Signature
    program: Program


class Saved(NamedTuple):
    device: int
    code: bytes
    compiled: Compiled | None = None


def pack(saved: Saved) -> bytes:
    contents = _CONTENTS.pack(saved.device, _source_digest(), len(saved.code))
    body = contents + saved.code + pickle.dumps(saved.compiled)
    return _HEADER.pack(_MAGIC, _VERSION, zlib.crc32(body)) + body


def unpack(serialized: bytes) -> Saved:
    if len(serialized) < _HEADER.size + _CONTENTS.size or not serialized.startswith(_MAGIC):
        raise FileFormatError("These bytes are not a function that was compiled for the vulkan platform.")
    (_, version, checksum), body = _HEADER.unpack_from(serialized), memoryview(serialized)[_HEADER.size :]
    if version != _VERSION:
        raise FileFormatError(
            f"The compiled function has version {version} of its format, and this vktrace reads {_VERSION}."
        )
    if zlib.crc32(body) != checksum:
        raise FileFormatError("The compiled function is damaged: its checksum does not match.")
    (device, digest, size), rest = _CONTENTS.unpack_from(body), body[_CONTENTS.size :]
    return Saved(
        device, bytes(rest[:size]), pickle.loads(rest[size:]) if digest == _source_digest() else None
    )


@functools.cache
def _source_digest() -> bytes:
    """A version's number would not do, because a clone changes under the same one."""
    digest = hashlib.sha256()
    for folder in Path(vktrace.__file__).parent, Path(str(kernel_folder())):
        for path in sorted(folder.rglob("*")):
            if path.suffix in (".py", ".comp", ".glsl"):
                digest.update(path.read_bytes())
    return digest.digest()
