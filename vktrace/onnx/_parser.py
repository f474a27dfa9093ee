"""Turns ONNX's messages into steps that are ready to run, and lists whatever is unsupported."""

from __future__ import annotations

import contextlib
import functools
import graphlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
from onnx.defs import OpSchema

from vktrace.core.errors import FileFormatError, UnsupportedError
from vktrace.onnx import (
    _contributed,
    _operators,  # noqa: F401  Importing it registers the operators.
)
from vktrace.onnx._files import read_tensor
from vktrace.onnx._ports import Port, printable, read_port
from vktrace.onnx._registry import Operator, find_operator
from vktrace.onnx._values import FLOAT64, Value, declared_dtype, from_declared

# A later version of an operator may mean something else.
NEWEST_OPSET = 29

# An `OpSchema`, whose stubs lack all that concerns functions.
Schema = Any
Opsets = Mapping[str, int]
Attributes = Mapping[str, onnx.AttributeProto]
Initializer = onnx.TensorProto | onnx.SparseTensorProto
_DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


@dataclass(frozen=True, eq=False)
class Step:
    """One node. An empty name stands for an input or an output that is left out."""

    op_type: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    operator: Operator | None = None
    # The body of the model's own function.
    function: Body | None = None
    # The standard's definition in terms of other operators, given the inputs' types.
    expand: Callable[[Sequence[onnx.TypeProto]], Body] | None = None
    # For each input and output, a name that those of one dtype share.
    input_groups: tuple[str, ...] = ()
    output_groups: tuple[str, ...] = ()

    @property
    def subgraphs(self) -> list[Body]:
        return [value for value in self.attributes.values() if isinstance(value, Body)]

    @property
    def reads(self) -> set[str]:
        return set(self.inputs).union(*(body.captures for body in self.subgraphs)) - {""}

    def __str__(self) -> str:
        return f"{self.op_type} node {self.name or next(iter(self.outputs), '')!r}"


