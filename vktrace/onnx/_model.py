"""`Model`, an imported ONNX graph that is both a function and a pytree of its weights."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from vktrace import numpy as jnp
from vktrace import tree_util
from vktrace._front_ends.questions import KnownData
from vktrace._front_ends.weights import cast_weights, check_replacement, of_matrices
from vktrace.calls.jit import Jitted
from vktrace.core.errors import ArgumentError, suggestion
from vktrace.core.tensor import type_of
from vktrace.core.tracer import Tracer
from vktrace.io._layouts import is_old_leaf
from vktrace.onnx import _roles, _saving, _validation
from vktrace.onnx._definition import Definition, to_file_order
from vktrace.onnx._ports import Port, accept, by_name, read_port
from vktrace.onnx._values import bare
from vktrace.quantization import QuantizedArray

# Pickles of release 0.1 look for it here.
_Definition = Definition


def _dtype_of(weight: Any) -> np.dtype:
    return weight.dtype if isinstance(weight, QuantizedArray) else type_of(weight).dtype


class Model:
    """An ONNX model, made by `load`. Call it like a function; as a pytree, its leaves are its weights.

    It compiles itself, once for the first shapes that it meets, and then once for each bucket of lengths.
    """

    def __init__(self, definition: Definition, weights: tuple[Any, ...]) -> None:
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
            is_packed = isinstance(weight, QuantizedArray)
            if name in definition.filters:
                if is_packed:
                    raise ArgumentError(
                        f"The weight {name!r} is a convolution's filter, which cannot be quantised."
                    )
                weight = definition.as_in_file(name, weight) if is_old_leaf(weight) else weight
            check_replacement(name, (weight if is_packed else type_of(weight)).shape, definition.weight_types)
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
        return of_matrices(_roles.matrix_axes(self._definition.body), self._definition.weight_types)

    def _declared_axes(self) -> dict[str, tuple[int, ...]]:
        """See `io._layouts`."""
        definition = self._definition
        ranks = {
            name: getattr(x, "ndim", 0)
            for name, x in zip(definition.weight_types, self._weights, strict=True)
        }
        return {
            name: to_file_order(rank)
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
        return definition.evaluate(self._weights, inputs, key, static)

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
