"""Joins what a device offers with what a shader compiler accepts, into the `Target` for its kernels."""

from dataclasses import dataclass, replace
from pathlib import Path

from vktrace.compiler.codegen.library import read_kernel_file
from vktrace.compiler.device_model import DeviceModel
from vktrace.compiler.families import FAMILIES
from vktrace.compiler.target import Target
from vktrace.core.errors import DeviceError
from vktrace.runtime.vulkan.adapter import (
    BASELINE,
    BFLOAT16,
    CORE,
    FLOAT_ATOMICS,
    MAINTENANCE_4,
    MATRICES,
    MATRICES_2,
    SIZE_CONTROL,
    STATISTICS,
    VULKAN_12,
    Adapter,
    Feature,
)
from vktrace.runtime.vulkan.counters import Counters
from vktrace.runtime.vulkan.disk_cache import DiskCache
from vktrace.runtime.vulkan.glsl import (
    COMPILER_CURE,
    GlslError,
    ShaderCompiler,
    find_compilers,
)
from vktrace.runtime.vulkan.saved_model import SavedModel
from vktrace.runtime.vulkan.settings import Settings

# Kernels index with 32 bits.
_LARGEST_ARRAY = 1 << 32
# Room in the largest allocation for alignment and guard bytes.
_HEADROOM = 4096

_FULL_SUBGROUPS = (SIZE_CONTROL, "computeFullSubgroups")
_MATRICES = (
    (MATRICES, "cooperativeMatrix"),
    (VULKAN_12, "vulkanMemoryModel"),
    (VULKAN_12, "vulkanMemoryModelDeviceScope"),
    (VULKAN_12, "shaderFloat16"),
    _FULL_SUBGROUPS,
)
_MATRICES_2 = (
    "workgroupScope",
    "flexibleDimensions",
    "reductions",
    "conversions",
    "perElementOperations",
    "tensorAddressing",
    "blockLoads",
)

# Each optional ability, with the device features that it needs. probe.comp has a section for each.
ABILITIES: dict[str, tuple[Feature, ...]] = {
    "subgroups": (_FULL_SUBGROUPS,),
    "int64": ((CORE, "shaderInt64"),),
    "float64": ((CORE, "shaderFloat64"),),
    "float_atomics": ((FLOAT_ATOMICS, "shaderBufferFloat32AtomicAdd"),),
    "preserves_nan": (),
    "rounds_float16": ((VULKAN_12, "shaderFloat16"),),
    "matrices": _MATRICES,
    "bfloat16_matrices": (*_MATRICES, (BFLOAT16, "type"), (BFLOAT16, "cooperativeMatrix")),
    "workgroup_matrices": (*_MATRICES, *((MATRICES_2, field) for field in _MATRICES_2)),
}
# Switched on wherever they exist, though no field of `Target` promises them.
_EXTRAS: tuple[Feature, ...] = (
    (CORE, "shaderInt16"),
    (VULKAN_12, "shaderInt8"),
    (VULKAN_12, "shaderFloat16"),
    (VULKAN_12, "scalarBlockLayout"),
    (VULKAN_12, "shaderSubgroupExtendedTypes"),
    (SIZE_CONTROL, "subgroupSizeControl"),
    (MAINTENANCE_4, "maintenance4"),
    (FLOAT_ATOMICS, "shaderBufferFloat32Atomics"),
    (STATISTICS, "pipelineExecutableInfo"),
)


@dataclass(frozen=True)
class Capabilities:
    compiler: ShaderCompiler
    target: Target
    # The abilities that the device has, and those of them that the compiler accepts too.
    offered: frozenset[str]
    usable: frozenset[str]
    # What to enable when the device is opened.
    features: frozenset[Feature]
    spirv_1_6: bool
    # The target has this model, unless the device was calibrated.
    family: DeviceModel
    saved_model: SavedModel | None


def find_capabilities(
    adapter: Adapter, settings: Settings, counters: Counters, model: DeviceModel | None = None
) -> Capabilities:
    offered = _offered(adapter)
    compiler, usable = _best_compiler(offered, DiskCache(settings.cache_folder), counters)
    family = FAMILIES[settings.family or adapter.chip.family]
    saved = _saved_model(adapter, settings, usable, family)
    model = model or (saved and saved.load()) or family
    target = _target(adapter, usable, model)
    features = set(BASELINE)
    if settings.minimal:
        # The 64-bit dtypes stay, because without them programs are refused, and do not take another path.
        largest = min(Target.max_allocation_bytes, target.max_allocation_bytes)
        target = Target(max_allocation_bytes=largest, int64=target.int64, float64=target.float64, model=model)
        features.update(feature for name in usable & {"int64", "float64"} for feature in ABILITIES[name])
    else:
        features.update(feature for ability in usable for feature in ABILITIES[ability])
        features.update(feature for feature in _EXTRAS if adapter.has(feature))
    target = replace(target, deterministic=settings.deterministic, through_metal=adapter.is_moltenvk)
    target = _force_matmul(target, settings.matmul, adapter.name)
    spirv_1_6 = adapter.runs_spirv_1_6 and not settings.minimal
    return Capabilities(compiler, target, offered, usable, frozenset(features), spirv_1_6, family, saved)


