"""Graphs as JSON, with their constants beside them as raw bytes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from vktrace.core import dtypes
from vktrace.core.errors import FileFormatError, UnsupportedError
from vktrace.core.graph import Graph, Node, Value
from vktrace.core.host_constants import pooled
from vktrace.core.key_dtype import KEY
from vktrace.core.primitive import PRIMITIVES, Literal, Primitive
from vktrace.core.source import SourceLine
from vktrace.core.types import ArrayType
from vktrace.ops.convolution import Geometry
from vktrace.ops.matmul import canonical_precision
from vktrace.runtime.device import Device
from vktrace.transforms.calls import Derivative
from vktrace.transforms.user_kernel import UserKernel, checked_flops, extent

MAX_RANK = 64
MAX_NESTING = 32

_DTYPES = {dtype.name: dtype for dtype in (*dtypes.ALL, KEY)}
# The kind of each attribute that has but one. Shape rules trust their callers with these.
_KINDS: dict[str, Any] = {
    **dict.fromkeys(
        ["axis", "length", "size", "stride", "dilation", "rank", "count", "const_count", "carry_count"], int
    ),
    **dict.fromkeys(
        ["reverse", "weak_type", "is_largest", "is_unit", "is_transposed", "is_full", "has_vectors"], bool
    ),
    **dict.fromkeys(["body", "condition", "operator", "solve"], Graph),
    **dict.fromkeys(["matvec", "vecmat", "transpose_solve", "f", "tangent_solve"], Graph),
    **dict.fromkeys(["shape", "order", "axes", "starts", "stops", "strides", "padding", "branches"], tuple),
    **dict.fromkeys(["mode", "precision"], str),
    "fill": int | float | complex,
    "dtype": np.dtype,
    "value": Literal,
    "rule": Derivative,
    "geometry": Geometry,
    "kernel": UserKernel,
    "device": type(None),
}


_LOCAL = {"copy", "pure_callback", "add_product", "serial_fold", "rotate"}
_LOCAL |= {"rank_of_large", "rank_of_small", "ranked_position", "filter_lines", "line_filter_gradient"}
_LOCAL |= {"in_registers", "substitute", "tridiagonal_step", "cholesky_panel", "lu_panel"}


def _is_portable(primitive: Primitive) -> bool:
    """The compiler's own primitives have no meaning outside it, and a file holds no Python."""
    is_local = primitive.name in _LOCAL or primitive.has_effect
    return bool(primitive.numpy or primitive.expand) and not is_local


def _encode_type(type: ArrayType) -> list[Any]:
    return [type.dtype.name, list(type.shape), type.weak_type]


class Encoder:
    """Values are numbered in the order in which a graph defines them."""

    def __init__(self) -> None:
        self.constants: list[np.ndarray] = []
        self._offsets: dict[Literal, int] = {}
        self._size = 0

    def graph(self, graph: Graph) -> dict[str, Any]:
        values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
        number = {value: position for position, value in enumerate(values)}
        return {
            "inputs": [[value.name, _encode_type(value.type)] for value in graph.inputs],
            "nodes": [self._node(node, number) for node in graph.nodes],
            "outputs": [number[value] for value in graph.outputs],
        }

    def _node(self, node: Node, number: Mapping[Value, int]) -> list[Any]:
        if not _is_portable(node.primitive):
            raise UnsupportedError(f"{node.primitive} cannot be exported. It was used at {node.source}")
        params = {name: self._param(param) for name, param in node.params.items()}
        return [node.primitive.name, [number[value] for value in node.inputs], params]

    def _param(self, param: Any) -> Any:
        if isinstance(param, np.generic):
            param = param.item()
        if param is None or isinstance(param, int | str):
            return param
        if isinstance(param, float):
            return {"float": param.hex()}
        if isinstance(param, complex):
            return {"complex": [param.real.hex(), param.imag.hex()]}
        if isinstance(param, Geometry):
            return {"geometry": self._param(tuple(param))}
        if type(param) is tuple:
            return list(map(self._param, param))
        if isinstance(param, np.dtype):
            return {"dtype": param.name}
        if isinstance(param, Graph):
            return {"graph": self.graph(param)}
        if isinstance(param, Literal):
            return {"constant": [_encode_type(param.type), self._offset(param)]}
        if isinstance(param, Device):
            return None  # A file runs wherever it is loaded.
        if isinstance(param, Derivative):
            return {"rule": param.name}
        if isinstance(param, UserKernel):
            results = list(map(_encode_type, param.results))
            optional = [param.flops] if param.flops else []
            return {"kernel": [param.name, param.glsl, results, param.grid, param.workgroup, *optional]}
        raise UnsupportedError(f"An attribute of type {type(param).__name__} cannot be exported.")

    def _offset(self, literal: Literal) -> int:
        if literal not in self._offsets:
            self._offsets[literal] = self._size
            self.constants.append(literal.to_host())
            self._size += literal.type.nbytes
        return self._offsets[literal]


