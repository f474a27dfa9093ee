"""Whatever is wrong with a checkpoint, the reader names it, and takes little memory to find out."""

import copy
import io
import json
import pickle
import struct
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vktrace
from tests.io.reading import attempt, damaged, refusal
from vktrace.core.errors import FileFormatError
from vktrace.io import load_checkpoint, save_checkpoint
from vktrace.quantization import quantize
from vktrace.runtime.numpy_device import NumpyDevice

INDEX = "model.safetensors.index.json"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 269060552\n"


def read(path):
    return load_checkpoint(path, transform=lambda name, array: array)


def safetensors_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(shape=(1,), offsets=(0, 4), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def described(description):
    return safetensors_bytes({"__metadata__": {"vktrace": json.dumps(description)}, "w": entry()}, bytes(4))


def written(writer, *args, **kwargs):
    writer(file := io.BytesIO(), *args, **kwargs)
    return file.getvalue()


def zip_bytes(name, data):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, data)
    return file.getvalue()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One tree with every kind of leaf, in each format."""
    folder = tmp_path_factory.mktemp("checkpoints")
    with vktrace.default_device(NumpyDevice()):
        leaves = [quantize(np.eye(2, 5), 4, group_size=8), vktrace.random.key(0), vktrace.device_put(1.0)]
    tree = {"w": np.arange(6, dtype=np.float32).reshape(2, 3), "more": (leaves, None, 3)}
    for name in ("model.safetensors", "model.npz", INDEX):
        save_checkpoint(folder / name, tree)
    np.savez_compressed(folder / "compressed.npz", w=tree["w"], flags=np.ones(40, bool))
    return folder


HUGE_NPY = written(
    np.lib.format.write_array_header_1_0, {"descr": "<f4", "fortran_order": False, "shape": (10**10,)}
)
FAULTS = {
    "is empty": b"",
    "Git LFS pointer": LFS,
    "GGUF": b"GGUF\x03\0\0\0" + bytes(range(40)),
    "Python pickle": pickle.dumps({"w": [1.0]}),
    "web page": b"<!DOCTYPE html><title>404</title>",
    "a NumPy array": written(np.save, np.ones(3)),
    "neither a safetensors nor an .npz": b"just some words in a file",
    "no index of shards": b'{"model_type": "llama"}',
    "PyTorch checkpoint": zip_bytes("archive/data.pkl", b"."),
    "no .npz file": zip_bytes("notes.txt", b""),
    "pickled Python objects": written(np.savez, w=np.array([{}])),
    "the dtype [('x', '<i4')]": written(np.savez, w=np.zeros(1, [("x", "<i4")])),
    "does not suit the shape": zip_bytes("w.npy", HUGE_NPY),
    "claims a header": struct.pack("<Q", 1 << 39) + b"{}",
    "header describes 4,000,000,0": safetensors_bytes({"w": entry([10**9], [0, 4 * 10**9])}),
    "but has 4 bytes": safetensors_bytes({"w": entry([2])}, bytes(4)),
    "does not start where": safetensors_bytes({"a": entry(), "b": entry()}, bytes(4)),
    "is damaged: it has": safetensors_bytes({"w": entry()}, bytes(5)),
    "'F4'": safetensors_bytes({"w": entry(dtype="F4")}, bytes(4)),
    "[-1, -1]": safetensors_bytes({"w": entry([-1, -1])}, bytes(4)),
    "[0, 1000000000000000000000]": safetensors_bytes({"w": entry([0, 10**21], [0, 0])}),
    "appears twice": safetensors_bytes(b'{"w": 1, "w": 2}'),
    "cut off or damaged": safetensors_bytes(b'{"w":' + b"[" * 100_000),
    "version 3": described({"version": 3}),
    "leaves out 'w'": described({"version": 1, "tree": None, "leaves": {}}),
    "'v' is missing": described({"version": 1, "tree": "v", "leaves": {}}),
    "does not suit its notes": described({"version": 1, "tree": "w", "leaves": {"w": {"kind": "key"}}}),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_fault_is_named(tmp_path, words):
    assert words in refusal(read, tmp_path / "model.safetensors", FAULTS[words])


@pytest.mark.parametrize("name", ["model.safetensors", "model.npz", INDEX])
def test_a_cut_off_file_is_named_wherever_it_ends(folder, name):
    data = (folder / name).read_bytes()
    for length in {*range(1, 20), *range(20, len(data), 17), len(data) - 1}:
        assert "cut off" in refusal(read, folder / "cut", data[:length])


def test_a_flipped_bit_in_an_npz_file_is_noticed(tmp_path):
    data = bytearray(written(np.savez, w=np.zeros(10_000, np.float32)))
    data[len(data) // 2] ^= 1
    assert "CRC" in refusal(read, tmp_path / "w.npz", bytes(data))


@pytest.mark.parametrize(
    "name", ["../w.safetensors", "a/../../w.safetensors", "..\\w.safetensors", "C:w", "a\0", None]
)
def test_a_shard_outside_the_folder_is_refused(tmp_path, name):
    save_checkpoint(tmp_path / "w.safetensors", {"w": np.ones(1)})
    (tmp_path / "model" / "a").mkdir(parents=True)
    index = json.dumps({"weight_map": {"w": name or str(tmp_path / "w.safetensors")}}).encode()
    assert "outside its folder" in refusal(read, tmp_path / "model" / INDEX, index)
    save_checkpoint(tmp_path / "model" / INDEX, {"w": np.ones(1)})
    assert (tmp_path / "w.safetensors").exists()


@pytest.mark.parametrize(
    ("shard", "words"),
    [
        (None, "no such file"),
        (LFS, "Git LFS"),
        (safetensors_bytes({}), "lack tensors"),
        (b'{"weight_map": {"w": "part"}}', "It is JSON"),
    ],
)
def test_a_faulty_shard_is_named(tmp_path, shard, words):
    (tmp_path / INDEX).write_text('{"weight_map": {"w": "part"}}')
    if shard:
        (tmp_path / "part").write_bytes(shard)
    with pytest.raises(FileFormatError, match=words):
        read(tmp_path)


def test_a_folder_needs_exactly_one_checkpoint(folder, tmp_path):
    with pytest.raises(FileFormatError, match=r"several checkpoints.*'model\.npz'"):
        read(folder)
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(FileFormatError, match=r"holds no .*'pytorch_model\.bin'"):
        read(tmp_path)


def use(outcome):
    """What loads must be sound enough to trace."""
    if not isinstance(outcome, FileFormatError):
        for leaf in vktrace.tree.leaves(outcome, lambda x: hasattr(x, "dequantize")):
            if hasattr(leaf, "dequantize"):
                assert vktrace.eval_shape(lambda q: q.dequantize(), leaf).shape == leaf.shape


@pytest.mark.parametrize("name", ["model.safetensors", "model.npz", "compressed.npz", INDEX])
@settings(deadline=None, max_examples=150)
@given(data=st.data())
def test_damaged_bytes_load_or_raise_our_error(folder, name, data):
    use(attempt(read, folder / "damaged", data.draw(damaged(st.just((folder / name).read_bytes())))))


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-3, 9)
    | st.integers()
    | st.floats()
    | st.sampled_from(["w", "U32", "key", "", "float16"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["list", "dict", "kind"]), inner)
    ),
    max_leaves=4,
)


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


@settings(deadline=None, max_examples=300)
@given(data=st.data())
def test_any_value_anywhere_in_a_header_loads_or_raises_our_error(folder, data):
    whole = (folder / "model.safetensors").read_bytes()
    end = 8 + struct.unpack_from("<Q", whole)[0]
    header = json.loads(whole[8:end])
    metadata = header["__metadata__"]
    description = metadata["vktrace"] = json.loads(metadata["vktrace"])
    choices = list(places(header))
    node, key = choices[data.draw(st.integers(0, len(choices) - 1))]
    node[key] = copy.deepcopy(data.draw(JSON))
    if metadata["vktrace"] is description:
        metadata["vktrace"] = json.dumps(description)
    use(attempt(read, folder / "changed", safetensors_bytes(header, whole[end:])))
