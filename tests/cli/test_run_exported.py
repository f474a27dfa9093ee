"""`vktrace run` on an exported function."""

import numpy as np
import pytest

import vktrace
from vktrace.cli import main

X = np.arange(3, dtype=np.float32)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vktrace.export(lambda x, y: {"sum": x + y, "pair": (x * y, None)}, X, X).save("f.vktrace")
    np.save("x.npy", X)
    np.save("short.npy", X[:2])


def test_results_are_saved_under_their_places(capsys):
    assert main(["run", "f.vktrace", "--input", "x=x.npy", "--input", "y=x.npy", "--output", "out.npz"]) == 0
    assert capsys.readouterr().out == "output.pair.0: float32[3]\noutput.sum: float32[3]\n"
    with np.load("out.npz") as saved:
        assert [saved[name].tolist() for name in saved] == [[0, 1, 4], [0, 2, 4]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "y: float32[3]"),
        (["--input", "y=short.npy"], "exported for y: f32[3], but got f32[2]"),
        (["--input", "y=x.npy", "--float16"], "for ONNX models"),
    ],
)
def test_a_mistake_is_explained(options, message, capsys):
    assert main(["run", "f.vktrace", "--input", "x=x.npy", *options]) == 1
    assert message in capsys.readouterr().err


def test_glsl_runs_only_when_allowed(capsys):
    vktrace.export(vktrace.kernel("void main() { out0[0] = 7; }", out_shape=np.int32(0), grid=1)).save("k")
    assert (main(["run", "k"]), main(["run", "k", "--allow-kernels"])) == (1, 0)
    assert capsys.readouterr().out == "output: int32[]\n7\n"
