"""Runs a model's steps under a trace, folding on the host whatever is known already."""

from __future__ import annotations

import contextlib
import functools
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from vktrace import numpy as jnp
from vktrace import random, tree_util
from vktrace._front_ends.questions import Answers, KnownData
from vktrace.core import dtypes, reference
from vktrace.core.errors import ArgumentError, DTypeError, UnsupportedError, UsageError, VktraceError
from vktrace.core.graph import remove_dead_nodes
from vktrace.core.source import SourceLine, attributed_to
from vktrace.core.tensor import Tensor
from vktrace.core.tracer import Tracer
from vktrace.core.tracing import trace
from vktrace.onnx._counts import Count, Guess, Guesses, guess_for
from vktrace.onnx._parser import Body, Step
from vktrace.onnx._precision import Unrounded
from vktrace.onnx._registry import Operator, Raw, Static, Typed, Undecided
from vktrace.onnx._values import Carried, Value, bare, is_known, traced
from vktrace.ops.promotion import widened_if_half

# Anything larger stays a formula, so that a mask or a range costs no memory.
MAX_FOLDED_SIZE = 1024
# Arithmetic on shapes is half of a trace's time, and each layer and each new length repeats most of it.
_foldings: dict[Any, Any] = {}
_MAX_FOLDINGS, _MAX_REMEMBERED_SIZE = 4096, 16


class Interpreter:
    """One trace of a model. It is the operators' `Context`.

    `recast` is the dtype that the weights have been cast to, if they have.
    """

    def __init__(
        self,
        answers: Sequence[KnownData],
        recast: np.dtype | None,
        key: Tensor | None,
        guesses: Guesses = None,
    ) -> None:
        self._guesses = guesses
        # What the caller must check, if there are guesses.
        self.counts: list[Count] = []
        self._answers, self._recast, self._key = Answers(answers), recast, key
        self._answered: dict[Any, np.ndarray] = {}
        self._unrounded = Unrounded()
        self._draws = 0
        self._device_depth = 0
        self._steps: list[Step] = []

    def known(self, value: Value) -> np.ndarray:
        value = bare(value)
        if not isinstance(value, Tracer):
            return np.asarray(value)
        if value.value not in self._answered:
            if self._device_depth:
                raise Undecided
            self._answered[value.value] = self._answers.ask(value, str(self._steps[0]))
        return self._answered[value.value]

    def count(self, mask: Value) -> int:
        found = mask.sum()
        if self._guesses is None or self._device_depth or not isinstance(found, Tracer):
            return int(self.known(found))
        guess = guess_for(self._guesses, len(self.counts), mask.size)
        assumed = int(self.known(found)) if guess is Guess.ASK else mask.size if guess is Guess.ALL else 0
        self.counts.append(Count(found, assumed, mask.size))
        return assumed

    @contextlib.contextmanager
    def on_device(self) -> Iterator[None]:
        self._device_depth += 1
        try:
            yield
        finally:
            self._device_depth -= 1

    def next_key(self) -> Tensor:
        if self._key is None:
            raise UnsupportedError(
                "It draws random numbers, which takes a key.",
                "call `model.run(inputs, key=vktrace.random.key(0))`.",
            )
        if self._device_depth:
            raise Undecided  # Every iteration would get the same key.
        self._draws += 1
        return random.fold_in(self._key, self._draws)

    def settled(self, value: Value) -> Value:
        def widen(x: Tensor) -> Tensor:
            return widened_if_half(x) if self._recast else x

        return tree_util.tree_map(widen, traced(value))

    def run(self, body: Body, outer: Mapping[str, Value], *inputs: Value) -> list[Value]:
        """The outputs of `body`, which can see the names of `outer`."""
        if len(inputs) > len(body.inputs):
            raise ArgumentError(f"Its body takes {len(body.inputs)} inputs, but gets {len(inputs)}.")
        own = {"": None, **dict.fromkeys(body.inputs), **dict(zip(body.inputs, inputs, strict=False))}
        scope = ChainMap({**own, **body.constants}, outer)  # type: ignore[arg-type]
        for number, step in enumerate(body.steps):
            with self._inside(step, number):
                results = self._apply(step, [scope[name] for name in step.inputs], scope)
                if any(step.outputs[len(results) :]):
                    raise UnsupportedError(f"Only its first {len(results)} outputs are supported.")
            scope.update((name, x) for name, x in zip(step.outputs, results, strict=False) if name)
        return [scope[name] for name in body.outputs]

    @contextlib.contextmanager
    def _inside(self, step: Step, number: int) -> Iterator[None]:
        """Name the node in errors, and in profiles where a line of the user's would stand."""
        self._steps.append(step)
        source = SourceLine(f"<{step.op_type}>", number, step.name or step.op_type)
        try:
            with attributed_to(source) if len(self._steps) == 1 else contextlib.nullcontext():
                yield
        except VktraceError as error:
            error.args = (f"In the {step}: {error.args[0]}", *error.args[1:])
            if isinstance(error, UsageError):
                error.source = None
            raise
        except (ValueError, TypeError, IndexError, AttributeError, ArithmeticError) as error:
            raise ArgumentError(f"The {step} cannot take its inputs or attributes: {error}") from error
        finally:
            self._steps.pop()

    def _apply(self, step: Step, inputs: list[Value], scope: Mapping[str, Value]) -> list[Value]:
        if step.function is not None:
            return self.run(step.function, {}, *inputs)
        given, inputs = inputs, self._harmonised(step, inputs)
        if step.operator is not None:
            if self._unrounded.concerns(step, given):
                (wide,) = self._call(step, step.operator, self._unrounded.widened(given), scope)
                return [self._unrounded.rounded(step, given, wide, inputs[0].dtype)]
            results = self._call(step, step.operator, inputs, scope)
            if results is not NotImplemented:
                return results
        assert step.expand is not None
        return self.run(step.expand(list(map(_type_proto, inputs))), {}, *inputs)

    def _call(self, step: Step, operator: Operator, inputs: list[Value], scope: Mapping[str, Value]) -> Any:
        roles = [operator.role(position) for position in range(len(inputs))]
        inputs = [
            self.known(x) if role is Static and x is not None else x
            for x, role in zip(inputs, roles, strict=True)
        ]
        keywords = {
            name: functools.partial(self.run, value, scope) if isinstance(value, Body) else value
            for name, value in step.attributes.items()
        }
        extras = {"context": self, "output_count": len(step.outputs)}
        keywords.update((name, value) for name, value in extras.items() if operator.wants(name))

        def call() -> Any:
            operands = [
                x if role is Static or role is Raw else traced(x if role is Typed else bare(x))
                for x, role in zip(inputs, roles, strict=True)
            ]
            results = operator.function(*operands, **keywords)
            if results is NotImplemented:
                return results
            return _carried_on(step, inputs, results if isinstance(results, tuple) else (results,))

        if operator.kind == "direct" or not is_known(inputs):
            return call()
        if (key := _folding_key(operator, inputs, keywords | {"outputs": len(step.outputs)})) is None:
            return _folded(call)
        if (results := _foldings.get(key)) is None:
            results = _folded(call)
            if len(_foldings) >= _MAX_FOLDINGS:
                _foldings.clear()
            if is_known(results):
                _foldings[key] = results
        return results

    def _harmonised(self, step: Step, inputs: list[Value]) -> list[Value]:
        """Inputs that the standard gives one dtype can differ only because the weights have been cast."""
        groups = defaultdict(list)
        for position, (x, group) in enumerate(zip(inputs, step.input_groups, strict=True)):
            if hasattr(x, "dtype"):
                groups[group].append(position)
        inputs = list(inputs)
        for positions in groups.values():
            members = [inputs[position] for position in positions]
            found = {x.dtype for x in members}
            is_product = step.operator is not None and step.operator.kind == "product"
            if self._recast is None or not found <= dtypes.FLOATS:
                if len(found) > 1:
                    raise DTypeError(f"Its inputs need one dtype, but have {sorted(map(str, found))}.")
            elif len(found) > 1 or is_product:
                keeps = is_product or all(_survives(x, self._recast) for x in members)
                for position in positions:
                    inputs[position] = inputs[position].astype(self._recast if keeps else dtypes.FLOAT32)
        return inputs


