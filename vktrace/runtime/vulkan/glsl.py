"""Finds and binds the libraries that compile GLSL to SPIR-V."""

import ctypes
import functools
import importlib.util
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path

from vktrace.core.errors import DeviceError
from vktrace.runtime.vulkan.libraries import installed_files
from vktrace.runtime.vulkan.spirv import finished

COMPILER_CURE = "Run `pip install 'vktrace[glslang]'`, or install shaderc from conda-forge or the Vulkan SDK."
if sys.platform == "darwin":
    COMPILER_CURE = "Run `brew install shaderc`. On most Macs, `pip install 'vktrace[glslang]'` also serves."
_SHADERC_NAMES = {
    "win32": ("shaderc_shared.dll", "shaderc.dll", "libshaderc_shared.dll"),
    "darwin": ("libshaderc_shared.1.dylib", "libshaderc_shared.dylib", "libshaderc.dylib"),
    "linux": ("libshaderc.so.1", "libshaderc_shared.so.1", "libshaderc_shared.so"),
}


class GlslError(DeviceError):
    """The compiler rejected a shader. The message is the compiler's log."""


class ShaderCompiler(ABC):
    name: str

    def __init__(self, path: str) -> None:
        self.path = os.path.realpath(path)
        status = os.stat(self.path)
        # Neither library reports its own version, so its file stands for it.
        self.identity = f"{self.path} {status.st_size} {status.st_mtime_ns}"

    def compile(self, source: str, allow_1_6: bool) -> bytes:
        """A compute shader as unoptimised SPIR-V 1.5, for Vulkan 1.2. Safe to call from several threads.

        Some extensions, such as GL_NV_cooperative_matrix2, compile only to SPIR-V 1.6, for Vulkan 1.3.
        """
        try:
            spirv = self._compile(source, 5)
        except GlslError as error:
            if not (allow_1_6 and "SPIR-V version" in str(error)):
                raise
            spirv = self._compile(source, 6)
        return finished(spirv, source)

    @abstractmethod
    def _compile(self, source: str, minor_version: int) -> bytes: ...


class Shaderc(ShaderCompiler):
    name = "shaderc"
    _COMPUTE_SHADER = 2
    _VULKAN = 0

    def __init__(self, library: ctypes.CDLL) -> None:
        signatures: dict[str, tuple[type | None, list[type]]] = {
            "compiler_initialize": (c_void_p, []),
            "compile_options_initialize": (c_void_p, []),
            "compile_options_set_target_env": (None, [c_void_p, c_int, c_uint]),
            "compile_into_spv": (
                c_void_p,
                [c_void_p, c_char_p, c_size_t, c_int, c_char_p, c_char_p, c_void_p],
            ),
            "result_get_compilation_status": (c_int, [c_void_p]),
            "result_get_error_message": (c_char_p, [c_void_p]),
            "result_get_length": (c_size_t, [c_void_p]),
            "result_get_bytes": (c_void_p, [c_void_p]),
            "result_release": (None, [c_void_p]),
        }
        for name, signature in signatures.items():
            function = getattr(library, f"shaderc_{name}")
            function.restype, function.argtypes = signature
        super().__init__(_file_of(library, library.shaderc_compiler_initialize))
        self._library = library
        self._compiler = library.shaderc_compiler_initialize()
        self._options = {}
        for spirv, vulkan in ((5, 2), (6, 3)):
            self._options[spirv] = options = library.shaderc_compile_options_initialize()
            library.shaderc_compile_options_set_target_env(options, self._VULKAN, 1 << 22 | vulkan << 12)

    def _compile(self, source: str, minor_version: int) -> bytes:
        library, text = self._library, source.encode()
        result = library.shaderc_compile_into_spv(
            self._compiler,
            text,
            len(text),
            self._COMPUTE_SHADER,
            b"kernel",
            b"main",
            self._options[minor_version],
        )
        try:
            if library.shaderc_result_get_compilation_status(result):
                raise GlslError(library.shaderc_result_get_error_message(result).decode(errors="replace"))
            length = library.shaderc_result_get_length(result)
            return ctypes.string_at(library.shaderc_result_get_bytes(result), length)
        finally:
            library.shaderc_result_release(result)


