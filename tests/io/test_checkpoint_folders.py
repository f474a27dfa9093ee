"""Checkpoints as they lie on disks: behind links, in caches, in many shards, and from other systems."""

import json
import os
import struct

import ml_dtypes
import numpy as np
import pytest

from vktrace.core.errors import DTypeError, FileFormatError
from vktrace.io import load_checkpoint, save_checkpoint

INDEX = "model.safetensors.index.json"
every_format = pytest.mark.parametrize("name", ["model.safetensors", "model.npz", INDEX])


def save(path, value, count=2):
    path.parent.mkdir(parents=True, exist_ok=True)
    tree = {f"w{number}": np.full(4, value, np.float32) for number in range(count)}
    save_checkpoint(path, tree, max_shard_bytes=16 if path.suffix.lower() == ".json" else None)
    return path


def on_host(name, array):
    return array


def value_of(path):
    (value,) = {x for array in load_checkpoint(path, transform=on_host).values() for x in array}
    return value


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@every_format
@pytest.mark.parametrize("link_name", ["latest", "model"])
def test_a_link_stands_for_the_checkpoint_that_it_points_to(tmp_path, name, link_name):
    real, link = save(tmp_path / "step1" / name, 1), tmp_path / name.replace("model", link_name)
    link.symlink_to(f"step1/{name}")
    count = len(contents(real.parent))
    assert value_of(link) == 1
    save(link, 2)
    assert value_of(link) == value_of(real) == value_of(real.parent) == 2
    assert link.is_symlink() and set(os.listdir(tmp_path)) == {"step1", link.name}
    assert len(contents(real.parent)) == count


@every_format
def test_saving_through_a_linked_folder_or_a_dangling_link(tmp_path, name):
    (tmp_path / "step1").mkdir()
    (tmp_path / "latest").symlink_to("step1")
    (tmp_path / f"new-{name}").symlink_to(f"latest/{name}")
    for value, path in enumerate([tmp_path / f"new-{name}", tmp_path / "latest" / name]):
        save(path, value)
        assert value_of(tmp_path / "step1") == value_of(tmp_path / f"new-{name}") == value


def test_a_link_does_not_take_the_shards_of_its_neighbour(tmp_path):
    neighbour, link = save(tmp_path / INDEX, 5), tmp_path / "latest.safetensors.index.json"
    link.symlink_to(save(tmp_path / "step1" / INDEX, 1))
    assert value_of(link) == 1
    save(link, 2)
    assert (value_of(link), value_of(neighbour)) == (2, 5)


def test_a_borrowed_index_keeps_its_own_shards_and_spares_the_lender(tmp_path):
    base, tuned = save(tmp_path / "base" / INDEX, 1), save(tmp_path / "tuned" / INDEX, 2)
    tuned.unlink()
    tuned.symlink_to(base)
    assert value_of(tuned) == 2
    save(tuned, 3)
    assert (value_of(base), value_of(tuned)) == (1, 3)


@every_format
@pytest.mark.parametrize("through_a_link", [False, True])
def test_the_blobs_of_a_download_cache_are_never_written(tmp_path, name, through_a_link):
    blobs, first, second = save(tmp_path / "blobs" / name, 1).parent, tmp_path / "first", tmp_path / "second"
    for snapshot in (first, second):
        snapshot.mkdir()
    for number, file in enumerate(list(blobs.iterdir())):
        for snapshot in (first, second):
            (snapshot / file.name).symlink_to(f"../blobs/{number:040x}")
        file.rename(blobs / f"{number:040x}")
    before, path = contents(blobs), first / name
    if through_a_link:
        (path := tmp_path / f"latest-{name}").symlink_to(first / name)
    assert value_of(path) == 1
    save(path, 2)
    assert contents(blobs) == before
    assert (value_of(path), value_of(first), value_of(second)) == (2, 2, 1)


@every_format
def test_a_link_to_a_file_with_no_ending_is_written_through(tmp_path, name):
    link, real = save(tmp_path / name, 1), tmp_path / "step100"
    link.rename(real)
    link.symlink_to(real.name)
    assert value_of(link) == 1
    save(link, 2)
    assert link.is_symlink() and value_of(link) == 2


@every_format
def test_a_loop_of_links_is_an_error(tmp_path, name):
    (tmp_path / name).symlink_to(name)
    with pytest.raises(OSError, match="symbolic links"):
        save(tmp_path / name, 1)


