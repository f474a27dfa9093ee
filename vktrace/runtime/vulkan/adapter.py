"""What a physical device is and offers, read without opening it."""

from vktrace.compiler.target import MatrixShape
from vktrace.runtime.vulkan import api
from vktrace.runtime.vulkan.api import Handle, ffi, lib, struct, vk
from vktrace.runtime.vulkan.chips import Chip
from vktrace.runtime.vulkan.heaps import Heaps
from vktrace.runtime.vulkan.instance import Instance

# Best first.
KINDS = {
    vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete GPU",
    vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: "integrated GPU",
    vk.VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU: "virtual GPU",
    vk.VK_PHYSICAL_DEVICE_TYPE_CPU: "CPU",
    vk.VK_PHYSICAL_DEVICE_TYPE_OTHER: "other",
}

CORE = "VkPhysicalDeviceFeatures2"
VULKAN_11 = "VkPhysicalDeviceVulkan11Features"
VULKAN_12 = "VkPhysicalDeviceVulkan12Features"
SIZE_CONTROL = "VkPhysicalDeviceSubgroupSizeControlFeatures"
FLOAT_ATOMICS = "VkPhysicalDeviceShaderAtomicFloatFeaturesEXT"
MATRICES = "VkPhysicalDeviceCooperativeMatrixFeaturesKHR"
MATRICES_2 = "VkPhysicalDeviceCooperativeMatrix2FeaturesNV"
MAINTENANCE_4 = "VkPhysicalDeviceMaintenance4Features"
BFLOAT16 = "VkPhysicalDeviceShaderBfloat16FeaturesKHR"
STATISTICS = "VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR"

# The extension that brings each struct of features.
EXTENSIONS = {
    SIZE_CONTROL: "VK_EXT_subgroup_size_control",
    FLOAT_ATOMICS: "VK_EXT_shader_atomic_float",
    MATRICES: "VK_KHR_cooperative_matrix",
    MATRICES_2: "VK_NV_cooperative_matrix2",
    MAINTENANCE_4: "VK_KHR_maintenance4",
    BFLOAT16: "VK_KHR_shader_bfloat16",
    STATISTICS: "VK_KHR_pipeline_executable_properties",
}

# A struct's name and one of its fields.
Feature = tuple[str, str]

BASELINE: tuple[Feature, ...] = (
    (VULKAN_12, "bufferDeviceAddress"),
    (VULKAN_12, "timelineSemaphore"),
    (VULKAN_12, "storageBuffer8BitAccess"),
    (VULKAN_11, "storageBuffer16BitAccess"),
)
_MATRIX_DTYPES = {0: "float16", 1000141000: "bfloat16"}
_FLOAT32 = 1
_SUBGROUP_SCOPE = 3
# Values of `VkDriverId`.
_INTEL_MESA, _MOLTENVK = 6, 14


