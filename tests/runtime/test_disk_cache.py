"""The caches on disk, whose faults may cost a recompile and nothing more."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_array_equal

from tests.runtime import programs as p
from vktrace.runtime.vulkan.adapter import Adapter
from vktrace.runtime.vulkan.disk_cache import DiskCache
from vktrace.runtime.vulkan.pipelines import Pipelines

TRIPLE = """
    device = current_device()
    assert (read(device.load(tripler())([words()])[0]) == 3 * words()).all()
    print(device.counters.glsl_compiles)
"""


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def compiles_needed(device):
    assert_array_equal(p.read(device.load(p.tripler())([p.words()])[0]), 3 * p.words())
    return device.counters.glsl_compiles


def test_processes_share_a_folder_and_a_later_one_compiles_no_glsl(run_python, tmp_path):
    with ThreadPoolExecutor(3) as threads:
        runs = list(threads.map(lambda _: run_python(TRIPLE, VKTRACE_CACHE_DIR=tmp_path), range(3)))
    assert sum(int(run.stdout) for run in runs) > 0
    assert run_python(TRIPLE, VKTRACE_CACHE_DIR=tmp_path).stdout == "0\n"


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + bytes([data[-1] ^ 1])],
    ids=["empty", "cut_off", "flipped"],
)
def test_damaged_entries_are_compiled_again_and_replaced(open_device, tmp_path, damage):
    cold = compiles_needed(open_device(cache_folder=tmp_path))
    for path in files(tmp_path):
        path.write_bytes(damage(path.read_bytes()))
    assert compiles_needed(open_device(cache_folder=tmp_path)) == cold > 0
    assert compiles_needed(open_device(cache_folder=tmp_path)) == 0


def test_an_entry_under_another_name_is_a_miss(tmp_path):
    cache = DiskCache(tmp_path)
    cache.put(b"one", "a")
    cache.put(b"two", "b")
    first, second = files(tmp_path)
    first.replace(second)
    assert cache.get("a") is cache.get("b") is None


@pytest.mark.parametrize(("function", "code"), [("open", errno.EROFS), ("replace", errno.ENOSPC)])
def test_a_read_only_or_full_folder_is_only_a_miss(open_device, tmp_path, monkeypatch, function, code):
    def refuse(*arguments, **options):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(os, function, refuse)
        assert compiles_needed(open_device(cache_folder=tmp_path)) > 0
    assert files(tmp_path) == []


def test_a_file_in_the_folders_place_is_only_a_miss(open_device, tmp_path):
    (tmp_path / "cache").write_text("mine")
    assert compiles_needed(open_device(cache_folder=tmp_path / "cache")) > 0
    assert (tmp_path / "cache").read_text() == "mine"


def test_keys_cover_the_compiler_and_the_driver(open_device, hardware, tmp_path, monkeypatch):
    # lavapipe saves nothing but a header, so each pipeline is given something to save.
    monkeypatch.setattr(Pipelines, "_contents", lambda self, cache: bytes(64))
    compiles_needed(open_device(cache_folder=tmp_path))
    entries = len(files(tmp_path))
    monkeypatch.setattr(Adapter, "identity", "a newer driver")
    assert compiles_needed(open_device(cache_folder=tmp_path)) == 0
    assert len(files(tmp_path)) == entries + 3
    monkeypatch.setattr(hardware.capabilities.compiler, "identity", "a newer compiler")
    monkeypatch.setattr(Pipelines, "_contents", lambda self, cache: b"")
    assert compiles_needed(open_device(cache_folder=tmp_path)) > 3


def test_the_folder_is_bounded_and_keeps_the_newest_entry(tmp_path):
    cache = DiskCache(tmp_path, limit_bytes=256 * 1000)
    for number in range(1500):
        cache.put(bytes(400), str(number))
        assert cache.get(str(number)) == bytes(400)
    cache.put(bytes(1001), "too large")
    assert cache.get("too large") is None
    assert 0 < sum(path.stat().st_size for path in files(tmp_path)) <= 256 * 1000
