"""What imported models have in common: their weights, and shapes that data decides."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vktrace import tree_util
from vktrace.calls.jit import jit
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, ConcretizationError, DTypeError, ShapeError
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType


class Question(Exception):
    """Tracing cannot go on without the data of `value`, which `step` needs."""

    def __init__(self, value: Tensor, step: str) -> None:
        self.value, self.step = value, step


@dataclass(frozen=True)
class Pending:
    """What a trace returns in place of the outputs when it has met a `Question`."""

    value: Tensor
    step: str


tree_util.register_dataclass(Pending, data_fields=["value"], meta_fields=["step"])


class KnownData(NamedTuple):
    """A NumPy array that can be a static argument."""

    dtype: np.dtype
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, value: Any, purpose: str) -> KnownData:
        try:
            host = value.peek(purpose) if isinstance(value, Tensor) else np.asarray(value)
        except ConcretizationError:
            raise ConcretizationError(
                f"{purpose}, so its value must be known, but it is being traced.",
                "close over what decides the shape, or call the model outside `jit` and `vmap`; "
                "it compiles itself.",
            ) from None
        return cls(host.dtype, host.shape, host.tobytes())

    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


def until_answered(compiled: Callable[..., Any], *given: Any) -> tuple[Any, tuple[Any, ...]]:
    """The result of `compiled(*given, answers)`, and all the arguments that gave it.

    Where data decides a shape, a program computes that data, and the next is specialised by it.
    """
    answers: tuple[KnownData, ...] = ()
    while isinstance(result := compiled(*given, answers), Pending):
        answers += (KnownData.of(result.value, f"In the {result.step}, data decides a shape"),)
    return result, (*given, answers)


def check_weight_dtype(dtype: np.dtype) -> None:
    if dtype not in dtypes.COMPUTED_IN_FLOAT32:
        raise DTypeError(f"A model's weights must be floats of at most 32 bits, not {dtype}.")


def recast_dtype(weights: Iterable[Any], types: Iterable[ArrayType]) -> np.dtype | None:
    """The dtype that weights of these types have been cast to, if they have."""
    found = next((x.dtype for x, type in zip(weights, types, strict=True) if x.dtype != type.dtype), None)
    if found is not None:
        check_weight_dtype(found)
    return found


_cast = jit(lambda weights, dtype: tuple(weight.astype(dtype) for weight in weights), static_argnums=1)


def cast_weights(weights: tuple[Any, ...], dtype: Any) -> tuple[Any, ...]:
    check_weight_dtype(dtype := dtypes.canonical(dtype))
    if lost := [x.dtype for x in weights if x.dtype in dtypes.COMPLEX]:
        raise DTypeError(f"The model has weights of {lost[0]}, which {dtype} cannot hold.")
    return _cast(weights, dtype)


def check_replacement(name: str, x: Any, types: Mapping[str, ArrayType], what: str = "weight") -> None:
    """Raise unless `x` can take the place of the array of this name."""
    if name not in types:
        listing = "weights" if what == "weight" else "state"
        raise ArgumentError(f"The model has no {what} named {name!r}.", f"see `model.{listing}`.")
    if (shape := tuple(np.shape(x))) != types[name].shape:
        raise ShapeError(f"The {what} {name!r} has the shape {types[name].shape}, not {shape}.")