@dataclass(frozen=True, eq=False)
class Body:
    """A graph or a function, with its steps in dependency order."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    steps: tuple[Step, ...]
    constants: Mapping[str, Value]
    # The names that it takes from the graphs around it.
    captures: frozenset[str]


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def initializers(graph: onnx.GraphProto) -> dict[str, Initializer]:
    return {x.name: x for x in graph.initializer} | {x.values.name: x for x in graph.sparse_initializer}


def element_type(proto: Initializer) -> int:
    return (proto.values if isinstance(proto, onnx.SparseTensorProto) else proto).data_type


def _groups(formal: Sequence[OpSchema.FormalParameter], count: int, side: str) -> tuple[str, ...]:
    parameters = [formal[min(position, len(formal) - 1)] for position in range(count)]
    return tuple(p.type_str if p.is_homogeneous else f"{side} {n}" for n, p in enumerate(parameters))


def _body(
    inputs: Iterable[str], outputs: Iterable[str], steps: list[Step], constants: dict[str, Value]
) -> Body:
    inputs, outputs = tuple(inputs), tuple(outputs)
    makers = {name: number for number, step in enumerate(steps) for name in step.outputs if name}
    reads = [step.reads for step in steps]
    needs = {number: [makers[x] for x in names if x in makers] for number, names in enumerate(reads)}
    # The standard asks for sorted nodes, but some optimisers do not keep to that.
    if any(earlier >= number for number, found in needs.items() for earlier in found):
        try:
            order = graphlib.TopologicalSorter({number: sorted(found) for number, found in needs.items()})
            steps = [steps[number] for number in order.static_order()]
        except graphlib.CycleError as error:
            raise FileFormatError(f"The model's {steps[error.args[1][0]]} depends on itself.") from None
    captures = frozenset(outputs).union(*reads).difference(inputs, constants, makers, [""])
    return Body(inputs, outputs, tuple(steps), constants, captures)


def pruned(body: Body, outputs: tuple[str, ...]) -> Body:
    """`body` with other outputs, and only the steps that those need."""
    needed, kept = set(outputs), []
    for step in reversed(body.steps):
        if not needed.isdisjoint(step.outputs):
            needed |= step.reads
            kept.append(step)
    return replace(body, outputs=outputs, steps=tuple(reversed(kept)))


class Parser:
    """Parses the parts of one model, and collects their problems so that all are reported together."""

    def __init__(self, path: Path | None = None, functions: Iterable[onnx.FunctionProto] = ()) -> None:
        self.problems: set[str] = set()
        self.uses_float64 = False
        self._path = path
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in functions}
        self._calls: list[tuple[str, str, str]] = []

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            self.problems.add(error.args[0])

    def check(self) -> None:
        if self.problems:
            listing = "".join(f"\n  {printable(problem)}" for problem in sorted(self.problems))
            raise UnsupportedError(f"The model uses what vktrace does not support:{listing}")

    def _note_dtype(self, code: int) -> None:
        self.uses_float64 |= declared_dtype(code) == FLOAT64

    def ports(self, infos: Iterable[onnx.ValueInfoProto]) -> tuple[Port, ...]:
        found = []
        for info in infos:
            found.append(Port(info.name, None, None))
            with self._noting():
                found[-1] = port = read_port(info)
                self.uses_float64 |= port.dtype is not None and port.dtype == FLOAT64
        return tuple(found)

    def tensor(self, proto: Initializer, name: str) -> Value:
        self._note_dtype(element_type(proto))
        return from_declared(read_tensor(proto, self._path), name)

    def main_graph(self, model: onnx.ModelProto) -> Body:
        """Its initializers are left unread, and count among its inputs."""
        graph, opsets = model.graph, _opsets(model.opset_import)
        if opsets.get("", 0) > (known := onnx.defs.onnx_opset_version()):
            self.problems.add(f"operator set {opsets['']}, as onnx {onnx.__version__} ends at {known}")
        stored = initializers(graph)
        for proto in stored.values():
            with self._noting():
                self._note_dtype(element_type(proto))
        steps = [self._step(node, opsets, {}) for node in graph.node]
        body = _body([*(x.name for x in graph.input), *stored], (x.name for x in graph.output), steps, {})
        if body.captures:
            raise FileFormatError(f"The model uses {sorted(body.captures)}, which nothing in it defines.")
        return body

    def _subgraph(self, graph: onnx.GraphProto, opsets: Opsets, bound: Attributes) -> Body:
        constants = {name: self.tensor(proto, name) for name, proto in initializers(graph).items()}
        inputs = [x.name for x in graph.input if x.name not in constants]
        steps = [self._step(node, opsets, bound) for node in graph.node]
        return _body(inputs, (x.name for x in graph.output), steps, constants)

    def function(self, proto: onnx.FunctionProto, opsets: Opsets, given: Attributes) -> Body:
        opsets = {**opsets, **_opsets(proto.opset_import)}
        bound = {**{default.name: default for default in proto.attribute_proto}, **given}
        body = _body(proto.input, proto.output, [self._step(node, opsets, bound) for node in proto.node], {})
        if body.captures:
            raise FileFormatError(f"The function {proto.name} uses {sorted(body.captures)}, which it lacks.")
        return body

    def _attribute(self, name: str, proto: onnx.AttributeProto, opsets: Opsets, bound: Attributes) -> Any:
        try:
            value = onnx.helper.get_attribute_value(proto)
        except ValueError as error:
            raise FileFormatError(f"The attribute {name!r} is damaged: {error}") from None
        if isinstance(value, onnx.GraphProto):
            return self._subgraph(value, opsets, bound)
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return self.tensor(value, name)
        if name in _DTYPE_ATTRIBUTES and isinstance(value, int) and value:
            self._note_dtype(value)
        if proto.type == proto.STRINGS:
            return [item.decode(errors="replace") for item in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _step(self, node: onnx.NodeProto, opsets: Opsets, bound: Attributes) -> Step:
        common = (node.op_type, node.name, tuple(node.input), tuple(node.output))
        given = {
            x.name: bound[x.ref_attr_name] if x.ref_attr_name else x
            for x in node.attribute
            if not x.ref_attr_name or x.ref_attr_name in bound
        }
        key = (_domain(node.domain), node.op_type, node.overload)
        if key in self._calls:
            raise FileFormatError(f"The function {node.op_type} calls itself.")
        if key in self._functions:
            self._calls.append(key)
            body = self.function(self._functions[key], opsets, given)
            self._calls.pop()
            return Step(*common, function=body)
        with self._noting():
            return self._standard_step(node, opsets, given, bound)
        return Step(*common)

    def _standard_step(
        self, node: onnx.NodeProto, opsets: Opsets, given: Attributes, bound: Attributes
    ) -> Step:
        domain = _domain(node.domain)
        if domain not in opsets:
            raise UnsupportedError(
                f"the operator {_full_name(node)}, whose domain the model imports no operator set of"
            )
        opset = opsets[domain]
        label = f"the operator {_full_name(node)}"
        if (added := _contributed.find(_full_name(node), opset)) is not None:
            values = {name: self._attribute(name, x, opsets, bound) for name, x in given.items()}
            _contributed.check(node, added, values, label)
            shared = _contributed.dtype_groups(node, added)
            ends = tuple(node.input), tuple(node.output)
            return Step(node.op_type, node.name, *ends, values, added, None, None, *shared)
        try:
            schema: Schema = onnx.defs.get_schema(node.op_type, opset, domain)
        except (onnx.defs.SchemaError, TypeError):
            raise UnsupportedError(label + _why_unknown(node, opset)) from None
        operator = None if domain else find_operator(node.op_type, opset)
        has_body = schema.has_function or schema.has_context_dependent_function
        if not has_body and (operator is None or schema.since_version > NEWEST_OPSET):
            exists = not domain and find_operator(node.op_type, NEWEST_OPSET)
            raise UnsupportedError(f"{label} of operator set {opset}" if exists else label)
        if schema.since_version > NEWEST_OPSET:
            operator = None
        _check_node(node, schema, given)

        defaults = {name: x.default_value for name, x in schema.attributes.items() if x.default_value.type}
        protos = {**defaults, **given}
        attributes = {name: self._attribute(name, x, opsets, bound) for name, x in protos.items()}
        if operator is not None and (unknown := [name for name in attributes if not operator.accepts(name)]):
            raise UnsupportedError(f"{label} with the attribute {unknown[0]} (operator set {opset})")
        expand = None
        if has_body:
            # A copy, because a part of a message keeps the whole file in memory.
            alone = onnx.NodeProto(op_type=node.op_type, input=node.input, output=node.output, domain=domain)
            for name, proto in protos.items():
                alone.attribute.append(proto)
                alone.attribute[-1].name = name
            expand = functools.partial(_standard_body, schema, alone, opsets)
        groups = (
            _groups(schema.inputs, len(node.input), "in"),
            _groups(schema.outputs, len(node.output), "out"),
        )
        names = tuple(node.input), tuple(node.output)
        return Step(node.op_type, node.name, *names, attributes, operator, None, expand, *groups)


def _full_name(node: onnx.NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if _domain(node.domain) else node.op_type


def _why_unknown(node: onnx.NodeProto, opset: int) -> str:
    """The rest of a refusal, where the operator set is its cause."""
    versions = [
        schema.since_version
        for schema in onnx.defs.get_all_schemas_with_history()
        if (schema.domain, schema.name) == (_domain(node.domain), node.op_type)
    ]
    return f" in operator set {opset}, as it exists only from {min(versions)} on" if versions else ""


def _check_node(node: onnx.NodeProto, schema: Schema, given: Attributes) -> None:
    required = [n for n, x in enumerate(schema.inputs) if x.option == OpSchema.FormalParameterOption.Single]
    if unknown := sorted(given.keys() - schema.attributes.keys()):
        problem = f"has the unknown attribute {unknown[0]!r}"
    elif missing := [name for name, x in schema.attributes.items() if x.required and name not in given]:
        problem = f"lacks the attribute {missing[0]!r}"
    elif wrong := [name for name, x in given.items() if x.type != int(schema.attributes[name].type)]:
        problem = f"has an attribute {wrong[0]!r} of the wrong type"
    elif len(node.input) > schema.max_input or not all(any(node.input[n : n + 1]) for n in required):
        problem = f"cannot take the inputs {list(node.input)}"
    elif not schema.min_output <= len(node.output) <= schema.max_output:
        problem = f"cannot have {len(node.output)} outputs"
    else:
        return
    raise FileFormatError(f"The model's {node.op_type} node {node.name!r} {problem}.")


def _standard_body(
    schema: Schema, node: onnx.NodeProto, opsets: Opsets, types: Sequence[onnx.TypeProto]
) -> Body:
    def nearest(versions: Sequence[int]) -> int:
        return max((v for v in versions if v <= opsets[node.domain]), default=min(versions))

    if schema.has_context_dependent_function:
        data = schema.get_context_dependent_function_with_opset_version(
            nearest(schema.context_dependent_function_opset_versions),
            node.SerializeToString(),
            [type.SerializeToString() for type in types],
        )
    else:
        data = schema.get_function_with_opset_version(nearest(schema.function_opset_versions))
    if not data:
        raise UnsupportedError("The standard does not define it for these inputs and attributes.")
    parser, function = Parser(), onnx.FunctionProto.FromString(data)
    # It names every output that the operator can have, but computes only those that the node asks for.
    function.output[:] = [
        name if wanted else "" for name, wanted in zip(function.output, node.output, strict=False)
    ]
    body = parser.function(function, opsets, {x.name: x for x in node.attribute})
    parser.check()
    return body
