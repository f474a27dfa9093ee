"""Runs a graph's steps under a trace. A size is a Python number, so a dynamic graph serves any shapes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from vktrace import random
from vktrace._front_ends.questions import Answers, KnownData
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, UnsupportedError, VktraceError
from vktrace.core.source import attributed_to
from vktrace.core.tensor import Tensor
from vktrace.ops.promotion import cast
from vktrace.torch._parser import Body, Name, Step
from vktrace.torch._registry import Kind


class Interpreter:
    """One trace of a graph. It is the operators' `Context`.

    `recast` is the dtype that the weights have been cast to, if they have.
    """

    def __init__(self, answers: Sequence[KnownData], recast: np.dtype | None, key: Tensor | None) -> None:
        self._answers, self._recast, self._key = Answers(answers), recast, key
        self._draws = 0
        self._steps: list[Step] = []

    def known(self, value: Tensor) -> np.ndarray:
        if len(self._steps) > 1:
            raise UnsupportedError("Inside `torch.cond` or a `while_loop`, data cannot decide a size.")
        return self._answers.ask(value, f"operator {self._steps[0].title}")

    def next_key(self) -> Tensor:
        if self._key is None:
            raise ArgumentError(
                "The module draws random numbers, as dropout does in training mode. That takes a key.",
                "use `model.eval()`, or call `model.apply(model.state, vktrace.random.key(0), ...)`.",
            )
        if any(step.title == "while_loop" for step in self._steps):
            raise UnsupportedError("A `while_loop` cannot draw random numbers.")
        self._draws += 1
        return random.fold_in(self._key, self._draws)

    def run(self, body: Body, *inputs: Any) -> list[Any]:
        """The outputs of `body`, with the dtypes that PyTorch gives them."""
        scope = {name.name: x for name, x in zip(body.inputs, inputs, strict=True)}
        for name, held in body.constants.items():
            scope[name] = functools.partial(self.run, held) if isinstance(held, Body) else held
        for step in body.steps:
            self._steps.append(step)
            try:
                with attributed_to(step.source) if step.source else contextlib.nullcontext():
                    scope[step.name] = self._apply(step, scope)
            except VktraceError as error:
                error.add_note(f"  in PyTorch's operator {step.title}")
                raise
            finally:
                self._steps.pop()
        return self._fetched(list(body.outputs), scope, "plain")

    def _apply(self, step: Step, scope: dict[str, Any]) -> Any:
        if step.operator is None:
            return step.function(*self._fetched(list(step.args), scope, "view"))
        kind, results = step.operator.kind, step.dtypes
        kwargs = {name: self._fetched(value, scope, kind) for name, value in step.kwargs.items()}
        if "dtype" in step.operator.keywords:
            kwargs["dtype"] = self._working(results[0] if isinstance(results, list) else results, kind)
        if "context" in step.operator.keywords:
            kwargs["context"] = self
        result = step.function(*self._fetched(list(step.args), scope, kind), **kwargs)
        return result if kind == "view" else self._conformed(result, results, kind)

    def _working(self, dtype: np.dtype, kind: Kind) -> np.dtype:
        return self._recast if self._recast and kind == "product" and dtype in dtypes.FLOATS else dtype

    def _conformed(self, result: Any, declared: Any, kind: Kind) -> Any:
        if isinstance(declared, list):
            return [self._conformed(x, dtype, kind) for x, dtype in zip(result, declared, strict=True)]
        return result if declared is None or result is None else cast(result, self._working(declared, kind))

    def _fetched(self, argument: Any, scope: dict[str, Any], kind: Kind) -> Any:
        if isinstance(argument, list):
            return [self._fetched(each, scope, kind) for each in argument]
        if not isinstance(argument, Name):
            return argument
        x = scope[argument.name]
        if argument.dtype is None or x is None:
            return x
        if kind == "view" and self._recast and argument.dtype in dtypes.FLOATS:
            return x
        return cast(x, self._working(argument.dtype, kind))
