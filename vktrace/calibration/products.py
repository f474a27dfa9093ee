"""Times tiles on the device, from the smallest up, and gives the model those that work."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

import vktrace.numpy as jnp
from vktrace.calibration.bench import WRONG, Bench, Case, Trial, unsplit
from vktrace.calibration.cases import DEEPEST, HALF_TOLERANCE
from vktrace.calibration.fitting import Curve, fit
from vktrace.calibration.rates import Rates, net_time
from vktrace.compiler.device_model import H100, DeviceModel, Speed, Tile
from vktrace.compiler.families import FAMILIES
from vktrace.compiler.sizes import power_of_two_above, round_up
from vktrace.compiler.templates.matmul import tiles
from vktrace.compiler.templates.matmul.problem import Problem
from vktrace.core.dtypes import FLOAT16, FLOAT32
from vktrace.core.errors import DeviceError
from vktrace.core.types import ArrayType

REGISTERS, KHR = "matmul_registers", "matmul_khr"
# The dtype and precision that each template is timed in, and the error that it may make.
_USES: dict[str, tuple[np.dtype, str, float]] = {
    REGISTERS: (FLOAT32, "highest", 1e-4),
    KHR: (FLOAT16, "highest", HALF_TOLERANCE),
    "matmul_nv2": (FLOAT16, "highest", HALF_TOLERANCE),
    "matmul_pieces": (FLOAT32, "tensorfloat32", HALF_TOLERANCE),
    "matmul_scaled": (FLOAT32, "tensorfloat32", HALF_TOLERANCE),
}
# The workgroups for each core with which a tile is timed.
LOADS = (*range(1, 13), 16, 24)
# The smallest tiles make the first rung. Each later one has the parts of up to so many results.
_PARTS = {REGISTERS: (16, 32, 64, math.inf), KHR: (256, 1024, 2048, math.inf)}
RUNGS = 1 + len(_PARTS[REGISTERS])
# Trials are plain products, and a layer has an epilogue and ragged edges. Those make workgroup matrices
# 1.0 to 2.1 times as slow as subgroup matrices on an H100, though the plain products take the same time.
FUSED_SLOWDOWN = {"matmul_nv2": 1.4}
# Where a rung took so long, the next could take many minutes to compile.
SLOW_RUNG_SECONDS = 60
# Matrices round their operands, so they must be clearly faster.
LEAST_GAIN_OF_MATRICES = 1.1


def _size(rates: Rates) -> tuple[int, int]:
    """The side of a result with seven large tiles for each core, and a depth that is soon done."""
    side = min(round_up(int(128 * math.sqrt(7 * rates.cores)), 256), 4096)
    depth = int(5000 * rates.flops_per_microsecond) // (2 * side * side)
    return side, min(max(power_of_two_above(depth + 1) // 2, 256), DEEPEST)


def _trials(bench: Bench, model: DeviceModel, rates: Rates) -> dict[Tile, Trial]:
    """For each tile that the device can run, a trial in which the compiler has no other."""
    (side, depth), trials, cases = _size(rates), {}, {}
    alone = replace(
        unsplit(model), uses_matrices=True, most_totals=1 << 16, most_thin_flops=0, shallowest_split=1 << 30
    )
    for dtype, precision, tolerance in dict.fromkeys(_USES.values()):
        a, b = ArrayType((side, depth), dtype), ArrayType((depth, side), dtype)
        multiply = functools.partial(jnp.matmul, precision=precision)
        cases[dtype, precision] = Case(f"{side}x{side}x{depth}", multiply, (a,), (b,), tolerance, checked=256)
    offered = bench.target_for(alone)
    # Its family's tiles, with the most cautious ones and those for the most registers.
    for tile in dict.fromkeys([*model.tiles, *FAMILIES["unknown"].tiles, *H100.tiles]):
        dtype, precision, _ = _USES[tile.template]
        # The scaled template is weighed against another, so it needs a rival.
        rivals = _smallest(list(H100.tiles), "matmul_pieces") if tile.template == "matmul_scaled" else []
        own = replace(alone, tiles=dict.fromkeys([tile, *rivals], Speed(1, 1)))
        target = replace(offered, model=own, preferred_matmul=tile.template.removeprefix("matmul_"))
        problem = Problem(1, side, side, depth, dtype, precision)
        if tile in tiles.rivals(problem, tile, target):
            groups = [n * target.cores for n in LOADS if n * target.cores <= problem.tile_count(tile)]
            label = f"{tile.template} {tile}"
            trials[tile] = Trial(cases[dtype, precision], target, label, tuple(groups))
    return {tile: trial for tile, trial in trials.items() if trial.groups}


def _smallest(candidates: list[Tile], template: str) -> list[Tile]:
    own = [tile for tile in candidates if tile.template == template]
    return sorted(own, key=lambda tile: (tile.m * tile.n, tile.part_size, tile.k))[:1]


def _curve(tile: Tile, times: tuple[float, ...], rates: Rates) -> Curve:
    slowdown = FUSED_SLOWDOWN.get(tile.template, 1)
    own = tuple(slowdown * net_time(time, rates.empty_time) for time in times)
    return Curve(_size(rates)[1], LOADS[: len(times)], own)


def _best_rate(curves: dict[Tile, Curve], template: str) -> float:
    return max((curve.rate(tile) for tile, curve in curves.items() if tile.template == template), default=0)


def measure(
    bench: Bench, model: DeviceModel, rates: Rates, advance: Callable[[], object]
) -> dict[Tile, Curve]:
    """Larger parts are tried while they pay, since some drivers take minutes to compile what does not fit."""
    trials = _trials(bench, model, rates)
    bench.say(f"Tiles are timed with {' '.join(map(str, LOADS))} workgroups for each of {rates.cores} cores")
    curves: dict[Tile, Curve] = {}
    untrusted: set[str] = set()

    def run(rung: list[Tile]) -> dict[Tile, Curve]:
        found = {}
        for tile, (times, fault, spills) in zip(rung, bench.run([trials.pop(t) for t in rung]), strict=True):
            if fault == WRONG and tile.template != REGISTERS:
                untrusted.add(tile.template)
            # A call would step down from a tile that spills, if it had a smaller one.
            if times and not (spills and _best_rate(curves, tile.template)):
                found[tile] = _curve(tile, times, rates)
        advance()
        return found

    curves |= run(_smallest(list(trials), REGISTERS) + _smallest(list(trials), KHR))
    if not _best_rate(curves, REGISTERS):
        raise DeviceError("The device cannot be calibrated: its simplest matrix product fails.")
    # Matrices that lose to the smallest register tile are emulated.
    climbing = set(_USES) if _best_rate(curves, KHR) > _best_rate(curves, REGISTERS) else {REGISTERS}
    for number in range(RUNGS - 1):
        rung = [
            tile
            for tile in trials
            if tile.template in climbing and tile.part_size <= _PARTS.get(tile.template, _PARTS[KHR])[number]
        ]
        start, found = time.monotonic(), run(rung)
        for template in {tile.template for tile in rung}:
            if 2 * _best_rate(found, template) <= _best_rate(curves, template):
                climbing.remove(template)
        if time.monotonic() - start > SLOW_RUNG_SECONDS and climbing and number < RUNGS - 2:
            bench.remarks.append("Larger tiles were not tried, because the driver compiles slowly.")
            climbing.clear()
        curves |= found
    # The other templates on matrices are built on this one.
    untrusted |= set(_USES) - {REGISTERS} if KHR in untrusted else set()
    return {tile: curve for tile, curve in curves.items() if tile.template not in untrusted}


def measure_matrices_again(bench: Bench, model: DeviceModel, rates: Rates) -> dict[Tile, Curve] | None:
    """For a model whose kernels have changed since they were timed. `None` if any fails or spills."""
    trials = _trials(bench, model, rates)
    own = [tile for tile in model.tiles if tile.template != REGISTERS]
    outcomes = bench.run([trials[tile] for tile in own])
    if any(outcome.fault or outcome.spills for outcome in outcomes):
        return None
    return {tile: _curve(tile, outcome.times, rates) for tile, outcome in zip(own, outcomes, strict=True)}


def with_tiles(model: DeviceModel, curves: dict[Tile, Curve], bench: Bench, rates: Rates) -> DeviceModel:
    uses_matrices = _best_rate(curves, KHR) > LEAST_GAIN_OF_MATRICES * _best_rate(curves, REGISTERS)
    model = fit(curves, model)
    bench.say(f"fitted a wait of {model.memory_wait:.3g}, and a miss adds {rates.miss_time:.3g}")
    # A product that is repeated finds its operands in the cache, which a model's layer does not.
    return replace(model, uses_matrices=uses_matrices, memory_wait=model.memory_wait + rates.miss_time)