def _survives(x: Value, dtype: np.dtype) -> bool:
    """Whether `x` has `dtype` or is a constant in its range, unlike a mask's -3e38 or a tiny epsilon."""
    if x.dtype == dtype or isinstance(x, Tensor):
        return x.dtype == dtype
    magnitudes, limits = np.abs(x[np.isfinite(x) & (x != 0)]).astype(np.float32), jnp.finfo(dtype)
    return bool(np.all((magnitudes >= float(limits.tiny)) & (magnitudes <= float(limits.max))))


def _carried_on(step: Step, inputs: Sequence[Value], results: Sequence[Value]) -> list[Value]:
    """An operator that only moves int4 or float8 values returns that dtype again."""
    carried = {
        group: x.dtype for x, group in zip(inputs, step.input_groups, strict=True) if isinstance(x, Carried)
    }
    return [
        Carried(bare(x), carried[group]) if group in carried else x
        for x, group in zip(results, step.output_groups, strict=False)
    ]


def _folding_key(operator: Operator, inputs: Sequence[Value], keywords: Mapping[str, Any]) -> Any:
    """All that an operator's results depend on, if that is a few plain numbers. Otherwise None."""
    arrays = [x for x in inputs if x is not None]
    if not all(type(x) is np.ndarray and x.size <= _MAX_REMEMBERED_SIZE for x in arrays):
        return None
    if not all(isinstance(value, int | float | str | None) for value in keywords.values()):
        return None
    data = (None if x is None else (x.dtype, x.shape, x.tobytes()) for x in inputs)
    return operator.function, repr(keywords), *data


def _folded(call: Callable[[], Any]) -> Any:
    """The results of an operator whose inputs are all known, as NumPy arrays if they are small."""
    results: list[Any] = []

    def flat() -> list[Tensor]:
        results.append(call())
        return [] if results[0] is NotImplemented else tree_util.tree_leaves(traced(results[0]))

    graph = remove_dead_nodes(trace(flat, []).graph)
    if results[0] is NotImplemented:
        return NotImplemented
    is_small = all(type.size <= MAX_FOLDED_SIZE for type in graph.output_types)
    leaves = reference.evaluate(graph, []) if is_small else graph.apply([])
    return tree_util.tree_structure(results[0]).unflatten(leaves)


def _type_proto(value: Value) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    if isinstance(value, list):
        # The elements' shapes may differ, and an empty list does not say what it would hold.
        code = onnx.helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else onnx.TensorProto.FLOAT
        return onnx.helper.make_sequence_type_proto(onnx.helper.make_tensor_type_proto(code, None))
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
