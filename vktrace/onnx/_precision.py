"""Keeps the statistics of norms that a model spells out in float32, although their type is float16.

A square overflows float16 from 256 on. So arithmetic that starts at a square also has an unrounded result,
which further arithmetic reads, until it meets other data. Whatever is not read never runs.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx

from vktrace.core import dtypes
from vktrace.onnx._parser import Step
from vktrace.onnx._values import Value, is_known

_SQUARING = frozenset({"Pow", "ReduceL2", "ReduceSumSquare"})
_FOLLOWING = _SQUARING | {
    "Add", "Clip", "Div", "Expand", "Identity", "Max", "Mul", "Reciprocal", "ReduceMean", "ReduceSum", "Relu",
    "Reshape", "Sqrt", "Squeeze", "Sub", "Unsqueeze",
}  # fmt: skip


def _is_half(x: Value) -> bool:
    return hasattr(x, "dtype") and x.dtype == dtypes.FLOAT16


class Unrounded:
    """The float32 values behind some float16 ones, in one trace."""

    def __init__(self) -> None:
        # By identity. Each entry holds the rounded value too, so that its id is not used again.
        self._pairs: dict[int, tuple[Value, Value]] = {}

    def concerns(self, step: Step, inputs: Sequence[Value]) -> bool:
        """Whether `step` is to compute in float32."""
        if step.op_type in _SQUARING or (step.op_type == "Mul" and inputs[0] is inputs[1]):
            return _is_half(inputs[0])
        widens = step.op_type == "Cast" and step.attributes["to"] == onnx.TensorProto.FLOAT
        return (widens or step.op_type in _FOLLOWING) and any(id(x) in self._pairs for x in inputs)

    def widened(self, inputs: Sequence[Value]) -> list[Value]:
        return [
            self._pairs[id(x)][1] if id(x) in self._pairs else x.astype(dtypes.FLOAT32) if _is_half(x) else x
            for x in inputs
        ]

    def rounded(self, step: Step, inputs: Sequence[Value], wide: Value, dtype: np.dtype) -> Value:
        """The result of `step` in its own `dtype`."""
        if dtype != dtypes.FLOAT16 or step.op_type == "Cast":
            return wide
        result = dtypes.narrow(wide, dtype) if isinstance(wide, np.ndarray) else wide.astype(dtype)
        others = [x for x in inputs if _is_half(x) and id(x) not in self._pairs]
        meets_data = any(not is_known(x) and math.prod(x.shape) != 1 for x in others)
        if not meets_data or step.op_type in _SQUARING or inputs[0] is inputs[-1]:
            self._pairs[id(result)] = result, wide
        return result
