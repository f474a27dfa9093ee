"""What calibration makes of a simulated device's times."""

import dataclasses
import itertools
from dataclasses import replace

import numpy as np
import pytest

from tests.calibration.simulated import SimulatedBench, tile_of
from tests.compiler.fuzzing.targets import RICHEST
from vktrace.calibration import calibrate, products, rates, sizes
from vktrace.calibration.bench import WRONG, Outcome
from vktrace.calibration.cases import Cases
from vktrace.compiler.device_model import H100, Speed, Tile
from vktrace.compiler.families import FAMILIES
from vktrace.compiler.templates.matmul.problem import Problem
from vktrace.compiler.templates.matmul.tiles import core_time, ranked
from vktrace.core.errors import DeviceError

UNKNOWN = FAMILIES["unknown"]
RATES = rates.Rates(2.1, 3.5, 3e6, 6e7, 132, 200 << 10, 0.25)


def curves_of(bench):
    return products.measure(bench, replace(UNKNOWN, **RATES.fields()), RATES, lambda: None)


def test_the_h100s_model_is_recovered_from_the_unknown_family():
    model = calibrate(SimulatedBench(), UNKNOWN, patience=float("inf"))
    for tile, groups in itertools.product(H100.tiles, products.LOADS):
        found, true = (core_time(tile, each.tiles[tile], 64, groups, each) for each in (model, H100))
        assert found == pytest.approx(true, rel=0.08), (tile, groups)
    assert model.name == "unknown"
    assert model.assumed_cores == 132
    measured = ("bytes_per_microsecond", "dispatch_time", "memory_wait", "cache_bytes", "bytes_per_addition")
    measured += ("bytes_per_pair_addition", "results_per_microsecond", "operations_per_microsecond")
    shares = dict.fromkeys(measured, 0.06) | {
        "submission_flops_per_core": 0.2,
        "submission_bytes_per_core": 0.2,
    }
    for field in {field.name for field in dataclasses.fields(model)} - {"name", "tiles", "assumed_cores"}:
        true = getattr(H100, field)
        assert getattr(model, field) == (
            pytest.approx(true, rel=shares[field]) if field in shares else true
        ), field


def test_tiles_are_timed_again_once_their_kernels_change():
    def adjust(trial, outcome):
        """Matrices take twice as long with the unknown family's one slice in a round."""
        is_slow = trial.target.model.slices_per_round == 1 and trial.case.batched[0].dtype == np.float16
        return outcome._replace(times=tuple(time * (1 + is_slow) for time in outcome.times))

    model = calibrate(SimulatedBench(adjust=adjust), UNKNOWN, patience=0)
    best = next(iter(H100.tiles))
    assert model.slices_per_round == 2
    assert model.tiles[best].rate == pytest.approx(H100.tiles[best].rate, rel=0.08)


# Microseconds on an H100, for 1, 2, 3, ... workgroups on each core, at a depth of 1,536.
ON_AN_H100 = {
    Tile("matmul_registers", 32, 32, 8, 4, 4): (47.73, 50.91, 62.54, 68.04, 89.08, 98.03, 121.2, 128.2),
    Tile("matmul_khr", 32, 32, 32, 16, 16): (13.94, 15.57, 17.86, 21.95, 26.74, 32.44, 37.61, 42.19, 46.64),
    Tile("matmul_khr", 64, 64, 64, 32, 32): (11.76, 19.05, 27.28, 35.23, 43.34, 51.43, 59.68, 70.17, 76.19),
    Tile("matmul_khr", 128, 128, 64, 64, 64): (23.13, 40.67, 76.98, 80.39, 113.4, 116.5, 150.8),
    Tile("matmul_khr", 128, 256, 32, 64, 64): (47.71, 99.54, 145.9),
    Tile("matmul_nv2", 128, 128, 64, 64, 64, 8): (29.32, 45.03, 69.55, 87.31, 111.7, 125.2, 154.1),
}


def test_real_times_give_plausible_residency_and_the_tile_that_is_best_in_models(monkeypatch):
    monkeypatch.setattr(products, "DEEPEST", 1536)
    measured = RATES._replace(empty_time=2.494)
    curves = {tile: products._curve(tile, times, measured) for tile, times in ON_AN_H100.items()}
    model = products.with_tiles(H100, curves, SimulatedBench(), measured)
    _, _, even, square, wide, on_workgroups = (speed.resident for speed in model.tiles.values())
    assert even > 2
    assert (square, wide, on_workgroups) == (2, 1, 2)
    for sizes_of_layer in [(12608, 768, 3072), (8192, 768, 768), (200704, 256, 64)]:
        problem = Problem(1, *sizes_of_layer, np.dtype(np.float16), "highest")
        assert ranked(problem, replace(RICHEST, model=model))[0] == Tile("matmul_khr", 128, 128, 64, 64, 64)


