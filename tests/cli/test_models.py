"""`vktrace run`, `show` and `profile`."""

import json

import numpy as np
import onnx
import pytest

from tests.onnx.building import build
from vktrace.cli import main

EXPECTED = "The model expects:\n  x: float32[batch, 2]\n  ids: int64[3]\n"
X, IDS, WEIGHT = np.float32([[1, 2]]), np.int64([1, 0, 2**40]), np.float32([[1, 2], [3, 4]])


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = """(float[batch, 2] x, int64[3] ids) => (float[batch, 2] y, int64[3] file) {
        y = MatMul(x, w)
        file = Neg(ids)
    }"""
    onnx.save(build(text, w=WEIGHT), "model.onnx")
    np.save("x.npy", X)
    np.save("ids.npy", IDS)
    np.save("double.npy", X.astype(np.float64))
    np.save("long.npy", np.float32([1, 2, 3]))
    np.save("objects.npy", np.array([{}]))
    np.savez("both.npz", x=X, ids=IDS)


@pytest.mark.parametrize(
    "inputs", ["--input x=x.npy --input ids=ids.npy", "--input both.npz", "--input both.npz --float16"]
)
def test_run_saves_every_output_in_its_declared_dtype(inputs, capsys):
    assert main(f"run model.onnx {inputs} --output out.npz".split()) == 0
    with np.load("out.npz") as saved:
        np.testing.assert_array_equal(saved["y"], X @ WEIGHT, strict=True)
        np.testing.assert_array_equal(saved["file"], -IDS, strict=True)
    assert capsys.readouterr().out == "y: float32[1, 2]\nfile: int64[3]\n"


def test_run_prints_the_outputs_and_a_single_input_needs_no_name(capsys):
    onnx.save(build("(float[3] x) => (float[3] y) { y = Neg(x) }"), "one.onnx")
    assert main(["run", "one.onnx", "--input", "long.npy"]) == 0
    assert capsys.readouterr().out == "y: float32[3]\n[-1. -2. -3.]\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.onnx --input ids=ids.npy --input z=x.npy", f"There is no input named 'z'. {EXPECTED}"),
        ("model.onnx --input ids=ids.npy", f"Nothing was given for 'x'. {EXPECTED}"),
        ("model.onnx --input ids=ids.npy --input x=long.npy", f"'x' has the shape [3]. {EXPECTED}"),
        ("model.onnx --input ids=ids.npy --input x=double.npy", f"'x' has the dtype float64. {EXPECTED}"),
        ("model.onnx --input x.npy", f"`--input NAME=x.npy`. {EXPECTED}"),
        ("model.onnx --input both.npz --input x=x.npy", "'x' was given twice"),
        ("model.onnx --input x=both.npz", "names its arrays itself"),
        ("model.onnx --input x=objects.npy", "not a whole .npy or .npz file"),
        ("model.onnx --input x=model.onnx", "not a whole .npy or .npz file"),
        ("model.onnx --input x=absent.npy", "absent.npy"),
        ("absent.onnx", "absent.onnx"),
        ("x.npy", "It is a NumPy array"),
    ],
    ids=range(12),
)
def test_a_mistake_gets_a_message_and_leaves_the_old_output(arguments, message, capsys, tmp_path):
    (tmp_path / "out.npz").write_text("old")
    assert main(f"run {arguments} --output out.npz".split()) == 1
    assert message in capsys.readouterr().err
    assert (tmp_path / "out.npz").read_text() == "old"


def test_show_summarises_even_a_model_that_cannot_run(capsys):
    text = "(float[n] x, int64[2] shape) => (float[a, b] y) { z = local.Odd(x) y = Reshape(z, shape) }"
    onnx.save(build(text), "odd.onnx")
    assert main(["show", "odd.onnx"]) == 0
    output = capsys.readouterr().out
    assert (
        "Inputs:\n  x: float32[n]\n  shape: int64[2] (static)\nOutputs:\n  y: float32[a, b]\nNodes: 2\n"
        in output
    )
    assert output.endswith("Unsupported:\n  the operator local.Odd\n")


@pytest.mark.parametrize(("format", "arrow"), [("mermaid", "in0 --> op0"), ("dot", "in0 -> op0;")])
def test_show_draws_the_nodes_and_keeps_names_as_text(format, arrow, capsys):
    proto = onnx.load("model.onnx")
    proto.graph.input[0].name = proto.graph.node[0].input[0] = '"]; evil\n\x1b[2J'
    onnx.save(proto, "named.onnx")
    assert main(["show", "named.onnx", "--format", format]) == 0
    output = capsys.readouterr().out
    assert arrow in output and '"MatMul"' in output
    assert '""]; evil' not in output and "\x1b" not in output and "evil\n" not in output


def test_profile_makes_up_inputs_and_names_the_nodes(capsys, tmp_path):
    assert main(["profile", "model.onnx", "--dim", "batch=5", "--trace", "trace.json"]) == 0
    output, notes = capsys.readouterr()
    assert "<MatMul>:0" in output and "Made up x: float32[5, 2]" in notes
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert main(["profile", "model.onnx", "--dim", "length=5"]) == 1
    assert "no dynamic axis named 'length'" in capsys.readouterr().err


def test_a_path_may_hold_an_equals_sign():
    np.savez("lr=0.1.npz", x=X, ids=IDS)
    assert main(["run", "model.onnx", "--input", "lr=0.1.npz", "--output", "out.npz"]) == 0
    with np.load("out.npz") as outputs:
        assert outputs["y"].tolist() == (X @ WEIGHT).tolist()
