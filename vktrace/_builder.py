"""Operation graphs put together by hand, from named tensors and operations in any order."""

from __future__ import annotations

import graphlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import vktrace.numpy as jnp
from vktrace import layers, nn
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, GraphError, ShapeError, UsageError, suggestion
from vktrace.core.graph import Graph, Value
from vktrace.core.primitive import PRIMITIVES, as_tensor, literal
from vktrace.core.source import SourceLine, attributed_to, user_line
from vktrace.core.tensor import host_data, type_of
from vktrace.core.tracing import trace
from vktrace.core.types import ArrayType
from vktrace.ops.views import reshape_p


def _with_bias(y: Any, bias: Any) -> Any:
    if bias is not None and bias.shape != y.shape[-1:]:
        raise ShapeError(f"The bias {bias.type} does not match the last axis of {y.type}.")
    return y if bias is None else y + bias


def _dense(x: Any, weight: Any, bias: Any = None, /, *, transpose_weight: bool = False) -> Any:
    if weight.ndim != 2:
        raise ShapeError(f"The weight must be a matrix, not {weight.type}.")
    return _with_bias(x @ (weight.T if transpose_weight else weight), bias)


def _conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    /,
    *,
    stride: Any = 1,
    padding: Any = "same",
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if weight.ndim != 4:
        raise ShapeError(f"The weight must be [height, width, channels, features], not {weight.type}.")
    layer = layers.Conv2D(weight.shape[3], weight.shape[:2], stride, padding, dilation, groups, False)
    return _with_bias(layer.apply({"weight": weight}, {}, x)[0], bias)


def _max_pool(x: Any, /, *, window: Any = 2, stride: Any = None, padding: Any = "valid") -> Any:
    return layers.MaxPool2D(window, stride, padding).apply({}, {}, x)[0]


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda x, y, /: jnp.add(x, y),
    "Conv2D": _conv2d,
    "Dense": _dense,
    "Flatten": lambda x, /: layers.Flatten().apply({}, {}, x)[0],
    "MaxPool": _max_pool,
    "ReLU": lambda x, /: nn.relu(x),
    "Softmax": lambda x, /, *, axis=-1: nn.softmax(x, axis),
}


@dataclass(frozen=True)
class _Declaration:
    shape: tuple[int, ...] | None
    dtype: np.dtype | None
    data: np.ndarray | None

    def check(self, name: str, found: ArrayType, origin: str) -> None:
        if self.shape not in (None, found.shape) or (self.dtype is not None and self.dtype != found.dtype):
            declared = ArrayType(found.shape if self.shape is None else self.shape, self.dtype or found.dtype)
            raise ShapeError(f"The tensor {name!r} is declared as {declared}, but {origin} {found}.")


@dataclass(frozen=True)
class _Operation:
    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    source: SourceLine | None

    def __str__(self) -> str:
        return f"{', '.join(self.outputs)} = {self.kind}({', '.join(self.inputs)})"

    def apply(self, operands: Sequence[Any]) -> Sequence[Any]:
        try:
            if self.kind in _OPERATIONS:
                results = [_OPERATIONS[self.kind](*operands, **self.attributes)]
            else:
                results = PRIMITIVES[self.kind].bind(operands, self.attributes)
        except UsageError as error:
            raise type(error)(f"In `{self}`: {error.args[0]}", error.hint) from None
        except (TypeError, ValueError, IndexError) as error:
            # Primitives trust the NumPy layer to give them well-formed attributes.
            raise GraphError(f"`{self}` cannot take these inputs and attributes: {error}") from error
        if len(results) != len(self.outputs):
            raise GraphError(f"`{self}` names {len(self.outputs)} outputs, but makes {len(results)}.")
        return results


def _names(names: str | Sequence[str]) -> tuple[str, ...]:
    found = (names,) if isinstance(names, str) else tuple(names)
    if not all(isinstance(name, str) and name for name in found):
        raise ArgumentError(f"Tensors are named by strings that are not empty, but got {names!r:.80}.")
    return found


