"""The interface that the call path sees of any device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from vktrace.compiler.target import Target
from vktrace.core.graph import Graph


class Buffer(ABC):
    """The bytes of one array, on a device. Dropping the last reference frees them."""

    __slots__ = ("device", "shared")
    device: Device
    # More than one holder sees these bytes, so they must be copied before an update in place.
    shared: bool

    @abstractmethod
    def read(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Wait for the contents and return them in host memory that no later call changes."""

    @abstractmethod
    def wait(self) -> None:
        """Return once the work that writes this buffer has finished."""


class Executable(ABC):
    """A graph that is ready to run on one device."""

    @abstractmethod
    def __call__(self, arguments: Sequence[Buffer | np.ndarray]) -> list[Buffer]:
        """Start the work and return its outputs, without waiting for it.

        Host arguments have the graph's dtypes, but any strides. They are copied before this returns.
        """


class Device(ABC):
    platform: str
    name: str
    target: Target

    @abstractmethod
    def upload(self, host: np.ndarray) -> Buffer:
        """Copy a host array, which may have any strides, to the device."""

    @abstractmethod
    def compile(self, graph: Graph, donated: frozenset[int] = frozenset()) -> Executable:
        """`donated` numbers the inputs whose memory the graph may overwrite."""

    def __repr__(self) -> str:
        return f"Device({self.platform}: {self.name})"