class Adapter:
    """A physical device. If `problem` is set, only its name, kind and version are known."""

    def __init__(self, instance: Instance, handle: Handle) -> None:
        self.instance, self.handle = instance, handle
        self.properties = struct("VkPhysicalDeviceProperties")
        lib.vkGetPhysicalDeviceProperties(handle, self.properties)
        self.limits = self.properties.limits
        self.name = api.text(self.properties.deviceName)
        self.kind = KINDS.get(self.properties.deviceType, "other")
        version = self.properties.apiVersion
        self.version = f"{version >> 22 & 0x7F}.{version >> 12 & 0x3FF}.{version & 0xFFF}"
        self.problem = self._inspect() if version >= api.VERSION_1_2 else "it is older than Vulkan 1.2"

    def _inspect(self) -> str | None:
        listed = api.list_of(
            "VkExtensionProperties", lib.vkEnumerateDeviceExtensionProperties, self.handle, ffi.NULL
        )
        self.extensions = frozenset(api.text(entry.extensionName) for entry in listed)
        offered = [name for name, extension in EXTENSIONS.items() if extension in self.extensions]
        self._features = {name: struct(name) for name in (CORE, VULKAN_11, VULKAN_12, *offered)}
        lib.vkGetPhysicalDeviceFeatures2(self.handle, api.chain(*self._features.values()))
        self.properties_11 = self._query("VkPhysicalDeviceVulkan11Properties")
        self.properties_12 = self._query("VkPhysicalDeviceVulkan12Properties")
        self.size_control = self._query(
            "VkPhysicalDeviceSubgroupSizeControlProperties", EXTENSIONS[SIZE_CONTROL]
        )
        self.driver_name = api.text(self.properties_12.driverName)
        self.driver = f"{self.driver_name} {api.text(self.properties_12.driverInfo)}"
        memory = struct("VkPhysicalDeviceMemoryProperties")
        lib.vkGetPhysicalDeviceMemoryProperties(self.handle, memory)
        self.heaps = Heaps(memory, is_on_host=self.kind in ("integrated GPU", "CPU"))
        if not self.heaps.total_bytes:
            return "it has no memory for arrays"

        families = api.list_of(
            "VkQueueFamilyProperties", lib.vkGetPhysicalDeviceQueueFamilyProperties, self.handle
        )
        computing = [i for i, family in enumerate(families) if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT]
        if not computing:
            return "it has no compute queue"
        # On NVIDIA, a queue without graphics gets twice the shared memory, and submissions cost it less.
        self.queue_family = min(computing, key=lambda i: families[i].queueFlags & vk.VK_QUEUE_GRAPHICS_BIT)
        self.timestamp_bits: int = families[self.queue_family].timestampValidBits
        missing = [feature[1] for feature in BASELINE if not self.has(feature)]
        return f"it lacks {', '.join(missing)}" if missing else None

    @property
    def rounds_float16(self) -> bool:
        """Whether a kernel may ask for IEEE conversions to float16, and leave float32 as it is."""
        controls, tied = self.properties_12, lib.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE
        return bool(
            controls.shaderRoundingModeRTEFloat16
            and controls.shaderDenormPreserveFloat16
            and controls.shaderSignedZeroInfNanPreserveFloat16
            and tied not in (controls.roundingModeIndependence, controls.denormBehaviorIndependence)
        )

    def _query(self, name: str, extension: str | None = None) -> Handle:
        """A struct of properties, all zero if the device lacks its extension."""
        result = struct(name)
        if extension is None or extension in self.extensions:
            lib.vkGetPhysicalDeviceProperties2(
                self.handle, struct("VkPhysicalDeviceProperties2", pNext=result)
            )
        return result

    def has(self, *features: Feature) -> bool:
        for name, field in features:
            group = self._features.get(name)
            if group is None or not getattr(group.features if name == CORE else group, field):
                return False
        return True

    @property
    def runs_spirv_1_6(self) -> bool:
        # Compilers state a workgroup's size in 1.6 in a way that needs maintenance4.
        return self.properties.apiVersion >= api.VERSION_1_3 and self.has((MAINTENANCE_4, "maintenance4"))

    @property
    def identity(self) -> str:
        """Changes whenever pipelines that were compiled earlier might no longer fit."""
        properties = self.properties
        uuid = bytes(properties.pipelineCacheUUID).hex()
        return f"{properties.vendorID} {properties.deviceID} {properties.driverVersion} {self.driver} {uuid}"

    @property
    def heap_bytes(self) -> int:
        return self.heaps.total_bytes

    @property
    def largest_allocation(self) -> int:
        largest_buffer = self._query("VkPhysicalDeviceMaintenance4Properties", EXTENSIONS[MAINTENANCE_4])
        sizes = (
            self.properties_11.maxMemoryAllocationSize,
            largest_buffer.maxBufferSize,
            self.heaps.largest_bytes,
        )
        return min(size for size in sizes if size)

    @property
    def chip(self) -> Chip:
        nvidia = self._query("VkPhysicalDeviceShaderSMBuiltinsPropertiesNV", "VK_NV_shader_sm_builtins")
        amd = self._query("VkPhysicalDeviceShaderCorePropertiesAMD", "VK_AMD_shader_core_properties")
        amd_2 = self._query("VkPhysicalDeviceShaderCoreProperties2AMD", "VK_AMD_shader_core_properties2")
        dots = self._query(
            "VkPhysicalDeviceShaderIntegerDotProductProperties", "VK_KHR_shader_integer_dot_product"
        )
        return Chip(
            self.name,
            self.kind,
            self.properties.vendorID,
            self.properties.deviceID,
            self.size_control.minSubgroupSize,
            nvidia.shaderSMCount or amd_2.activeComputeUnitCount,
            amd.wavefrontsPerSimd,
            bool(dots.integerDotProduct4x8BitPackedMixedSignednessAccelerated),
        )

    @property
    def cores(self) -> int | None:
        return self.chip.cores

    @property
    def is_moltenvk(self) -> bool:
        return self.properties_12.driverID == _MOLTENVK

    @property
    def is_old_intel_mesa(self) -> bool:
        return self.properties_12.driverID == _INTEL_MESA and self.properties.driverVersion >> 22 < 26

    @property
    def chooses_subgroup_size(self) -> bool:
        """Whether a compute pipeline has several sizes to pick from."""
        control = self.size_control
        return (
            self.has((SIZE_CONTROL, "subgroupSizeControl"))
            and bool(control.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT)
            and control.minSubgroupSize < control.maxSubgroupSize
        )

    @property
    def subgroup_sizes(self) -> tuple[int, ...]:
        """The sizes of full subgroups that kernels can count on, with arithmetic, ballots and shuffles."""
        needed = (
            vk.VK_SUBGROUP_FEATURE_BASIC_BIT
            | vk.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT
            | vk.VK_SUBGROUP_FEATURE_BALLOT_BIT
            | vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
            | vk.VK_SUBGROUP_FEATURE_SHUFFLE_RELATIVE_BIT
        )
        if self.properties_11.subgroupSupportedOperations & needed != needed:
            return ()
        if not self.has((SIZE_CONTROL, "computeFullSubgroups")):
            return ()
        least, most = self.size_control.minSubgroupSize, self.size_control.maxSubgroupSize
        if self.is_moltenvk:
            # Metal picks each kernel's width, fixed only on Apple's chips. AMD's also shuffle wrongly.
            return (self.properties_11.subgroupSize,) if self.chip.family == "apple" else ()
        if self.chooses_subgroup_size:
            return tuple(least << shift for shift in range((most // least).bit_length()))
        return (self.properties_11.subgroupSize,) if least == most else ()

    @property
    def matrix_shapes(self) -> tuple[MatrixShape, ...]:
        if not self.has((MATRICES, "cooperativeMatrix")):
            return ()
        function = self.instance.function("vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")
        entries = api.list_of("VkCooperativeMatrixPropertiesKHR", function, self.handle, tagged=True)
        shapes = [
            MatrixShape(entry.MSize, entry.NSize, entry.KSize, _MATRIX_DTYPES[entry.AType])
            for entry in entries
            if entry.AType == entry.BType
            and entry.AType in _MATRIX_DTYPES
            and entry.CType == entry.ResultType == _FLOAT32
            and entry.scope == _SUBGROUP_SCOPE
        ]
        return tuple(dict.fromkeys(shapes))


def find_adapters(instance: Instance) -> list[Adapter]:
    """Every physical device, usable or not, best first."""
    instance.refuse_if_forked()
    # The loader fails, instead of listing nothing, when no installed driver finds its hardware.
    if lib.vkEnumeratePhysicalDevices(instance.handle, ffi.new("uint32_t *"), ffi.NULL) < 0:
        return []
    handles = api.list_of("VkPhysicalDevice", lib.vkEnumeratePhysicalDevices, instance.handle)
    ranking = list(KINDS.values())
    return sorted((Adapter(instance, handle) for handle in handles), key=lambda a: ranking.index(a.kind))
