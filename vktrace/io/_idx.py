"""The idx format, in which MNIST and its relatives are published."""

import gzip
import io
import math
import os
import struct
import zlib

import numpy as np

from vktrace.core.errors import FileFormatError
from vktrace.core.files import FilePath

MAX_RANK = 32
_DTYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_BYTES = 1 << 20


def load_idx(path: FilePath, *, max_bytes: int = 1 << 28) -> np.ndarray:
    """The array in an idx file, gzipped or not.

    Raises `FileFormatError` if the file is malformed, or its array is larger than `max_bytes` (256 MiB).
    """
    with open(path, "rb") as file:
        try:
            is_gzipped = file.peek(2).startswith(_GZIP_MAGIC)
            return _parse(gzip.GzipFile(fileobj=file) if is_gzipped else file, max_bytes)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            cause = f"its gzip stream is damaged ({error})"
        except FileFormatError as error:
            cause = str(error)
    raise FileFormatError(f"Cannot read {os.fspath(path)} as an idx file: {cause}.")


def _parse(file: io.BufferedIOBase, max_bytes: int) -> np.ndarray:
    magic = _read_exactly(file, 4, "magic number")
    zeros, code, rank = struct.unpack(">HBB", magic)
    if zeros != 0 or code not in _DTYPES:
        raise FileFormatError(f"its magic number is 0x{magic.hex()}, not two zero bytes and a known type")
    if rank > MAX_RANK:
        raise FileFormatError(f"it has {rank} axes, and the limit is {MAX_RANK}")
    shape = struct.unpack(f">{rank}I", _read_exactly(file, 4 * rank, "shape"))
    dtype = np.dtype(_DTYPES[code])
    # An empty axis must not hide the size of the others, which NumPy could not represent.
    if math.prod(max(size, 1) for size in shape) * dtype.itemsize > max_bytes:
        raise FileFormatError(f"its {dtype.name} array of shape {shape} is past max_bytes={max_bytes}")
    data = _read_exactly(file, math.prod(shape) * dtype.itemsize, f"array of shape {shape}")
    if file.read(1):
        raise FileFormatError(f"it goes on after its array of shape {shape}")
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _read_exactly(file: io.BufferedIOBase, size: int, part: str) -> bytearray:
    # In chunks, so that memory follows the bytes that are there and not the header's claim.
    data = bytearray()
    while len(data) < size:
        chunk = file.read(min(size - len(data), _CHUNK_BYTES))
        if not chunk:
            raise FileFormatError(f"it is cut off after {len(data)} of the {size} bytes of its {part}")
        data += chunk
    return data
