"""The script that runs JAX's tests, on a small checkout of our own making."""

import subprocess
import sys

import pytest

from tests.jax_plugin.jax_suite import files
from tests.jax_plugin.jax_suite.exclusions import reason_to_exclude
from tests.jax_plugin.jax_suite.records import Record
from tests.paths import ROOT

CASES = """
import os, time, unittest
import jax, jax.numpy as jnp, numpy as np
from jax._src import only_in_the_checkout, test_util

def on_plugin():
    return jax.default_backend() == "vulkan"

class Cases(unittest.TestCase):
    def test_passes(self):
        self.assertEqual(jnp.add(1, 2), 3)

    @test_util.run_on_devices("cpu", "gpu")
    def test_passes_as_a_gpu(self):
        pass

    @test_util.run_on_devices("cpu")
    def test_passes_as_the_cpu(self):
        self.assertEqual(jnp.add(1, 2).device.platform, jax.default_backend())

    @test_util.run_on_devices("cpu")
    def test_is_wrong_as_the_cpu(self):
        np.testing.assert_allclose(1 + on_plugin(), 1)

    @test_util.run_on_devices("cpu")
    def test_platform_dependent_branches(self):
        pass

    def test_is_refused(self):
        jnp.arange(2).astype(jnp.int4)

    def test_is_wrong(self):
        np.testing.assert_allclose(1 + on_plugin(), 1)

    def test_crashes(self):
        if on_plugin():
            os._exit(3)

    def test_hangs(self):
        time.sleep(1000 * on_plugin())

    def test_passes_only_on_the_plugin(self):
        self.assertTrue(on_plugin())

    def test_needs_64_bits(self):
        self.assertEqual(jnp.add(1, 2).dtype, np.int64)

    def test_fails_everywhere(self):
        self.fail()
"""


@pytest.fixture
def report_of(tmp_path, monkeypatch):
    for path, text in {"tests/small_test.py": CASES, "jax/_src/only_in_the_checkout.py": ""}.items():
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    monkeypatch.setenv("VKTRACE_DEVICE", "numpy")

    def run(*options):
        command = [sys.executable, "-m", "tests.jax_plugin.run_jax_tests", tmp_path, "--workers", "1"]
        subprocess.run([*command, "--output", tmp_path, *options], cwd=ROOT, check=True, timeout=300)
        return (tmp_path / "report.txt").read_text()

    return run


@pytest.mark.slow
def test_every_kind_of_outcome_is_counted_against_the_cpu(report_of):
    report = report_of("--case-limit", "4")
    assert "the plugin passes 3 of 9" in report
    assert "Without the exclusions, 3 of 8" in report
    assert "1 are excluded for integers of fewer than 8 bits" in report
    assert "would run 1 only on platforms such as its GPUs, and 1 only on its CPU" in report
    assert sorted(line for line in report.splitlines() if line.startswith("== crashed")) == [
        "== crashed, 1: It hung.",
        "== crashed, 1: The process ended with status #.",
    ]
    assert report.index("== wrong value, 1: small:Cases.test_is_wrong") == report.index("==")
    assert "== wrong value, 1: small:Cases.test_is_wrong_as_the_cpu" in report
    assert "== skipped, 1" in report


@pytest.mark.slow
def test_passes_can_be_trusted_and_64_bit_types_turned_on(report_of):
    report = report_of("--x64", "--trust-passes", "--match", "64_bits|only_on_the_plugin|is_wrong$")
    assert "the plugin passes 2 of 3" in report
    assert "The CPU did not run 2 of the cases that passed" in report


def test_files_are_chosen_by_name_or_as_a_set(tmp_path):
    for name in "api", "distributed", "lax_numpy", "profiler", "profiler_session":
        (tmp_path / f"{name}_test.py").touch()
    assert files.named(tmp_path, ["all"]) == ["api", "lax_numpy", "profiler_session"]
    assert files.named(tmp_path, ["numerical", "api", "lax_numpy"]) == ["lax_numpy", "api"]
    with pytest.raises(SystemExit, match=r"has no nn_test\.py"):
        files.named(tmp_path, ["nn"])


@pytest.mark.parametrize(
    ("name", "outcome", "is_excluded"),
    [
        ("xla_transform:Cases.test_any", "failed", True),
        ("xla_transform:Cases.test_any", "crashed", False),
        ("export_back_compat:Cases.test_cpu_lu_lapack_getrf_dtype=f32", "skipped", True),
        ("export_back_compat:Cases.test_stablehlo_dynamic_top_k", "skipped", False),
    ],
)
def test_only_what_tests_xla_itself_is_excluded_by_name(name, outcome, is_excluded):
    assert bool(reason_to_exclude(Record(name, outcome))) == is_excluded
