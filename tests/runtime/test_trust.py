"""The check of each tier before its first use on an unknown driver."""

import contextlib
import functools
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import vktrace
from tests.compiler.emulated_matrices import with_matrices
from tests.compiler.fuzzing.targets import RICHEST
from vktrace.compiler.families import FAMILIES
from vktrace.compiler.pipeline import compile_graph
from vktrace.errors import DeviceError, OutOfMemoryError
from vktrace.runtime.vulkan import trust
from vktrace.runtime.vulkan.crashes import watching_for_death
from vktrace.runtime.vulkan.pipelines import Pipelines
from vktrace.runtime.vulkan.settings import Settings
from vktrace.runtime.vulkan.tiers import SUBGROUPS, TIERS
from vktrace.runtime.vulkan.trust import Driver, Trust, Verdict, programs_of

UNKNOWN = Driver("radv Mesa 25.0.7", "AMD Radeon 780M", "identity", "compiler")
ROWS = np.arange(6400, dtype=np.float32).reshape(64, 100) % 7
HALVES = vktrace.ShapeDtypeStruct((1024, 1024), "float16")
HEADS = vktrace.ShapeDtypeStruct((1, 256, 4, 64), "float16")


def row_sums(x):
    return x.sum(1)


def square(x):
    return x @ x


def attend(x):
    return vktrace.nn.dot_product_attention(x, x, x)


@pytest.fixture
def fake(monkeypatch, tmp_path):
    """Makes the trust of a rich device. Its tiers are right unless they are in `fake.faulty`."""

    def fake(driver=UNKNOWN, target=RICHEST, **settings):
        return Trust(target, driver, Settings(tmp_path, **settings), contextlib.nullcontext)

    def try_tier(tier, target, load):
        fake.tried.append(tier.name)
        return Verdict(1, "it is wrong." if tier.name in fake.faulty else None)

    fake.tried, fake.faulty = [], set()
    monkeypatch.setattr(trust, "_try", try_tier)
    return fake


def kernels(trusted, function, argument):
    graph = vktrace.make_graph(function)(argument)
    program = trusted.compile(lambda: compile_graph(graph, trusted.without_faults(RICHEST)))
    return {dispatch.kernel.name for dispatch in program.dispatches}


def test_a_tier_is_checked_at_its_first_use_and_never_again(fake):
    first = fake()
    kernels(first, abs, ROWS)
    assert fake.tried == []
    for trusted in (first, first, fake()):
        assert kernels(trusted, square, HALVES) == {"matmul_khr"}
        assert fake.tried == [SUBGROUPS, "matmul_khr"]


def test_threads_share_one_check(fake):
    trusted = fake()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: kernels(trusted, row_sums, ROWS), range(8)))
    assert fake.tried == [SUBGROUPS]


@pytest.mark.parametrize(
    "change",
    [
        *({"driver": UNKNOWN._replace(**{field: "another"})} for field in Driver._fields),
        {"target": replace(RICHEST, subgroup_size=64)},
        {"target": replace(RICHEST, model=FAMILIES["unknown"])},
    ],
)
def test_a_verdict_holds_only_for_what_was_checked(fake, change):
    for trusted in (fake(), fake(**change)):
        kernels(trusted, row_sums, ROWS)
    assert fake.tried == [SUBGROUPS, SUBGROUPS]


@pytest.mark.parametrize(
    ("faulty", "function", "argument", "taken"),
    [
        ({"matmul_khr"}, square, HALVES, "matmul_nv2"),
        ({"matmul_khr", "matmul_nv2"}, square, HALVES, "matmul_registers"),
        ({"attention_nv2"}, attend, HEADS, "attention_khr"),
        ({"attention_nv2", "attention_khr"}, attend, HEADS, "attention_portable"),
        ({SUBGROUPS}, square, HALVES, "matmul_registers"),
    ],
)
def test_a_faulty_tier_gives_way_to_the_next_with_one_warning(fake, faulty, function, argument, taken):
    fake.faulty = faulty
    for _ in ("checked", "remembered"):
        trusted = fake()
        with pytest.warns(RuntimeWarning, match="AMD Radeon 780M .* failed the check") as caught:
            assert all(taken in kernels(trusted, function, argument) for _ in range(2))
        assert len(caught) == len(faulty) and len(fake.tried) == len(set(fake.tried))


def test_checking_again_forgives_a_fault(fake):
    fake.faulty = {SUBGROUPS}
    fake().check(TIERS[0])
    fake.faulty, trusted = set(), fake()
    assert trusted.faulty == {TIERS[0]} and "subgroups FAULTY" in str(trusted)
    trusted.check(TIERS[0])
    assert not trusted.faulty and not fake().faulty


@pytest.mark.parametrize(
    ("name", "device", "setting", "is_checked"),
    [
        ("NVIDIA 580.178.04", "NVIDIA H100 80GB HBM3", "", False),
        ("NVIDIA 580.178.04", "NVIDIA H100 80GB HBM3", "always", True),
        ("NVIDIA 580.178.04", "NVIDIA GeForce RTX 4090", "", True),
        ("NVIDIA 535.1", "NVIDIA H100 PCIe", "", True),
        ("NVK Mesa 26.2.3", "NVIDIA H100 (NVK GH100)", "", True),
        ("llvmpipe Mesa 22.3.6 (LLVM 15.0.6)", "llvmpipe (LLVM 15.0.6, 256 bits)", "", False),
        ("llvmpipe Mesa 26.2.3 (LLVM 23.1.1)", "llvmpipe (LLVM 23.1.1, 1024 bits)", "", True),
        ("llvmpipe Mesa 26.2.3 (LLVM 23.1.1)", "llvmpipe (LLVM 23.1.1, 1024 bits)", "off", False),
    ],
)
def test_only_unknown_drivers_are_checked(fake, name, device, setting, is_checked):
    kernels(fake(UNKNOWN._replace(name=name, device=device), tier_check=setting), row_sums, ROWS)
    assert bool(fake.tried) == is_checked


