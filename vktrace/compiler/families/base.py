"""How a family that was never timed gets its model, and the model for a device that is not recognised.

Peak rates and bandwidths are the makers' own, for one common chip of the family. Tiles and sizes are those
that the family's compiler fits into registers. Every other figure is the H100's.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vktrace.compiler.device_model import H100, DeviceModel, Speed, Tile

_H100_TERAFLOPS = 67


def tiles(
    template: str, teraflops: float, shares: Mapping[tuple[int, ...], tuple[float, int]]
) -> dict[Tile, Speed]:
    """`shares` has each tile's share of the peak rate, and the workgroups that a core holds."""
    return {
        Tile(f"matmul_{template}", *sizes): Speed(share * teraflops, resident)
        for sizes, (share, resident) in shares.items()
    }


def estimated(
    name: str, cores: int, teraflops: float, gigabytes_per_second: float, **fields: Any
) -> DeviceModel:
    """The model of a chip with these cores, this rate in float32 and this bandwidth."""
    bandwidth = gigabytes_per_second * 1e3
    core = teraflops / cores / (_H100_TERAFLOPS / H100.cores)
    balance = bandwidth / teraflops / (H100.bytes_per_microsecond / _H100_TERAFLOPS)
    scaled: dict[str, Any] = {
        "assumed_cores": cores,
        "bytes_per_microsecond": bandwidth,
        "bytes_per_addition": H100.bytes_per_addition * balance,
        "bytes_per_pair_addition": H100.bytes_per_pair_addition * balance,
        "results_per_microsecond": round(H100.results_per_microsecond * core),
        "operations_per_microsecond": H100.operations_per_microsecond * core,
        "cache_bytes": 32 << 10,
        "submission_flops_per_core": 2e9,
        "submission_bytes_per_core": 2e8,
        "largest_dispatch_load": 1,
    }
    return replace(H100, name=name, cores=cores, **(scaled | fields))


# Parts that need few registers.
SMALL_REGISTER_TILES = {
    (64, 64, 8, 8, 4): (0.40, 4),
    (64, 64, 16, 4, 4): (0.36, 4),
    (32, 32, 16, 4, 4): (0.24, 8),
    (32, 32, 8, 4, 4): (0.18, 8),
}
SMALL_MATRIX_TILES = {
    (64, 64, 32, 32, 32): (0.35, 4),
    (64, 64, 32, 16, 16): (0.22, 2),
    (32, 32, 32, 16, 16): (0.14, 8),
}

# A laptop's GPU with few registers. A fast one loses some speed to that, and a slow one survives.
UNKNOWN = estimated(
    "unknown",
    cores=16,
    teraflops=2,
    gigabytes_per_second=60,
    tiles=tiles("registers", 2, SMALL_REGISTER_TILES) | tiles("khr", 8, SMALL_MATRIX_TILES),
    most_totals=64,
    usual_totals=32,
    most_row_elements=16,
    usual_row_elements=8,
    portable_attention=(8, 128),
    submission_flops_per_core=5e8,
    submission_bytes_per_core=1e8,
)