def test_a_slow_device_gets_no_long_dispatch_and_keeps_its_small_sizes():
    tiles = {tile: Speed(speed.rate / 40, speed.resident) for tile, speed in UNKNOWN.tiles.items()}
    slow = replace(UNKNOWN, cores=3, tiles=tiles, bytes_per_microsecond=2e3, operations_per_microsecond=1e4)
    slow = replace(slow, tiles={**{tile: Speed(0.005, 1) for tile in H100.tiles}, **tiles})
    bench = SimulatedBench(slow)
    model = calibrate(bench, UNKNOWN, patience=0)
    assert max(max(outcome.times) for trial, outcome in bench.tried if not tile_of(trial)) < 1e5
    assert (model.cores, model.most_row_elements) == (3, UNKNOWN.most_row_elements)
    assert model.submission_flops_per_core < UNKNOWN.submission_flops_per_core
    assert len(bench.remarks) == len(sizes.KNOBS)


def test_emulated_matrices_get_one_small_trial_and_are_not_used():
    tiles = {t: s if t.template == products.REGISTERS else Speed(2, 2) for t, s in H100.tiles.items()}
    bench = SimulatedBench(replace(H100, tiles=tiles))
    curves = curves_of(bench)
    assert [tile_of(trial).template for trial, _ in bench.tried].count(products.KHR) == 1
    assert not products.with_tiles(replace(UNKNOWN, **RATES.fields()), curves, bench, RATES).uses_matrices


@pytest.mark.parametrize(
    ("faulty", "left"),
    [
        ("matmul_nv2", {"matmul_registers", "matmul_khr", "matmul_pieces", "matmul_scaled"}),
        ("matmul_khr", {"matmul_registers"}),
        ("matmul_registers", {tile.template for tile in H100.tiles}),
    ],
)
def test_a_wrong_result_rules_out_its_tile_and_any_matrices_like_it(faulty, left):
    wrong = next(tile for tile in H100.tiles if tile.template == faulty)
    curves = curves_of(
        SimulatedBench(adjust=lambda t, good: Outcome(fault=WRONG) if tile_of(t) == wrong else good)
    )
    assert wrong not in curves
    assert {tile.template for tile in curves} == left


def test_parts_that_spill_are_left_out_and_larger_ones_are_never_compiled():
    def part(trial):
        return tile_of(trial).part_m * tile_of(trial).part_n

    def spill(trial, outcome):
        return outcome._replace(
            spills=9 * (tile_of(trial).template == products.REGISTERS and part(trial) > 32)
        )

    bench = SimulatedBench(adjust=spill)
    kept = [tile for tile in curves_of(bench) if tile.template == products.REGISTERS]
    assert max(tile.part_m * tile.part_n for tile in kept) == 32
    assert max(part(trial) for trial, _ in bench.tried if tile_of(trial).template == products.REGISTERS) == 64


def test_a_device_whose_simplest_kernels_fail_is_refused():
    with pytest.raises(DeviceError, match="simplest kernels fail"):
        calibrate(SimulatedBench(adjust=lambda trial, _: Outcome(fault=WRONG)), UNKNOWN, 0)


@pytest.mark.parametrize(
    ("on_rows", "elsewhere", "chosen"),
    [
        (Outcome((80,)), Outcome((80,)), 16),
        (Outcome((97,)), Outcome((97,)), 32),
        (Outcome((120,)), Outcome((50,)), 32),
        (Outcome((80,), spills=3), Outcome((80,)), 32),
        (Outcome(fault=WRONG), Outcome((10,)), 32),
    ],
    ids=["faster", "hardly faster", "slower somewhere", "spills", "wrong"],
)
def test_a_size_changes_only_for_a_clear_gain(on_rows, elsewhere, chosen):
    def adjust(trial, _):
        if trial.target.subgroup_size != 16:
            return Outcome((100,))
        return on_rows if trial.case.name == "rows" else elsewhere

    bench = SimulatedBench(adjust=adjust, subgroup_sizes=(8, 16, 32))
    knob, cases = sizes.subgroups(bench.subgroup_sizes), Cases(RATES, bench.target_for(H100))
    assert sizes.choose(bench, H100, H100, knob, cases).subgroup_size == chosen
