"""Reports indices that are out of range, under `debug.check_indices`."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vktrace.calls.modes import settings
from vktrace.core.errors import IndexingError
from vktrace.core.source import SourceLine, attributed_to, user_line
from vktrace.core.types import ArrayType
from vktrace.numpy._index import Pick, Plan
from vktrace.ops.promotion import as_index
from vktrace.ops.reductions import reduce_max, reduce_min
from vktrace.transforms.effects import report_p

_OWN_PACKAGES = ("numpy", "lax", "nn", "random", "scipy", "ops", "compiler")


@dataclass(frozen=True)
class _OutOfRange:
    indexed: ArrayType
    length: int
    line: SourceLine | None

    def __call__(self, lowest: np.ndarray, highest: np.ndarray) -> None:
        with attributed_to(self.line):
            raise IndexingError(
                f"The index {highest if highest >= self.length else lowest} is out of range "
                f"for an axis of length {self.length} of {self.indexed}.",
                'if that is meant, say so with `x.at[i].get(mode="clip")` or `.set(y, mode="drop")`.',
            )

    def __repr__(self) -> str:
        return "out_of_range"


def _is_our_own_indexing() -> bool:
    """Functions such as `bincount` index out of range on purpose."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") in (__name__, "vktrace.numpy._at"):
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "") if frame else ""
    return module.startswith(tuple(f"vktrace.{name}." for name in _OWN_PACKAGES))


def check_bounds(indexed: ArrayType, plan: Plan, data: Sequence[Any], wrap: bool) -> None:
    if not settings.mode.checks_indices or _is_our_own_indexing():
        return
    for selector, length, array in zip(plan.selectors, plan.shape, data, strict=True):
        if isinstance(selector, Pick):
            positions = as_index("Indexing", array if selector.position is None else selector.position)
            lowest, highest = (
                fold.over(positions, range(positions.ndim)) for fold in (reduce_min, reduce_max)
            )
            outside = (lowest < (-length if wrap else 0)) | (highest >= length)
            report_p.bind([outside, lowest, highest], {"reader": _OutOfRange(indexed, length, user_line())})
