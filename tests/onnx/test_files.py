"""What is refused at load, and external data."""

import io
import pickle
import struct

import numpy as np
import onnx
import pytest

import vktrace
from tests.onnx.building import build, load
from vktrace.core.errors import FileFormatError, UnsupportedError

WEIGHT = np.arange(6, dtype=np.float32).reshape(2, 3)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def linear():
    return build("(float[2] x) => (float[3] y) { y = MatMul(x, w) }", w=WEIGHT)


def written(save):
    save(file := io.BytesIO(), WEIGHT)
    return file.getvalue()


def test_everything_unsupported_is_listed_at_once_wherever_it_hides():
    with pytest.raises(UnsupportedError) as caught:
        load(
            """(bool c, string s, float x) => (float y) {
                a = local.Mystery(x)
                b = StringNormalizer(s)
                y = If(c) <then_branch = t () => (float r) { r = local.Wrapper(a) },
                           else_branch = e () => (float r) { r = NoSuchThing(a) }>
            }
            <domain: "local", opset_import: ["" : 18]> Wrapper (x) => (y) { y = TfIdfVectorizer(x) }"""
        )
    names = ["NoSuchThing", "StringNormalizer", "TfIdfVectorizer", "local.Mystery"]
    lines = caught.value.args[0].split("\n  ")[1:]
    assert lines == ["the element type string", *(f"the operator {name}" for name in names)]


@pytest.mark.parametrize(
    ("nodes", "opset", "error", "message"),
    [
        ("y = Neg(x)", 999, UnsupportedError, "operator set 999"),
        (
            "y = Relu<consumed_inputs = [0]>(x)",
            5,
            UnsupportedError,
            "Relu with the attribute consumed_inputs",
        ),
        ("y = Dropout(x)", 6, UnsupportedError, "Dropout of operator set 6"),
        ("y = Neg<fast = 1>(x)", 18, FileFormatError, "unknown attribute 'fast'"),
        ("y = Concat(x, x)", 18, FileFormatError, "lacks the attribute 'axis'"),
        ("y = Concat<axis = 0.5>(x, x)", 18, FileFormatError, "'axis' of the wrong type"),
        ("y = Add(x)", 18, FileFormatError, "cannot take the inputs"),
        ("y = Neg(ghost)", 18, FileFormatError, r"uses \['ghost'\]"),
        ("y = Neg(z) z = Neg(y)", 18, FileFormatError, "depends on itself"),
    ],
)
def test_a_graph_that_cannot_run_fails_at_load(nodes, opset, error, message):
    with pytest.raises(error, match=message):
        load(f"(float[1] x) => (float[1] y) {{ {nodes} }}", opset)


def test_nodes_out_of_order_are_sorted():
    assert load("(float x) => (float y) { y = Neg(z) z = Abs(x) }")(-2.0) == -2


def test_a_sparse_initializer_is_filled_in():
    proto = build("(float[2] x) => (float[3] y) { y = MatMul(x, w) }")
    parts = (
        onnx.numpy_helper.from_array(np.float32([5, 7]), "w"),
        onnx.numpy_helper.from_array(np.int64([1, 5])),
    )
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2, 3]))
    assert vktrace.onnx.load(proto).weights["w"].tolist() == [[0, 5, 0], [0, 0, 7]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (LFS_POINTER, "Git LFS pointer"),
        (written(np.savez), "zip archive"),
        (written(np.save), "NumPy array"),
        (pickle.dumps(WEIGHT), "pickle"),
        (struct.pack("<Q", 2) + b"{}", "safetensors"),
        (b"<!DOCTYPE html>", "web page"),
        (b"some notes", r"is not an ONNX model\.$"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_is_named(tmp_path, content, message):
    (path := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(FileFormatError, match=message):
        vktrace.onnx.load(path)


def test_a_file_cut_off_anywhere_is_named_as_such():
    proto = linear()
    del proto.opset_import[1:]
    whole = proto.SerializeToString()
    for length in range(1, len(whole)):
        with pytest.raises(FileFormatError, match="cut off"):
            vktrace.onnx.load(whole[:length])


def test_a_name_that_is_not_text_is_named_as_damage():
    with pytest.raises(FileFormatError, match="damaged"):
        vktrace.onnx.load(linear().SerializeToString().replace(b"MatMul", b"Mat\xfful"))


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (tmp_path / "outside.bin").write_bytes(WEIGHT.tobytes())
    (folder / "weights.bin").write_bytes(b"padding!" + WEIGHT.tobytes())
    return folder


def save_external(folder, location, **entries):
    proto = linear()
    tensor = proto.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


def test_external_data_is_read_beside_the_model_and_through_a_download_caches_links(folder, tmp_path):
    path = save_external(folder, "weights.bin", offset=8, length=24)
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights.bin"):
        (snapshot / name).symlink_to(folder / name)
    for source in (path, snapshot / "model.onnx"):
        np.testing.assert_array_equal(vktrace.onnx.load(source).weights["w"], WEIGHT)
    with pytest.raises(FileFormatError, match="must be loaded by its path"):
        vktrace.onnx.load(path.read_bytes())


@pytest.mark.parametrize("location", ["../outside.bin", "{}/outside.bin", "link.bin", "up/outside.bin", ""])
def test_external_data_outside_the_folder_is_refused(folder, location):
    (folder / "link.bin").symlink_to(folder.parent / "outside.bin")
    (folder / "up").symlink_to(folder.parent)
    with pytest.raises(FileFormatError, match="outside its folder"):
        vktrace.onnx.load(save_external(folder, location.format(folder.parent)))


@pytest.mark.parametrize(
    ("location", "entries", "message"),
    [
        ("absent.bin", {}, "no such file"),
        ("weights.bin", {"offset": 16, "length": 24}, "cut off"),
        ("weights.bin", {"length": 20}, "'w' is damaged"),
        ("weights.bin", {"offset": "many"}, "'w' is damaged"),
        ("pointer.bin", {"length": 24}, "Git LFS pointer"),
    ],
)
def test_external_data_that_is_not_whole_is_named(folder, location, entries, message):
    (folder / "pointer.bin").write_bytes(LFS_POINTER)
    with pytest.raises(FileFormatError, match=message):
        vktrace.onnx.load(save_external(folder, location, **entries))
