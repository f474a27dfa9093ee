"""Times each workload under vktrace and under JAX, checks that they agree, and prints the ratios.

python benchmarks/run.py [--only NAME ...] [--no-peer] [--profile] [--json FILE]
"""

import argparse
import importlib
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from workloads import WORKLOADS, Case

# Neither library may fall back to the CPU unnoticed, or take the card's memory from the other.
os.environ.setdefault("VKTRACE_DEVICE", "vulkan")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import vktrace

BATCHES, BATCH_SECONDS, MAX_CALLS = 9, 0.03, 300
# Outputs are compared on at most this many evenly spread rows' worth of elements, to keep the check quick.
MAX_COMPARED = 1 << 22


def median_seconds(lib: Any, call: Callable[[], Any]) -> float:
    """The median over batches of calls, each batch ended by waiting for its last result."""

    def batch(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        lib.block_until_ready(result)
        return (time.perf_counter() - start) / count

    batch(3)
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


def measure(lib: Any, case: Case) -> tuple[dict[str, float], list[np.ndarray]]:
    call = case.call or (lambda: case.function(*case.arguments))
    lib.block_until_ready(case.arguments)
    start = time.perf_counter()
    first = lib.block_until_ready(call())
    figures = {"first_call_s": time.perf_counter() - start}
    outputs = sample(lib, first)
    del first
    return {**figures, "ms": 1e3 * median_seconds(lib, call)}, outputs


def relative_error(ours: list[np.ndarray], theirs: list[np.ndarray]) -> float:
    """The worst over the outputs. It is NaN if any of them is."""
    norm = np.linalg.norm
    return float(np.max([norm((a - b).ravel()) / norm(b.ravel()) for a, b in zip(ours, theirs, strict=True)]))


def run(name: str, peer: Any, profile: bool) -> dict[str, Any]:
    make, target = WORKLOADS[name]
    vktrace.clear_caches()
    case = make(vktrace)
    row, outputs = measure(vktrace, case)
    program = case.function.lower(*case.arguments)
    row |= {"target": target, "dispatches": program.dispatch_count, "barriers": program.barrier_count}
    row["memory_mib"] = (
        sum(program.argument_sizes) + sum(program.result_sizes) + program.scratch_bytes
    ) / 2**20
    if profile:
        print(f"{name}\n{vktrace.profile(case.function, *case.arguments)}\n", file=sys.stderr)
    if peer is not None:
        theirs, expected = measure(peer, make(peer))
        row |= {f"jax_{key}": value for key, value in theirs.items()}
        row |= {"speed": theirs["ms"] / row["ms"], "error": relative_error(outputs, expected)}
        row["agrees"] = row["error"] <= case.tolerance
    return row


COLUMNS = {
    "ms": ("vktrace ms", ".3f"),
    "jax_ms": ("JAX ms", ".3f"),
    "speed": ("JAX / vktrace", ".2f"),
    "target": ("target ms", ".3f"),
    "error": ("difference", ".0e"),
    "first_call_s": ("first call s", ".2f"),
    "jax_first_call_s": ("JAX's first s", ".2f"),
    "memory_mib": ("memory MiB", ".0f"),
    "dispatches": ("dispatches", "d"),
    "barriers": ("barriers", "d"),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), metavar="NAME")
    parser.add_argument("--no-peer", action="store_true", help="skip JAX, and so the check of the outputs")
    parser.add_argument("--profile", action="store_true", help="print each workload's kernels to stderr")
    parser.add_argument("--json", help="also write the figures to this file")
    options = parser.parse_args()
    peer = None if options.no_peer else importlib.import_module("jax")

    vktrace.block_until_ready(vktrace.numpy.ones(8) + 1)  # Opening a device is no part of a first call.
    print(f"vktrace on {vktrace.numpy.ones(8).device.name}")
    if peer is not None:
        peer.block_until_ready(peer.numpy.ones(8) + 1)
        print(f"JAX {peer.__version__} on {peer.devices()[0].device_kind}")
    rows: dict[str, dict[str, Any]] = {}
    for name in options.only:
        row = rows[name] = run(name, peer, options.profile)
        shown = [key for key in COLUMNS if key in row]
        if len(rows) == 1:
            print(
                f"| workload | {' | '.join(COLUMNS[key][0] for key in shown)} |\n|---{'|--:' * len(shown)}|"
            )
        cells = " | ".join(format(row[key], COLUMNS[key][1]) for key in shown)
        print(f"| `{name}` | {cells} |" + ("" if row.get("agrees", True) else " WRONG RESULT"), flush=True)
    if peer is not None:
        for label, names in [("all", list(rows)), ("without mlp_b1", [n for n in rows if n != "mlp_b1"])]:
            if names:
                mean = statistics.geometric_mean(rows[name]["speed"] for name in names)
                print(f"Geometric mean, {label}: {mean:.2f}")
    if options.json:
        with open(options.json, "w") as file:
            json.dump(rows, file, indent=1)
    return 0 if all(row.get("agrees", True) for row in rows.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