def test_the_switch_also_sets_aside_a_remembered_fault(fake):
    fake.faulty = {SUBGROUPS}
    fake().check(TIERS[0])
    assert fake().faulty and not fake(tier_check="off").faulty


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, OutOfMemoryError])
def test_an_interrupted_check_leaves_no_verdict(tmp_path, interruption):
    def load(program):
        raise interruption("stop")

    for _ in range(2):
        with pytest.raises(interruption):
            Trust(RICHEST, UNKNOWN, Settings(tmp_path), lambda: contextlib.nullcontext(load)).check(TIERS[0])


def test_a_kernel_that_the_driver_refuses_is_a_fault(tmp_path):
    def load(program):
        raise DeviceError("Vulkan could not build kernel rows.")

    trusted = Trust(RICHEST, UNKNOWN, Settings(tmp_path), lambda: contextlib.nullcontext(load))
    assert "could not build" in trusted.check(TIERS[0]).fault and trusted.faulty == {TIERS[0]}


@pytest.mark.slow
def test_a_process_that_dies_in_a_check_condemns_the_tier(run_python, fake, tmp_path):
    run = run_python(f"""
        from pathlib import Path
        import contextlib
        from tests.compiler.fuzzing.targets import RICHEST
        from vktrace.runtime.vulkan.trust import TIERS, Driver, Settings, Trust
        bench = lambda: contextlib.nullcontext(lambda program: os._exit(11))
        Trust(RICHEST, {UNKNOWN!r}, Settings(Path({str(tmp_path)!r})), bench).check(TIERS[0])
    """)
    assert run.returncode == 11, run.stderr
    with pytest.warns(RuntimeWarning, match="crashed"):
        assert "matmul_registers" in kernels(fake(), square, HALVES)
    assert fake.tried == [] and fake().check(TIERS[0]).fault is None


def test_a_check_that_is_still_running_is_no_death(tmp_path):
    with watching_for_death(tmp_path / "note") as first, watching_for_death(tmp_path / "note") as second:
        assert not first and not second
    with watching_for_death(tmp_path / "note" / "in a file") as unwritable:
        assert not unwritable


def test_the_trials_of_subgroups_reach_every_kernel_that_has_its_own_subgroup_operations():
    programs = [program for *_, program in programs_of(TIERS[0], RICHEST)]
    reached = {x.kernel.name for program in programs for x in program.dispatches if x.kernel.subgroup_size}
    assert reached == {"rows", "loop", "attention_decode", "lu", "tridiagonal", "scatter", "radix"}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_trials_reach_every_tier_that_a_family_can_take(family):
    model = FAMILIES[family]
    target = replace(RICHEST, model=model, subgroup_size=model.subgroup_size, workgroup_matrices=False)
    graphs = vktrace.make_graph(square)(HALVES), vktrace.make_graph(attend)(HEADS)
    used = {x.kernel for graph in graphs for x in compile_graph(graph, target).dispatches}
    for tier in TIERS:
        assert not any(map(tier.has, used)) or next(programs_of(tier, target), None), tier.name


def test_a_tier_that_no_trial_reaches_is_not_trusted(fake, monkeypatch):
    monkeypatch.setattr(trust, "_try", lambda tier, *_: Verdict(int(tier.name != "attention_nv2")))
    with pytest.warns(RuntimeWarning, match="none of its trials"):
        assert "attention_khr" in kernels(fake(), attend, HEADS)


@pytest.fixture
def wary(open_device, hardware, tmp_path):
    """A device that checks its tiers. Under Vulkan's minimum limits it would have none."""
    return functools.partial(open_device, cache_folder=tmp_path, tier_check="always", minimal=False)


def test_wrong_shuffles_do_not_reach_the_user(wary, monkeypatch):
    def spirv(pipelines, kernel, real=Pipelines._spirv):
        wrong = "#define subgroupShuffleXor(x, mask) subgroupShuffleXor(x, 1u)\n#define GROUP "
        return real(pipelines, replace(kernel, source=kernel.source.replace("#define GROUP ", wrong)))

    monkeypatch.setattr(Pipelines, "_spirv", spirv)
    assert not np.array_equal(vktrace.jit(row_sums, device=wary(tier_check="off"))(ROWS), ROWS.sum(1))
    with pytest.warns(RuntimeWarning, match=r"`subgroups`: .* differ from NumPy's"):
        assert_array_equal(vktrace.jit(row_sums, device=(device := wary()))(ROWS), ROWS.sum(1))
    assert device.target_for(device.family).subgroup_size is None


@pytest.mark.slow
def test_a_sound_driver_keeps_its_tiers_and_its_counters(wary):
    checked, unchecked = wary(), wary(tier_check="off")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for device in (checked, unchecked):
            assert_array_equal(vktrace.jit(row_sums, device=device)(ROWS), ROWS.sum(1))
    assert "subgroups ok" in str(checked.trust) and checked.target == unchecked.target
    assert checked.counters.submissions == unchecked.counters.submissions


@pytest.mark.slow
@pytest.mark.parametrize("tier", TIERS[1:5], ids=lambda tier: tier.name)
def test_the_trials_of_products_pass_on_sound_matrices(wary, tier):
    with with_matrices(wary()) as device:
        verdict = device.trust.check(tier)
        assert verdict.fault is None and bool(verdict.trials) == tier.is_offered(device.target)