def test_more_shards_than_open_files(tmp_path):
    import resource  # Windows has none, and can run the other tests.

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    room = len(os.listdir("/dev/fd")) + 40
    tree = {f"w{number}": np.full(4, number, np.float32) for number in range(room + 10)}
    resource.setrlimit(resource.RLIMIT_NOFILE, (room, limits[1]))
    try:
        save_checkpoint(tmp_path / INDEX, tree, max_shard_bytes=16)
        found = load_checkpoint(tmp_path, transform=on_host)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    np.testing.assert_equal(found, tree)


def test_a_shard_that_changes_during_a_load_is_not_mixed_in(tmp_path):
    def meddle(name, array):
        if name == "w0":
            save_checkpoint(tmp_path / "model-00002-of-00050.safetensors", {"w1": np.zeros(3, np.float32)})

    with pytest.raises(FileFormatError, match="changed while"):
        load_checkpoint(save(tmp_path / INDEX, 1, count=50), transform=meddle)


@every_format
def test_a_folder_from_a_mac(tmp_path, name):
    for file in contents(save(tmp_path / name, 1).parent):
        (tmp_path / f"._{file}").write_bytes(b"\0\5\26\7" + bytes(100))
    assert value_of(tmp_path) == 1


@every_format
def test_upper_case_endings(tmp_path, name):
    for value in (1, 2):
        assert value_of(save(tmp_path / name.upper(), value)) == value_of(tmp_path) == value
    assert len(contents(tmp_path)) == (3 if name == INDEX else 1)


def test_upper_case_shards_are_no_checkpoints_of_their_own(tmp_path):
    save(tmp_path / "M-00001-OF-00001.SAFETENSORS", 1, count=1)
    (tmp_path / INDEX).write_text('{"weight_map": {"w0": "M-00001-OF-00001.SAFETENSORS"}}')
    assert value_of(tmp_path) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-8"])
def test_an_index_from_a_windows_editor(tmp_path, encoding):
    index = save(tmp_path / INDEX, 1)
    index.write_text("\n" * 40 + index.read_text(), encoding, newline="\r\n")
    assert value_of(index) == 1
    assert value_of(save(index, 2)) == 2 and len(contents(tmp_path)) == 3


@pytest.mark.parametrize(
    "text",
    [
        "",
        "{",
        "[]",
        "weight_map: none at all",
        '{"weight_map": {"w": "a",}}',
        '{"weight_map": []}',
        "<html>404</html>",
    ],
)
def test_a_broken_index_is_named_as_one(tmp_path, text):
    (tmp_path / INDEX).write_text(text)
    with pytest.raises(FileFormatError, match="index of shards"):
        load_checkpoint(tmp_path)


def write_safetensors(path, name, array, padding=b""):
    entry = {"dtype": name, "shape": array.shape, "data_offsets": [0, array.nbytes]}
    header = padding + json.dumps({"w": entry}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + array.tobytes())


@pytest.mark.parametrize("padding", [b" ", b"\n\t ", b" " * 100])
def test_a_header_with_leading_spaces(tmp_path, padding):
    write_safetensors(tmp_path / "w.safetensors", "F32", np.full(2, 3, np.float32), padding)
    assert value_of(tmp_path) == 3


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("F8_E8M0", ml_dtypes.float8_e8m0fnu),
        ("F8_E4M3FNUZ", ml_dtypes.float8_e4m3fnuz),
        ("F8_E5M2FNUZ", ml_dtypes.float8_e5m2fnuz),
    ],
)
def test_the_other_8_bit_floats(tmp_path, name, dtype):
    values = [0.25, 1, 64]
    write_safetensors(tmp_path / "w.safetensors", name, np.array(values, dtype))
    for wanted in (np.float16, ml_dtypes.bfloat16, np.float32):
        assert load_checkpoint(tmp_path, dtype=wanted)["w"].tolist() == values
    assert load_checkpoint(tmp_path, like={"w": np.zeros(3, np.float32)})["w"].tolist() == values
    assert load_checkpoint(tmp_path, transform=on_host)["w"].dtype == dtype
    with pytest.raises(DTypeError, match="dtype="):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["cat", "émeu"]),
        np.array("one", ">U3"),
        np.array([[b"a", b"bc"]] * 2).T,
        np.array(["2020"], "M8[D]"),
    ],
)
def test_transform_takes_what_no_device_holds(tmp_path, labels):
    tree = {"w": np.ones(2, np.float16), "labels": labels}
    np.savez(tmp_path / "data.npz", **tree)
    for options in ({}, {"dtype": np.float16}, {"like": tree}):
        np.testing.assert_equal(load_checkpoint(tmp_path, transform=on_host, **options), tree)
    with pytest.raises(FileFormatError, match=r"'labels'.*transform="):
        load_checkpoint(tmp_path)