def require(condition: object, problem: str) -> None:
    if not condition:
        raise FileFormatError(problem)


def _decode_type(encoded: Any) -> ArrayType:
    name, shape, weak = encoded
    require(
        len(shape) <= MAX_RANK and all(type(n) is int and 0 <= n < 2**31 for n in shape), "a shape is bad"
    )
    return ArrayType(shape, _DTYPES[name], bool(weak))


def _missing_rule(name: str) -> Derivative:
    def refuse(operands: Any) -> Any:
        raise UnsupportedError(
            f"The derivative of `{name}` was Python code, which an exported file does not hold.",
            "export the gradient itself, with `vktrace.export(vktrace.grad(f), ...)`.",
        )

    return Derivative(name, refuse)


def _holds_only(param: Any, kind: type) -> bool:
    return all(_holds_only(x, kind) for x in param) if isinstance(param, tuple) else type(param) is kind


class Decoder:
    """Every node passes its primitive's shape rule again, so a graph that is read is as sound as a trace."""

    def __init__(self, constants: bytes, source: SourceLine | None, allow_kernels: bool) -> None:
        self._constants, self._source, self._allow_kernels = constants, source, allow_kernels

    def graph(self, encoded: Any, depth: int = 0) -> Graph:
        inputs = tuple(Value(_decode_type(type), str(name)) for name, type in encoded["inputs"])
        require(all(value.name.isprintable() for value in inputs), "an input's name cannot be printed")
        values, nodes = dict(enumerate(inputs)), []
        for name, numbers, attributes in encoded["nodes"]:
            require(
                name in PRIMITIVES and _is_portable(PRIMITIVES[name]), f"{name!r:.40} is not an operation"
            )
            primitive, operands = PRIMITIVES[name], tuple(values[number] for number in numbers)
            params = {key: self._attribute(key, param, depth) for key, param in attributes.items()}
            outputs = []
            for type in primitive.result_types([value.type for value in operands], params):
                _decode_type(_encode_type(type))
                outputs.append(Value(type, f"{name}_{len(values) - len(inputs)}"))
                values[len(values)] = outputs[-1]
            nodes.append(Node(primitive, operands, tuple(outputs), params, self._source))
        return Graph(inputs, tuple(nodes), tuple(values[number] for number in encoded["outputs"]))

    def _attribute(self, name: str, encoded: Any, depth: int) -> Any:
        param, kind = self._param(encoded, depth), _KINDS.get(name, object)
        is_right = type(param) is int and param >= 0 if kind is int else isinstance(param, kind)
        if is_right and kind is Geometry:
            is_right = _holds_only(param, int)
        if kind is tuple:
            is_right = is_right and _holds_only(param, Graph if name == "branches" else int)
        if name == "precision":
            is_right = is_right and canonical_precision(param) == param
        require(is_right, f"the attribute {name!r:.40} is of the wrong kind")
        return param

    def _param(self, encoded: Any, depth: int) -> Any:
        require(depth < MAX_NESTING, f"it is nested more than {MAX_NESTING} deep")
        if isinstance(encoded, list):
            return tuple(self._param(item, depth + 1) for item in encoded)
        if not isinstance(encoded, dict):
            return encoded
        ((tag, content),) = encoded.items()
        if tag == "graph":
            return self.graph(content, depth + 1)
        if tag == "geometry":
            return Geometry(*self._param(content, depth))
        readers: dict[str, Any] = {
            "float": float.fromhex,
            "complex": lambda parts: complex(*map(float.fromhex, parts)),
            "dtype": _DTYPES.__getitem__,
            "constant": self._constant,
            "rule": lambda name: _missing_rule(str(name)),
            "kernel": self._kernel,
        }
        return readers[tag](content)

    def _constant(self, content: Any) -> Literal:
        type, offset = _decode_type(content[0]), content[1]
        require(0 <= offset <= len(self._constants) - type.nbytes, "a constant lies outside the file")
        data = np.frombuffer(self._constants, type.dtype, math.prod(type.shape), offset)
        return Literal(pooled(data.reshape(type.shape)), type)

    def _kernel(self, content: Any) -> UserKernel:
        name, glsl, results, grid, workgroup, *optional = content
        (flops,) = optional or [0]
        if not self._allow_kernels:
            raise KernelRefusedError(
                "The file holds a kernel in GLSL, which could read or write any of the device's memory.",
                "if you trust its author, load it with `allow_kernels=True`.",
            )
        types = tuple(map(_decode_type, results))
        extents = extent("grid", grid), extent("workgroup", workgroup)
        return UserKernel(str(name), str(glsl), types, *extents, flops=checked_flops(flops))


class KernelRefusedError(UnsupportedError):
    """A sound file holds GLSL, and the caller has not allowed that."""
