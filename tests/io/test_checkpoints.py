"""Trees survive every format, other libraries agree about the files, and memory stays bounded."""

import dataclasses
import json
import os
import tracemalloc
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import vktrace
import vktrace.numpy as jnp
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, DeletedArrayError, DTypeError, IntegerOverflowError, ShapeError
from vktrace.io import _stored, load_checkpoint, save_checkpoint
from vktrace.quantization import QuantizedArray, quantize
from vktrace.runtime.numpy_device import NumpyDevice

BF16 = ml_dtypes.bfloat16
INDEX = "model.safetensors.index.json"


@pytest.fixture(params=["model.safetensors", "model.npz", INDEX])
def path(request, tmp_path):
    return tmp_path / request.param


def save(path, tree, shard_bytes=40):
    save_checkpoint(path, tree, max_shard_bytes=shard_bytes if path.name == INDEX else None)


def on_host(name, array):
    return array


def assert_same(found, expected):
    assert vktrace.tree.structure(found) == vktrace.tree.structure(expected)
    for a, b in zip(vktrace.tree.leaves(found), vktrace.tree.leaves(expected), strict=True):
        if isinstance(b, vktrace.random.KeyArray):
            assert a.dtype == b.dtype
            a, b = map(vktrace.random.key_data, (a, b))
        a, b = np.asarray(a), np.asarray(b)
        assert (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())


def every_dtype(rng):
    arrays = {x.name: np.frombuffer(rng.bytes(6 * x.itemsize), x).reshape(2, 3) for x in dtypes.NUMBERS}
    return {**arrays, "bool": np.array([True, False]), "float64": rng.random(3)}


class Moments(NamedTuple):
    mean: object
    count: object


@vktrace.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: object
    label: str = vktrace.tree.static(default="dense")


def test_a_tree_comes_back_as_it_was(path, rng, device):
    w = rng.standard_normal((4, 6), dtype=np.float32)
    tree = {
        "layers": [{"w": jnp.asarray(w), "b": None}, (w.T, w[::2, ::-1].astype(BF16)), [], {}],
        "odd": {3: np.zeros((0, 2), np.int8), 10: np.float32(2.5)},
        "a/../b c\u00e9": np.array([True]),
        "run": {"step": 2**70, "loss": float("inf"), "name": 'x"\n', "done": False},
        "key": vktrace.random.key(5),
    }
    save(path, tree)
    found = load_checkpoint(path)
    assert found.pop("run") == tree.pop("run")
    assert_same(found, tree)
    assert all(leaf.device is device for leaf in vktrace.tree.leaves(found))


@pytest.mark.parametrize("tree", [np.ones(2, np.float32), None, {}, [3], {1: np.int32(1)}], ids=repr)
def test_the_smallest_trees(path, tree):
    save(path, tree)
    assert_same(load_checkpoint(path.parent), tree)


def test_every_dtype_keeps_its_bits(path, rng):
    tree = every_dtype(rng)
    save(path, tree)
    assert_same(load_checkpoint(path, transform=on_host), tree)


def test_device_arrays_keep_weak_and_wide_types_while_host_data_narrows(path):
    wide = jnp.asarray(np.array([2**40]), dtype=jnp.int64)
    save(path, [vktrace.device_put(2.0), wide, np.arange(2), np.ones(2, ">f8")])
    found = load_checkpoint(path)
    assert [(str(x.type), x.weak_type) for x in found] == [
        ("f32[]", True),
        ("i64[1]", False),
        ("i32[2]", False),
        ("f32[2]", False),
    ]
    assert [x.tolist() for x in found] == [2, [2**40], [0, 1], [1, 1]]


def test_an_integer_that_does_not_fit_is_named_and_like_can_widen_it(path):
    save(path, {"ids": np.array([2**40])})
    with pytest.raises(IntegerOverflowError, match="'ids'"):
        load_checkpoint(path)
    assert load_checkpoint(path, like={"ids": vktrace.ShapeDtypeStruct((1,), np.int64)})["ids"].tolist() == [
        2**40
    ]


def test_quantised_weights_stay_packed(path, rng):
    with vktrace.default_device(NumpyDevice()):
        tree = {"w": quantize(rng.standard_normal((20, 3)).astype(np.float16), 4, group_size=8, axis=0)}
    save(path, tree)
    assert_same(load_checkpoint(path), tree)
    assert_same(load_checkpoint(path, like=tree), tree)
    assert_same(load_checkpoint(path, dtype=BF16), {"w": tree["w"].astype(BF16)})
    with pytest.raises(ShapeError, match=r"quantised weights \[20, 3\], not floats"):
        load_checkpoint(path, like={"w": np.ones((20, 3))})


