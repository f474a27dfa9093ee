"""The chips, and a driver's compiler for one of them."""

import json
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import vktrace
from chips.debian import SetupError, Suite, run
from chips.worker import MAX_SECONDS, Built
from vktrace.compiler.families import FAMILIES
from vktrace.compiler.program import Kernel
from vktrace.runtime.vulkan.disk_cache import DiskCache

_HERE = Path(__file__).absolute().parent
_FORMAT = "other chips 1"


class Chip(NamedTuple):
    family: str
    # Mesa's Vulkan driver, and the kernel driver that its shim stands in for. Intel's shim is our own.
    driver: str
    shim: str | None
    # Tells the shim which chip to be.
    environment: dict[str, str]


def _amd(family: str, name: str) -> Chip:
    return Chip(family, "radeon", "amdgpu", {"AMDGPU_GPU_ID": name})


def _intel(family: str, device: int, units: int) -> Chip:
    return Chip(family, "intel", None, {"ABSENT_INTEL": f"{device:x} {units}"})


USUAL_CHIPS = {
    "rdna2": _amd("amd-rdna2", "navi21"),
    "rdna3": _amd("amd-rdna3", "navi31"),
    "rdna4": _amd("amd-rdna4", "gfx1201"),
    "iris-xe": _intel("intel-xe", 0x9A49, 16),
    "a770": _intel("intel-arc-a", 0x56A0, 16),
    "b580": _intel("intel-arc-b", 0xE20B, 8),
    "m1": Chip("apple", "asahi", "asahi", {}),
}
CHIPS = USUAL_CHIPS | {
    "gcn": _amd("amd-gcn", "polaris10"),
    "rdna1": _amd("amd-rdna1", "navi10"),
    "adreno": Chip("adreno", "freedreno", "freedreno", {"FD_GPU_ID": "740"}),
}


def _library(name: str, suite: Suite, scratch: Path) -> Path:
    """One of the C files beside this one, compiled."""
    library, headers = scratch / f"{name}.so", suite.usr / "include"
    if not library.exists():
        includes = ["-idirafter", headers, "-I", headers / "libdrm"]
        run("cc", "-shared", "-fPIC", *includes, _HERE / f"{name}.c", "-o", library)
    return library


def find_shims(chip: Chip, suites: Sequence[Suite], scratch: Path) -> list[Path]:
    """What to preload for the first suite's driver, which may know a chip that only another's shim does."""
    if chip.shim is None:
        return [_library("absent_intel", suites[0], scratch)]
    name = chip.environment.get("AMDGPU_GPU_ID", "").encode()
    for suite in suites:
        shim = suite.libraries / f"lib{chip.shim}_noop_drm_shim.so"
        if shim.exists() and name in shim.read_bytes():
            return [shim] if suite is suites[0] else [_library("bounded_amd", suite, scratch), shim]
    return []


class Compiler:
    """Builds kernels in a process of their own, and remembers the outcome. `scratch` is an empty folder."""

    def __init__(
        self, chip: Chip, suite: Suite, shims: Sequence[Path], cache: DiskCache, scratch: Path
    ) -> None:
        self._cache, self._log = cache, scratch / "worker.log"
        self._command = [*suite.command(sys.executable, shims), "-m", "chips.worker"]
        # No setting, calibration or compiled pipeline of the user's may change what is measured.
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("VK_", "VKTRACE_"))
        }
        self._environment = inherited | chip.environment
        self._environment |= {
            "VK_DRIVER_FILES": str(suite.manifest(chip.driver)),
            "VK_LOADER_LAYERS_DISABLE": "~implicit~",
            "MESA_SHADER_CACHE_DISABLE": "true",
            "VKTRACE_CACHE_DIR": str(scratch),
            "PYTHONPATH": os.pathsep.join(map(str, (_HERE.parent, Path(vktrace.__file__).parents[1]))),
        }
        self._start()
        if self.target.model.name != chip.family:
            self.close()
            raise SetupError(f"A chip of {chip.family} was taken for one of {self.target.model.name}.")

    def _start(self) -> None:
        with self._log.open("wb") as log:
            self._process: Any = subprocess.Popen(
                self._command,
                env=self._environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        try:
            self.driver, self._versions, target = pickle.load(self._process.stdout)
        except EOFError:
            self.close()
            raise SetupError(f"The driver did not start:\n{self._log.read_text()[-2000:]}") from None
        # Models compare by identity, which a copy lacks.
        self.target = replace(target, model=FAMILIES[target.model.name])

    def build(self, kernel: Kernel) -> Built:
        key = (_FORMAT, self._versions, kernel.source, str(kernel.subgroup_size))
        if saved := self._cache.get(*key):
            return Built(*json.loads(saved))
        pickle.dump(kernel, self._process.stdin)
        self._process.stdin.flush()
        try:
            built = Built(*pickle.load(self._process.stdout))
        except EOFError:
            status = self.close()
            self._start()
            if status == -signal.SIGXCPU:
                return Built(error=f"It had not compiled after {MAX_SECONDS} s.")
            return Built(error=f"The compiler ended with status {status}.")
        if not built.error:
            self._cache.put(json.dumps(built).encode(), *key)
        return built

    def close(self) -> int:
        self._process.communicate()
        return self._process.returncode
