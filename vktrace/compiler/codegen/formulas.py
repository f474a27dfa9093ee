"""Writes the GLSL for one element of a value, as a walk down its formula."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from vktrace.compiler.codegen import scalars
from vktrace.compiler.fusion.roots import RootSet
from vktrace.compiler.fusion.walk import Walk
from vktrace.compiler.index import Index
from vktrace.core import dtypes
from vktrace.core.graph import Node
from vktrace.ops.elementwise import Elementwise


class Formulas(Walk):
    """A run of straight-line GLSL. Nothing in it branches, so every name stays valid to its end."""

    def __init__(self, roots: RootSet) -> None:
        super().__init__(roots)
        self.lines: list[Any] = []
        self._numbers = itertools.count()
        self._names: dict[str, str] = {}
        # Names of 16-bit floats that may carry extra precision.
        self._unrounded: set[str] = set()

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def let(self, kind: str, text: str) -> str:
        """A name for an expression, which is computed once however often it is asked for."""
        if text.isidentifier():
            return text
        if text not in self._names:
            self._names[text] = self.fresh("v")
            self.lines.append(f"{kind} {self._names[text]} = {text};")
        return self._names[text]

    def mark_unrounded(self, name: str, dtype: np.dtype) -> str:
        if dtype in dtypes.HALVES:
            self._unrounded.add(name)
        return name

    def exact(self, name: str, dtype: np.dtype) -> str:
        """`name` without any extra precision."""
        return self.let("float", scalars.rounded(name, dtype)) if name in self._unrounded else name

    def apply(self, node: Node, operands: Sequence[str]) -> str:
        assert isinstance(node.primitive, Elementwise)
        dtype, result = node.inputs[-1].type.dtype, node.outputs[0].type.dtype
        if result not in dtypes.FLOATS:  # A comparison must see what a kernel that loads the operand would.
            operands = [self.exact(operand, dtype) for operand in operands]
        kind = (
            f"precise {scalars.glsl_type(result)}" if result in dtypes.FLOATS else scalars.glsl_type(result)
        )
        name = self.let(kind, scalars.operation(node.primitive, operands, dtype, result))
        if dtype == result and name not in operands:
            self.mark_unrounded(name, result)
        return name

    def constant(self, value: Any, dtype: np.dtype) -> str:
        return scalars.constant(value, dtype)

    def number(self, index: Index, dtype: np.dtype) -> str:
        return self.let("int", f"int({index})") if dtype == dtypes.INT32 else self.let("uint", str(index))

    def choose(self, conditions: Sequence[str], chosen: str, other: str, dtype: np.dtype) -> str:
        condition = self.let("bool", " && ".join(conditions))
        name = self.let(scalars.glsl_type(dtype), f"{condition} ? {chosen} : {other}")
        return self.mark_unrounded(name, dtype) if self._unrounded & {chosen, other} else name

    def below(self, index: Index, bound: int) -> tuple[str, str]:
        number = self.number(index, dtypes.UINT32)
        condition = self.let("bool", f"{number} < {bound}u")
        return condition, self.let("uint", f"{condition} ? {number} : 0u")

    def clamp(self, name: str, limit: int) -> str:
        return self.let("uint", f"uint(clamp({name}, 0, {limit}))")
