"""Checks nodes of the operators that onnxruntime adds. The onnx package has no schemas for those."""

import types
import typing
from collections.abc import Mapping
from typing import Any, Literal

import onnx

from vktrace.core.errors import FileFormatError, UnsupportedError
from vktrace.core.tensor import Tensor
from vktrace.onnx._registry import Operator, Refused, find_operator

_DOMAIN = "com.microsoft"
# The optimiser writes these into the default domain, until the operator set in which the standard has them.
_IN_DEFAULT_DOMAIN = {"LayerNormalization": 17, "SimplifiedLayerNormalization": float("inf")}
_SUPPLIED = ("context", "output_count")


def find(full_name: str, opset: int) -> Operator | None:
    if opset < _IN_DEFAULT_DOMAIN.get(full_name, 0):
        return find_operator(f"onnxruntime.{full_name}", 1)
    found = find_operator(full_name, 1) if full_name.startswith(f"{_DOMAIN}.") else None
    if found is not None and opset != 1:
        raise UnsupportedError(f"the operator {full_name} of operator set {opset}, as only set 1 is known")
    return found


def _has_type(value: Any, annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return any(_has_type(value, choice) for choice in arguments)
    if origin is Literal:
        return isinstance(value, type(arguments[0]))
    if origin is not None:
        return isinstance(value, list) and all(_has_type(item, arguments[0]) for item in value)
    return isinstance(value, annotation)


def check(node: onnx.NodeProto, operator: Operator, attributes: Mapping[str, Any], label: str) -> None:
    """Raise if the node is invalid, or if it uses a part of its operator that is not supported."""
    parameters = operator.signature.parameters.values()
    keywords = {p.name: p for p in parameters if p.kind == p.KEYWORD_ONLY and p.name not in _SUPPLIED}
    inputs = [p for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]

    def invalid(problem: str) -> FileFormatError:
        return FileFormatError(f"The model's {node.op_type} node {node.name!r} {problem}.")

    for name, value in attributes.items():
        if name not in keywords:
            raise UnsupportedError(f"{label} with the attribute {name}")
        annotation = keywords[name].annotation
        if not _has_type(value, annotation):
            raise invalid(f"has an attribute {name!r} of the wrong type")
        if typing.get_origin(annotation) is Literal and value not in typing.get_args(annotation):
            raise UnsupportedError(f"{label} with {name}={value!r}")
    if missing := [name for name, p in keywords.items() if p.default is p.empty and name not in attributes]:
        raise invalid(f"lacks the attribute {missing[0]!r}")
    for position, parameter in enumerate(inputs):
        is_given = any(node.input[position : position + 1])
        if is_given and parameter.annotation is Refused:
            raise UnsupportedError(f"{label} with the input {parameter.name}")
        if not is_given and parameter.default is parameter.empty:
            raise invalid(f"lacks the input {parameter.name!r}")
    if len(node.input) > len(inputs) and not any(p.kind == p.VAR_POSITIONAL for p in parameters):
        raise UnsupportedError(f"{label} with more than {len(inputs)} inputs")
    if not node.output:
        raise invalid("has no output")
    if any(node.output[operator.outputs :]):
        raise UnsupportedError(f"{label} with more outputs than {operator.outputs}")


def dtype_groups(node: onnx.NodeProto, operator: Operator) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """For each input and each output, a name that those of one dtype share."""
    shares = [operator.role(n) in (Tensor, Tensor | None) for n in range(len(node.input))]
    return (
        tuple("T" if is_shared else f"in {n}" for n, is_shared in enumerate(shares)),
        tuple(f"out {n}" for n in range(len(node.output))),
    )
