"""The Vulkan device as the rest of vktrace sees it. It is opened on first use."""

import atexit
import contextlib
import functools
import operator
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vktrace.compiler.device_model import DeviceModel
from vktrace.compiler.pipeline import compile_graph
from vktrace.compiler.program import Kernel, Program
from vktrace.compiler.target import Target
from vktrace.core.errors import ArgumentError, DeviceError
from vktrace.core.graph import Graph
from vktrace.runtime.device import Buffer, Device, KernelStatistics, Timeline
from vktrace.runtime.vulkan import report
from vktrace.runtime.vulkan.adapter import Adapter, find_adapters
from vktrace.runtime.vulkan.calling import CallingExecutable
from vktrace.runtime.vulkan.capabilities import Capabilities, find_capabilities
from vktrace.runtime.vulkan.context import Context
from vktrace.runtime.vulkan.counters import Counters
from vktrace.runtime.vulkan.disk_cache import DiskCache
from vktrace.runtime.vulkan.executable import VulkanExecutable
from vktrace.runtime.vulkan.glsl import find_compilers
from vktrace.runtime.vulkan.guards import GuardedCallingExecutable, GuardedExecutable, GuardedMemory
from vktrace.runtime.vulkan.instance import FORK_MESSAGE, shared_instance
from vktrace.runtime.vulkan.memory import Memory, VulkanBuffer
from vktrace.runtime.vulkan.pipelines import Pipeline, Pipelines
from vktrace.runtime.vulkan.settings import Settings
from vktrace.runtime.vulkan.stepping_down import SteppingDown
from vktrace.runtime.vulkan.stream import Stream
from vktrace.runtime.vulkan.trust import Driver, Load, Trust
from vktrace.runtime.vulkan.tuning import Tuner

# How long exit waits for a daemon thread to let go of a device.
_EXIT_LOCK_SECONDS = 2.0


class _Open(NamedTuple):
    context: Context
    pipelines: Pipelines
    memory: Memory


