"""GLSL that loads and stores, joining neighbouring accesses into vectors."""

from __future__ import annotations

import contextlib
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from vktrace.compiler.codegen import scalars
from vktrace.compiler.codegen.formulas import Formulas
from vktrace.compiler.fusion.roots import RootSet
from vktrace.compiler.index import Index
from vktrace.core.graph import Value

# By size in bytes: the buffer types that buffers.glsl declares, and the GLSL types that they hold.
_UNITS = {
    1: ("Byte", "uint8_t"),
    2: ("Short", "uint16_t"),
    4: ("Word", "uint"),
    8: ("Pair", "uvec2"),
    16: ("Quad", "uvec4"),
}


@dataclass
class _Chunk:
    """Accesses to one aligned run of up to 16 bytes. What they become is decided once all are known."""

    name: str
    buffer: str
    dtype: np.dtype
    start: Index
    # The kind of view that reaches them: "Read", "Write" or "Update".
    view: str
    # By position in the run: the name that a load defines, or that a store writes.
    parts: dict[int, str] = field(default_factory=dict)
    # A store happens only if these hold.
    conditions: Sequence[str] = ()

    def address(self, first: int, count: int) -> str:
        view = self.view + _UNITS[count * self.dtype.itemsize][0]
        return f"{view}({self.buffer}).at[{(self.start + first) // count}]"

    def load(self) -> Iterator[str]:
        size, low, high = self.dtype.itemsize, min(self.parts), max(self.parts)
        count = 1 << (low ^ high).bit_length()
        first, unit = low // count * count, _UNITS[max(count * size, 4)][1]
        yield f"{unit} {self.name} = {unit}({self.address(first, count)});"
        for part, name in sorted(self.parts.items()):
            word, byte = divmod((part - first) * size, 4)
            field = "" if count * size <= 4 else "." + "xyzw"[word : word + max(size // 4, 1)]
            unpacked = scalars.from_bits(self.name + field, self.dtype, byte // size)
            yield f"{scalars.glsl_type(self.dtype)} {name} = {unpacked};"

    def store(self, first: int, count: int) -> Iterator[str]:
        wanted = range(first, first + count)
        if all(part in self.parts for part in wanted):
            names, per_word = [self.parts[part] for part in wanted], max(4 // self.dtype.itemsize, 1)
            words = [scalars.to_bits(names[n : n + per_word], self.dtype) for n in range(0, count, per_word)]
            unit = _UNITS[count * self.dtype.itemsize][1]
            yield f"{self.address(first, count)} = {unit}({', '.join(words)});"
        elif count > 1:
            yield from self.store(first, count // 2)
            yield from self.store(first + count // 2, count // 2)


class MemoryCode(Formulas):
    """Formulas whose roots are arrays in memory."""

    def __init__(self, roots: RootSet) -> None:
        super().__init__(roots)
        self._loads: dict[tuple[Value, Index], _Chunk] = {}
        self._stores: dict[tuple[Value, Index], _Chunk] = {}
        self._shared_stores: list[str] = []

    @abstractmethod
    def address(self, root: Value, writes: bool) -> tuple[str, str]:
        """The GLSL name of a root's address, and the kind of view to take of it."""

    def _chunk(
        self, chunks: dict[tuple[Value, Index], _Chunk], root: Value, index: Index
    ) -> tuple[_Chunk, int]:
        part = index.constant % math.gcd(index.step, 16 // root.type.dtype.itemsize)
        key = root, index - part
        if key not in chunks:
            buffer, view = self.address(root, writes=chunks is self._stores)
            chunks[key] = _Chunk(self.fresh("x"), buffer, root.type.dtype, key[1], view)
            if chunks is self._loads:
                self.lines.append(chunks[key])
        return chunks[key], part

    def read(self, root: Value, index: Index) -> str:
        chunk, part = self._chunk(self._loads, root, index)
        return chunk.parts.setdefault(part, f"{chunk.name}_{part}")

    def write(self, root: Value, index: Index, name: str, conditions: Sequence[str] = ()) -> None:
        """Note a store, which `flush` writes out. Neighbours in a vector must have the same conditions."""
        chunk, part = self._chunk(self._stores, root, index)
        chunk.parts[part], chunk.conditions = name, conditions

    def store_shared(self, place: str, name: str) -> None:
        self._shared_stores.append(f"{place} = {name};")

    def flush(self, conditions: Sequence[str] = ()) -> None:
        stores, self._shared_stores = self._shared_stores, []
        for chunk in self._stores.values():
            stores += _guarded(list(chunk.store(0, 16 // chunk.dtype.itemsize)), chunk.conditions)
        self._stores.clear()
        self.lines += _guarded(stores, conditions)

    @contextlib.contextmanager
    def scope(self, opening: str) -> Iterator[None]:
        """A loop or a branch, whose names end with it."""
        saved = self.lines, self._elements, self._names, self._loads
        self.lines, self._elements, self._names, self._loads = [], *map(dict, saved[1:])  # type: ignore[arg-type]
        yield
        inner = self.lines
        self.lines, self._elements, self._names, self._loads = saved
        self.lines += [f"{opening} {{", inner, "}"]

    def text(self) -> str:
        self.flush()
        return "\n".join(_render(self.lines, "    ")).lstrip()


def _guarded(lines: list[str], conditions: Sequence[str]) -> list[str]:
    if not conditions or not lines:
        return lines
    return [f"if ({' && '.join(conditions)}) {{", *(f"    {line}" for line in lines), "}"]


def _render(lines: Sequence[object], indent: str) -> Iterator[str]:
    for line in lines:
        if isinstance(line, list):
            yield from _render(line, indent + "    ")
        elif isinstance(line, _Chunk):
            yield from (indent + text for text in line.load())
        else:
            yield f"{indent}{line}"
