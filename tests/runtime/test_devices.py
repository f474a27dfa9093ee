"""The choice of device, and the settings that trim one."""

import threading
from dataclasses import replace

import numpy as np
import pytest

import vktrace
from vktrace.compiler.target import Target
from vktrace.core.errors import ArgumentError, DeviceError, UnsupportedError
from vktrace.runtime import devices as choice
from vktrace.runtime.vulkan import capabilities, glsl
from vktrace.runtime.vulkan.adapter import Adapter, find_adapters
from vktrace.runtime.vulkan.disk_cache import DiskCache
from vktrace.runtime.vulkan.settings import Settings

NO_DRIVER = {"VK_DRIVER_FILES": "/nonexistent", "VK_ICD_FILENAMES": "/nonexistent"}


def test_importing_or_choosing_numpy_leaves_vulkan_alone(run_python):
    report = "print([name for name in sys.modules if 'vulkan' in name])"
    assert run_python(f"import vktrace; {report}").stdout == "[]\n"
    run = run_python(f"assert devices() == [current_device()]; {report}", VKTRACE_DEVICE="numpy")
    assert run.stdout == "[]\n"


def test_without_a_driver_numpy_serves_after_one_warning(run_python):
    run = run_python("print(current_device().name, current_device().name)", VKTRACE_DEVICE=None, **NO_DRIVER)
    assert run.stdout == "NumPy NumPy\n"
    assert run.stderr.count("running on NumPy") == 1 and "No Vulkan driver is installed" in run.stderr


def test_the_warning_about_numpy_points_at_the_users_program(run_python):
    run = run_python("import vktrace; vktrace.numpy.ones(2) + 1", VKTRACE_DEVICE=None, **NO_DRIVER)
    assert run.stderr.startswith("<string>:") and "running on NumPy" in run.stderr


def test_without_a_loader_a_chosen_device_is_an_error(run_python):
    script = """
        class Missing:
            def find_spec(self, name, *_):
                if name == "vulkan":
                    raise OSError("Cannot find Vulkan SDK version.")
        sys.meta_path.insert(0, Missing())
        current_device()
    """
    assert "matches no device" in (errors := run_python(script, VKTRACE_DEVICE="vulkan").stderr)
    assert "The Vulkan loader is not installed" in errors


def test_a_device_is_chosen_by_platform_index_or_name(hardware, monkeypatch):
    def chosen(request):
        with monkeypatch.context() as patch:
            patch.setenv("VKTRACE_DEVICE", request)
            patch.setattr(choice, "_chosen", None)
            return choice.current_device()

    best = chosen("vulkan")
    assert best.platform == "vulkan" and chosen("0") is best and chosen("") is best
    assert chosen(hardware.name[1:-1].upper()).name == hardware.name
    assert chosen("NumPy") is choice.numpy_device()
    for request in ("25", "abacus"):
        with pytest.raises(DeviceError, match=f"{request} matches no device. The devices are 0: "):
            chosen(request)


def test_default_device_nests_and_belongs_to_one_thread(gpu):
    outside, seen = choice.current_device(), []
    with choice.default_device(gpu):
        with pytest.raises(ZeroDivisionError), choice.default_device(choice.numpy_device()):
            seen.append(choice.current_device())
            raise ZeroDivisionError
        thread = threading.Thread(target=lambda: seen.append(choice.current_device()))
        thread.start()
        thread.join()
        seen.append(choice.current_device())
    assert [*seen, choice.current_device()] == [choice.numpy_device(), outside, gpu, outside]
    with pytest.raises(ArgumentError, match="needs a device"), choice.default_device("gpu"):
        pass


def test_memory_functions_act_on_the_current_device(gpu):
    with choice.default_device(gpu):
        choice.set_memory_limit(12345)
        assert choice.memory_stats()["bytes_limit"] == 12345
    assert choice.memory_stats(choice.numpy_device()) == {}
    with pytest.raises(UnsupportedError, match="NumPy has no memory"):
        choice.set_memory_limit(1, choice.numpy_device())


