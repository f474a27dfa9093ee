"""All of a model but its weights: its steps, its constants, and the function that runs them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from vktrace import numpy as jnp
from vktrace._front_ends.questions import KnownData, Pending, Question, until_answered
from vktrace._front_ends.weights import recast_dtype, unpacked_weights
from vktrace.calls.jit import Jitted, jit
from vktrace.calls.varying import WHATEVER_CHANGES
from vktrace.core import dtypes, options
from vktrace.core.errors import VktraceError
from vktrace.core.tensor import Tensor
from vktrace.core.tracer import is_tracing
from vktrace.core.types import ArrayType
from vktrace.onnx._counts import Guesses, first_guesses, reviewed
from vktrace.onnx._interpreter import Interpreter
from vktrace.onnx._parser import Body, pruned
from vktrace.onnx._ports import Port, conform
from vktrace.onnx._values import Value, bare, traced


class _Checked(NamedTuple):
    """What a trace returns when it has counted masks: its result holds only if it assumed the true counts."""

    result: Any
    # A row for each `Count`.
    counts: Tensor


class _WrongGuess(Exception):
    """A program has counted a mask, and the count was not the one that it assumed."""


def to_file_order(rank: int) -> tuple[int, ...]:
    """The permutation from a filter as it is stored to the filter of the file."""
    return rank - 1, rank - 2, *range(rank - 2)


class Definition:
    """A model's copies share this, and with it their compiled programs."""

    # The file without the data of the initializers that are `omitted`. An old pickle has none.
    outline = b""
    omitted: frozenset[str] = frozenset()
    guesses: Guesses = None
    pads = False

    def __init__(
        self,
        body: Body,
        inputs: tuple[Port, ...],
        outputs: tuple[Port, ...],
        static: set[str],
        pads: bool,
    ) -> None:
        self.body, self.inputs, self.outputs = body, inputs, outputs
        self.pads = pads
        self.static_inputs = tuple(port for port in inputs if port.name in static)
        # `body` has only the steps that chosen outputs need.
        self.whole_body = body
        self.constants: dict[str, Value] = {}
        # As the file has them.
        self.weight_types: dict[str, ArrayType] = {}
        # These are stored as [*window, in, out], which is the order that kernels read them in.
        self.filters: set[str] = set()
        self.compiled = self._jitted()
        # What the masks held in the last call.
        self.guesses = first_guesses(body)

    def _jitted(self) -> Jitted:
        varying_axes = WHATEVER_CHANGES if self.pads else None
        return jit(self._trace, static_argnames=("static", "guesses", "answers"), varying_axes=varying_axes)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An old pickle's `compiled` takes other static arguments."""
        vars(self).update(state)
        self.compiled = self._jitted()

    def __deepcopy__(self, memo: object) -> Definition:
        return self

    def with_outputs(self, outputs: tuple[Port, ...]) -> Definition:
        body = pruned(self.whole_body, tuple(port.name for port in outputs))
        other = Definition(body, self.inputs, outputs, {port.name for port in self.static_inputs}, self.pads)
        other.constants, other.weight_types, other.filters = self.constants, self.weight_types, self.filters
        other.outline, other.omitted, other.whole_body = self.outline, self.omitted, self.whole_body
        return other

    def stored(self, name: str, weight: Any) -> Any:
        return weight.transpose((*range(2, weight.ndim), 1, 0)) if name in self.filters else weight

    def as_in_file(self, name: str, weight: Any) -> Any:
        rank = self.weight_types[name].ndim
        if name not in self.filters or not hasattr(weight, "transpose") or weight.ndim != rank:
            return weight  # A tree of the model's structure may hold anything, such as norms or labels.
        return weight.transpose(to_file_order(rank))

    def evaluate(self, *given: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The outputs for the first four arguments of `_trace`, and all the arguments that gave them."""
        if self.guesses is None or is_tracing():
            return until_answered(self.compiled, *given, None)
        try:
            while True:
                try:
                    return until_answered(self._checked, *given, self.guesses)
                except _WrongGuess:
                    continue  # With no answers, since other guesses lead to other questions.
        except VktraceError:
            # A wrong guess may give shapes that do not fit. If it was not that, this raises again.
            evaluated = until_answered(self.compiled, *given, None)
            self.guesses = None
            return evaluated

    def _checked(self, *arguments: Any) -> Any:
        """`compiled`, which here also learns from the counts of its masks."""
        result = self.compiled(*arguments)
        if not isinstance(result, _Checked):
            return result
        guesses = arguments[-2]
        self.guesses, holds = reviewed(guesses, np.asarray(result.counts))
        if not holds:
            raise _WrongGuess
        return result.result

    # The file fixes every dtype, so none may widen with the option.
    @options.overridden("jax_enable_x64", False)
    def _trace(
        self,
        weights: tuple[Tensor, ...],
        inputs: dict[str, Value],
        key: Tensor | None,
        static: tuple[KnownData, ...],
        guesses: Guesses,
        answers: tuple[KnownData, ...],
    ) -> Any:
        recast = recast_dtype(weights, self.weight_types.values())
        values = {**self.constants, **inputs}
        values.update((port.name, x.array()) for port, x in zip(self.static_inputs, static, strict=True))
        for port in self.inputs:
            if recast is None or getattr(values[port.name], "dtype", None) != recast or not _is_float(port):
                values[port.name] = conform(values[port.name], port.dtype)
        for name, weight in unpacked_weights(self.weight_types, weights).items():
            values[name] = self.as_in_file(name, weight)
        interpreter = Interpreter(answers, recast, key, guesses)
        try:
            results = interpreter.run(self.body, {}, *(values[name] for name in self.body.inputs))
        except Question as question:
            return _with_counts(Pending(question.value, question.step), interpreter)
        outputs = [
            [bare(x) for x in result] if isinstance(result, list) else bare(result) for result in results
        ]
        if recast is not None:
            pairs = zip(outputs, self.outputs, strict=True)
            outputs = [conform(x, recast) if _is_float(port) else x for x, port in pairs]
        return _with_counts(traced(tuple(outputs)), interpreter)


def _with_counts(result: Any, interpreter: Interpreter) -> Any:
    if not interpreter.counts:
        return result
    return _Checked(result, jnp.stack([jnp.stack(list(count)) for count in interpreter.counts]))


def _is_float(port: Port) -> bool:
    return port.dtype is not None and port.dtype in dtypes.FLOATS
