"""What the checkpoint formats share: tensors whose data is fetched only when it is needed."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from vktrace.core.errors import FileFormatError
from vktrace.core.types import Shape

# Reads and writes go in pieces, because a zip archive's own buffers are as large as each piece.
PIECE_BYTES = 1 << 20
MAX_JSON_BYTES = 100_000_000
# The kinds of dtype that can be read but have no form on a device: strings, bytes, dates, durations.
HOST_KINDS = "USMm"
# NumPy's limits.
MAX_RANK, MAX_BYTES = 64, 1 << 62


class Stored(NamedTuple):
    """A tensor in a file, or on its way to one."""

    shape: Shape
    dtype: np.dtype
    fetch: Callable[[], np.ndarray]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Contents(NamedTuple):
    tensors: Mapping[str, Stored]
    # JSON that says which tree the tensors make. None for a flat dict, and for other programs' files.
    description: str | None


def is_count(number: Any) -> bool:
    return type(number) is int and number >= 0


def is_shape(lengths: Any) -> bool:
    if not isinstance(lengths, list | tuple) or len(lengths) > MAX_RANK or not all(map(is_count, lengths)):
        return False
    return 8 * math.prod(length or 1 for length in lengths) < MAX_BYTES


def parse_json(text: bytes | str, what: str) -> dict[str, Any]:
    """A JSON object. A repeated key is refused, since it would silently hide a tensor."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise ValueError(f"{key!r:.80} appears twice")
            found[key] = value
        return found

    try:
        parsed = json.loads(text, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise FileFormatError(f"{what} is cut off or damaged: {error}.") from None
    if not isinstance(parsed, dict):
        raise FileFormatError(f"{what} is not a JSON object.")
    return parsed


def _bytes_of(data: np.ndarray) -> np.ndarray:
    return data.reshape(-1).view(np.uint8)


def read_array(file: IO[bytes], shape: Shape, dtype: np.dtype, what: str) -> np.ndarray:
    """The array whose bytes come next, read straight into its own memory."""
    data = np.empty(shape, dtype)
    flat = _bytes_of(data)
    for start in range(0, flat.size, PIECE_BYTES):
        piece = flat[start : start + PIECE_BYTES]
        if file.readinto(piece) != piece.size:  # type: ignore[attr-defined]
            raise FileFormatError(f"{what} is cut off.")
    if dtype == np.bool_:
        np.minimum(flat, 1, out=flat)  # NumPy's own operations disagree about any other byte.
    return data if dtype.isnative else data.byteswap(inplace=True).view(dtype.newbyteorder("="))


def write_array(file: IO[bytes], tensor: Stored) -> None:
    flat = _bytes_of(np.ascontiguousarray(tensor.fetch(), tensor.dtype))
    for start in range(0, flat.size, PIECE_BYTES):
        file.write(flat[start : start + PIECE_BYTES].data)


def listed(names: Sequence[str], most: int = 6) -> str:
    shown = ", ".join(f"{name!r:.120}" for name in names[:most])
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")
