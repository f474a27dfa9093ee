"""The benchmark of PyTorch's models: what it counts, and its command at small sizes."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import pytorch_models
from measuring import Job


@pytest.mark.parametrize(
    ("output", "has_reference", "counted"),
    [(1, True, 2), (1.1, True, None), (np.nan, True, None), (1, False, None)],
)
def test_only_a_time_with_a_right_output_counts(output, has_reference, counted, capsys):
    job, worker = Job("bert", "vktrace"), SimpleNamespace(ask=lambda method, job: 2)
    ready = {
        job: {"sample": np.full(4, output)},
        Job("bert", "eager"): {"reference": np.ones(4)} if has_reference else None,
    }
    assert pytorch_models._checked_time(worker, job, ready) == counted
    assert "bert vktrace: 2.000 ms" in capsys.readouterr().out


@pytest.mark.large_models
def test_the_command_runs():
    command = [sys.executable, pytorch_models.__file__, "--small", "--peer", "cpu", "--no-compile", "resnet"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "times the speed of eager PyTorch" in run.stdout
