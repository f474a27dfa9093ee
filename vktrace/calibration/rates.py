"""Measures what a dispatch costs, how fast memory and arithmetic are, and how many cores there are."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from vktrace import nn
from vktrace.calibration.bench import Bench, Case, Trial, unsplit
from vktrace.compiler.codegen.library import read_kernel_file
from vktrace.compiler.device_model import H100, DeviceModel
from vktrace.compiler.families.base import scaled_from_h100
from vktrace.compiler.sizes import workgroup_size
from vktrace.compiler.target import Target
from vktrace.core.dtypes import FLOAT32
from vktrace.core.errors import DeviceError
from vktrace.core.types import ArrayType
from vktrace.transforms.user_kernel import kernel

# What one invocation does in the probes of arithmetic and of the cache.
MULTIPLY_ADDS = 8192
LOADS = 1024
# So many pieces of 2 KiB overflow a core's cache, and fit the device's. It is a prime.
CACHED_PIECES = 509
CACHE_SIZES = tuple(size << 10 for size in (8, 16, 32, 64, 96, 128, 192, 256, 384, 512))
# Work grows while the next size would take less than this many microseconds.
LONGEST_PROBE = 50_000
# A submission holds this many microseconds of work at full speed. Watchdogs allow a hundred times as long.
SUBMISSION_TIME = 20_000
# Tiles reach about this share of the peak rate.
USUAL_EFFICIENCY = 2 / 3


class Rates(NamedTuple):
    """Times are in microseconds."""

    # A kernel that does nothing, and a small one, each with its barrier.
    empty_time: float
    dispatch_time: float
    bytes_per_microsecond: float
    flops_per_microsecond: float
    cores: int
    cache_bytes: int
    # How much longer a workgroup waits for what is in no cache.
    miss_time: float

    def fields(self) -> dict[str, Any]:
        """Those of a model that follow from these figures."""
        flops, moved = self.flops_per_microsecond, self.bytes_per_microsecond
        h100_flops = 2 * H100.operations_per_microsecond * H100.cores
        return {
            **scaled_from_h100(self.cores, moved, flops, h100_flops),
            "dispatch_time": self.dispatch_time,
            "cache_bytes": self.cache_bytes,
            "submission_flops_per_core": max(SUBMISSION_TIME * USUAL_EFFICIENCY * flops / self.cores, 1e8),
            "submission_bytes_per_core": max(SUBMISSION_TIME * moved / self.cores, 1e7),
        }


def measure(bench: Bench, family: DeviceModel) -> Rates:
    target = bench.target_for(unsplit(family))
    tiny = Case("empty", _add_one, (ArrayType((1, 4), FLOAT32),))
    small = Case("small", nn.softmax, (ArrayType((128, 512), FLOAT32),))
    (empty,), (dispatch,) = _times(bench, [Trial(tiny, target), Trial(small, target)])
    # A slow device is busy with the small kernel for longer than a dispatch takes.
    dispatch = min(dispatch, 2 * empty)

    most_rows = min(target.memory_bytes // 32, target.max_allocation_bytes) >> 12
    sizes = [rows for rows in (1 << 7, 1 << 10, 1 << 13, 1 << 16) if rows <= max(most_rows, 1 << 7)]
    rows, time = _grow(bench, target, _copy, sizes)
    bandwidth = 2 * (rows << 12) / net_time(time, empty)

    threads = workgroup_size(target, 1024)
    arithmetic = functools.partial(_arithmetic, threads)
    groups, time = _grow(bench, target, arithmetic, (1, 16, 256, 4096))
    flops = 2 * MULTIPLY_ADDS * threads * groups / net_time(time, empty)
    counted = _count_cores(bench, target, arithmetic(groups), net_time(time, empty), empty)
    cores = bench.reported_cores or counted
    bench.say(f"cores: {counted} counted, {bench.reported_cores or 'none'} reported")
    cache = _cache_bytes(bench, target, threads, cores) or family.cache_bytes
    miss = _miss_time(bench, target, threads, cores, rows << 12)
    return Rates(empty, dispatch, bandwidth, flops, cores, cache, miss)


def net_time(time: float, overhead: float) -> float:
    return max(time - overhead, time / 4)


def _times(bench: Bench, trials: Sequence[Trial]) -> list[tuple[float, ...]]:
    outcomes = bench.run(trials)
    for trial, outcome in zip(trials, outcomes, strict=True):
        if outcome.fault:
            raise DeviceError(
                f"The device cannot be calibrated: its simplest kernels fail ({trial.case.name}: "
                f"{outcome.fault}). `vktrace info --check` says more."
            )
    return [outcome.times for outcome in outcomes]


def _grow(
    bench: Bench, target: Target, make: Callable[[int], Case], sizes: Sequence[int]
) -> tuple[int, float]:
    """The largest size that is quick, and its time."""
    reached, time = sizes[0], 0.0
    for size in sizes:
        if time * size / reached > LONGEST_PROBE:
            break
        reached, ((time,),) = size, _times(bench, [Trial(make(size), target, str(size))])
    return reached, time


def _add_one(x: Any) -> Any:
    return x + 1


def _copy(rows: int) -> Case:
    return Case("copy", _add_one, (ArrayType((rows, 1024), FLOAT32),))


def _probe(name: str, x: Any, operands: Sequence[Any], meaning: Callable[..., Any], **sizes: int) -> Any:
    """One of the kernels in `kernels/calibration`, with a workgroup for each row of `x`."""
    constants = "".join(f"const uint {size} = {value}u;\n" for size, value in sizes.items())
    source = constants + read_kernel_file(f"calibration/{name}.glsl")
    groups, threads = x.shape
    return kernel(source, out_shape=x, grid=groups, workgroup=threads, reference=meaning, name=name)(
        x, *operands
    )


def _arithmetic(threads: int, groups: int) -> Case:
    def function(x: Any) -> Any:
        def meaning(x: np.ndarray, ones: np.ndarray) -> np.ndarray:
            return 36 * x + MULTIPLY_ADDS

        return _probe("arithmetic", x, [np.ones(2, np.float32)], meaning, MULTIPLY_ADDS=MULTIPLY_ADDS)

    return Case("arithmetic", function, (ArrayType((groups, threads), FLOAT32),))


def _count_cores(bench: Bench, target: Target, case: Case, time: float, empty: float) -> int:
    """One workgroup occupies a core, so the time doubles where there are more workgroups than cores."""
    groups = case.batched[0].shape[0]
    ((alone,),) = _times(bench, [Trial(case, target, "alone", (1,))])
    about = max(round(groups * net_time(alone, empty) / time), 1)
    counts = range(max(about * 3 // 4, 1), min(about * 5 // 4 + 2, groups + 1), about // 200 + 1)
    if not counts:
        return about
    (times,) = _times(bench, [Trial(case, target, f"from {counts[0]} on", tuple(counts))])
    within = [n for n, time in zip(counts, times, strict=False) if time - empty < 1.5 * (alone - empty)]
    return within[-1] if 0 < len(within) < len(times) else about


def _loads(threads: int, groups: int, size: int) -> Case:
    def function(x: Any) -> Any:
        operands = [np.ones(size // 4, np.float32), np.array([threads], np.uint32)]
        return _probe("loads", x, operands, lambda x, ones, stride: x + LOADS, LOADS=LOADS)

    return Case("loads", function, (ArrayType((groups, threads), FLOAT32),))


def _cache_bytes(bench: Bench, target: Target, threads: int, cores: int) -> int | None:
    """The most that a core can read again and again at full speed, if reading more is slower."""
    threads = min(threads, 512)
    trials = [Trial(_loads(threads, 2 * cores, size), target, f"{size >> 10} KiB") for size in CACHE_SIZES]
    times = [time for (time,) in _times(bench, trials)]
    hit, miss = min(times), times[-1]
    quick = [size for size, time in zip(CACHE_SIZES, times, strict=True) if time <= hit + (miss - hit) / 4]
    return quick[-1] if miss > 1.2 * hit else None


def _miss_time(bench: Bench, target: Target, threads: int, cores: int, most_bytes: int) -> float:
    threads = min(threads, 512)
    waits = min(max(most_bytes // (4 * threads * cores), 1), 4096)

    def function(x: Any, pieces: Any) -> Any:
        return _probe("waits", x, [pieces], lambda x, pieces: x + waits, WAITS=waits)

    x = ArrayType((cores, threads), FLOAT32)
    trials = [
        Trial(
            Case("waits", function, (x,), (ArrayType((count, threads), FLOAT32),)), target, f"{waits} {label}"
        )
        for count, label in ((CACHED_PIECES, "cached"), (waits * cores, "missed"))
    ]
    (cached,), (missed,) = _times(bench, trials)
    return max(missed - cached, 0) / waits
