"""Finds the figures with which the compiler's estimate of a product's time best matches measured times."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from vktrace.compiler.device_model import DeviceModel, Speed, Tile
from vktrace.compiler.templates.matmul.tiles import core_time

MAX_RESIDENT = 16
# Two workgroups that run one after the other take at least so many times as long as one.
_NO_OVERLAP = 1.93
_REGISTERS_PER_TOTAL = 1.5
# Each wait that is tried takes a fit of up to so many tiles.
_TILES_FOR_WAIT = 10
# Large products hold most of a program's time, so the fullest core counts for more.
_WEIGHT_OF_FULLEST = 4


class Curve(NamedTuple):
    """The microseconds that a core takes for each of these numbers of workgroups."""

    depth: int
    loads: tuple[int, ...]
    times: tuple[float, ...]

    def rate(self, tile: Tile) -> float:
        """The most flops that a core did in a microsecond."""
        work = 2 * tile.m * tile.n * self.depth
        return max(work * load / time for load, time in zip(self.loads, self.times, strict=True))


def fit(curves: dict[Tile, Curve], model: DeviceModel) -> DeviceModel:
    """The model with these tiles and their speeds, and with the wait for memory that suits them all."""
    shortest = min(curve.times[0] * tile.k / curve.depth for tile, curve in curves.items())
    some = list(curves)[:: len(curves) // _TILES_FOR_WAIT + 1]

    @functools.cache
    def error(wait: float) -> float:
        return sum(_fit_tile(tile, curves[tile], replace(model, memory_wait=wait))[0] for tile in some)

    model = replace(model, memory_wait=_search(error, 0.7 * shortest, (1.6, 1.25, 1.12, 1.05)))
    return replace(model, tiles={tile: _fit_tile(tile, curve, model)[1] for tile, curve in curves.items()})


def fastest_tiles(model: DeviceModel) -> dict[Tile, float]:
    """Each template's best tile for large products, with the TFLOP/s that it keeps up."""

    def sustained(tile: Tile) -> float:
        speed, slices = model.tiles[tile], 4096 // tile.k
        flops = 2 * tile.m * tile.n * tile.k * slices * speed.resident * model.cores
        return flops / core_time(tile, speed, slices, speed.resident, model) / 1e6

    best = {tile.template: tile for tile in sorted(model.tiles, key=sustained)}
    return {tile: sustained(tile) for tile in best.values()}


def _search(error: Callable[[float], float], guess: float, steps: tuple[float, ...]) -> float:
    for step in steps:
        guess = min(guess, guess / step, guess * step, key=error)
    return guess


def _residents(tile: Tile, curve: Curve, model: DeviceModel) -> range:
    """How many workgroups a core may hold. Times that rise evenly would fit any number."""
    overlap = len(curve.times) > 1 and curve.times[1] < _NO_OVERLAP * curve.times[0]
    in_registers = int(model.registers_per_core / (_REGISTERS_PER_TOTAL * tile.m * tile.n))
    return range(1 + overlap, max(min(curve.loads[-1], MAX_RESIDENT, in_registers), 1 + overlap) + 1)


def _fit_tile(tile: Tile, curve: Curve, model: DeviceModel) -> tuple[float, Speed]:
    """The least error, and the speed that has it. Where times cannot tell, the fewest are resident."""
    slices, seen = curve.depth // tile.k, curve.rate(tile) * model.cores / 1e6

    @functools.cache
    def error(speed: Speed) -> float:
        errors = [
            math.log(core_time(tile, speed, slices, load, model) / time) ** 2
            for load, time in zip(curve.loads, curve.times, strict=True)
        ]
        return sum(errors) + (_WEIGHT_OF_FULLEST - 1) * errors[-1]

    def best(resident: int) -> tuple[float, Speed]:
        # The waits that a core cannot hide leave the rate that was seen below the tile's own.
        steps = (1.35, 1.16, 1.08, 1.04, 1.02, 1.01, 1.005)
        rate = _search(lambda rate: error(Speed(rate, resident)), 1.4 * seen, steps)
        return error(Speed(rate, resident)), Speed(float(f"{rate:.4g}"), resident)

    return min(map(best, _residents(tile, curve, model)), key=lambda pair: pair[0])
