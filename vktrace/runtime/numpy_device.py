"""The NumPy device: the reference in tests, and the fallback where there is no Vulkan."""

import math
from collections.abc import Sequence

import numpy as np

from vktrace.compiler.target import Target
from vktrace.core import reference
from vktrace.core.graph import Graph, remove_dead_nodes
from vktrace.runtime.device import Buffer, Device, Executable


class NumpyBuffer(Buffer):
    __slots__ = ("data",)

    def __init__(self, device: Device, data: np.ndarray) -> None:
        self.device, self.shared, self.data = device, False, data

    @property
    def address(self) -> int:  # type: ignore[override]
        return self.data.ctypes.data

    def read(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        # Arrays with the same bytes may share a buffer.
        if self.data.dtype == dtype and self.data.shape == shape:
            return self.data.view()
        # A padded program's arrays are longer than the caller's.
        flat, count = self.data.reshape(-1).view(dtype), math.prod(shape)
        return (flat[:count] if count <= flat.size else np.resize(flat, count)).reshape(shape)

    def wait(self) -> None:
        """NumPy has finished by the time that a buffer exists."""


class NumpyExecutable(Executable):
    def __init__(self, device: Device, graph: Graph) -> None:
        self.device, self.graph = device, remove_dead_nodes(graph)

    def __call__(self, arguments: Sequence[Buffer | np.ndarray]) -> list[Buffer]:
        # Results may be views of the arguments, so the caller's own arrays are copied first.
        operands = [
            x.read(value.type.shape, value.type.dtype) if isinstance(x, NumpyBuffer) else np.array(x)
            for x, value in zip(arguments, self.graph.inputs, strict=True)
        ]
        results = reference.evaluate(self.graph, operands)
        return [NumpyBuffer(self.device, np.asarray(result, order="C")) for result in results]


class NumpyDevice(Device):
    platform = "numpy"
    name = "NumPy"
    target = Target(int64=True, float64=True)

    def upload(self, host: np.ndarray) -> Buffer:
        return NumpyBuffer(self, np.array(host, order="C"))

    def compile(self, graph: Graph, donated: frozenset[int] = frozenset()) -> Executable:
        return NumpyExecutable(self, graph)
