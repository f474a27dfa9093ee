"""Padding's rules for loops and branches. Their bodies are padded too, and take the lengths as constants."""

from collections.abc import Callable, Sequence
from typing import Any

from vktrace.core.graph import Graph, uses
from vktrace.core.tensor import Tensor
from vktrace.core.tracing import trace
from vktrace.core.types import ArrayType
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.transforms.branches import cond_p
from vktrace.transforms.loops import scan_p, while_p
from vktrace.transforms.padding.arrays import Padded, compact
from vktrace.transforms.padding.lengths import Length, NoRule, Size
from vktrace.transforms.padding.moving import Site, rule
from vktrace.transforms.padding.outline import Outline


def _run(site: Site, body: Outline, tensors: Sequence[Tensor], shapes: Sequence[Any]) -> list[Tensor]:
    return [compact(x).tensor for x in site.run(body, list(map(Padded.plain, tensors, shapes)))]


def _closed(
    functions: Sequence[Callable[..., list[Tensor]]], types: Sequence[ArrayType]
) -> tuple[list[Graph], list[Tensor]]:
    """Graphs that all take the same captured tensors first, and those tensors."""
    traces = [trace(function, types) for function in functions]
    captured = {x.value: x for each in traces for x in each.captured}

    def taking_all(graph: Graph, own: Sequence[Any]) -> Graph:
        def call(*inputs: Tensor) -> list[Tensor]:
            known = dict(zip(captured, inputs, strict=False))
            return graph.apply([*(known[x.value] for x in own), *inputs[len(captured) :]])

        return trace(call, [*(value.type for value in captured), *types]).graph

    return [taking_all(*each) for each in traces], list(captured.values())


def _in_bodies(
    site: Site, bodies: Sequence[Outline], operands: Sequence[Padded]
) -> tuple[list[Graph], list[Tensor]]:
    """The padded bodies, and their arguments."""
    shapes, tensors = [x.shape for x in operands], [compact(x).tensor for x in operands]
    functions = [lambda *inputs, body=body: _run(site, body, inputs, shapes) for body in bodies]
    graphs, captured = _closed(functions, [x.type for x in tensors])
    return graphs, [*captured, *tensors]


@rule(cond_p)
def _cond(site: Site, index: Padded, *operands: Padded, branches: tuple[Outline, ...]) -> list[Padded]:
    graphs, arguments = _in_bodies(site, branches, operands)
    results = cond_p.bind([index.tensor, *arguments], {"branches": tuple(graphs)})
    return list(map(Padded.plain, results, site.shapes))


@rule(while_p)
def _while(
    site: Site, *operands: Padded, condition: Outline, body: Outline, const_count: int
) -> list[Padded]:
    (test, step), arguments = _in_bodies(site, (condition, body), operands)
    params = {"condition": test, "body": step, "const_count": const_count + len(arguments) - len(operands)}
    return list(map(Padded.plain, while_p.bind(arguments, params), site.shapes))


@rule(scan_p)
def _scan(
    site: Site,
    *operands: Padded,
    body: Outline,
    length: Size,
    const_count: int,
    carry_count: int,
    **params: Any,
) -> list[Padded]:
    """Steps in the padding run too, and hand on the carry that they got."""
    if isinstance(length, Length) and uses(body.graph, [while_p]):
        raise NoRule("holds a while_loop, which might never end on padding")
    count, first_stacked = site.room.reserve(length), const_count + carry_count
    tensors = [compact(x).tensor for x in operands]
    shapes = [x.shape[number >= first_stacked :] for number, x in enumerate(operands)]
    if isinstance(length, Length):
        tensors.append(views.iota([count]) < length.value)

    def step(*inputs: Tensor) -> list[Tensor]:
        results = _run(site, body, inputs[: len(shapes)], shapes)
        for number, old in enumerate(inputs[const_count:first_stacked] if isinstance(length, Length) else ()):
            results[number] = ew.select(views.broadcast_to(inputs[-1], old.shape), results[number], old)
        return results

    types = [x.type.with_shape(x.shape[number >= first_stacked :]) for number, x in enumerate(tensors)]
    (graph,), captured = _closed([step], types)
    counts = {"length": count, "const_count": const_count + len(captured), "carry_count": carry_count}
    results = scan_p.bind([*captured, *tensors], {"body": graph, **counts, **params})
    return list(map(Padded.plain, results, site.shapes))
