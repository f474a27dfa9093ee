"""The script that runs JAX's tests, on a small checkout of our own making."""

import subprocess
import sys

import pytest

from tests.paths import ROOT

CASES = """
import os, time, unittest
import jax, jax.numpy as jnp, numpy as np
from jax._src import test_util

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

    def test_fails_everywhere(self):
        self.fail()
"""


@pytest.mark.slow
def test_every_kind_of_outcome_is_counted_against_the_cpu(tmp_path, monkeypatch):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "small_test.py").write_text(CASES)
    monkeypatch.setenv("VKTRACE_DEVICE", "numpy")
    options = ["--files", "small", "--workers", "1", "--case-limit", "4", "--output", tmp_path / "results"]
    command = [sys.executable, "-m", "tests.jax_plugin.run_jax_tests", tmp_path, *options]
    subprocess.run(command, cwd=ROOT, check=True, timeout=300)
    report = (tmp_path / "results" / "report.txt").read_text()
    assert "the plugin passes 3 of 9" in report
    assert "refuses by name, 3 of 8" in report
    assert "would run 1 only on platforms such as its GPUs, and 1 only on its CPU" in report
    assert sorted(line for line in report.splitlines() if line.startswith("== crashed")) == [
        "== crashed, 1: It hung.",
        "== crashed, 1: The process ended with status #.",
    ]
    assert report.index("== wrong value, 1: small:Cases.test_is_wrong") == report.index("==")
    assert "== wrong value, 1: small:Cases.test_is_wrong_as_the_cpu" in report
    assert "== skipped, 1" in report
