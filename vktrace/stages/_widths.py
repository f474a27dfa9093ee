"""Gives a last `Dense` layer that names no width that of its target."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from vktrace.core import dtypes
from vktrace.core.errors import GraphError
from vktrace.core.types import ArrayType
from vktrace.layers import Dense, Layer, Sequential


@dataclass(frozen=True)
class _OneNumber(Dense):
    """For a target that has no axis of features."""

    def apply(self, params: Any, state: Any, x: Any, **options: Any) -> tuple[Any, Any]:
        y, state = super().apply(params, state, x, **options)
        return y[..., 0], state


def sized(layer: Layer, target: Callable[[], ArrayType]) -> Layer:
    """The layer itself, if it leaves no width open."""
    if type(layer) is Sequential:
        for position, part in reversed(list(enumerate(layer.layers))):
            if (filled := sized(part, target)) is not part:
                return Sequential(*layer.layers[:position], filled, *layer.layers[position + 1 :])
    if not isinstance(layer, Dense) or layer.features is not None:
        return layer
    found = target()
    if found.ndim > 1:
        return replace(layer, features=found.shape[-1])
    if found.dtype in dtypes.INTEGERS:
        raise GraphError(
            "Its target is one integer for each row, whose shape does not say how many classes there are.",
            "write `Dense(classes)`, or make the target one-hot, or floats if it is a quantity.",
        )
    return _OneNumber(1, layer.use_bias)
