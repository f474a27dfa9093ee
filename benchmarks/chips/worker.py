"""The process that has a driver loaded. It sends its target, and then builds each kernel that it gets."""

import math
import os
import pickle
import resource
import time
from typing import NamedTuple

import vktrace
from vktrace.compiler.program import Kernel
from vktrace.core.errors import VktraceError
from vktrace.runtime.vulkan.device import VulkanDevice, find_devices

# The system ends this process if one kernel takes longer.
MAX_SECONDS = 20
# The bytes of private memory. It also holds arrays that the compiler never tried to keep in registers.
_SCRATCH = ("Scratch size", "Scratch Memory Size", "Scratch")
_INSTRUCTIONS = ("Instructions", "Instruction Count")


class Built(NamedTuple):
    """What a compiler made of one kernel."""

    # Of the processor, from GLSL to a pipeline.
    seconds: float = 0.0
    registers: int = 0
    spills: int = 0
    scratch_bytes: int = 0
    cycles: int = 0
    subgroup_size: int = 0
    instructions: int = 0
    error: str = ""

    @property
    def does_spill(self) -> bool:
        return bool(self.spills or self.scratch_bytes)


def build(device: VulkanDevice, kernel: Kernel) -> Built:
    start = time.process_time()
    _, hard = resource.getrlimit(resource.RLIMIT_CPU)
    resource.setrlimit(resource.RLIMIT_CPU, (math.ceil(start + MAX_SECONDS), hard))
    try:
        found = device.statistics([kernel])[kernel]
    except VktraceError as error:
        return Built(error=str(error))
    if found.spills is None:
        return Built(error=f"The driver does not say whether it spills, but only {', '.join(found.raw)}.")
    scratch, instructions = (
        next((int(found.raw[name]) for name in names if name in found.raw), 0)
        for names in (_SCRATCH, _INSTRUCTIONS)
    )
    figures = found.registers, found.spills, scratch, found.cycles, found.subgroup_size, instructions
    return Built(time.process_time() - start, *(figure or 0 for figure in figures))


def main() -> None:
    # A driver may print, and closes descriptor 0 if a shim's answer of 0 looks like a file to it.
    kernels, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    device = find_devices()[0]
    versions = f"{device.adapter.identity} {device.capabilities.compiler.identity} {vktrace.__version__}"
    pickle.dump((device.adapter.driver, versions, device.target), answers)
    while kernels.peek(1):
        pickle.dump(tuple(build(device, pickle.load(kernels))), answers)


if __name__ == "__main__":
    main()
