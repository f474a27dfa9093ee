"""Packs a tree's leaves into few buffers of each dtype, so that they take few transfers and messages.

`xp` is the NumPy-like module of the leaves: ours, or JAX's.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from vktrace.core import dtypes
from vktrace.core.key_dtype import KEY, not_numbers
from vktrace.core.types import ArrayType


class Piece(NamedTuple):
    """Some elements of a leaf, in row-major order."""

    leaf: int
    start: int
    stop: int


class Layout(NamedTuple):
    """The leaves' types, the dtype that each travels as, and a buffer's largest size."""

    types: tuple[ArrayType, ...]
    carriers: tuple[np.dtype, ...]
    buffer_bytes: int

    def buffers(self) -> list[list[Piece]]:
        """The pieces that each buffer holds. A leaf is cut where a buffer is full."""
        buffers: list[list[Piece]] = []
        for dtype in dict.fromkeys(self.carriers):
            room = length = max(self.buffer_bytes // dtype.itemsize, 1)
            buffers.append([])
            for leaf in (number for number, carrier in enumerate(self.carriers) if carrier == dtype):
                start, size = 0, self.types[leaf].size
                while size - start > room:
                    if room:
                        buffers[-1].append(Piece(leaf, start, start + room))
                    start, room = start + room, length
                    buffers.append([])
                buffers[-1].append(Piece(leaf, start, size))
                room -= size - start
        return buffers


def accumulator(dtype: np.dtype) -> np.dtype:
    """The dtype in which values of `dtype` are summed."""
    if dtype is KEY:
        raise not_numbers("A sum over the ranks", str(dtype))
    if dtype in dtypes.FLOATS:
        return dtypes.widened(dtype)
    return dtype if dtype.itemsize >= 4 else dtypes.INT32


def pack(xp: ModuleType, layout: Layout, leaves: Sequence[Any]) -> list[Any]:
    return [
        xp.concatenate(
            [leaves[n].ravel()[start:stop].astype(layout.carriers[n]) for n, start, stop in pieces]
        )
        for pieces in layout.buffers()
    ]


def unpack(xp: ModuleType, layout: Layout, buffers: Sequence[Any], divisor: int) -> list[Any]:
    """Undo `pack`. Leading axes of the buffers become leading axes of every leaf."""
    parts: list[list[Any]] = [[] for _ in layout.types]
    for buffer, pieces in zip(buffers, layout.buffers(), strict=True):
        offset = 0
        for leaf, start, stop in pieces:
            part = buffer[..., offset : offset + stop - start]
            parts[leaf].append((part if divisor == 1 else part / divisor).astype(layout.types[leaf].dtype))
            offset += stop - start
    flat = (each[0] if len(each) == 1 else xp.concatenate(each, axis=-1) for each in parts)
    return [x.reshape((*x.shape[:-1], *type.shape)) for x, type in zip(flat, layout.types, strict=True)]