def test_clearing_the_caches_gives_memory_back(hardware):
    vktrace.clear_caches()
    # This is more than any gap that other tests have left, so it gets a block of its own.
    size = vktrace.memory_stats(hardware)["bytes_reserved"] + (1 << 25)
    hardware.upload(np.zeros(size, np.uint8))
    reserved = vktrace.memory_stats(hardware)["bytes_reserved"]
    vktrace.clear_caches()
    assert vktrace.memory_stats(hardware)["bytes_reserved"] < reserved


def test_discrete_gpus_come_first(hardware, monkeypatch):
    kinds = ["CPU", "other", "discrete GPU", "virtual GPU", "integrated GPU"]
    monkeypatch.setattr("vktrace.runtime.vulkan.api.list_of", lambda *arguments: kinds)
    monkeypatch.setattr(Adapter, "__init__", lambda self, instance, kind: setattr(self, "kind", kind))
    ranked = [adapter.kind for adapter in find_adapters(hardware.adapter.instance)]
    assert ranked == ["discrete GPU", "integrated GPU", "virtual GPU", "CPU", "other"]


def test_minimal_limits_are_vulkans_minimums(open_device, monkeypatch):
    monkeypatch.setenv("VKTRACE_LIMITS", "minimal")
    settings = Settings.from_environment()
    assert settings.minimal and settings.non_coherent
    full = open_device(minimal=False).target
    least = Target(int64=full.int64, float64=full.float64, model=full.model)
    assert open_device(minimal=True, matmul="").target == least


def test_a_matmul_tier_can_be_forced_only_where_it_exists(open_device):
    full = open_device(minimal=False, matmul="").target
    plain = replace(full, matrix_shapes=(), workgroup_matrices=False)
    assert open_device(minimal=False, matmul="registers").target == plain
    if full.matrix_shapes:
        forced = replace(full, workgroup_matrices=False, preferred_matmul="khr")
        assert open_device(minimal=False, matmul="khr").target == forced
    for tier in ("khr", "nv2"):
        with pytest.raises(DeviceError, match=f"VKTRACE_MATMUL={tier} needs"):
            open_device(minimal=True, matmul=tier).describe()


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("VKTRACE_MATMUL", "fast"),
        ("VKTRACE_GUARD", "yes"),
        ("VKTRACE_TIMEOUT", "soon"),
        ("VKTRACE_TIMEOUT", "0"),
    ],
)
def test_a_bad_setting_is_refused(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ArgumentError, match=f"{variable} is '{value}'"):
        Settings.from_environment()


class OldCompiler:
    name = path = identity = "old"

    def compile(self, source, allow_1_6):
        if "#define INT64" in source:
            raise glsl.GlslError("unknown extension")
        return b""


def test_an_ability_needs_a_compiler_that_accepts_it(open_device, hardware, monkeypatch, tmp_path):
    old, new = OldCompiler(), hardware.capabilities.compiler
    monkeypatch.setattr(capabilities, "find_compilers", lambda: [old])
    device = open_device(cache_folder=tmp_path, minimal=False)
    assert not device.target.int64
    assert "compiler is too old" in device.describe()["int64"]
    monkeypatch.setattr(capabilities, "find_compilers", lambda: [old, new])
    monkeypatch.setattr(capabilities, "_offered", lambda adapter: frozenset({"int64"}))
    assert open_device(cache_folder=tmp_path, matmul="").capabilities.compiler is new


def test_a_current_compiler_accepts_every_ability(hardware, tmp_path):
    abilities = frozenset(capabilities.ABILITIES)
    _, usable = capabilities._best_compiler(abilities, DiskCache(tmp_path), hardware.counters)
    assert usable == abilities


def test_a_missing_compiler_names_the_cure(monkeypatch):
    monkeypatch.delenv("VKTRACE_SHADERC", raising=False)
    monkeypatch.setattr(glsl, "_candidates", lambda: ["/nonexistent/libshaderc.so"])
    with pytest.raises(DeviceError, match=r"pip install 'vktrace\[glslang\]'"):
        next(glsl.find_compilers())