_Sink = ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_void_p)


class _GlslangRequest(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("path", c_char_p),
        ("begin", c_void_p),
        ("end", c_void_p),
        ("diagnostic", _Sink),
        ("diagnostic_user", c_void_p),
        ("output", _Sink),
        ("output_user", c_void_p),
        ("stage", c_int),
        ("action", c_uint),
        ("optimisation", c_uint),
        ("debug", c_uint),
        ("target", c_char_p),
        ("spirv_version", c_int * 3),
        ("entry", c_char_p),
    )


class Glslang(ShaderCompiler):
    """The glslang in slangpy's wheel, which needs no SDK."""

    name = "glslang"
    _COMPUTE_STAGE = 6

    def __init__(self, library: ctypes.CDLL) -> None:
        self._function = library.glslang_compile_1_2
        super().__init__(_file_of(library, self._function))

    def _compile(self, source: str, minor_version: int) -> bytes:
        text = ctypes.create_string_buffer(source.encode())
        log: list[bytes] = []
        output: list[bytes] = []
        request = _GlslangRequest(
            size=ctypes.sizeof(_GlslangRequest),
            path=b"kernel",
            begin=ctypes.addressof(text),
            end=ctypes.addressof(text) + len(text) - 1,
            diagnostic=_Sink(lambda data, size, _: log.append(ctypes.string_at(data, size))),
            output=_Sink(lambda data, size, _: output.append(ctypes.string_at(data, size))),
            stage=self._COMPUTE_STAGE,
            spirv_version=(1, minor_version, 0),
            entry=b"main",
        )
        if self._function(ctypes.byref(request)) or not output:
            raise GlslError(b"".join(log).decode(errors="replace"))
        return b"".join(output)


def find_compilers() -> Iterator[ShaderCompiler]:
    """The installed compilers in order of preference, each loaded only when it is reached."""
    if chosen := os.environ.get("VKTRACE_SHADERC"):
        try:
            compiler = _load(chosen)
        except (OSError, AttributeError) as error:
            raise DeviceError(
                f"VKTRACE_SHADERC={chosen} is not a shader compiler's library: {error}."
            ) from None
        yield compiler
        return
    found, broken = False, ""
    for candidate in _candidates():
        try:
            compiler = _load(candidate)
        except (OSError, AttributeError) as error:
            # Debian 12's libshaderc1 is such a library: it was linked without glslang.
            if "undefined symbol" in str(error):
                broken = f" One is present but cannot be loaded ({error})."
            continue
        found = True
        yield compiler
    if not found:
        raise DeviceError(f"No working shader compiler is installed.{broken} {COMPILER_CURE}")


def _candidates() -> Iterator[str]:
    names = _SHADERC_NAMES.get(sys.platform, _SHADERC_NAMES["linux"])
    yield from installed_files(names)
    yield from names
    # Importing slangpy would start a graphics stack of its own, so only its folder is looked up.
    package = importlib.util.find_spec("slangpy")
    for folder in (package and package.submodule_search_locations) or ():
        yield from map(str, sorted(Path(folder).glob("*slang-glslang*")))


@functools.cache
def _load(path: str) -> ShaderCompiler:
    library = ctypes.CDLL(path)
    return Glslang(library) if hasattr(library, "glslang_compile_1_2") else Shaderc(library)


def _file_of(library: ctypes.CDLL, function: object) -> str:
    """Where the system's linker found a library, given one of its functions."""
    if os.path.isabs(library._name):
        return library._name
    if sys.platform == "win32":
        name = ctypes.create_unicode_buffer(1 << 15)
        ctypes.windll.kernel32.GetModuleFileNameW(c_void_p(library._handle), name, len(name))
        return name.value
    # A `Dl_info` is four pointers, and the first is the file's name.
    info = (c_char_p * 4)()
    ctypes.CDLL(None).dladdr(function, info)
    return os.fsdecode(info[0] or b"")