def _saved_model(
    adapter: Adapter, settings: Settings, usable: frozenset[str], family: DeviceModel
) -> SavedModel | None:
    if settings.calibration == "off" or settings.minimal:
        return None
    folder = Path(settings.calibration or settings.cache_folder / "models").absolute()
    driver, version = adapter.driver_name, f"{adapter.driver} {adapter.properties.driverVersion}"
    return SavedModel(folder, adapter.name, driver, version, usable, family)


def _offered(adapter: Adapter) -> frozenset[str]:
    dtypes = {shape.dtype for shape in adapter.matrix_shapes} if adapter.subgroup_sizes else set()
    conditions = {
        "subgroups": bool(adapter.subgroup_sizes),
        "preserves_nan": adapter.properties_12.shaderSignedZeroInfNanPreserveFloat32,
        "rounds_float16": adapter.rounds_float16,
        "matrices": "float16" in dtypes,
        "bfloat16_matrices": "bfloat16" in dtypes,
        "workgroup_matrices": "float16" in dtypes and adapter.runs_spirv_1_6,
    }
    return frozenset(
        ability
        for ability, features in ABILITIES.items()
        if adapter.has(*features) and conditions.get(ability, True)
    )


def _best_compiler(
    offered: frozenset[str], cache: DiskCache, counters: Counters
) -> tuple[ShaderCompiler, frozenset[str]]:
    """The first compiler that accepts all that the device offers, or else the one that accepts most."""
    rated = []
    for compiler in find_compilers():
        if _accepts(compiler, "baseline", cache, counters):
            usable = frozenset(name for name in offered if _accepts(compiler, name, cache, counters))
            rated.append((compiler, usable))
            if usable == offered:
                break
    if not rated:
        raise DeviceError(f"The installed shader compiler is too old for Vulkan 1.2. {COMPILER_CURE}")
    return max(rated, key=lambda entry: len(entry[1]))


def _accepts(compiler: ShaderCompiler, ability: str, cache: DiskCache, counters: Counters) -> bool:
    source = read_kernel_file("runtime/probe.comp").replace("${ability}", ability.upper())
    key = ("probe", compiler.identity, source)
    answer = cache.get(*key)
    if answer is None:
        counters.glsl_compiles += 1
        try:
            compiler.compile(source, allow_1_6=ability == "workgroup_matrices")
            answer = b"yes"
        except GlslError:
            answer = b"no"
        cache.put(answer, *key)
    return answer == b"yes"


def _target(adapter: Adapter, usable: frozenset[str], model: DeviceModel) -> Target:
    limits = adapter.limits
    sizes = adapter.subgroup_sizes if "subgroups" in usable else ()
    subgroup_size = min(sizes, key=lambda size: abs(size - model.subgroup_size), default=None)
    invocations = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
    if subgroup_size and adapter.chooses_subgroup_size:
        invocations = min(invocations, subgroup_size * adapter.size_control.maxComputeWorkgroupSubgroups)
    abilities = {"float16": "matrices", "bfloat16": "bfloat16_matrices"}
    return Target(
        max_invocations=invocations,
        shared_bytes=limits.maxComputeSharedMemorySize,
        max_groups_x=limits.maxComputeWorkGroupCount[0],
        max_allocation_bytes=min(adapter.largest_allocation - _HEADROOM, _LARGEST_ARRAY),
        memory_bytes=adapter.heap_bytes,
        cores=adapter.cores or model.assumed_cores,
        subgroup_size=subgroup_size,
        int64="int64" in usable,
        float64="float64" in usable,
        float_atomics="float_atomics" in usable,
        preserves_nan="preserves_nan" in usable,
        preserves_nan_in_float64={"preserves_nan", "float64"} <= usable
        and bool(adapter.properties_12.shaderSignedZeroInfNanPreserveFloat64),
        rounds_float16="rounds_float16" in usable,
        fuses_multiply_add=adapter.driver.startswith("NVIDIA"),
        overlooks_minus_infinity="Mesa" in adapter.driver,
        matrix_shapes=tuple(shape for shape in adapter.matrix_shapes if abilities[shape.dtype] in usable),
        matrices_waste_registers=adapter.is_old_intel_mesa,
        workgroup_matrices="workgroup_matrices" in usable,
        model=model,
    )


def _force_matmul(target: Target, tier: str, device_name: str) -> Target:
    if (tier == "khr" and not target.matrix_shapes) or (tier == "nv2" and not target.workgroup_matrices):
        raise DeviceError(
            f"VKTRACE_MATMUL={tier} needs cooperative matrices that {device_name} or the shader compiler "
            "lacks. `vktrace info` says which."
        )
    if tier == "registers" or not (tier or target.model.uses_matrices):
        return replace(target, matrix_shapes=(), workgroup_matrices=False)
    target = replace(target, preferred_matmul=tier or None, model=_with_tiles_for(tier, target.model))
    return replace(target, workgroup_matrices=False) if tier == "khr" else target


def _with_tiles_for(tier: str, model: DeviceModel) -> DeviceModel:
    """A family that would not choose the tier has no tiles for it, and borrows the most cautious."""
    for lender in (model, FAMILIES["unknown"], FAMILIES["nvidia"]):
        if tiles := {
            tile: speed for tile, speed in lender.tiles.items() if tile.template == f"matmul_{tier}"
        }:
            return model if lender is model else replace(model, tiles={**model.tiles, **tiles})
    return model
