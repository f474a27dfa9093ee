"""A bench with no device, whose times are those that a model predicts."""

import math
from dataclasses import replace

import numpy as np

from tests.compiler.fuzzing.targets import RICHEST
from vktrace.calibration.bench import Bench, Outcome
from vktrace.calibration.products import FUSED_SLOWDOWN
from vktrace.compiler.device_model import H100, Speed
from vktrace.compiler.templates.matmul.problem import Problem
from vktrace.compiler.templates.matmul.tiles import estimate

EMPTY_TIME = 2.1
# The part of the wait for memory that operands in the cache are spared.
MISS_TIME = 0.25


class SimulatedBench(Bench):
    """`adjust` takes a trial and its outcome, and returns the outcome that the device gives instead."""

    def __init__(self, truth=H100, adjust=lambda trial, outcome: outcome, subgroup_sizes=(32,), noise=0.01):
        self.truth, self.adjust, self.subgroup_sizes, self.noise = truth, adjust, subgroup_sizes, noise
        self.reported_cores, self.remarks, self.tried = None, [], []
        self.say, self._rng = lambda line: None, np.random.default_rng(0)

    def target_for(self, model):
        size = min(self.subgroup_sizes, key=lambda size: abs(size - model.subgroup_size))
        target = replace(RICHEST, model=model, cores=model.assumed_cores, subgroup_size=size)
        return target if model.uses_matrices else replace(target, matrix_shapes=(), workgroup_matrices=False)

    def run(self, trials):
        outcomes = []
        for trial in trials:
            times = [EMPTY_TIME + self._time(trial, groups) for groups in trial.groups or [None]]
            noisy = tuple(time * (1 + self.noise * self._rng.uniform(-1, 1)) for time in times)
            outcomes.append(self.adjust(trial, Outcome(noisy)))
        self.tried += zip(trials, outcomes, strict=True)
        return outcomes

    def _time(self, trial, groups):
        truth, case, x = self.truth, trial.case, trial.case.batched[0]
        if tile := tile_of(trial):
            # A tile that the true model left out is a poor one.
            slowest = min(
                speed.rate for other, speed in truth.tiles.items() if other.template == tile.template
            )
            speeds = {tile: truth.tiles.get(tile, Speed(slowest, 2))}
            model = replace(truth, tiles=speeds, memory_wait=truth.memory_wait - MISS_TIME)
            problem = Problem(groups, tile.m, tile.n, x.shape[1], x.dtype, "highest")
            fused = estimate(problem, tile, replace(RICHEST, model=model, cores=truth.cores))
            return fused / FUSED_SLOWDOWN.get(tile.template, 1)
        if case.name == "arithmetic":
            waves = math.ceil((groups or x.shape[0]) / truth.cores)
            return waves * 8192 * x.shape[1] / truth.operations_per_microsecond
        if case.name == "loads":
            return 20 if int(trial.label.split()[0]) << 10 <= truth.cache_bytes else 60
        if case.name == "waits":
            count, kind = trial.label.split()
            return int(count) * (truth.memory_wait - MISS_TIME * (kind == "cached"))
        known = {"empty": 0, "small": truth.dispatch_time - EMPTY_TIME}
        return known.get(case.name, 2 * x.nbytes / truth.bytes_per_microsecond)


def tile_of(trial):
    return next(iter(trial.target.model.tiles)) if trial.target.preferred_matmul else None
