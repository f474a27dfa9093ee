"""The interface that the call path sees of any device."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from vktrace.compiler.program import Dispatch, Kernel, Program
from vktrace.compiler.target import Target
from vktrace.core.errors import UnsupportedError
from vktrace.core.graph import Graph
from vktrace.core.host_constants import pooled_bytes


class KernelStatistics(NamedTuple):
    """What a driver's compiler says of a kernel, in its own units. `None` where it does not say."""

    registers: int | None = None
    # Values that found no register, and go through memory.
    spills: int | None = None
    # An estimate, which compares only within one driver.
    cycles: int | None = None
    subgroup_size: int | None = None
    # Every figure, by the driver's name for it.
    raw: Mapping[str, float] = MappingProxyType({})


class Buffer(ABC):
    """The bytes of one array, on a device. Dropping the last reference frees them."""

    __slots__ = ("device", "shared")
    device: Device
    # Where they are, as the device sees it.
    address: int
    # More than one holder sees these bytes, so they must be copied before an update in place.
    shared: bool

    @abstractmethod
    def read(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Wait for the contents and return them in host memory that no later call changes."""

    def read_into(self, destination: np.ndarray) -> None:
        """Wait for the contents and copy them to a flat array of `uint8`."""
        destination[:] = self.read(destination.shape, destination.dtype)

    @abstractmethod
    def wait(self) -> None:
        """Return once the work that writes this buffer has finished."""


class Timeline:
    """How far a device has come with its submissions, which count from 1. Any thread may ask, with no lock.

    This base is for a device that finishes each call before it returns.
    """

    @property
    def submitted(self) -> int:
        return 0

    @property
    def completed(self) -> int:
        """The last submission that is known to have finished."""
        return 0

    @property
    def counter_query(self) -> tuple[int, int, int]:
        """For C code: the address of `vkGetSemaphoreCounterValue`, and the handles to give it."""
        return 0, 0, 0

    def poll(self, serial: int, seconds: float) -> bool:
        """Whether a submission finishes within a short time, which is not slept through."""
        return True

    def wait(self, serial: int) -> None:
        """Return once a submission, and so every earlier one, has finished."""


# By device and the identity of pooled host memory, for as long as a graph holds that memory.
_constants: dict[tuple[Device, int], Buffer] = {}


class Executable(ABC):
    """A graph that is ready to run on one device."""

    # The kernels that it runs, if it is compiled to any.
    program: Program | None = None

    @abstractmethod
    def __call__(self, arguments: Sequence[Buffer | np.ndarray]) -> list[Buffer]:
        """Start the work and return its outputs, without waiting for it.

        Host arguments have the graph's dtypes, but any strides. They are copied before this returns.
        """

    def profile(
        self, arguments: Sequence[Buffer | np.ndarray], repeats: int = 10
    ) -> list[tuple[Dispatch, float]]:
        """Each dispatch with its median time in seconds."""
        raise UnsupportedError(
            "Only a function that runs on Vulkan, with no debugging in it, can be profiled."
        )

    def statistics(self) -> dict[Kernel, KernelStatistics]:
        """What the driver's compiler says of each of its kernels."""
        return {}


class Device(ABC):
    """Where arrays live and work runs. It has a `name`, and a `platform` of "vulkan" or "numpy"."""

    platform: str
    name: str
    # Such as "discrete GPU". The ranks on a host share out the devices of the best kind.
    kind = "host"
    target: Target

    @property
    def timeline(self) -> Timeline:
        return Timeline()

    @abstractmethod
    def upload(self, host: np.ndarray) -> Buffer:
        """Copy a host array, which may have any strides, to the device."""

    def upload_constant(self, host: np.ndarray) -> Buffer:
        """`upload` for a graph's constant. Those that share memory on the host share one buffer too."""
        shared = pooled_bytes(host)
        if shared is None:
            return self.upload(host)
        key = self, id(shared)
        if (buffer := _constants.get(key)) is None:
            buffer = _constants[key] = self.upload(host)
            buffer.shared = True
            weakref.finalize(shared, _constants.pop, key, None)
        return buffer

    @abstractmethod
    def compile(self, graph: Graph, donated: frozenset[int] = frozenset()) -> Executable:
        """`donated` numbers the inputs whose memory the graph may overwrite."""

    def compile_tuned(
        self, graph: Graph, donated: frozenset[int], arguments: Sequence[Buffer | np.ndarray]
    ) -> Executable:
        """Like `compile`, with whichever kernels are fastest on these arguments."""
        return self.compile(graph, donated)

    @property
    def compiles_as(self) -> object:
        """Equal for two devices, in any process, only if each can run the other's programs."""
        # Models are compared by identity, which no other process shares.
        return asdict(self.target)

    def reload(self, program: Program) -> Executable | None:
        """Load a program that was compiled under an equal `compiles_as`. None if it does not fit."""
        return None

    def statistics(self, kernels: Iterable[Kernel]) -> dict[Kernel, KernelStatistics]:
        """What the driver's compiler says of each kernel. They are compiled for that if need be."""
        return dict.fromkeys(kernels, KernelStatistics())

    def describe(self) -> dict[str, str]:
        """Labelled facts about the device, for people to read."""
        return {"Kind": self.platform}

    def details(self) -> dict[str, object]:
        """What a bug report needs besides the description, as JSON data."""
        return {}

    def memory_stats(self) -> dict[str, int]:
        """Byte counts of the device's own memory. Empty if it has none."""
        return {}

    def set_memory_limit(self, limit: int | None) -> None:
        """Let arrays and scratch take at most `limit` bytes. `None` lifts the limit."""
        raise UnsupportedError(f"{self.name} has no memory of its own to limit.")

    def release_memory(self) -> None:  # noqa: B027
        """Give back the memory that is kept only for reuse."""

    def __repr__(self) -> str:
        return f"Device({self.platform}: {self.name})"
