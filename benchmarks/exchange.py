"""The cost of `all_mean` by size, from device to device: mpiexec -n 2 python benchmarks/exchange.py"""

import argparse
import time

import numpy as np
from mpi4py import MPI

import vktrace
from vktrace import distributed

LEAVES = 16
# Megabytes of gradients, and the milliseconds of a step.
MODELLED = [(3.4, 2), (100, 100), (100, 400)]
RING_OF_EIGHT, NETWORK_GB_PER_SECOND = 1.75, 12.5


def best_milliseconds(exchange, repeats):
    exchange()  # The first call compiles.
    seconds = []
    for _ in range(repeats):
        distributed.barrier()
        start = time.perf_counter()
        exchange()
        seconds.append(time.perf_counter() - start)
    return 1000 * min(seconds)


def measure(kibibytes, repeats):
    flat = np.ones(256 * kibibytes, np.float32)
    gradients, total = vktrace.device_put(np.split(flat, LEAVES)), np.empty_like(flat)
    whole = best_milliseconds(lambda: vktrace.block_until_ready(distributed.all_mean(gradients)), repeats)
    return whole, best_milliseconds(lambda: MPI.COMM_WORLD.Allreduce(flat, total), repeats)


def scaling_model(times, ranks):
    """The model of docs/distributed.md, from the milliseconds of `all_mean` and of MPI alone by KiB."""
    fixed, (whole, bare), megabytes = times[min(times)][0], times[max(times)], max(times) * 1024 / 1e6
    if ranks < 2 or whole <= fixed + bare:
        return ["A model of scaling needs two ranks, a small size and a large one."]
    # A megabyte in a millisecond is a GB/s.
    host, ring = 2 * megabytes / (whole - fixed - bare), 2 * (ranks - 1) / ranks * megabytes / bare
    lines = [
        f"`fixed` is {fixed:.2f} ms, `host` {host:.2g} GB/s and `ring` {ring:.2g} GB/s.\n",
        "| Gradients | Step `C` | 8 GPUs: `T`, gain | 64 GPUs: `T`, gain |",
        "|---:|---:|---:|---:|",
    ]
    for size, step in MODELLED:
        on_one_host = fixed + 2 * size / host + RING_OF_EIGHT * size / ring
        costs = {8: on_one_host, 64: on_one_host + RING_OF_EIGHT * size / NETWORK_GB_PER_SECOND}
        cells = (f"{cost:.3g} ms, {gpus * step / (step + cost):.2g}" for gpus, cost in costs.items())
        lines.append(f"| {size} MB | {step} ms | {' | '.join(cells)} |")
    return lines


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kibibytes", type=int, nargs="+", default=[4, 64, 1024, 16384])
    parser.add_argument("--repeats", type=int, default=20)
    options = parser.parse_args()
    lines = [
        f"{distributed.size()} ranks, the first on {vktrace.numpy.zeros(()).device.name}; {LEAVES} leaves\n",
        "| Size (KiB) | `all_mean` (ms) | MPI alone (ms) |",
        "|---:|---:|---:|",
    ]
    times = {kibibytes: measure(kibibytes, options.repeats) for kibibytes in options.kibibytes}
    for kibibytes, (whole, bare) in times.items():
        lines.append(f"| {kibibytes:,} | {whole:.2f} | {bare:.3f} |")
    if distributed.rank() == 0:
        print("\n".join([*lines, "", *scaling_model(times, distributed.size())]))


if __name__ == "__main__":
    main()
