"""Finding Vulkan's loader and a shader compiler where macOS and Windows keep them."""

import ctypes
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from vktrace.runtime.vulkan import glsl, libraries

# As on a Mac, no bare name opens. The file that stands for Homebrew's loader opens this system's.
AS_ON_A_MAC = """
    import contextlib, importlib.util, types
    folder = importlib.util.find_spec("vulkan").submodule_search_locations[0]
    spec = importlib.util.spec_from_file_location("vulkan._vulkancache", f"{folder}/_vulkancache.py")
    declarations = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(declarations)
    real = declarations.ffi

    class Linker:
        def __getattr__(self, name):
            return getattr(real, name)

        def dlopen(self, path):
            if os.path.isabs(path) and os.path.getsize(path):
                for name in ("libvulkan.so.1", "vulkan-1.dll", *installed):
                    with contextlib.suppress(OSError):
                        return real.dlopen(name)
            raise OSError(path)

    declarations.ffi = Linker()
    from vktrace.runtime.vulkan import libraries, loader
    installed = list(libraries.installed_files(["libvulkan.1.dylib"]))
    libraries.sys = loader.sys = types.SimpleNamespace(platform="darwin", prefix="", modules=sys.modules)
    libraries.MAC_PREFIXES = os.environ["PREFIXES"].split(os.pathsep)
    print(read(current_device().load(tripler())([words()])[0])[5])
"""
UNSET = dict.fromkeys(["CONDA_PREFIX", "VULKAN_SDK", "HOMEBREW_PREFIX"])


def put(path, contents=b"library"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents)
    return str(path)


@pytest.fixture
def become(monkeypatch):
    def become(platform):
        for name in (*UNSET, "VKTRACE_SHADERC"):
            monkeypatch.delenv(name, raising=False)
        for module in (glsl, libraries):
            monkeypatch.setattr(module, "sys", SimpleNamespace(platform=platform, prefix=""))

    return become


def test_homebrews_loader_is_found_after_one_that_does_not_open(run_python, tmp_path):
    put(tmp_path / "intel/lib/libvulkan.1.dylib", b"")
    put(tmp_path / "arm/lib/libvulkan.1.dylib")
    run = run_python(AS_ON_A_MAC, PREFIXES=f"{tmp_path / 'intel'}{os.pathsep}{tmp_path / 'arm'}", **UNSET)
    assert (run.stdout, run.stderr) == ("15\n", "")


def test_without_a_loader_the_cure_is_named(run_python, tmp_path):
    assert (
        "The Vulkan loader is not installed. Install"
        in run_python(AS_ON_A_MAC, PREFIXES=tmp_path, **UNSET).stderr
    )


def test_homebrews_shaderc_is_found(become, monkeypatch, tmp_path):
    become("darwin")
    assert "/opt/homebrew" in libraries.MAC_PREFIXES
    monkeypatch.setattr(libraries, "MAC_PREFIXES", [tmp_path / "usual"])
    monkeypatch.setenv("HOMEBREW_PREFIX", str(tmp_path / "own"))
    files = [put(tmp_path / prefix / "lib/libshaderc_shared.1.dylib") for prefix in ("own", "usual")]
    assert list(glsl._candidates())[:2] == files


def test_shaderc_is_found_on_windows_path_but_not_in_the_working_folder(become, monkeypatch, tmp_path):
    become("win32")
    wanted = put(tmp_path / "sdk/shaderc_shared.dll")
    put(tmp_path / "shaderc_shared.dll")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.pathsep.join([".", "", str(tmp_path / "missing"), str(tmp_path / "sdk")]))
    assert list(glsl._candidates())[:3] == [wanted, "shaderc_shared.dll", "shaderc.dll"]


def test_windows_is_asked_where_it_found_a_bare_name(become, monkeypatch):
    def name_of_module(handle, name, room):
        name.value = f"C:\\modules\\{handle.value:x}.dll"

    become("win32")
    kernel32 = SimpleNamespace(GetModuleFileNameW=name_of_module)
    monkeypatch.setattr(ctypes, "windll", SimpleNamespace(kernel32=kernel32), raising=False)
    library = SimpleNamespace(_name="shaderc_shared.dll", _handle=0x7FF800000000)
    assert glsl._file_of(library, None) == "C:\\modules\\7ff800000000.dll"


def test_this_system_says_where_it_found_a_bare_name(hardware):
    path = Path(hardware.capabilities.compiler.path)
    library = ctypes.CDLL(str(path))
    function = getattr(library, "glslang_compile_1_2", None) or library.shaderc_compiler_initialize
    library._name = path.name
    assert path.samefile(glsl._file_of(library, function))