def _fixed_shape(name: str, shape: Sequence[int]) -> tuple[int, ...]:
    try:
        return ArrayType(shape, bool).shape
    except TypeError as error:
        raise ShapeError(
            f"The shape of {name!r} must be a sequence of integers, not {shape!r}.",
            "shapes are fixed, so give every axis a length, and use `vmap` for a batch of any size.",
        ) from error


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else value


class GraphBuilder:
    """Collects tensors and operations in any order, and makes a `Graph` of them.

    >>> builder = vktrace.GraphBuilder()
    >>> builder.add_operation("ReLU", "hidden", "y")
    >>> builder.add_operation("Dense", ["x", "weight"], "hidden")
    >>> builder.add_tensor("weight", data=np.ones((3, 2)))
    >>> builder.add_tensor("x", shape=(1, 3))
    >>> builder.mark_input("x")
    >>> builder.mark_output("y")
    >>> builder.build()(np.ones((1, 3))).tolist()
    [[3.0, 3.0]]
    """

    def __init__(self) -> None:
        self._tensors: dict[str, _Declaration] = {}
        self._producers: dict[str, _Operation] = {}
        self._inputs: list[str] = []
        self._outputs: list[str] = []

    def add_tensor(
        self, name: str, shape: Sequence[int] | None = None, dtype: Any = None, *, data: Any = None
    ) -> None:
        """Declare a tensor, or with `data` a constant. An input needs a shape, and is `float` by default.

        Declaring an operation's result is optional; `build` checks whatever is declared.
        """
        _names([name])
        if name in self._tensors:
            raise GraphError(f"The tensor {name!r} has been added already.")
        dtype = None if dtype is None else dtypes.canonical(dtype)
        if data is not None:
            data = np.asarray(data)
            data = np.array(host_data(data, type_of(data) if dtype is None else ArrayType(data.shape, dtype)))
        declaration = _Declaration(None if shape is None else _fixed_shape(name, shape), dtype, data)
        if data is not None:
            declaration.check(name, ArrayType(data.shape, data.dtype), "its data is")
        self._tensors[name] = declaration

    def add_operation(
        self, kind: str, inputs: str | Sequence[str], outputs: str | Sequence[str], **attributes: Any
    ) -> None:
        """Add Dense, Conv2D, ReLU, MaxPool, Add, Flatten, Softmax, or any primitive by its name."""
        if kind not in _OPERATIONS and kind not in PRIMITIVES:
            raise GraphError(
                f"There is no operation {kind!r}.", suggestion(kind, [*_OPERATIONS, *PRIMITIVES])
            )
        attributes = {
            name: dtypes.canonical(value) if name == "dtype" else _hashable(value)
            for name, value in attributes.items()
        }
        operation = _Operation(kind, _names(inputs), _names(outputs), attributes, user_line())
        signature = inspect.signature(_OPERATIONS.get(kind) or PRIMITIVES[kind].infer)
        try:
            signature.bind(*operation.inputs, **attributes)
        except TypeError as error:
            raise GraphError(f"`{operation}` does not fit the operation: {error}.") from None
        if not operation.outputs or len(set(operation.outputs)) < len(operation.outputs):
            raise GraphError(f"`{operation}` needs a name of its own for each output.")
        for name in operation.outputs:
            if name in self._producers:
                raise GraphError(f"Both `{self._producers[name]}` and `{operation}` produce {name!r}.")
        self._producers.update(dict.fromkeys(operation.outputs, operation))

    def mark_input(self, *names: str) -> None:
        """Make these tensors the graph's next arguments."""
        marked = [*self._inputs, *_names(names)]
        if len(set(marked)) < len(marked):
            raise GraphError(f"A tensor can be an input only once, but the inputs would be {marked}.")
        self._inputs = marked

    def mark_output(self, *names: str) -> None:
        """Make these tensors the graph's next results."""
        self._outputs += _names(names)

    def build(self) -> Graph:
        """Sort the operations and infer every shape. The graph's values keep the tensors' names."""
        constants = {name: tensor.data for name, tensor in self._tensors.items() if tensor.data is not None}
        self._check_origins(constants)
        operations = self._sorted()
        tensors: dict[str, Any] = {}

        def run(*arguments: Any) -> list[Any]:
            tensors.update(zip(self._inputs, arguments, strict=True))
            tensors.update({name: literal(constants[name]) for name in sorted(constants)})
            for operation in operations:
                with attributed_to(operation.source):
                    operands = [tensors[name] for name in operation.inputs]
                    results = operation.apply(operands)
                    for name, result in zip(operation.outputs, results, strict=True):
                        tensor = as_tensor(result)
                        # An operation with nothing to do returns its operand, which has a name already.
                        if any(tensor is each for each in operands):
                            tensor = reshape_p(tensor, shape=tensor.shape)
                        tensors[name] = tensor
                        if name in self._tensors:
                            self._tensors[name].check(name, result.type, f"`{operation}` gives")
            return [tensors[name] for name in self._outputs]

        graph = trace(run, list(map(self._input_type, self._inputs)), names=self._inputs).graph
        return _renamed(graph, {tensor.value: name for name, tensor in tensors.items()})

    def _input_type(self, name: str) -> ArrayType:
        declared = self._tensors.get(name)
        if declared is None or declared.shape is None:
            raise GraphError(f"The input {name!r} has no shape.", f"call `add_tensor({name!r}, shape=...)`.")
        return ArrayType(declared.shape, declared.dtype or dtypes.default(float))

    def _check_origins(self, constants: Mapping[str, Any]) -> None:
        if not self._outputs:
            raise GraphError("The graph has no output.", "call `mark_output(name)`.")
        origins: dict[str, str] = {}
        groups = {"an input": self._inputs, "a constant": constants, "an operation's result": self._producers}
        for origin, names in groups.items():
            for name in names:
                if origins.setdefault(name, origin) != origin:
                    raise GraphError(f"The tensor {name!r} is both {origins[name]} and {origin}.")
        uses = [(name, f"`{each}` reads") for each in self._producers.values() for name in each.inputs]
        uses += [(name, "is marked as an output") for name in self._outputs]
        for name, use in [*uses, *((name, "is declared") for name in self._tensors)]:
            if name not in origins:
                hint = suggestion(name, origins) or "mark it as an input, or give it data."
                raise GraphError(f"Nothing produces the tensor {name!r}, which {use}.", hint)

    def _sorted(self) -> list[_Operation]:
        # Sorted names make the result independent of the order of the calls.
        needs = {name: self._producers[name].inputs for name in sorted(self._producers)}
        try:
            names = list(graphlib.TopologicalSorter(needs).static_order())
        except graphlib.CycleError as error:
            raise GraphError(f"The operations form a cycle: {' -> '.join(error.args[1])}.") from None
        found = (self._producers[name] for name in names if name in self._producers)
        return list({operation.outputs: operation for operation in found}.values())


def _renamed(graph: Graph, names: Mapping[Value, str]) -> Graph:
    """`graph` with these names, which no value inside an operation may share."""
    taken = set(names.values())
    values = {value: value for value in graph.inputs}
    nodes = []
    for node in graph.nodes:
        for value in node.outputs:
            name = value.name
            while name in taken:
                name += "_"
            values[value] = Value(value.type, names.get(value, name))
        inputs, outputs = (tuple(values[value] for value in side) for side in (node.inputs, node.outputs))
        nodes.append(replace(node, inputs=inputs, outputs=outputs))
    return Graph(graph.inputs, tuple(nodes), tuple(values[value] for value in graph.outputs))
