"""The cost of `all_mean` by size, from device to device: mpiexec -n 2 python benchmarks/exchange.py"""

import argparse
import time

import numpy as np
from mpi4py import MPI

import vktrace
from vktrace import distributed

LEAVES = 16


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
    for kibibytes in options.kibibytes:
        whole, bare = measure(kibibytes, options.repeats)
        lines.append(f"| {kibibytes:,} | {whole:.2f} | {bare:.3f} |")
    if distributed.rank() == 0:
        print("\n".join(lines))


if __name__ == "__main__":
    main()
