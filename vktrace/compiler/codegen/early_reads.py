"""A block whose large operands are loaded for it, well before it runs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from vktrace.compiler.codegen import scalars
from vktrace.compiler.codegen.block import Block
from vktrace.compiler.index import Index
from vktrace.core.graph import Value

if TYPE_CHECKING:
    from vktrace.compiler.codegen.shader import Shader


class ReadingEarly(Block):
    """Up to `most` vectors of 16 bytes come from `early`, an array of `uvec4` that `loads` fills."""

    def __init__(self, shader: Shader, most: int) -> None:
        super().__init__(shader)
        self.vectors: list[tuple[Value, Index]] = []
        self._most, self._known, self._opening = most, set[str](), list[object]()

    def start_at(self, places: Iterable[Index]) -> None:
        """Say where the block works. Both functions repeat the lines so far, which define these indices."""
        self._known, self._opening = set().union(*(place.variables for place in places)), list(self.lines)

    def read(self, root: Value, index: Index) -> str:
        dtype, shader = root.type.dtype, self.shader
        count = 16 // dtype.itemsize
        part = index.constant % count
        vector = root, index - part
        # A smaller array is read many times, and so lies in a cache.
        is_large = root.type.size >= shader.group.size and root.type.size % count == 0
        is_in_memory = root not in shader.computed and root not in shader.in_shared
        is_foreseen = index.step % count == 0 and index.variables <= self._known
        has_room = vector in self.vectors or len(self.vectors) < self._most
        if not (is_large and is_in_memory and is_foreseen and has_room):
            return super().read(root, index)
        if vector not in self.vectors:
            self.vectors.append(vector)
        word, byte = divmod(part * dtype.itemsize, 4)
        words = f"early[{self.vectors.index(vector)}].{'xyzw'[word : word + max(dtype.itemsize // 4, 1)]}"
        return self.let(scalars.glsl_type(dtype), scalars.from_bits(words, dtype, byte // dtype.itemsize))

    def loads(self) -> str:
        block = Block(self.shader)
        block.lines += self._opening
        for number, (root, start) in enumerate(self.vectors):
            buffer, view = self.address(root, writes=False)
            block.lines.append(
                f"early[{number}] = {view}Quad({buffer}).at[{start // (16 // root.type.dtype.itemsize)}];"
            )
        return block.text()
