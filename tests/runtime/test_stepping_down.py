"""What the runtime reads in a driver's statistics, and does about spills."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.compiler.fuzzing.targets import RICHEST
from vktrace import lax, nn
from vktrace.compiler.device_model import H100
from vktrace.compiler.pipeline import compile_graph
from vktrace.runtime.device import KernelStatistics
from vktrace.runtime.vulkan import statistics, stepping_down
from vktrace.runtime.vulkan.adapter import STATISTICS
from vktrace.runtime.vulkan.disk_cache import DiskCache
from vktrace.runtime.vulkan.stepping_down import SteppingDown, Steps
from vktrace.testing import assert_matches_numpy

KHR = replace(RICHEST, workgroup_matrices=False)


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ({"SGPRs": 108, "VGPRs": 256, "Spilled VGPRs": 7, "Inverse Throughput": 2455}, (256, 7, 2455)),
        ({"Cycles": 99452, "Spills": 92, "Fills": 139, "Max live registers": 185}, (185, 92, 99452)),
        ({"Cycle Count": 98628, "Spill Count": 92, "Max live registers": 184}, (184, 92, 98628)),
        ({"GPRs": 223, "Scratch": 0, "Spills": 0}, (223, 0, None)),
        ({"Registers used": 32, "STP Count": 4}, (32, 4, None)),
        ({"Register Count": 168, "Local Memory Size": (1 << 36) + 48}, (168, 12, None)),
        ({"Code size": 388}, (None, None, None)),
    ],
    ids=["RADV", "ANV", "older ANV", "Honeykrisp", "Turnip", "NVIDIA", "silent"],
)
def test_each_drivers_names_are_understood(raw, expected):
    assert statistics.interpret(raw, 32) == KernelStatistics(*expected, 32, raw)


@pytest.mark.parametrize(
    ("driver", "has_feature", "keep_spills", "watches"),
    [(6, True, False, True), (4, True, False, False), (6, False, False, False), (6, True, True, False)],
    ids=["ANV", "NVIDIA", "no extension", "switched off"],
)
def test_where_spills_are_watched(driver, has_feature, keep_spills, watches):
    context = SimpleNamespace(
        adapter=SimpleNamespace(properties_12=SimpleNamespace(driverID=driver)),
        features={(STATISTICS, "pipelineExecutableInfo")} if has_feature else set(),
        settings=SimpleNamespace(keep_spills=keep_spills),
    )
    assert statistics.watches_spills(context) == watches


def stepped(function, shapes, dtype, spills_of, folder, target=KHR):
    """The first program, the last, and the kernels that a pretended driver was asked to build."""
    graph = vktrace.make_graph(function)(*(vktrace.ShapeDtypeStruct(shape, dtype) for shape in shapes))
    programs, built = [], set()

    def lower(change):
        programs.append(compile_graph(graph, change(target)))
        return programs[-1]

    def build(kernels):
        built.update(kernels)
        return {x.kernel: SimpleNamespace(spills=spills_of(x, programs[0])) for x in programs[-1].dispatches}

    last = SteppingDown(lower, build, target).program(DiskCache(folder), "driver")
    return programs[0], last, built


def part(dispatch):
    return dispatch.choice[1].part_m * dispatch.choice[1].part_n


def test_only_the_product_that_spills_steps_down_and_that_is_remembered(tmp_path):
    def spills_of(dispatch, first):
        return 500 * (dispatch.choice[0].k == 4096 and part(dispatch) > 1024)

    arguments = (lambda x, y: (x @ x, y @ y), [(4096, 4096), (2048, 2048)], jnp.bfloat16, spills_of, tmp_path)
    first, last, built = stepped(*arguments)
    assert [part(x) for x in first.dispatches] == [4096, 4096]
    assert {x.choice[0].k: (x.kernel.name, part(x)) for x in last.dispatches} == {
        4096: ("matmul_khr", 1024),
        2048: ("matmul_khr", 4096),
    }
    assert len(built) == 6  # Parts of 3,072, 2,048 and 1,536 results were tried on the way.
    _, again, built = stepped(*arguments)
    assert (again.kernels, built) == (last.kernels, set())


def test_a_few_spills_first_cost_only_the_depth_of_a_slice(tmp_path):
    first, last, _ = stepped(
        lambda x: x @ x, [(4096, 4096)], np.float16, lambda x, _: x.choice[1].k > 32, tmp_path
    )
    assert last.dispatches[0].choice[1] == first.dispatches[0].choice[1]._replace(k=32)


@pytest.mark.parametrize("fewest_at", [None, 32])
def test_if_every_tile_spills_the_one_with_the_fewest_stays(fewest_at, tmp_path):
    def spills_of(dispatch, first):
        return 200 if part(dispatch) == fewest_at else 300

    target = replace(KHR, model=replace(H100, tiles={t: s for t, s in H100.tiles.items() if t.k == 8}))
    first, last, _ = stepped(lambda x: x @ x, [(4096, 4096)], np.float32, spills_of, tmp_path, target)
    assert part(last.dispatches[0]) == (fewest_at or part(first.dispatches[0]))


def test_a_tuned_tile_stays(tmp_path):
    arguments = (lambda x: x @ x, [(4096, 4096)], np.float32)
    choice = stepped(*arguments, lambda *_: 0, tmp_path)[0].dispatches[0].choice
    tuned = replace(KHR, tuned=(choice,))
    assert stepped(*arguments, lambda x, _: part(x), tmp_path, tuned)[1].dispatches[0].choice == choice


def _depthwise(x, w):
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, w, (1, 1), "SAME", dimension_numbers=layout, feature_group_count=x.shape[-1]
    )


def _recurrence(w, h):
    return lax.fori_loop(0, 100, lambda _, h: jnp.tanh(h @ w), h)


USES = {
    "attention_khr": (nn.dot_product_attention, [(4, 256, 8, 64)] * 3, np.float16),
    "attention_portable": (nn.dot_product_attention, [(4, 256, 8, 64)] * 3, np.float32),
    "attention_decode": (nn.dot_product_attention, [(4, 1, 8, 64), *[(4, 256, 8, 64)] * 2], np.float16),
    "rows": (nn.softmax, [(4096, 2048)], np.float32),
    "find_rank": (lambda x: jnp.median(x, 1), [(512, 4096)], np.float32),
    "depthwise": (_depthwise, [(64, 56, 56, 96), (3, 3, 1, 96)], np.float16),
    "radix": (jnp.argsort, [(1 << 20,)], np.float32),
    "scan": (lambda x: x.cumsum(1), [(4096, 4096)], np.float32),
    "scatter": (lambda x, i: x.at[i.astype(np.int32)].add(i), [(4096,), (1 << 22,)], np.float32),
    "pairs": (
        lambda x, y: jnp.exp(-((x[:, None] - y) ** 2).sum(-1)) @ jnp.tile(y, (1, 4)),
        [(8192, 3)] * 2,
        np.float32,
    ),
    "fft": (jnp.fft.fft, [(8192, 256)], np.complex64),
    "loop": (_recurrence, [(256, 256), (32, 256)], np.float32),
}


@pytest.mark.parametrize("name", stepping_down._SMALLER)
def test_each_template_with_a_size_steps_down(name, tmp_path):
    def spills_of(dispatch, first):
        return dispatch.kernel.name == name and dispatch.kernel.source in first.kernels

    first, last, _ = stepped(*USES[name], spills_of, tmp_path)
    assert any(spills_of(dispatch, first) for dispatch in first.dispatches)
    assert not any(spills_of(dispatch, first) for dispatch in last.dispatches)
    assert name in {dispatch.kernel.name for dispatch in last.dispatches}


def test_attention_keeps_its_matrices_whatever_rows_spill(tmp_path):
    def function(q, x):
        return vktrace.grad(lambda q: nn.dot_product_attention(q, q, q).astype(np.float32).sum())(
            q
        ), nn.softmax(x)

    sources = {}

    def spills_of(dispatch, first):
        """Each new kernel spills less than the one before."""
        return (dispatch.kernel.name == "rows") * (1000 - sources.setdefault(dispatch.kernel, len(sources)))

    _, last, _ = stepped(function, [(4, 256, 8, 64), (4096, 2048)], np.float16, spills_of, tmp_path)
    assert "attention_portable" not in {dispatch.kernel.name for dispatch in last.dispatches}


def test_a_call_runs_the_smaller_tile(open_device, monkeypatch, tmp_path, rng):
    device = open_device(cache_folder=tmp_path)
    x = rng.integers(-3, 4, (300, 300)).astype(np.float32)
    device._target = replace(device.target, cores=1, model=H100)
    function = vktrace.jit(lambda x: x @ x, device=device)
    (planned,) = function.lower(x).dispatches

    def build(kernels):
        return {kernel: SimpleNamespace(spills=kernel == planned.kernel) for kernel in kernels}

    monkeypatch.setattr(device._opened().pipelines, "watches_spills", True)
    monkeypatch.setattr(device, "build", build)
    np.testing.assert_array_equal(function(x), x @ x)
    assert part(function.prepare(x)[1].program.dispatches[0]) < part(planned)


@pytest.mark.slow
@pytest.mark.parametrize("level", [1, 3])
def test_the_smaller_sizes_compute_rightly(level, open_device, hardware, rng):
    device = open_device(Steps({}, dict.fromkeys(stepping_down._SMALLER, level)).applied_to(hardware.target))
    for name, shapes in {
        "attention_khr": [(1, 130, 2, 32)] * 3,
        "attention_portable": [(1, 130, 2, 32)] * 3,
        "attention_decode": [(1, 3, 2, 32), *[(1, 130, 2, 32)] * 2],
        "rows": [(70, 1000)],
        "find_rank": [(3, 3001)],
        "depthwise": [(8, 30, 30, 32), (3, 3, 1, 32)],
        "radix": [(20000,)],
        "scan": [(5, 3000)],
        "scatter": [(5,), (70000,)],
        "pairs": [(1000, 3)] * 2,
        "fft": [(100, 256)],
    }.items():
        function, _, dtype = USES[name]
        arguments = [rng.integers(0, 4, shape).astype(dtype) / dtype(2) for shape in shapes]
        assert_matches_numpy(function, *arguments, device=device)
