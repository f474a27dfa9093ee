"""The example that fine-tunes MiniLM."""

import os
import re
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "settings",
    [
        # A software driver needs minutes for what NumPy does in seconds.
        pytest.param({"VKTRACE_DEVICE": "numpy"}, marks=pytest.mark.download, id="numpy"),
        pytest.param({}, marks=pytest.mark.large_models, id="default device"),
    ],
)
def test_unfreezing_the_encoder_improves_on_the_new_head(settings):
    command = [sys.executable, "examples/fine_tune.py"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=1200, env=os.environ | settings)
    assert run.returncode == 0, run.stderr
    (_, frozen), (right, unfrozen) = re.findall(r"([\d.]+)% right in sign, squared error (.+)", run.stdout)
    assert float(unfrozen) < 0.8 * float(frozen) and float(right) > 85
