"""How a family that was never timed gets its model, and the model for a device that is not recognised.

Peak rates and bandwidths are the makers' own, for one common chip of the family. Tiles, and the sizes that
depend on registers, are those for which the family's compiler spills nothing. Other figures are the H100's.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from vktrace.compiler.device_model import H100, DeviceModel, Speed, Tile

# The cost of a unit of work, by a tile's sizes, as `benchmarks/other_chips.py --tiles` lists it.
Cycles = Mapping[tuple[int, int, int, int, int], float]

_H100_TERAFLOPS = 67
# What the best tile would reach if its loads were free, and how much faster the cache is than memory.
_SHARE_OF_PEAK = 0.7
_CACHE_SPEEDUP = 2
# Beside its totals and as many operands.
_OTHER_REGISTERS = 40
_MOST_RESIDENT = 10


class Specimen(NamedTuple):
    """The chip that stands for a family."""

    cores: int
    gigabytes_per_second: float
    # In float32, and in matrices of float16.
    teraflops: float
    matrix_teraflops: float = 0
    registers_per_core: int = 1 << 16


def _speeds(template: str, cycles: Cycles, chip: Specimen, subgroup: int) -> dict[Tile, Speed]:
    """A flop takes the time of its cycles, and of its share of the tile's loads."""
    peak, itemsize, lanes = (
        (chip.teraflops, 4, 1) if template == "matmul_registers" else (chip.matrix_teraflops, 2, subgroup)
    )
    speeds = {}
    for sizes, count in cycles.items():
        tile = Tile(template, *sizes)
        multiplying = count / min(cycles.values()) / (_SHARE_OF_PEAK * peak)
        loaded = itemsize * (tile.m + tile.n) / (2 * tile.m * tile.n)
        loading = 1e3 * loaded / (_CACHE_SPEEDUP * chip.gigabytes_per_second)
        registers = 2 * tile.m * tile.n + _OTHER_REGISTERS * tile.parts * lanes
        resident = min(max(round(chip.registers_per_core / registers), 1), _MOST_RESIDENT)
        speeds[tile] = Speed(1 / (multiplying + loading), resident)
    return speeds


def scaled_from_h100(cores: int, bandwidth: float, arithmetic: float, of_h100: float) -> dict[str, Any]:
    """The fields of a model that follow from a device's rates, whether its maker's or measured.

    `bandwidth` is in bytes per microsecond. `arithmetic` and `of_h100` are whole devices' rates, in one unit.
    """
    # One core's rate, and the bytes that arrive for each operation, against the H100's.
    core = arithmetic / cores / (of_h100 / H100.cores)
    balance = bandwidth / arithmetic / (H100.bytes_per_microsecond / of_h100)
    return {
        "cores": cores,
        "assumed_cores": cores,
        "bytes_per_microsecond": bandwidth,
        "bytes_per_addition": H100.bytes_per_addition * balance,
        "bytes_per_pair_addition": H100.bytes_per_pair_addition * balance,
        "results_per_microsecond": max(round(H100.results_per_microsecond * core), 1),
        "operations_per_microsecond": H100.operations_per_microsecond * core,
    }


def estimated(
    name: str, chip: Specimen, registers: Cycles, matrices: Cycles | None = None, **fields: Any
) -> DeviceModel:
    """A family with no tiles for `matrices` does not use them."""
    bandwidth, subgroup = chip.gigabytes_per_second * 1e3, fields.get("subgroup_size", H100.subgroup_size)
    tiles = _speeds("matmul_registers", registers, chip, subgroup)
    scaled: dict[str, Any] = {
        **scaled_from_h100(chip.cores, bandwidth, chip.teraflops, _H100_TERAFLOPS),
        "registers_per_core": chip.registers_per_core,
        "tiles": tiles | _speeds("matmul_khr", matrices or {}, chip, subgroup),
        "uses_matrices": bool(matrices),
        "slices_per_round": 1,
        "most_unrolled_nodes": 300,
        "share_for_weights": 3 / 8,
        "cache_bytes": 32 << 10,
        # What ggml allows AMD's small RDNA cards, which met the watchdog with more.
        "largest_dispatch_load": 1,
        "submission_flops_per_core": 2e9,
        "submission_bytes_per_core": 2e8,
    }
    return replace(H100, name=name, **(scaled | fields))


# And what it allows the small GCN cards.
SMALL_SUBMISSIONS: dict[str, Any] = {"submission_flops_per_core": 5e8, "submission_bytes_per_core": 1e8}
# For a device that gives an invocation at most 128 registers.
FEW_REGISTERS: dict[str, Any] = {
    "most_totals": 32,
    "usual_totals": 32,
    "most_row_elements": 16,
    "usual_row_elements": 8,
    "portable_attention": (8, 128),
    "radix_tile": (16, 8),
    "depthwise_strip": (4, 16),
    "decoding": (1, 2, 128),
    "attention_on_subgroups": ((8, 16), (4, 16)),
    "largest_workgroup": 512,
}

# A laptop's GPU with few registers, whose cycles are the Iris Xe's and the B580's. A fast device loses some
# speed to that until it is calibrated, and a slow one survives.
UNKNOWN = estimated(
    "unknown",
    Specimen(cores=16, gigabytes_per_second=60, teraflops=2, matrix_teraflops=8),
    registers={
        (64, 64, 8, 8, 4): 12547,
        (64, 64, 8, 4, 4): 15140,
        (32, 32, 16, 4, 4): 16723,
        (32, 32, 8, 4, 4): 15702,
    },
    matrices={(128, 64, 32, 16, 16): 15408, (64, 64, 32, 16, 16): 15424, (32, 32, 32, 16, 16): 16387},
    **FEW_REGISTERS,
    **SMALL_SUBMISSIONS,
)
