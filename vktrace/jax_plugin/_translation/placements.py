"""Where the arguments and results of a module lie: in which memory, and with their axes in which order."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.jax_plugin._translation.attributes import python_value
from vktrace.jax_plugin._translation.refusals import lacking
from vktrace.ops import views

ON_DEVICE = "device"


@dataclass(frozen=True)
class Placement:
    type: ArrayType
    is_token: bool
    memory_kind: str
    # The axes as they lie in memory. The last varies fastest.
    order: tuple[int, ...]

    @property
    def stored_type(self) -> ArrayType:
        """The row-major array that has the same bytes."""
        return ArrayType(tuple(self.type.shape[axis] for axis in self.order), self.type.dtype)

    def to_stored(self, x: Tensor) -> Tensor:
        return views.transpose(x, self.order)

    def from_stored(self, x: Tensor) -> Tensor:
        return views.transpose(x, [self.order.index(axis) for axis in range(x.ndim)])


def placement_of(type: ArrayType, is_token: bool, marks: Mapping[str, Any]) -> Placement:
    """`marks` are the attributes of an argument or a result."""

    def marked(name: str, default: str) -> str:
        return python_value(marks[name]) if name in marks else default

    order, layout = tuple(range(type.ndim)), marked("mhlo.layout_mode", "default")
    if layout not in ("default", "auto"):
        # XLA writes the fastest axis first. Tiles and packing would follow a colon.
        axes = re.fullmatch(r"\{([\d,]*)\}", layout)
        asked = tuple(map(int, re.findall(r"\d+", axes[1])))[::-1] if axes else None
        if asked is None or tuple(sorted(asked)) != order:
            raise lacking(f"The layout {layout}", "more than an order of the axes")
        order = asked
    return Placement(type, is_token, marked("mhlo.memory_kind", ON_DEVICE), order)
