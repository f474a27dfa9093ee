"""The bench, on the real device."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import vktrace
from vktrace.calibration import bench as bench_module
from vktrace.calibration import rates, sizes
from vktrace.calibration.bench import WRONG, Bench, Case, Trial
from vktrace.calibration.cases import Cases
from vktrace.compiler.families import FAMILIES

ROWS = vktrace.ShapeDtypeStruct((8, 64), np.float32)


@pytest.fixture
def bench(device, monkeypatch):
    monkeypatch.setattr(bench_module, "LEAST_SECONDS", 0)
    bench = Bench(device)
    yield bench
    bench.close()


def doubling(expression):
    source = f"void main() {{ uint i = gl_GlobalInvocationID.x; out0[i] = {expression}; }}"

    def function(x):
        return vktrace.kernel(source, out_shape=x, grid=len(x), reference=lambda x: 2 * x)(x)

    return Case("doubling", function, (ROWS,))


def test_only_a_trial_that_compiles_and_is_right_gets_times(bench, device):
    cases = [doubling(text) for text in ("2.0 * in0[i]", "i == 511u ? 9.0 : 2.0 * in0[i]", "nonsense")]
    good, wrong, refused = bench.run([Trial(case, device.target, groups=(1, 4)) for case in cases])
    assert len(good.times) == 2
    assert not good.fault
    assert (wrong.times, wrong.fault) == ((), WRONG)
    assert "does not compile" in refused.fault
    assert bench.remarks == ["The driver gave a wrong result for doubling, so that is not used."]


def test_workgroups_stop_growing_and_a_whole_dispatch_that_could_take_too_long_is_not_run(
    bench, device, monkeypatch
):
    monkeypatch.setattr(bench_module, "LONG_SECONDS", 0)
    trial = Trial(doubling("2.0 * in0[i]"), device.target, groups=(1, 2, 4))
    assert len(bench.run([trial])[0].times) == 1
    monkeypatch.setattr(bench_module, "UNSAFE_SECONDS", 0)
    assert bench.run([trial])[0].fault == "too slow"


@pytest.mark.slow
def test_the_sizes_that_only_calibration_picks_are_right(bench, device, monkeypatch):
    monkeypatch.setattr(bench_module, "_Timer", lambda *_: SimpleNamespace(seconds=1.0))
    monkeypatch.setattr(bench_module, "_take_turns", lambda timers: None)
    cases = Cases(rates.Rates(1, 1, 1, 1, 1, 1, 0), device.target)
    for knob in (sizes.subgroups(bench.subgroup_sizes), *sizes.KNOBS):
        models = [
            replace(device.family, **dict(zip(knob.fields, value, strict=True))) for value in knob.values
        ]
        # The families' own are executed by their tests.
        known = [[getattr(family, field) for field in knob.fields] for family in FAMILIES.values()]
        models = [x for x in models if [getattr(x, field) for field in knob.fields] not in known]
        targets = [target for target in map(bench.target_for, models) if knob.applies(target)]
        outcomes = bench.run([Trial(cases[name], target) for target in targets for name in knob.cases[:3]])
        assert not any(outcome.fault for outcome in outcomes), knob.title
