"""Translates kernels to Metal with SPIRV-Cross, as MoltenVK does. Apple's own compiler runs only on a Mac."""

import re
import subprocess

from chips.debian import Suite
from chips.worker import Built
from vktrace.compiler.families import FAMILIES
from vktrace.compiler.program import Kernel
from vktrace.compiler.target import Target
from vktrace.runtime.vulkan.glsl import find_compilers

# What MoltenVK offers on an M1.
TARGET = Target(
    max_invocations=1024,
    shared_bytes=32 << 10,
    max_groups_x=1 << 30,
    max_allocation_bytes=1 << 32,
    memory_bytes=16 << 30,
    cores=8,
    subgroup_size=32,
    int64=True,
    float_atomics=True,
    preserves_nan=True,
    overlooks_minus_infinity=False,
    through_metal=True,
    model=FAMILIES["apple"],
)
_OPTIONS = ("--msl", "--msl-version", "30000", "--msl-fixed-subgroup-size", str(TARGET.subgroup_size))


class Translator:
    """Stands where a `Compiler` does, and has no statistics."""

    driver, target = "SPIRV-Cross", TARGET

    def __init__(self, suite: Suite) -> None:
        self._command = [*suite.command(suite.usr / "bin/spirv-cross"), "-", *_OPTIONS]
        self._glsl = next(find_compilers())

    def build(self, kernel: Kernel) -> Built:
        spirv = self._glsl.compile(kernel.source, False)
        done = subprocess.run(self._command, input=spirv, capture_output=True)
        if done.returncode:
            return Built(error=done.stderr.decode().strip() or "SPIRV-Cross failed.")
        # SPIRV-Cross makes such a call of each `precise` operation.
        if re.search(rb"= .*\bspvF(Add|Sub|Mul)\(", done.stdout):
            return Built(error="Its arithmetic calls functions that Metal does not optimise.")
        return Built()

    def close(self) -> None:
        pass