def test_classes_come_back_as_dicts_or_through_like(path):
    w = np.arange(3, dtype=np.float32)
    tree = [Layer(w), Moments(w + 1, 4)]
    save(path, tree)
    assert_same(load_checkpoint(path), [{"weight": w}, {"mean": w + 1, "count": 4}])
    assert_same(load_checkpoint(path, like=[Layer(w * 0), Moments(w * 0, 0)]), tree)
    like = vktrace.eval_shape(lambda: [Layer(jnp.zeros(3, BF16)), Moments(jnp.zeros(3), jnp.uint8(0))])
    assert_same(load_checkpoint(path, like=like), [Layer(w.astype(BF16)), Moments(w + 1, np.uint8(4))])


def test_like_lists_every_misfit(path):
    save(path, {"weight": np.ones((2, 3)), "bias": np.ones(3), "count": np.ones(1)})
    with pytest.raises(ShapeError) as caught:
        load_checkpoint(path, like={"weight": np.ones((3, 2)), "biass": np.ones(3), "count": np.ones(1, int)})
    for words in (
        "lacks 'biass'",
        "also has 'bias'",
        "floats [2, 3], not floats [3, 2]",
        "not integers [1]",
        "mean 'bias'",
    ):
        assert words in str(caught.value)


def test_dtype_device_and_transform(path, rng):
    tree = {"w": rng.standard_normal((2, 64)).astype(BF16), "n": np.arange(3, dtype=np.int16)}
    save(path, tree)
    other = NumpyDevice()
    found = load_checkpoint(path, dtype=np.float32, device=other)
    assert_same(found, {**tree, "w": tree["w"].astype(np.float32)})
    assert found["w"].device is other
    with vktrace.default_device(other):
        found = load_checkpoint(path, transform=lambda name, x: quantize(x) if name == "w" else name)
    assert isinstance(found["w"], QuantizedArray)
    assert found["n"] == "n"


def test_the_safetensors_library_reads_our_files_and_we_read_its_own(tmp_path, rng):
    tree = every_dtype(rng)
    del tree["complex128"]  # The format has none.
    save_checkpoint(tmp_path / "ours.safetensors", {"layers": [tree]})
    expected = {f"layers.0.{name}": x for name, x in tree.items()}
    assert_same(safetensors.numpy.load_file(tmp_path / "ours.safetensors"), expected)
    safetensors.numpy.save_file(expected, tmp_path / "theirs.safetensors", metadata={"format": "pt"})
    assert_same(load_checkpoint(tmp_path / "theirs.safetensors", transform=on_host), expected)
    assert_same(
        load_checkpoint(tmp_path / "theirs.safetensors", like={"layers": [tree]}, transform=on_host)[
            "layers"
        ][0]["bfloat16"],
        tree["bfloat16"],
    )


def test_float8_needs_a_dtype(tmp_path):
    safetensors.numpy.save_file(
        {"w": np.array([1.5, -2], ml_dtypes.float8_e4m3fn)}, tmp_path / "w.safetensors"
    )
    with pytest.raises(DTypeError, match=r"(?s)'w'.*dtype="):
        load_checkpoint(tmp_path)
    assert load_checkpoint(tmp_path, dtype=np.float16)["w"].tolist() == [1.5, -2]


@pytest.mark.parametrize("writer", [np.savez, np.savez_compressed])
def test_numpy_reads_our_files_and_we_read_its_own(tmp_path, rng, writer):
    w = rng.standard_normal((3, 4), dtype=np.float32)
    plain = {"w": w, "fortran": np.asfortranarray(w), "scalar": np.int8(3)}
    save_checkpoint(tmp_path / "ours.npz", plain)
    with np.load(tmp_path / "ours.npz") as archive:
        assert_same(dict(archive), plain)
    writer(tmp_path / "theirs.npz", **plain, big=w.astype(">f4"), half=w.astype(BF16))
    assert_same(load_checkpoint(tmp_path / "theirs.npz"), {**plain, "big": w, "half": w.astype(BF16)})


def test_shards_as_a_download_cache_keeps_them(tmp_path):
    tree, folder = {"a": np.ones(2, BF16), "b": np.arange(3, dtype=np.int32)}, tmp_path / "snapshot"
    folder.mkdir()
    files = {name: f"model-0000{number}-of-00002.safetensors" for number, name in enumerate(tree, 1)}
    for name, file in files.items():
        safetensors.numpy.save_file({name: tree[name]}, tmp_path / name)
        (folder / file).symlink_to(f"../{name}")
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": 16}, "weight_map": files}))
    assert_same(load_checkpoint(folder), tree)


