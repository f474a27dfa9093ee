"""Shows a graph as text, Mermaid or DOT."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vktrace.core.graph import Graph, Node


def _subgraphs(param: Any) -> list[Graph]:
    return [item for item in (param if isinstance(param, tuple) else (param,)) if hasattr(item, "nodes")]


def _operation(node: Node) -> str:
    shown = [f"{name}={param}" for name, param in node.params.items() if not _subgraphs(param)]
    return node.primitive.name + (f"[{', '.join(shown)}]" if shown else "")


def to_text(graph: Graph) -> str:
    lines = []
    for node in graph.nodes:
        operands = ", ".join(value.name for value in node.inputs)
        lines.append(f"{', '.join(map(str, node.outputs))} = {_operation(node)}({operands})")
        for name, param in node.params.items():
            lines += [textwrap.indent(f"{name} = {to_text(inner)}", "  ") for inner in _subgraphs(param)]
    lines.append(f"return {', '.join(value.name for value in graph.outputs)}")
    return f"graph({', '.join(map(str, graph.inputs))}):\n" + textwrap.indent("\n".join(lines), "  ")


def _boxes(graph: Graph) -> Iterator[tuple[str, str, list[tuple[str, str]]]]:
    """For each box: its id, its label, and the origin and label of each arrow into it."""
    origin = {}
    for number, value in enumerate(graph.inputs):
        origin[value] = f"in{number}"
        yield origin[value], str(value), []
    for number, node in enumerate(graph.nodes):
        origin.update(dict.fromkeys(node.outputs, f"op{number}"))
        yield f"op{number}", _operation(node), [(origin[x], str(x.type)) for x in node.inputs]
    for number, value in enumerate(graph.outputs):
        yield f"out{number}", value.name, [(origin[value], str(value.type))]


def mermaid_string(text: str) -> str:
    """`text` quoted, with everything that Mermaid or HTML could read as markup written as an entity."""
    # Mermaid looks for `$$`, `\n`, icons and its own stand-ins for entities after decoding. An invisible
    # word joiner breaks those up.
    text = re.sub(r"(\$(?=\$)|\\(?=n)|:(?=fa-)|ﬂ(?=°)|¶(?=ß))", "\\1\u2060", text or " ")
    escaped = "".join(c if c.isalnum() or c in " ,.=" else f"#{ord(c)};" for c in text)
    # It takes any line with `direction LR` in it for a command, even between quotes.
    return '"' + escaped.replace("direction ", "direction#32;") + '"'


def dot_string(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;").replace("\n", "\\n")
    return f'"{escaped}"'


def to_mermaid(graph: Graph) -> str:
    lines = ["flowchart TD"]
    for box, label, arrows in _boxes(graph):
        opening, closing = ("[", "]") if box.startswith("op") else ("([", "])")
        lines.append(f"  {box}{opening}{mermaid_string(label)}{closing}")
        lines += [f"  {origin} -->|{mermaid_string(text)}| {box}" for origin, text in arrows]
    return "\n".join(lines)


def to_dot(graph: Graph) -> str:
    lines = ["digraph {"]
    for box, label, arrows in _boxes(graph):
        lines.append(
            f"  {box} [label={dot_string(label)}, shape={'box' if box.startswith('op') else 'oval'}];"
        )
        lines += [f"  {origin} -> {box} [label={dot_string(text)}];" for origin, text in arrows]
    return "\n".join([*lines, "}"])
