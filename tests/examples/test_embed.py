"""The sentence similarity example."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.download


def embed(*arguments):
    command = [sys.executable, "-c", "import runpy; runpy.run_path('examples/embed.py', run_name='__main__')"]
    return subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=600)


def test_a_paraphrase_is_closer_than_another_subject():
    run = embed(
        "A dog runs in the park.", "A puppy is running outside.", "Interest rates rose again in March."
    )
    assert run.returncode == 0, run.stderr
    itself, paraphrase, other = map(float, run.stdout.split()[:3])
    assert itself == 1 and paraphrase > 0.4 and other < 0.2


def test_a_folder_without_the_model_is_named(tmp_path):
    run = embed("--model", str(tmp_path))
    assert run.returncode == 1 and run.stderr.startswith(f"Cannot use the model {tmp_path}")