class VulkanDevice(Device):
    """One logical device. `target`, if given, must ask for no more than the adapter offers."""

    platform = "vulkan"

    def __init__(self, adapter: Adapter, settings: Settings, target: Target | None = None) -> None:
        self.adapter, self.settings = adapter, settings
        self.name, self.kind = adapter.name, adapter.kind
        self.counters = Counters()
        self._target = target
        self._trust: Trust | None = None
        self._capabilities: Capabilities | None = None
        self._open: _Open | None = None
        self._opening = threading.RLock()

    def sibling(self, target: Target | None = None, **settings: object) -> "VulkanDevice":
        """Another logical device on the same hardware, with some fields of `Settings` changed."""
        return VulkanDevice(self.adapter, replace(self.settings, **settings), target)  # type: ignore[arg-type]

    @property
    def capabilities(self) -> Capabilities:
        if self._capabilities is None:
            self.adapter.instance.refuse_if_forked()
            with self._opening:
                self._capabilities = self._capabilities or find_capabilities(
                    self.adapter, self.settings, self.counters
                )
        return self._capabilities

    @property
    def target(self) -> Target:  # type: ignore[override]
        trust, target = self._trust or self.trust, self._target or self.capabilities.target
        return trust.without_faults(target) if trust.faulty else target

    @property
    def trust(self) -> Trust:
        if self._trust is None:
            adapter, capabilities = self.adapter, self.capabilities
            driver = Driver(adapter.driver, adapter.name, adapter.identity, capabilities.compiler.identity)
            target = self._target or capabilities.target
            bench = functools.partial(_bench, adapter, self.settings, target)
            with self._opening:
                self._trust = self._trust or Trust(target, driver, self.settings, bench)
        return self._trust

    @property
    def family(self) -> DeviceModel:
        """Its model before any calibration."""
        return self.capabilities.family

    def target_for(self, model: DeviceModel) -> Target:
        """The target that it would have with this model."""
        offered = find_capabilities(self.adapter, self.settings, self.counters, model).target
        return self.trust.without_faults(offered)

    @property
    def timeline(self) -> Timeline:
        return self._opened().memory.stream

    @property
    def validation_messages(self) -> list[str]:
        """The validation layer's warnings and errors under `VKTRACE_VALIDATE=1`, for the whole process."""
        return self.adapter.instance.validation_messages

    def _opened(self) -> _Open:
        if self._open is None:
            self.adapter.instance.refuse_if_forked()
            with self._opening:
                self._open = self._open or self._start()
        return self._open

    def _start(self) -> _Open:
        context = Context(self.adapter, self.capabilities.features, self.settings, self.counters)
        try:
            pipelines = Pipelines(context, self.capabilities.compiler, self.capabilities.spirv_1_6)
            memory = (GuardedMemory if self.settings.guard else Memory)(self, Stream(context, pipelines))
        except BaseException:
            context.close()
            raise
        opened = _Open(context, pipelines, memory)
        _open_devices.append(opened)
        return opened

    def upload(self, host: np.ndarray) -> VulkanBuffer:
        context, _, memory = self._opened()
        with context.lock:
            return memory.upload(host)

    def compile(self, graph: Graph, donated: frozenset[int] = frozenset()) -> VulkanExecutable:
        return self._compile(graph, donated)

    def compile_tuned(
        self, graph: Graph, donated: frozenset[int], arguments: Sequence[Buffer | np.ndarray]
    ) -> VulkanExecutable:
        self.trust.check_all()
        tuner = Tuner(self.target, self.load, DiskCache(self.settings.cache_folder), self.adapter.identity)
        return self._compile(graph, donated, tuner.tune(graph, arguments))

    def _compile(
        self, graph: Graph, donated: frozenset[int], tuned: Target | None = None
    ) -> VulkanExecutable:
        def lower(change: Callable[[Target], Target]) -> Program:
            return self.trust.compile(lambda: compile_graph(graph, change(tuned or self.target), donated))

        if not self._opened().pipelines.watches_spills:
            return self.load(lower(lambda target: target))
        stepping = SteppingDown(lower, self.build, tuned or self.target)
        cache = DiskCache(self.settings.cache_folder)
        return self.load(stepping.program(cache, self.adapter.identity, self.capabilities.compiler.identity))

    def load(self, program: Program) -> VulkanExecutable:
        """Build a program's pipelines, upload its constants and record it."""
        _, pipelines, memory = self._opened()
        if program.host_calls:
            return (GuardedCallingExecutable if self.settings.guard else CallingExecutable)(
                memory, pipelines, program
            )
        return (GuardedExecutable if self.settings.guard else VulkanExecutable)(memory, pipelines, program)

    @property
    def compiles_as(self) -> object:
        return self.adapter.identity, self.capabilities.compiler.identity, super().compiles_as

    def reload(self, program: Program) -> VulkanExecutable | None:
        target = self.target
        # The process that compiled it may not have checked its tiers.
        self.trust.compile(lambda: program)
        return self.load(program) if self.target == target else None

    def build(self, kernels: Iterable[Kernel]) -> dict[Kernel, Pipeline]:
        """Compile kernels side by side. While the result is held, loading them compiles nothing."""
        return self._opened().pipelines.get(kernels)

    def statistics(self, kernels: Iterable[Kernel]) -> dict[Kernel, KernelStatistics]:
        return self._opened().pipelines.statistics(kernels)

    def describe(self) -> dict[str, str]:
        features = report.describe(self.adapter, self.capabilities, self.target, self.settings)
        return features | {"Tiers": str(self.trust)}

    def details(self) -> dict[str, object]:
        return report.details(self.adapter, self.capabilities, self.target)

    def memory_stats(self) -> dict[str, int]:
        context, _, memory = self._opened()
        with context.lock:
            pool = memory.pool
            return {
                "bytes_in_use": pool.used_bytes,
                "peak_bytes_in_use": pool.note_peak(),
                "scratch_bytes": sum(segment.size for segment in memory.scratch),
                "bytes_reserved": pool.reserved_bytes,
                "peak_bytes_reserved": pool.peak_reserved_bytes,
                "bytes_limit": self.adapter.heap_bytes if pool.limit is None else pool.limit,
            }

    def set_memory_limit(self, limit: int | None) -> None:
        if limit is not None and not (isinstance(limit, int | np.integer) and limit >= 0):
            raise ArgumentError(f"A memory limit is a whole number of bytes or None, but got {limit!r}.")
        context, _, memory = self._opened()
        with context.lock:
            memory.pool.limit = None if limit is None else operator.index(limit)
            if limit is not None and memory.pool.reserved_bytes > limit:
                memory.release_unused()

    def release_memory(self) -> None:
        if self._open is not None and self._open.context.failure is None:
            with self._open.context.lock:
                self._open.memory.release_unused()

    def close(self) -> None:
        """Wait for the device's work and destroy it. Its arrays and executables then raise when used."""
        if self._open not in _open_devices:
            return
        context, pipelines, memory = self._open
        with pipelines.lock, context.lock:
            if context.failure is None:
                memory.stream.drain()
            context.close()
            _open_devices.remove(self._open)


@contextlib.contextmanager
def _bench(adapter: Adapter, settings: Settings, target: Target) -> Iterator[Load]:
    """A device for a tier's trials. Its guards show a result that was not written, or a store gone astray."""
    device = VulkanDevice(adapter, replace(settings, guard=True), target)
    device._opened()  # A failure to open is not the tier's.
    try:
        yield device.load
    finally:
        with contextlib.suppress(DeviceError):  # A trial may be stuck.
            device.close()


def find_devices() -> tuple[VulkanDevice, ...]:
    """The usable Vulkan devices, best first. If there is none, the error says why and names the cure."""
    settings = Settings.from_environment()
    try:
        usable = [adapter for adapter in find_adapters(shared_instance()) if adapter.problem is None]
        next(find_compilers())
    except DeviceError:
        usable = []
    if not usable:
        # The driver and the compiler may both be missing, and the user should hear of both at once.
        raise DeviceError(" ".join(report.find_problems()))
    return tuple(VulkanDevice(adapter, settings) for adapter in usable)


_open_devices: list[_Open] = []


@atexit.register
def _finish_work() -> None:
    """Drivers crash if they are unloaded with work in flight. Devices stay usable for later exit hooks."""
    for context, _, memory in _open_devices:
        if context.lock.acquire(timeout=_EXIT_LOCK_SECONDS):
            try:
                with contextlib.suppress(DeviceError):
                    memory.stream.drain()
            finally:
                context.lock.release()


def _disown_devices() -> None:
    """A forked child has the driver's memory but none of its threads, so any call could hang."""
    for context, _, _ in _open_devices:
        context.failure, context.lock = FORK_MESSAGE, threading.RLock()
    _open_devices.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_devices)
