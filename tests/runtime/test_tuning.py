import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.compiler.fuzzing.targets import RICHEST
from vktrace.compiler.pipeline import compile_graph
from vktrace.runtime.device import KernelStatistics
from vktrace.runtime.vulkan import tuning
from vktrace.runtime.vulkan.disk_cache import DiskCache
from vktrace.runtime.vulkan.executable import VulkanExecutable


@pytest.fixture
def fresh(device, tmp_path, monkeypatch):
    """A device with nothing on disk. Its clock says that the last tile tried is the fastest."""
    monkeypatch.setattr(tuning, "MAX_CANDIDATES", 3)
    timed = []

    def profile(self, arguments, repeats=10):
        timed.append(self.program.dispatches[0].choice)
        return [(dispatch, 1 / len(timed)) for dispatch in self.program.dispatches]

    monkeypatch.setattr(VulkanExecutable, "profile", profile)
    sibling = device.sibling(cache_folder=tmp_path)
    yield sibling, timed
    sibling.close()


def chosen(function, *arguments):
    return function.prepare(*arguments)[1].program.dispatches[0].choice


def test_tuning_keeps_the_fastest_tile_on_disk(fresh, rng):
    device, timed = fresh
    x = rng.standard_normal((264, 264), dtype=np.float32)
    first = vktrace.jit(lambda x: x @ x, device=device, tune=True)
    np.testing.assert_allclose(first(x), x @ x, atol=1e-4)
    assert len(set(timed)) == 3
    assert chosen(first, x) == timed[-1]
    assert chosen(vktrace.jit(lambda y: y @ y, device=device, tune=True), x) == timed[-1]
    assert len(timed) == 3
    assert chosen(vktrace.jit(lambda x: x @ x, device=device), x) == timed[0]


def test_a_tile_with_a_wrong_result_is_never_chosen(fresh, rng, monkeypatch):
    device, timed = fresh
    load, loaded = device.load, []

    def faulty(program):
        loaded.append(program.dispatches[0])
        if len(loaded) == 3:
            kernel = replace(
                loaded[-1].kernel, source=loaded[-1].kernel.source.replace("= Vector(0)", "= Vector(9)")
            )
            program = replace(program, steps=(replace(loaded[-1], kernel=kernel),))
        return load(program)

    monkeypatch.setattr(device, "load", faulty)
    x = rng.standard_normal((264, 264), dtype=np.float32)
    assert chosen(vktrace.jit(lambda x: x @ x, device=device, tune=True), x) == loaded[1].choice
    assert len(timed) == 2


@pytest.mark.parametrize(("dtype", "precision"), [(np.float16, "highest"), (np.float32, "tensorfloat32")])
def test_tuning_always_tries_a_register_tile(dtype, precision, tmp_path):
    """On a device that is only pretended, and whose matrices are slow."""

    class Pretended:
        def __init__(self, program):
            self.program = program

        def __call__(self, arguments):
            return [SimpleNamespace(read=lambda shape, dtype: np.ones(1))]

        def profile(self, arguments, repeats):
            return [(x, 1 if x.kernel.name == "matmul_registers" else 2) for x in self.program.dispatches]

    x = vktrace.ShapeDtypeStruct((4096, 4096), dtype)
    graph = vktrace.make_graph(lambda x: jnp.matmul(x, x, precision=precision))(x)
    assert compile_graph(graph, RICHEST).dispatches[-1].kernel.name in ("matmul_khr", "matmul_scaled")
    for load in (Pretended, None):  # The second time, the answer is on disk.
        tuned = tuning.Tuner(RICHEST, load, DiskCache(tmp_path), "driver").tune(graph, [])
        assert [x.kernel.name for x in compile_graph(graph, tuned).dispatches] == ["matmul_registers"]


def test_a_profile_shows_registers_and_spills_if_the_driver_reports_them(device, monkeypatch, tmp_path):
    def statistics(kernels):
        return {kernel: KernelStatistics(77, 13, raw={"GPRs": 77}) for kernel in kernels}

    x = np.ones(8, np.float32)
    monkeypatch.setattr(device, "statistics", statistics)
    profile = vktrace.profile(jnp.tanh, x)
    titles, row, _ = (line.split() for line in str(profile).splitlines())
    assert (titles[5:7], row[4:7]) == (["registers", "spills"], ["77", "13", "map"])
    profile.save_chrome_trace(tmp_path / "trace.json")
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"][0]["args"]["GPRs"] == 77
    monkeypatch.setattr(device, "statistics", lambda kernels: dict.fromkeys(kernels, KernelStatistics()))
    assert "spills" not in str(vktrace.profile(jnp.tanh, x)).splitlines()[0]


def test_a_profile_lists_kernels_with_their_work_and_lines(rng, tmp_path):
    def layer(x):
        return jnp.tanh(x @ x).sum(0)

    profile = vktrace.profile(layer, rng.standard_normal((64, 64), dtype=np.float32))
    product, total = profile.kernels
    assert (product.flops, total.flops, total.bytes_moved) == (2 * 64**3, 0, 4 * 65 * 64)
    assert f"test_tuning.py:{layer.__code__.co_firstlineno + 1}" in str(profile)
    profile.save_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events] == [product.name, total.name]


def test_profiling_on_numpy_says_that_it_needs_vulkan():
    with pytest.raises(vktrace.VktraceError, match="Vulkan"):
        vktrace.profile(vktrace.jit(jnp.tanh, device=vktrace.devices()[-1]), 1.0)
