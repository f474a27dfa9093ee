"""The copies that graphs keep of NumPy arrays. Equal data is kept once, whatever array it came from."""

import weakref
import zlib

import numpy as np

# Arrays of up to this many elements are cheaper to copy and compare than to look up.
MAX_UNPOOLED_SIZE = 64

# Read-only arrays of bytes, by length and checksum, and by their own identity.
_by_content: weakref.WeakValueDictionary[tuple[int, int], np.ndarray] = weakref.WeakValueDictionary()
_by_identity: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


def frozen(data: np.ndarray) -> np.ndarray:
    """A read-only copy in C order."""
    owned = np.array(data, order="C")
    owned.flags.writeable = False
    return owned


def pooled(data: np.ndarray) -> np.ndarray:
    """Like `frozen`, but in the memory of any earlier copy that has the same bytes."""
    if data.size <= MAX_UNPOOLED_SIZE:
        return frozen(data)
    given = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    key = len(given), zlib.crc32(given.data)
    kept = _by_content.get(key)
    if kept is None or not np.array_equal(kept, given):
        kept = frozen(given)
        _by_content[key] = _by_identity[id(kept)] = kept
    return kept.view(data.dtype).reshape(data.shape)


def pooled_bytes(data: np.ndarray) -> np.ndarray | None:
    """The memory that `data` shares with its equals, if it is a result of `pooled`."""
    return None if data.base is None else _by_identity.get(id(data.base))


def axes_in_memory(data: np.ndarray) -> tuple[int, ...]:
    """The order of axes that makes a transposed array contiguous again. For any other, their own order."""
    if not data.flags.c_contiguous:
        order = tuple(sorted(range(data.ndim), key=lambda axis: -data.strides[axis]))
        if data.transpose(order).flags.c_contiguous:
            return order
    return tuple(range(data.ndim))
