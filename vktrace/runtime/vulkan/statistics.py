"""What a driver says of the code that it made, through VK_KHR_pipeline_executable_properties."""

from collections.abc import Mapping

from vktrace.runtime.device import KernelStatistics
from vktrace.runtime.vulkan import api
from vktrace.runtime.vulkan.adapter import STATISTICS
from vktrace.runtime.vulkan.api import Handle, struct
from vktrace.runtime.vulkan.context import Context

_NVIDIA_DRIVER = 4
# The members of a statistic's union, in the order of `VkPipelineExecutableStatisticFormatKHR`.
_MEMBERS = ("b32", "i64", "u64", "f64")

# Each driver has its own names. The first one that it reports is taken.
_REGISTERS = (
    "VGPRs",  # RADV
    "numUsedVgprs",  # AMD's own
    "Max live registers",  # ANV
    "GPRs",  # Honeykrisp
    "Registers used",  # Turnip
    "Register Count",  # NVIDIA
    "Number of GPRs",  # NVK
)
# Turnip counts its stores to private memory.
_SPILLS = ("Spilled VGPRs", "Spills", "Spill Count", "Spills to memory", "STP Count")
# For the drivers that count no spills: the bytes that an invocation keeps in memory.
_PRIVATE_BYTES = ("Local Memory Size", "scratchMemUsageInBytes")
_CYCLES = ("Inverse Throughput", "Cycles", "Cycle Count", "Static cycle count")


def has_statistics(context: Context) -> bool:
    return (STATISTICS, "pipelineExecutableInfo") in context.features


def watches_spills(context: Context) -> bool:
    """NVIDIA's own driver counts arrays among its spills, and the tiles for it were timed as they are."""
    is_nvidia = context.adapter.properties_12.driverID == _NVIDIA_DRIVER
    return has_statistics(context) and not is_nvidia and not context.settings.keep_spills


def interpret(raw: Mapping[str, float], subgroup_size: int) -> KernelStatistics:
    def first(names: tuple[str, ...]) -> int | None:
        return next((int(raw[name]) for name in names if name in raw), None)

    spills, private_bytes = first(_SPILLS), first(_PRIVATE_BYTES)
    if spills is None and private_bytes is not None:
        spills = (private_bytes & 0xFFFFFFFF) // 4  # NVIDIA sets a bit in the upper half.
    return KernelStatistics(first(_REGISTERS), spills, first(_CYCLES), subgroup_size, dict(raw))


class StatisticsReader:
    def __init__(self, context: Context) -> None:
        self._device, self._function = context.device, context.adapter.instance.function

    def read(self, pipeline: Handle) -> KernelStatistics:
        """The pipeline must have been built with `CAPTURE_STATISTICS`."""
        with api.building_types:
            executables = self._list(
                "Properties", "Properties", struct("VkPipelineInfoKHR", pipeline=pipeline)
            )
            if not len(executables):
                return KernelStatistics()
            which = struct("VkPipelineExecutableInfoKHR", pipeline=pipeline, executableIndex=0)
            entries = self._list("Statistic", "Statistics", which)
            raw = {api.text(entry.name): getattr(entry.value, _MEMBERS[entry.format]) for entry in entries}
            return interpret(raw, executables[0].subgroupSize)

    def _list(self, item: str, items: str, about: Handle) -> Handle:
        function = self._function(f"vkGetPipelineExecutable{items}KHR")
        return api.list_of(f"VkPipelineExecutable{item}KHR", function, self._device, about, tagged=True)