def test_shards_keep_to_their_size_and_a_new_save_removes_only_its_own(tmp_path):
    (tmp_path / "other-00001-of-00001.safetensors").write_text("not ours")
    for value in range(3):
        tree = {
            name: np.full(size, value, np.uint8) for name, size in zip("abcd", (20, 20, 90, 1), strict=True)
        }
        save(tmp_path / INDEX, tree)
        files = set(json.loads((tmp_path / INDEX).read_text())["weight_map"].values())
        assert [sorted(safetensors.numpy.load_file(tmp_path / name)) for name in sorted(files)] == [
            ["a", "b"],
            ["c"],
            ["d"],
        ]
        assert set(os.listdir(tmp_path)) == {*files, INDEX, "other-00001-of-00001.safetensors"}
        assert_same(load_checkpoint(tmp_path), tree)


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_checkpoint_and_nothing_else(path, monkeypatch, failure):
    save(path, [np.zeros(9, np.int32)] * 3)
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    write, calls = _stored.write_array, []

    def failing(file, tensor):
        calls.append(tensor)
        # This is all that a crash at this moment would leave.
        assert all(old.read_bytes() == data for old, data in before.items())
        if len(calls) == 3:
            raise failure
        write(file, tensor)

    monkeypatch.setattr(_stored, "write_array", failing)
    with pytest.raises(type(failure)):
        save(path, [np.ones(9, np.int32)] * 3)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


def peak_bytes(action):
    tracemalloc.start()
    try:
        return action(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_host_memory_peaks_near_the_largest_tensor(path):
    size = 8 << 20
    tree = [vktrace.device_put(np.full(size // 4, number, np.float32)) for number in range(6)]
    _, saving = peak_bytes(lambda: save(path, tree, 3 * size))
    found, loading = peak_bytes(lambda: load_checkpoint(path))
    _, converting = peak_bytes(lambda: load_checkpoint(path, dtype=np.float16))
    # The lower bound shows that the measurement sees the tensors at all.
    assert size <= saving < 1.3 * size
    assert size <= loading < 1.3 * size
    assert size <= converting < 1.8 * size
    assert_same(found, tree)


ONE = np.ones(1, np.float32)


@pytest.mark.parametrize(
    ("name", "tree", "options", "error", "words"),
    [
        ("w.pt", ONE, {}, ArgumentError, "ends in .safetensors, .npz"),
        ("w.safetensors", ONE, {"max_shard_bytes": 9}, ArgumentError, "path of their index"),
        (INDEX, ONE, {"max_shard_bytes": 0}, ArgumentError, "positive integer"),
        ("w.npz", {"a.b": ONE, "a": {"b": ONE}}, {}, ArgumentError, "both be named 'a.b'"),
        ("w.npz", {"f": len}, {}, ArgumentError, "'f' is a builtin"),
        ("w.npz", {(1, 2): ONE}, {}, ArgumentError, "strings or numbers"),
        ("w.npz", {"z": ONE.astype("m8[s]")}, {}, DTypeError, "'z' has the dtype timedelta64"),
        ("w.npz", {"a\0b": ONE}, {}, ArgumentError, "cannot hold the name"),
        ("w.safetensors", {"__metadata__": ONE}, {}, ArgumentError, "keeps the name"),
        ("missing/w.npz", ONE, {}, FileNotFoundError, r"missing[/\\]+w.npz"),
    ],
)
def test_what_cannot_be_saved_is_named_and_leaves_no_file(tmp_path, name, tree, options, error, words):
    with pytest.raises(error, match=words):
        save_checkpoint(tmp_path / name, tree, **options)
    assert not os.listdir(tmp_path)


def test_traced_and_deleted_arrays_cannot_be_saved(path):
    with pytest.raises(ArgumentError, match="traced"):
        vktrace.jit(lambda x: save(path, [x]))(ONE)
    gone = vktrace.device_put(ONE)
    gone.delete()
    with pytest.raises(DeletedArrayError):
        save(path, [gone])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dtype": np.int8}, "floating dtype"),
        ({"device": "gpu"}, "needs a device"),
        ({"device": NumpyDevice(), "transform": on_host}, "no effect"),
    ],
)
def test_options_that_cannot_apply_are_refused(tmp_path, options, words):
    with pytest.raises((ArgumentError, DTypeError), match=words):
        load_checkpoint(tmp_path, **options)
