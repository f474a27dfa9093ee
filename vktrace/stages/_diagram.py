"""Draws a model graph in Mermaid."""

from collections.abc import Iterator

from vktrace.core.drawing import mermaid_string
from vktrace.core.errors import ArgumentError
from vktrace.stages._data import FeatureSet, Sampler
from vktrace.stages._foreign import ForeignModel
from vktrace.stages._inference import Shapes, per_sample
from vktrace.stages._nodes import AppliedLoss, ModelNode
from vktrace.stages._topology import Topology
from vktrace.stages._wiring import ROLES, Node

_STYLES = {
    "features": "fill:#e1bee7,stroke:#7b1fa2,color:#000",
    "model": "fill:#1565c0,stroke:#0d47a1,color:#fff",
    "frozen": "fill:#cfe8fc,stroke:#64b5f6,color:#000",
    "merge": "fill:#d6d6d6,stroke:#616161,color:#000",
    "loss": "fill:#c62828,stroke:#8e0000,color:#fff",
    "sampler": "fill:#ffb74d,stroke:#e65100,color:#000",
}
_SECONDS_PER_CYCLE = {"slow": 50, "medium": 20, "fast": 8}


class Diagram(str):
    """Mermaid text, which a notebook shows as a picture."""

    __slots__ = ()

    def _repr_markdown_(self) -> str:
        return f"```mermaid\n{self}\n```"


def _text(*lines: str) -> str:
    return '"' + "<br/>".join(mermaid_string(line)[1:-1] for line in lines) + '"'


def _contents(node: FeatureSet, columns: bool, shapes: bool, splits: bool, overlaps: bool) -> Iterator[str]:
    count, parts = node._figures()
    yield f"rows: {count:,}"
    for role in ROLES if columns or shapes else ():
        listed = [
            f"{name} {list(x.shape[1:])}" if shapes and x.ndim > 1 else name
            for name, x in getattr(node, role).items()
        ]
        if listed:
            yield f"{role}: {', '.join(listed)}"
    if splits:
        yield from (f"{name}: {len(rows):,}" for name, rows in parts.items())
    if overlaps:
        shared = [f"{a} and {b} share {count:,}" for (a, b), count in node.overlaps().items()]
        yield from shared or ["no splits overlap"]


def _style_and_detail(node: Node) -> tuple[str, str]:
    if isinstance(node, ModelNode):
        kind = node.model.backend if isinstance(node.model, ForeignModel) else type(node.model).__name__
        return ("frozen", f"{kind}, frozen") if node.frozen else ("model", kind)
    if isinstance(node, AppliedLoss):
        return "loss", f"weight {node.weight:g}"
    if isinstance(node, Sampler):
        return "sampler", f"batches of {node.batch_size}" + (f" from {node.split}" if node.split else "")
    return "merge", type(node).__name__


def draw(topology: Topology, shapes: Shapes, edges: str, details: dict[str, bool]) -> Diagram:
    if edges != "static" and edges not in _SECONDS_PER_CYCLE:
        raise ArgumentError(f"edges must be one of {['static', *_SECONDS_PER_CYCLE]}, not {edges!r}.")
    # Boxes are numbered, so that no label is ever read as syntax.
    boxes = {node.id: f"n{number}" for number, node in enumerate(topology.order)}
    lines = []
    for node in topology.order:
        if isinstance(node, FeatureSet):
            style, text = "features", _text(node.label, *_contents(node, **details))
        else:
            style, detail = _style_and_detail(node)
            text = _text(node.label, detail)
        lines.append(f"{boxes[node.id]}({text}):::{style}")
        types = shapes.inputs.get(node.id, [])
        for position, reference in enumerate(node.inputs):
            label = f"|{_text(per_sample(types[position]))}|" if position < len(types) else ""
            lines.append(f"{boxes[str(reference.id)]} -->{label} {boxes[node.id]}")
    lines += [f"classDef {name} {style}" for name, style in _STYLES.items()]
    if edges != "static":
        # Mermaid's style sheet defines the keyframes `dash`.
        motion = f"animation:dash {_SECONDS_PER_CYCLE[edges]}s linear infinite"
        lines.append(f"linkStyle default stroke-dasharray:9 5,stroke-dashoffset:896,{motion}")
    return Diagram("\n  ".join(["flowchart TD", *lines]))
