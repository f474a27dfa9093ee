"""How the benchmark plans its jobs, judges outputs and sums up."""

import json
import math

import numpy as np
import pytest
import report
from cases import Case, Sample, Tolerance, differences, relative_error, sample
from catalogue import ROWS, memory_gib
from measuring import Job
from results import Results, faults, jobs_for
from waves import pack

import vktrace


def outputs(value):
    return [Sample([np.full(4, value, np.float32)], Tolerance(1e-4, 1e-2))]


def test_only_so_many_outliers_are_left_out():
    expected = np.ones(100, np.float32)
    found = np.where(np.arange(100) < 2, np.float32(4), expected)
    assert relative_error(found, expected, outliers=0.02) == 0
    assert relative_error(found, expected, outliers=0.01) == pytest.approx(0.3)


@pytest.mark.parametrize("found", [[1, np.nan], [1, np.inf], [1]])
def test_no_outlier_excuses_a_missing_or_infinite_element(found):
    assert relative_error(np.float32(found), np.ones(2, np.float32), outliers=0.5) == math.inf


def test_a_small_leaf_counts_in_full_unless_the_tree_is_pooled():
    def error(pooled):
        case = Case(None, (), Tolerance(0.1, pooled=pooled))
        found, expected = (sample(vktrace, case, [np.ones(4), np.full(1, x)]) for x in (2e-3, 1e-3))
        return differences(found, expected, rounded=False)[0].error

    assert (error(False), error(True)) == pytest.approx((1, 5e-4))


def test_a_large_array_is_sampled_in_every_column():
    columns = np.broadcast_to(np.arange(3, dtype=np.int8), (1 << 19, 3))
    [([sampled], _)] = sample(vktrace, Case(None, (), 0.0), columns)
    assert sampled.size < columns.size
    assert set(np.unique(sampled)) == {0, 1, 2}


@pytest.mark.parametrize(
    ("name", "asked", "planned"),
    [
        ("mlp_train", None, "jax jax_highest vktrace tf32 plugin"),
        ("mandelbrot", None, "jax vktrace plugin"),
        ("mandelbrot", ["tf32"], "vktrace"),
        ("equinox_gru", None, "jax jax_highest plugin"),
        ("gelu", None, "jax vktrace"),
    ],
)
def test_a_row_runs_only_where_it_can_and_where_that_tells_something(name, asked, planned):
    assert [job.configuration for job in jobs_for(name, asked)] == planned.split()


def test_waves_hold_every_job_once_and_fit_in_memory():
    jobs = [Job(name, "jax") for name in ROWS]
    waves = pack(jobs, 20)
    assert sorted(job for wave in waves for job in wave) == sorted(jobs)
    assert all(len(wave) == 1 or sum(memory_gib(job.row) for job in wave) <= 20 for wave in waves)


@pytest.mark.parametrize("order", [1, -1])
def test_true_float32_is_held_to_the_tighter_tolerance(order, tmp_path):
    jobs, path = jobs_for("mlp_train", None), tmp_path / "figures.json"
    results = Results(jobs, path)
    values = {"jax": 1.5, "jax_highest": 1, "vktrace": 1.001, "tf32": 1.001, "plugin": 1.1}
    for job in jobs[::order]:
        results.add_first_call(job, {}, outputs(values[job.configuration]))
    written = json.loads(path.read_text())
    assert set(written["mlp_train"]["wrong"]) == {"vktrace", "plugin"}
    assert len(faults(written)) == 2


def test_the_summary_says_how_many_rows_it_covers():
    times = {"a": 1, "b": 4, "c": 16}
    rows = {
        name: {"set": "everyday", "jax_ms": 8, "tf32_ms": ms, "plugin_ms": 2 * ms}
        for name, ms in times.items()
    }
    rows["d"] = {"set": "everyday", "jax_ms": 8, "failed": {"tf32": "no answer"}}
    text = report.tables(rows)
    assert "| JAX / vktrace | 3 of 4 | 2.00 | 2.00 | 0.50, `c` |" in text
    assert "| Plugin / vktrace | 3 of 4 | 2.00 | 2.00 |" in text
    assert "`d` **failed**" in text
