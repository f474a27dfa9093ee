"""Describes a device, and whatever keeps one from being used, for `vktrace info`."""

from dataclasses import fields

from vktrace.compiler.target import Target
from vktrace.core.errors import DeviceError
from vktrace.runtime.vulkan.adapter import Adapter, find_adapters
from vktrace.runtime.vulkan.capabilities import Capabilities
from vktrace.runtime.vulkan.glsl import COMPILER_CURE, find_compilers
from vktrace.runtime.vulkan.instance import shared_instance
from vktrace.runtime.vulkan.loader import DRIVER_CURE
from vktrace.runtime.vulkan.memory import describe_bytes
from vktrace.runtime.vulkan.settings import Settings


def describe(
    adapter: Adapter, capabilities: Capabilities, target: Target, settings: Settings
) -> dict[str, str]:
    def status(ability: str, in_use: object, detail: str = "") -> str:
        if in_use:
            return f"yes, {detail}" if detail else "yes"
        if ability in capabilities.usable and "matrices" in ability and not target.model.uses_matrices:
            return "advertised, but not worth using on this family"
        if ability in capabilities.usable:
            return "switched off by a setting, or by a failed check"
        if ability in capabilities.offered:
            return f"no: the device has this, but the shader compiler is too old. {COMPILER_CURE}"
        return "no: the device or its driver lacks this"

    def matrices(ability: str, dtype: str) -> str:
        shapes = [f"{shape.m}x{shape.n}x{shape.k}" for shape in target.matrix_shapes if shape.dtype == dtype]
        return status(ability, shapes, " ".join(shapes))

    saved, is_calibrated = capabilities.saved_model, capabilities.target.model is not capabilities.family
    largest = describe_bytes(target.max_allocation_bytes)
    return {
        "Kind": adapter.kind + (f", {adapter.cores} cores" if adapter.cores else ""),
        "Family": target.model.name,
        "Calibrated": f"yes, in {saved.path}" if saved and is_calibrated else "no: run `vktrace calibrate`",
        "Driver": f"{adapter.driver}, Vulkan {adapter.version}",
        "Shader compiler": f"{capabilities.compiler.name}, {capabilities.compiler.path}",
        "Cache folder": str(settings.cache_folder),
        "Memory": f"{describe_bytes(adapter.heap_bytes)}, at most {largest} in one array",
        "Workgroups": f"{target.max_invocations} invocations, {describe_bytes(target.shared_bytes)} shared",
        "Subgroups": status("subgroups", target.subgroup_size, f"of {target.subgroup_size}"),
        "int64": status("int64", target.int64),
        "float64": status(
            "float64", target.float64, "" if target.preserves_nan_in_float64 else "without NaN preservation"
        ),
        "Float atomics": status("float_atomics", target.float_atomics),
        "NaN preservation": status("preserves_nan", target.preserves_nan),
        "float16 rounding": status("rounds_float16", target.rounds_float16),
        "float16 matrices": matrices("matrices", "float16"),
        "bfloat16 matrices": matrices("bfloat16_matrices", "bfloat16"),
        "Workgroup matrices": status("workgroup_matrices", target.workgroup_matrices),
    }


def details(adapter: Adapter, capabilities: Capabilities, target: Target) -> dict[str, object]:
    """It leaves out the UUIDs, which would tell one machine from another."""
    properties = adapter.properties
    return {
        "vendor": f"{properties.vendorID:#06x}",
        "device": f"{properties.deviceID:#06x}",
        "driver_version": properties.driverVersion,
        "subgroup_sizes": list(adapter.subgroup_sizes),
        "offered": sorted(capabilities.offered),
        "usable": sorted(capabilities.usable),
        "target": {field.name: repr(getattr(target, field.name)) for field in fields(target)},
        "extensions": sorted(adapter.extensions),
    }


def find_problems() -> list[str]:
    """Everything that is missing or unusable, each with its cure."""
    problems, adapters = [], []
    try:
        adapters = find_adapters(shared_instance())
        problems += [
            f"{adapter.name} cannot be used: {adapter.problem}." for adapter in adapters if adapter.problem
        ]
        if all(adapter.problem for adapter in adapters):
            problems.append(f"Vulkan found no usable device. {DRIVER_CURE}")
    except DeviceError as error:
        problems.append(str(error))
    try:
        next(find_compilers())
    except DeviceError as error:
        problems += [
            f"{adapter.name} has a working driver, and lacks only a shader compiler."
            for adapter in adapters
            if not adapter.problem
        ]
        problems.append(str(error))
    return problems
