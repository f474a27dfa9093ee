"""Times a matrix-vector product with float16, int8 and int4 weights that are far larger than any cache.

python benchmarks/quantized.py [--outputs 16384] [--depth 32768] [--rows 1] [--group-size 64]
"""

import argparse
import sys
from typing import Any

import numpy as np
from measuring import median_seconds

import vktrace
from vktrace.quantization import quantize

CHECKED_OUTPUTS = 64


@vktrace.jit
def product(x: vktrace.Array, weights: Any) -> vktrace.Array:
    return x @ weights.T


def difference(result: np.ndarray, x: vktrace.Array, weights: vktrace.Array) -> float:
    """How far `result` is from the product that NumPy finds in float64, relative to its size."""
    expected = np.asarray(x, np.float64) @ np.asarray(weights, np.float64).T
    return float(np.linalg.norm(result - expected) / np.linalg.norm(expected))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"outputs": 16384, "depth": 32768, "rows": 1, "group-size": 64}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    def normal(seed: int, *shape: int) -> vktrace.Array:
        return vktrace.jit(lambda key: vktrace.random.normal(key, shape).astype(np.float16))(
            vktrace.random.key(seed)
        )

    x, dense = normal(0, options.rows, options.depth), normal(1, options.outputs, options.depth)
    checked = np.linspace(0, options.outputs - 1, CHECKED_OUTPUTS).astype(np.int32)
    print(f"{x.type} @ {dense.type}.T on {x.device.name}\n")
    print("| weights | MiB | ms | GB/s | speed | kernel's error | error from float16 weights |")
    print("|---|---:|---:|---:|---:|---:|---:|")
    times, are_right = [], True
    for name, bits in {"float16": 16, "int8": 8, "int4": 4}.items():
        weights = dense if bits == 16 else quantize(dense, bits, group_size=options.group_size)
        result = np.asarray(product(x, weights), np.float64)[:, checked]
        own, whole = (difference(result, x, w[checked]) for w in (weights, dense))
        # A group of normal numbers spans about five deviations, and rounding errs by 0.29 of a level.
        are_right &= own < 2e-3 and whole < 2e-3 + 3 / (2**bits - 1)
        times.append(median_seconds(vktrace, lambda weights=weights: product(x, weights)))
        print(
            f"| {name} | {weights.nbytes / 2**20:.0f} | {1e3 * times[-1]:.3f} "
            f"| {weights.nbytes / times[-1] / 1e9:.0f} | {times[0] / times[-1]:.2f} "
            f"| {own:.0e} | {whole:.0e} |"
        )
    if not are_right:
        print("A result is wrong.", file=sys.stderr)
    return int(not are_right)


if __name__ == "__main__":
    sys.exit(main())
