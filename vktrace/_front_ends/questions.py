"""Shapes that data decides: a trace stops with a question, and the next one is given the answer."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vktrace import tree_util
from vktrace.core.errors import ConcretizationError
from vktrace.core.tensor import Tensor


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


class Answers:
    """The data for the first questions that one trace will meet, in their order."""

    def __init__(self, known: Iterable[KnownData]) -> None:
        self._known = iter(known)

    def ask(self, value: Tensor, step: str) -> np.ndarray:
        if (answer := next(self._known, None)) is None:
            raise Question(value, step)
        return answer.array()


def until_answered(compiled: Callable[..., Any], *given: Any) -> tuple[Any, tuple[Any, ...]]:
    """The result of `compiled(*given, answers)`, and all the arguments that gave it.

    Where data decides a shape, a program computes that data, and the next is specialised by it.
    """
    answers: tuple[KnownData, ...] = ()
    while isinstance(result := compiled(*given, answers), Pending):
        answers += (KnownData.of(result.value, f"In the {result.step}, data decides a shape"),)
    return result, (*given, answers)
