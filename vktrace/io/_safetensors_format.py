"""The safetensors format: a u64 length, a JSON header of that length, then the tensors' bytes.

The `safetensors` library needs every tensor in host memory at once to write a file, so it is not used here.
"""

import functools
import json
import os
import struct
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np

from vktrace.core.errors import ArgumentError, FileFormatError
from vktrace.io import _stored
from vktrace.io._stored import Contents, Stored

_LENGTH = struct.Struct("<Q")
_METADATA, DESCRIPTION_KEY = "__metadata__", "vktrace"
DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(np.bool_),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "C64": np.dtype("<c8"),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
FLOATS = frozenset(dtype for name, dtype in DTYPES.items() if name.startswith(("F", "BF")))


def is_safetensors(head: bytes) -> bool:
    # Some writers align the tensors with spaces before the header, which may outlast `head`.
    return len(head) > _LENGTH.size and head[5:8] == b"\0\0\0" and head[8:].lstrip()[:1] in (b"{", b"")


def read(file: IO[bytes], path: Path) -> Contents:
    """Checks the whole header against the file's size, so that a cut-off file fails before any transfer."""
    size, (length,) = os.fstat(file.fileno()).st_size, _LENGTH.unpack(file.read(_LENGTH.size))
    start = _LENGTH.size + length
    if length > _stored.MAX_JSON_BYTES:
        raise FileFormatError(f"{path} is damaged: it claims a header of {length:,} bytes.")
    if start > size:
        raise FileFormatError(
            f"{path} is cut off: it has {size:,} bytes, and its header alone needs {start:,}."
        )
    header = _stored.parse_json(file.read(length), f"The header of {path}")
    description = description_in(header.pop(_METADATA, None), path)

    def fetch(name: str, offset: int) -> np.ndarray:
        file.seek(start + offset)
        return _stored.read_array(file, tensors[name].shape, tensors[name].dtype, f"{name!r:.120} in {path}")

    tensors, spans = {}, []
    for name, entry in header.items():
        shape, dtype, (first, last) = _entry(entry, f"{name!r:.120} in {path}")
        tensors[name] = Stored(shape, dtype, functools.partial(fetch, name, first))
        if last - first != tensors[name].nbytes:
            raise FileFormatError(
                f"{path} is damaged: {name!r:.120} is {dtype}{list(shape)}, but has {last - first:,} bytes."
            )
        spans.append((first, last, name))
    end = 0
    for first, last, name in sorted(spans):
        if first != end:
            raise FileFormatError(
                f"{path} is damaged: {name!r:.120} does not start where the tensor before it ends."
            )
        end = last
    if start + end != size:
        fault = "is cut off" if size < start + end else "is damaged"
        raise FileFormatError(
            f"{path} {fault}: it has {size:,} bytes, and its header describes {start + end:,}."
        )
    return Contents({name: tensors[name] for _, _, name in sorted(spans)}, description)


def description_in(metadata: Any, path: Path) -> str | None:
    metadata = {} if metadata is None else metadata
    if not isinstance(metadata, dict) or not isinstance(metadata.get(DESCRIPTION_KEY, ""), str):
        raise FileFormatError(f"The metadata of {path} is damaged.")
    return metadata.get(DESCRIPTION_KEY)


def _entry(entry: Any, what: str) -> tuple[tuple[int, ...], np.dtype, list[int]]:
    match entry:
        case {"dtype": str(dtype), "shape": shape, "data_offsets": [first, last]} if (
            _stored.is_shape(shape) and _stored.is_count(first) and _stored.is_count(last)
        ):
            if dtype not in DTYPES:
                raise FileFormatError(
                    f"{what} has the dtype {dtype!r:.40}. These can be read: {', '.join(DTYPES)}."
                )
            return tuple(shape), DTYPES[dtype], [first, last]
    raise FileFormatError(f"The entry for {what} is damaged: {entry!r:.200}.")


def write(file: IO[bytes], contents: Contents) -> None:
    if _METADATA in contents.tensors:
        raise ArgumentError(f"safetensors keeps the name {_METADATA!r} for itself.")
    # With wide dtypes first every tensor is aligned, which readers that map the file rely on.
    ordered = sorted(contents.tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, Any] = (
        {_METADATA: {DESCRIPTION_KEY: contents.description}} if contents.description else {}
    )
    offset = 0
    for name, tensor in ordered:
        span = [offset, offset + tensor.nbytes]
        header[name] = {"dtype": _NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
        offset += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _stored.MAX_JSON_BYTES:
        raise ArgumentError(
            f"The tree's names and strings take {len(text):,} bytes, which is more than a header holds."
        )
    file.write(_LENGTH.pack(len(text)) + text)
    for _, tensor in ordered:
        _stored.write_array(file, tensor)
