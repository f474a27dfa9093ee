"""Compiles and times rows under one library, in this process."""

import contextlib
import importlib
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from cases import Case, Sample, sample
from catalogue import ROWS

# Neither library may fall back to the CPU unnoticed, or take the card's memory up front.
os.environ.setdefault("VKTRACE_DEVICE", "vulkan")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

BATCHES, BATCH_SECONDS, MAX_CALLS = 5, 0.03, 300
# An H100 that has stood idle takes a quarter of a second to raise its clock for Vulkan.
WARM_UP_SECONDS = 0.3

Figures = dict[str, Any]


class Backend(NamedTuple):
    """What a process is fixed to when it starts."""

    library: str
    environment: tuple[tuple[str, str], ...] = ()


class Configuration(NamedTuple):
    backend: Backend
    precision: str | None = None


# With no platform named, JAX takes its best one, which is never the plugin.
PEER = Backend("jax", (("JAX_PLATFORMS", ""),))
PLUGIN = Backend("jax", (("JAX_PLATFORMS", "vulkan"),))
OWN = Backend("vktrace")
CONFIGURATIONS = {
    "jax": Configuration(PEER),
    "jax_highest": Configuration(PEER, "highest"),
    "vktrace": Configuration(OWN),
    "tf32": Configuration(OWN, "tensorfloat32"),
    "plugin": Configuration(PLUGIN),
    "khr": Configuration(Backend("vktrace", (("VKTRACE_MATMUL", "khr"),))),
}


class Job(NamedTuple):
    row: str
    configuration: str

    @property
    def backend(self) -> Backend:
        return CONFIGURATIONS[self.configuration].backend


def median_seconds(lib: Any, call: Callable[[], Any], brief: bool = False) -> float:
    """The median time of a call, over batches that each end by waiting for their last result."""

    def batch(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        lib.block_until_ready(result)
        return (time.perf_counter() - start) / count

    seconds = batch(1)
    if brief:
        return seconds
    warm = time.perf_counter() + WARM_UP_SECONDS
    while True:
        count = min(max(int(BATCH_SECONDS / seconds), 2), MAX_CALLS)
        if time.perf_counter() >= warm:
            return statistics.median(batch(count) for _ in range(BATCHES))
        seconds = batch(count)


class Bench:
    """Holds compiled rows, so that they can be timed once every other process has finished compiling."""

    def __init__(self, backend: Backend, small: bool) -> None:
        os.environ.update(backend.environment)
        self.backend, self.small = backend, small
        self.lib = importlib.import_module(backend.library)
        # Opening a device is no part of a first call.
        device = self.lib.block_until_ready(self.lib.numpy.ones(8) + 1).device
        own = backend.library == "vktrace"
        hardware = f"{device.name}, {device.describe()['Driver']}" if own else device.device_kind
        route = " through the plugin" if backend == PLUGIN else ""
        self.title = f"{backend.library} {self.lib.__version__}{route} on {hardware}"
        self.cases: dict[Job, Case] = {}

    @contextlib.contextmanager
    def _options(self, job: Job) -> Iterator[None]:
        precision = CONFIGURATIONS[job.configuration].precision
        with self.lib.default_matmul_precision(precision), self.lib.enable_x64(ROWS[job.row].needs_x64):
            yield

    def first_call(self, job: Job) -> tuple[Figures, list[Sample]]:
        with self._options(job):
            case = ROWS[job.row].make(self.lib, self.small)
            self.lib.block_until_ready(case.arguments)
            start = time.perf_counter()
            result = self.lib.block_until_ready(_call_of(case)())
            figures = {"first_call_s": time.perf_counter() - start, "device": self.title}
            if self.backend.library == "vktrace":
                program = case.function.lower(*case.arguments)
                held = sum(program.argument_sizes) + sum(program.result_sizes) + program.scratch_bytes
                figures |= {"dispatches": program.dispatch_count, "memory_mib": held / 2**20}
                figures["uses_nv2"] = any(each.kernel.name.endswith("nv2") for each in program.dispatches)
        self.cases[job] = case
        return figures, sample(self.lib, case, result)

    def steady_calls(self, job: Job) -> Figures:
        with self._options(job):
            return {"ms": 1e3 * median_seconds(self.lib, _call_of(self.cases[job]), brief=self.small)}

    def profile(self, job: Job) -> str:
        profiler = importlib.import_module("vktrace.jax_plugin" if self.backend == PLUGIN else "vktrace")
        case = self.cases[job]
        with self._options(job):
            return str(profiler.profile(case.function, *case.arguments))


def _call_of(case: Case) -> Callable[[], Any]:
    return case.call or (lambda: case.function(*case.arguments))
