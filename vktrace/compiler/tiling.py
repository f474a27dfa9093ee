"""How reductions and matrix products are divided among workgroups and invocations."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from vktrace.compiler.target import Target
from vktrace.core.types import ArrayType

# lavapipe 22 ends an invocation's loops after 65,535 iterations in all. These bounds keep well below that.
MAX_ROW_LENGTH = 1 << 19
MAX_STRIDED_ROW_LENGTH = 1 << 14
MAX_DEPTH = 1 << 16


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def power_of_two_above(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def dividing_width(count: int, most: int) -> int:
    """The largest power of two, up to `most`, that divides `count`."""
    return min(count & -count, most)


def workgroup_size(target: Target) -> int:
    return min(256, target.max_invocations)


def _parts(length: int, wanted: int, multiple: int) -> tuple[int, int]:
    """About `wanted` parts and their common length, chosen to divide evenly if something close does."""
    if wanted <= 1:
        return 1, length
    for parts in sorted(range(max(2, wanted * 3 // 4), wanted * 3 // 2 + 1), key=lambda n: abs(n - wanted)):
        if length % (parts * multiple) == 0:
            return parts, length // parts
    each = round_up(ceil_div(length, wanted), multiple)
    return ceil_div(length, each), each


def reduction_parts(rows: int, columns: int, is_strided: bool, target: Target) -> tuple[int, int]:
    """Into how many parts of what length to split rows, so that few outputs still occupy the device."""
    if is_strided:
        groups, worthwhile, shortest, longest = ceil_div(rows, 32), 1024, 128, MAX_STRIDED_ROW_LENGTH
    else:
        groups, worthwhile, shortest, longest = rows, 1 << 16, 4096, MAX_ROW_LENGTH
    wanted = min(8 * target.cores // groups, columns // shortest) if columns > worthwhile else 1
    return _parts(columns, max(wanted, ceil_div(columns, longest)), 8)


class Problem(NamedTuple):
    """`batch` products of [m, k] by [k, n]."""

    batch: int
    m: int
    n: int
    k: int
    dtype: np.dtype
    precision: str

    @staticmethod
    def of(a: ArrayType, b: ArrayType, precision: str) -> Problem:
        return Problem(a.shape[0], a.shape[1], b.shape[2], a.shape[2], a.dtype, precision)

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k


class Tile(NamedTuple):
    """A workgroup's share of a product, and the share of each invocation or subgroup within it."""

    template: str
    m: int
    n: int
    k: int
    part_m: int
    part_n: int

    def count(self, problem: Problem) -> int:
        return problem.batch * ceil_div(problem.m, self.m) * ceil_div(problem.n, self.n)


# From large to small. Larger tiles load less for each multiplication, but there are fewer to go round.
REGISTER_TILES = (
    Tile("matmul_registers", 128, 128, 8, 8, 8),
    Tile("matmul_registers", 64, 64, 16, 4, 4),
    Tile("matmul_registers", 64, 64, 8, 8, 4),
    Tile("matmul_registers", 32, 32, 16, 4, 4),
)


def is_thin(problem: Problem) -> bool:
    """Whether staging tiles in shared memory cannot pay: there is little to reuse, or little work."""
    return min(problem.m, problem.n) <= 8 or problem.flops <= 1 << 25


def choose_tile(problem: Problem, target: Target) -> Tile:
    def fits(tile: Tile) -> bool:
        threads = tile.m * tile.n // (tile.part_m * tile.part_n)
        shared = 2 * tile.k * (tile.m + tile.n + 8) * max(problem.dtype.itemsize, 4)
        return threads <= target.max_invocations and shared <= target.shared_bytes

    tiles = [tile for tile in REGISTER_TILES if fits(tile)] or [Tile("matmul_registers", 32, 32, 8, 4, 4)]
    for tile in tiles:
        is_mostly_used = tile.count(problem) * tile.m * tile.n <= 1.5 * problem.batch * problem.m * problem.n
        if is_mostly_used and tile.count(problem) * max(problem.k // 1024, 1) >= target.cores:
            return tile
    return tiles[-1]


def matmul_parts(problem: Problem, target: Target) -> tuple[int, int]:
    """Into how many parts of what length to split the depth."""
    if is_thin(problem):
        groups = problem.batch * ceil_div(problem.m, 4) * ceil_div(problem.n, 8)
        wanted = min(2 * target.cores // groups, problem.k // 4096)
    else:
        wanted = min(2 * target.cores // choose_tile(problem, target).count(problem), problem.k // 512)
    return _parts(problem.k, max(wanted, ceil_div(problem.k, MAX_DEPTH)), 64)
