"""The benchmark's command, with real processes."""

import json
import os
import subprocess
import sys

import pytest
from catalogue import PROGRAM_SETS

from tests.paths import PYTHON_PATH, ROOT

pytestmark = pytest.mark.benchmark_runs


def run(folder, *arguments, script="benchmarks/run.py"):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([PYTHON_PATH, str(ROOT / "benchmarks")])}
    command = [sys.executable, ROOT / script, "--json", "figures.json", *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return done, json.loads((folder / "figures.json").read_text())


def test_every_program_agrees_with_jax_on_the_device_and_through_the_plugin(tmp_path):
    done, rows = run(tmp_path, "--small", "--configurations", "jax_highest", "tf32", "plugin")
    assert done.returncode == 0, done.stderr
    for title, names in PROGRAM_SETS.items():
        for configuration in ["plugin"] if title == "libraries" else ["plugin", "tf32"]:
            assert all({f"{configuration}_ms", f"{configuration}_error"} <= set(rows[name]) for name in names)


def test_rows_that_go_wrong_lose_no_others(tmp_path):
    arguments = "--only faulty --small --configurations jax vktrace --processes 1 --timeout 20"
    done, rows = run(tmp_path, *arguments.split(), script="tests/benchmark/faulty.py")
    assert done.returncode == 1
    assert {name: row["failed"]["vktrace"] for name, row in rows.items() if "failed" in row} == {
        "crashes": "its process ended with status 3",
        "raises": "ZeroDivisionError: division by zero",
        "hangs": "no answer in 20 s",
    }
    assert [name for name, row in rows.items() if "wrong" in row] == ["wrong"]
    assert {name for name, row in rows.items() if "ms" in row} == {
        "before_the_crash",
        "crowded",
        "wrong",
        "last",
    }


def test_a_workload_alone_has_a_warm_first_call_and_a_profile_and_can_be_read_back(tmp_path):
    done, rows = run(tmp_path, "--only", "mlp_b1", "--alone", "--profile")
    assert done.returncode == 0, done.stderr
    assert {"ms", "jax_ms", "first_call_s", "warm_call_s", "error"} <= set(rows["mlp_b1"])
    assert "dispatches on" in done.stderr
    assert run(tmp_path, "--read", "figures.json")[0].stdout == done.stdout
