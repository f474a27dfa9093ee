"""The device arrays that a traced function closes over, which its graph holds as constants."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vktrace.array import DeviceArray, Placed, from_host
from vktrace.core.graph import Graph
from vktrace.core.primitive import Literal
from vktrace.runtime.device import Device


def _arrays(param: Any) -> Iterator[DeviceArray]:
    if isinstance(param, Literal) and isinstance(param.data, DeviceArray):
        yield param.data
    elif isinstance(param, Graph):
        for node in param.nodes:
            for inner in node.params.values():
                yield from _arrays(inner)
    elif type(param) is tuple:
        for inner in param:
            yield from _arrays(inner)


def captured_places(graph: Graph) -> set[Placed]:
    """Where the arrays are that `graph` and its subgraphs hold."""
    return {array.placed for array in _arrays(graph) if array.placed is not None}


def with_captures_on(device: Device, graph: Graph) -> Graph:
    """`graph`, holding a copy on `device` of each array that is on another."""
    copies: dict[Literal, Literal] = {}

    def moved(param: Any) -> Any:
        if all(array.device is device for array in _arrays(param)):
            return param
        if isinstance(param, Literal):
            if param not in copies:
                assert isinstance(param.data, DeviceArray)
                copies[param] = Literal(from_host(param.data.to_host(), param.type, device), param.type)
            return copies[param]
        if isinstance(param, Graph):
            nodes = (replace(n, params={k: moved(v) for k, v in n.params.items()}) for n in param.nodes)
            return replace(param, nodes=tuple(nodes))
        return tuple(map(moved, param))

    return moved(graph)
