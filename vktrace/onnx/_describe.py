"""Shows an ONNX file as a summary, as Mermaid or as DOT. That takes no device."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from vktrace.core.drawing import dot_string, mermaid_string
from vktrace.onnx import _roles
from vktrace.onnx._files import Source, read_model
from vktrace.onnx._parser import Body, Parser, initializers
from vktrace.onnx._ports import Port, printable
from vktrace.onnx._registry import choose

# A box's id, its label, and the ids of the boxes that point to it.
Box = tuple[str, str, list[str]]


def _boxes(body: Body, inputs: Sequence[Port], outputs: Sequence[Port]) -> Iterator[Box]:
    """Initializers and constants are left out, because they would outnumber the rest."""
    origin = {port.name: f"in{number}" for number, port in enumerate(inputs)}
    yield from ((origin[port.name], str(port), []) for port in inputs)
    for number, step in enumerate(body.steps):
        if step.op_type != "Constant":
            yield f"op{number}", step.op_type, sorted({origin[x] for x in step.reads if x in origin})
            origin.update(dict.fromkeys(step.outputs, f"op{number}"))
    for number, port in enumerate(outputs):
        yield f"out{number}", str(port), [origin[port.name]] if port.name in origin else []


def _mermaid(boxes: Iterator[Box]) -> Iterator[str]:
    yield "flowchart TD"
    for box, label, origins in boxes:
        opening, closing = ("[", "]") if box.startswith("op") else ("([", "])")
        yield f"  {box}{opening}{mermaid_string(label)}{closing}"
        yield from (f"  {origin} --> {box}" for origin in origins)


def _dot(boxes: Iterator[Box]) -> Iterator[str]:
    yield "digraph {"
    for box, label, origins in boxes:
        yield f"  {box} [label={dot_string(label)}, shape={'box' if box.startswith('op') else 'oval'}];"
        yield from (f"  {origin} -> {box};" for origin in origins)
    yield "}"


def _operators(body: Body) -> Counter[str]:
    counts = Counter(step.op_type for step in body.steps)
    return sum((_operators(inner) for step in body.steps for inner in step.subgraphs), counts)


def describe(source: Source, format: str = "summary") -> str:
    """A model's `"summary"`, or its nodes as `"mermaid"` or `"dot"`. The model need not be supported.

    >>> print(vktrace.onnx.describe("classifier.onnx"))  # doctest: +SKIP
    """
    draw = choose("format", format, {"summary": None, "mermaid": _mermaid, "dot": _dot})
    proto, path = read_model(source)
    parser, stored = Parser(path, proto.functions), initializers(proto.graph)
    inputs = parser.ports(x for x in proto.graph.input if x.name not in stored)
    outputs, body = parser.ports(proto.graph.output), parser.main_graph(proto)
    if draw is not None:
        return "\n".join(map(printable, draw(_boxes(body, inputs, outputs))))

    static, counts = _roles.static_names(body, inputs, stored), _operators(body)
    opsets = ", ".join(f"{entry.domain or 'ai.onnx'} {entry.version}" for entry in proto.opset_import)
    lines = [
        f"Producer: {f'{proto.producer_name} {proto.producer_version}'.strip() or 'unknown'}",
        f"Operator sets: {opsets}",
        f"Initializers: {len(stored):,}, with {sum(math.prod(x.dims) for x in stored.values()):,} elements",
        "Inputs:",
        *(f"  {port}{' (static)' * (port.name in static)}" for port in inputs),
        "Outputs:",
        *(f"  {port}" for port in outputs),
        f"Nodes: {counts.total():,}",
        *(f"  {name:<24}{count:>6,}" for name, count in counts.most_common()),
    ]
    if parser.problems:
        lines += ["Unsupported:", *(f"  {problem}" for problem in sorted(parser.problems))]
    return "\n".join(map(printable, lines))
