"""`Model`, an imported ONNX graph that is both a function and a pytree of its weights."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from vktrace import numpy as jnp
from vktrace import tree_util
from vktrace._front_ends import KnownData, Pending, Question, cast_weights, recast_dtype
from vktrace.calls.array import from_host
from vktrace.calls.jit import Jitted, jit
from vktrace.calls.varying import WHATEVER_CHANGES
from vktrace.core import dtypes, options
from vktrace.core.errors import (
    ArgumentError,
    ShapeError,
    VktraceError,
    suggestion,
)
from vktrace.core.source import warn_user
from vktrace.core.tensor import Tensor, type_of
from vktrace.core.tracer import Tracer, is_tracing
from vktrace.core.types import ArrayType
from vktrace.io._layouts import is_old_leaf
from vktrace.onnx import _roles, _saving, _validation
from vktrace.onnx._counts import Guesses, first_guesses, reviewed
from vktrace.onnx._files import Source, read_model
from vktrace.onnx._interpreter import MAX_FOLDED_SIZE, Interpreter
from vktrace.onnx._operators.contributed.block_quantized import packed_at_load
from vktrace.onnx._parser import Body, Parser, element_type, initializers, pruned
from vktrace.onnx._ports import Port, accept, by_name, conform, read_port
from vktrace.onnx._values import Value, bare, is_known, traced
from vktrace.quantization import QuantizedArray, unpacked


class _Checked(NamedTuple):
    """What a trace returns when it has counted masks: its result holds only if it assumed the true counts."""

    result: Any
    # A row for each `Count`.
    counts: Tensor


class _Definition:
    """All of a model but its weights. Its copies share this, and with it their compiled programs."""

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
        self.compiled = jit(
            self._trace,
            static_argnames=("static", "answers", "guesses"),
            varying_axes=WHATEVER_CHANGES if pads else None,
        )
        # What the masks held in the last call.
        self.guesses = first_guesses(body)

    def __deepcopy__(self, memo: object) -> _Definition:
        return self

    def with_outputs(self, outputs: tuple[Port, ...]) -> _Definition:
        body = pruned(self.whole_body, tuple(port.name for port in outputs))
        other = _Definition(body, self.inputs, outputs, {port.name for port in self.static_inputs}, self.pads)
        other.constants, other.weight_types, other.filters = self.constants, self.weight_types, self.filters
        other.outline, other.omitted, other.whole_body = self.outline, self.omitted, self.whole_body
        return other

    def stored(self, name: str, weight: Any) -> Any:
        return weight.transpose((*range(2, weight.ndim), 1, 0)) if name in self.filters else weight

    def as_in_file(self, name: str, weight: Any) -> Any:
        rank = self.weight_types[name].ndim
        if name not in self.filters or not hasattr(weight, "transpose") or weight.ndim != rank:
            return weight  # A tree of the model's structure may hold anything, such as norms or labels.
        return weight.transpose((rank - 1, rank - 2, *range(rank - 2)))

    # The file fixes every dtype, so none may widen with the option.
    @options.overridden("jax_enable_x64", False)
    def _trace(
        self,
        weights: tuple[Tensor, ...],
        inputs: dict[str, Value],
        key: Tensor | None,
        static: tuple[KnownData, ...],
        answers: tuple[KnownData, ...],
        guesses: Guesses,
    ) -> Any:
        recast = recast_dtype(weights, self.weight_types.values())
        values = {**self.constants, **inputs}
        values.update((port.name, x.array()) for port, x in zip(self.static_inputs, static, strict=True))
        for port in self.inputs:
            if recast is None or getattr(values[port.name], "dtype", None) != recast or not _is_float(port):
                values[port.name] = conform(values[port.name], port.dtype)
        arrays = (unpacked(x, x.dtype) if isinstance(x, QuantizedArray) else x for x in weights)
        values.update(
            (name, self.as_in_file(name, x)) for name, x in zip(self.weight_types, arrays, strict=True)
        )
        interpreter = Interpreter([answer.array() for answer in answers], recast, key, guesses)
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


def _dtype_of(weight: Any) -> np.dtype:
    return weight.dtype if isinstance(weight, QuantizedArray) else type_of(weight).dtype


def _is_float(port: Port) -> bool:
    return port.dtype is not None and port.dtype in dtypes.FLOATS


class Model:
    """An ONNX model, made by `load`. Call it like a function; as a pytree, its leaves are its weights.

    It compiles itself, once for the first shapes that it meets, and then once for each bucket of lengths.
    """

    def __init__(self, definition: _Definition, weights: tuple[Any, ...]) -> None:
        self._definition, self._weights = definition, weights

    @property
    def inputs(self) -> tuple[Port, ...]:
        """A `Port` for each input, in the order of a call's arguments."""
        return self._definition.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        """A `Port` for each output, in the order of a call's results."""
        return self._definition.outputs

    @property
    def static_inputs(self) -> tuple[str, ...]:
        """The names of the inputs that decide a shape or an axis, and so cannot be traced."""
        return tuple(port.name for port in self._definition.static_inputs)

    @property
    def weights(self) -> dict[str, Any]:
        """The trainable arrays, with the names and shapes that they have in the file."""
        pairs = zip(self._definition.weight_types, self._weights, strict=True)
        return {name: self._definition.as_in_file(name, weight) for name, weight in pairs}

    def with_weights(self, weights: Mapping[str, Any]) -> Model:
        """The same model with some or all of its weights replaced, by arrays or by `QuantizedArray`s."""
        definition = self._definition
        merged = dict(zip(definition.weight_types, self._weights, strict=True))
        for name, weight in weights.items():
            if name not in merged:
                raise ArgumentError(f"The model has no weight named {name!r}.", "see `model.weights`.")
            is_packed = isinstance(weight, QuantizedArray)
            if is_packed and name in definition.filters:
                raise ArgumentError(
                    f"The weight {name!r} is a convolution's filter, which cannot be quantised."
                )
            weight = definition.as_in_file(name, weight) if is_old_leaf(weight) else weight
            shape = weight.shape if is_packed else type_of(weight).shape
            if shape != (wanted := definition.weight_types[name].shape):
                raise ShapeError(f"The weight {name!r} has the shape {wanted}, not {shape}.")
            merged[name] = weight if is_packed else jnp.asarray(definition.stored(name, weight))
        return Model(definition, tuple(merged.values()))

    def with_outputs(self, *names: str) -> Model:
        """The same model and weights with these values as its outputs. Any node's output can be one.

        >>> features = model.with_outputs("pooled")(images)  # doctest: +SKIP
        """
        definition, outline = self._definition, self._outline()
        known = [
            *(port.name for port in self.inputs),
            *(x for step in definition.whole_body.steps for x in step.outputs if x),
        ]
        if not names or len(set(names)) < len(names):
            raise ArgumentError(f"with_outputs needs one name or more, each of them once, but got {names}.")
        if unknown := [name for name in names if name not in known]:
            raise ArgumentError(
                f"The model has no value named {unknown[0]!r}.", suggestion(str(unknown[0]), known)
            )
        graph = _validation.inferred(outline, definition.omitted, definition.whole_body)
        declared = onnx.ModelProto.FromString(outline).graph
        infos = {
            x.name: x for x in (*declared.value_info, *graph.value_info, *declared.input, *declared.output)
        }
        ports = tuple(read_port(infos[name]) if name in infos else Port(name, None, None) for name in names)
        return Model(definition.with_outputs(ports), self._weights)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as an ONNX file, with its present weights and outputs.

        Weights get the dtypes that the loaded file had, even if they have been cast or quantised since.
        Beyond 2 GiB they go into a second file, whose name has `.data` added.
        """
        values = {**self._definition.constants, **self.weights}
        fetches = {
            name: functools.partial(_fetched, name, values[name], name in self._definition.constants)
            for name in self._definition.omitted
        }
        _saving.write(Path(path), self._outline(), self.outputs, fetches)

    def _outline(self) -> bytes:
        if not self._definition.outline:
            raise ArgumentError(
                "The model is from an old pickle, which lacks its file.", "load the ONNX file again."
            )
        return self._definition.outline

    def _matrix_axes(self) -> dict[str, int]:
        """See `quantization.quantize`."""
        axes, types = _roles.matrix_axes(self._definition.body), self._definition.weight_types
        return {name: axes[name] for name, type in types.items() if name in axes and type.ndim >= 2}

    def _declared_axes(self) -> dict[str, tuple[int, ...]]:
        """See `io._layouts`."""
        definition = self._definition
        ranks = {
            name: getattr(x, "ndim", 0)
            for name, x in zip(definition.weight_types, self._weights, strict=True)
        }
        return {
            name: (rank - 1, rank - 2, *range(rank - 2))
            for name in definition.filters
            if (rank := ranks[name]) == definition.weight_types[name].ndim
        }

    def astype(self, dtype: Any) -> Model:
        """The same model with its weights, its products and its outputs in another floating dtype."""
        return Model(self._definition, cast_weights(self._weights, dtype))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The output, or a tuple of them if there are several. Inputs go by position or by name."""
        outputs = self._evaluate(by_name(self.inputs, args, kwargs), None)[0]
        return outputs[0] if len(outputs) == 1 else outputs

    def run(self, inputs: Mapping[str, Any], *, key: Any = None) -> dict[str, Any]:
        """The outputs by name, for inputs by name. A model that draws random numbers needs a `key`."""
        outputs = self._evaluate(by_name(self.inputs, (), inputs), key)[0]
        return {port.name: output for port, output in zip(self.outputs, outputs, strict=True)}

    def specialize(self, inputs: Mapping[str, Any], *, key: Any = None) -> tuple[Jitted, tuple[Any, ...]]:
        """The jitted function behind `run` and the arguments that it gets, to profile or to lower.

        It runs the model once, because only that shows the shapes that data decides.
        """
        return self._definition.compiled, self._evaluate(by_name(self.inputs, (), inputs), key)[1]

    def _evaluate(self, given: dict[str, Any], key: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        definition, ports = self._definition, self.inputs
        # The first weight suffices here, and keeps a call's cost apart from the model's size.
        recast = _dtype_of(self._weights[0]) if self._weights else None
        inputs = {port.name: accept(given[port.name], port, ports, recast) for port in ports}
        static = tuple(
            KnownData.of(bare(inputs.pop(port.name)), f"The input {port.name!r} decides a shape or an axis")
            for port in definition.static_inputs
        )
        arguments = (self._weights, inputs, key, static)
        if definition.guesses is None or is_tracing():
            return self._answered(arguments, None)
        try:
            return self._answered(arguments, definition.guesses)
        except VktraceError:
            # A wrong guess may give shapes that do not fit. If it was not that, this raises again.
            evaluated = self._answered(arguments, None)
            definition.guesses = None
            return evaluated

    def _answered(self, given: tuple[Any, ...], guesses: Guesses) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Where data decides a shape, a program computes that data, and the next is specialised by it."""
        definition, answers = self._definition, tuple[KnownData, ...]()
        while True:
            arguments = (*given, answers, guesses)
            result = definition.compiled(*arguments)
            if isinstance(result, _Checked) and guesses is not None:
                result, counts = result.result, np.asarray(result.counts)
                definition.guesses, holds = reviewed(guesses, counts)
                if not holds:
                    # Only questions that are asked again in the same order can keep their answers.
                    guesses, answers = definition.guesses, ()
                    continue
            if not isinstance(result, Pending):
                return result, arguments
            answers += (KnownData.of(result.value, f"In the {result.step}, data decides a shape"),)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, ports)) for ports in (self.inputs, self.outputs))
        count = sum(type.size for type in self._definition.weight_types.values())
        return f"Model(({inputs}) -> ({outputs}), {count:,} weights)"


tree_util.register_pytree_with_keys(
    Model,
    lambda model: (
        zip(map(tree_util.DictKey, model._definition.weight_types), model._weights, strict=True),
        model._definition,
    ),
    lambda definition, weights: Model(definition, tuple(weights)),
)


def _uploaded(data: np.ndarray) -> Tensor:
    return from_host(np.ascontiguousarray(data), ArrayType(data.shape, data.dtype))


def _fetched(name: str, value: Any, is_constant: bool) -> np.ndarray:
    if isinstance(value, QuantizedArray):
        if is_constant:  # The weights of a MatMulNBits.
            return np.asarray(value.words).view(np.uint8)
        value = value.dequantize()
    if isinstance(value, Tracer):
        raise ArgumentError(
            f"{name!r} is traced, and has no data to save.", "save outside `jit`, `grad` and `vmap`."
        )
    return np.asarray(bare(value))


def load(source: Source, *, varying_axes: bool = True) -> Model:
    """Import an ONNX model from a path, from bytes or from an `onnx.ModelProto`.

    Anything in it that is unsupported raises here, all in one list. Lengths that change between calls are
    padded, so that they share programs. With `varying_axes=False`, each shape gets a program of its own.

    >>> model = vktrace.onnx.load("classifier.onnx")  # doctest: +SKIP
    >>> gradients = vktrace.grad(lambda model: model(images).sum())(model)  # doctest: +SKIP
    """
    proto, path = read_model(source)
    parser, stored = Parser(path, proto.functions), initializers(proto.graph)
    inputs = parser.ports(x for x in proto.graph.input if x.name not in stored)
    outputs, body = parser.ports(proto.graph.output), parser.main_graph(proto)
    parser.check()
    _validation.check_steps(body)
    if parser.uses_float64:
        warn_user("The model uses float64, which vktrace computes as float32.")

    static = _roles.static_names(body, inputs, stored)
    fixed, filters = static | _roles.frozen_names(body), _roles.filter_names(body)
    definition, weights = _Definition(body, inputs, outputs, static, varying_axes), []
    products = _roles.packed_products(body)

    def read(name: str) -> Value:
        return parser.tensor(stored[name], name)

    for name in stored:
        data = read(name)
        if name in products and (matrix := packed_at_load(products[name], stored, read)) is not None:
            definition.constants[name] = tree_util.tree_map(_uploaded, matrix)
        # Exporters store their epsilons and exponents as scalar initializers.
        elif data.dtype in dtypes.FLOATS and data.shape and data.size and name not in fixed:
            definition.weight_types[name] = ArrayType(data.shape, data.dtype)
            if name in filters and data.ndim > 2:
                definition.filters.add(name)
            weights.append(_uploaded(definition.stored(name, data)))
        elif math.prod(data.shape) > MAX_FOLDED_SIZE:
            definition.constants[name] = tree_util.tree_map(_uploaded, data)
        else:
            definition.constants[name] = data
    # What the device holds exactly is not kept on the host as well.
    uploaded = [name for name, x in definition.constants.items() if not is_known(x)]
    exact = [name for name in uploaded if element_type(stored[name]) != onnx.TensorProto.DOUBLE]
    definition.omitted = frozenset([*definition.weight_types, *exact])
    definition.outline = _saving.outline(proto, path, definition.omitted)
    _validation.inferred(definition.outline, definition.omitted, body)
    return Model(definition, tuple(weights))
