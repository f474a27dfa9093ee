"""Times workloads under one library."""

import importlib
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from operations import OPERATIONS
from workloads import WORKLOADS

# Neither library may fall back to the CPU unnoticed, or take the card's memory up front.
os.environ.setdefault("VKTRACE_DEVICE", "vulkan")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

CASES = WORKLOADS | OPERATIONS
BATCHES, BATCH_SECONDS, MAX_CALLS = 9, 0.03, 300
# An H100 that has stood idle takes a quarter of a second to raise its clock for Vulkan.
WARM_UP_SECONDS = 0.4
# Outputs are compared on about this many elements each, in evenly spread rows, to keep the check quick.
MAX_COMPARED = 1 << 19


class Measured(NamedTuple):
    figures: dict[str, Any]
    outputs: list[np.ndarray]


def median_seconds(lib: Any, call: Callable[[], Any]) -> float:
    """The median time of a call, over batches that each end by waiting for their last result."""

    def batch(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        lib.block_until_ready(result)
        return (time.perf_counter() - start) / count

    start = time.perf_counter()
    while time.perf_counter() < start + WARM_UP_SECONDS:
        batch(8)
    count = min(max(int(BATCH_SECONDS / batch(3)), 2), MAX_CALLS)
    return statistics.median(batch(count) for _ in range(BATCHES))


def sample(lib: Any, result: Any) -> list[np.ndarray]:
    samples = []
    for leaf in lib.tree.leaves(result):
        if leaf.size > MAX_COMPARED:
            rows = leaf.reshape(-1, leaf.shape[-1]) if leaf.ndim > 1 else leaf
            leaf = rows[:: leaf.size // MAX_COMPARED | 1]
        samples.append(np.asarray(leaf).astype(np.float32))
    return samples


def measure(lib: Any, name: str, profile: bool) -> Measured:
    case = CASES[name][0](lib)
    call = case.call or (lambda: case.function(*case.arguments))
    lib.block_until_ready(case.arguments)
    start = time.perf_counter()
    first = lib.block_until_ready(call())
    figures: dict[str, Any] = {"first_call_s": time.perf_counter() - start, "tolerance": case.tolerance}
    outputs = sample(lib, first)
    del first
    figures["ms"] = 1e3 * median_seconds(lib, call)
    if lib.__name__ == "vktrace":
        program = case.function.lower(*case.arguments)
        held = sum(program.argument_sizes) + sum(program.result_sizes) + program.scratch_bytes
        figures |= {"dispatches": program.dispatch_count, "memory_mib": held / 2**20}
        figures["uses_nv2"] = any(each.kernel.name.endswith("nv2") for each in program.dispatches)
    if profile:
        print(f"{name}\n{lib.profile(case.function, *case.arguments)}\n", file=sys.stderr)
    return Measured(figures, outputs)


def measure_all(
    library: str, names: Sequence[str], environment: dict[str, str], profile: bool
) -> tuple[str, dict[str, Measured]]:
    """What the library runs on, and each workload's figures. It is meant for a process of its own."""
    os.environ.update(environment)
    lib = importlib.import_module(library)
    device = lib.block_until_ready(
        lib.numpy.ones(8) + 1
    ).device  # Opening a device is no part of a first call.
    found = {}
    for name in names:
        found[name] = measure(lib, name, profile)
        print(f"{library} {name}: {found[name].figures['ms']:.3f} ms", file=sys.stderr)
        lib.clear_caches()  # So that no first call finds another workload's kernels in memory.
    hardware = (
        ", ".join([device.name, device.describe()["Driver"]]) if library == "vktrace" else device.device_kind
    )
    return f"{library} {lib.__version__} on {hardware}", found
