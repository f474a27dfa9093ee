"""examples/custom_kernel.py."""

import runpy
from pathlib import Path


def test_the_example_recovers_the_decay(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "custom_kernel.py"), run_name="__main__")
    assert "Fitted a decay of 0.800" in capsys.readouterr().out
