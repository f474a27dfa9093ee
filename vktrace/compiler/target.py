"""What the compiler knows about a device."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from vktrace.compiler.device_model import H100, DeviceModel


class MatrixShape(NamedTuple):
    """A cooperative multiply-add `[m, k] x [k, n]` of `dtype` operands into float32."""

    m: int
    n: int
    k: int
    dtype: str  # "float16" or "bfloat16"


@dataclass(frozen=True)
class Target:
    """Limits and features that both the device and its shader compiler offer.

    The defaults are Vulkan's minimums, so `Target()` compiles for any device. The baseline is
    Vulkan 1.2 with buffer device addresses and 8- and 16-bit storage.
    """

    max_invocations: int = 128
    shared_bytes: int = 16 * 1024
    max_groups_x: int = 65535
    max_allocation_bytes: int = 1 << 30
    # All that the device has. Loops spend a share of it on speed.
    memory_bytes: int = 1 << 30
    # How many workgroups it takes to occupy the device.
    cores: int = 16
    # Set only where kernels can require full subgroups of this size, with arithmetic, ballots and shuffles.
    subgroup_size: int | None = None
    int64: bool = False
    float64: bool = False
    float_atomics: bool = False
    # Whether the SignedZeroInfNanPreserve execution mode may be requested for float32.
    preserves_nan: bool = False
    # And for float64 beside it.
    preserves_nan_in_float64: bool = False
    # Whether conversion to float16 can be told to round to nearest even, and keep NaN and subnormal numbers.
    rounds_float16: bool = False
    # Whether `fma` is known to round only once. Vulkan does not promise that.
    fuses_multiply_add: bool = False
    # Whether the driver may take a choice between a literal -inf and a positive number for never negative.
    overlooks_minus_infinity: bool = True
    # Whether the driver translates kernels to Metal, as MoltenVK does.
    through_metal: bool = False
    # VK_KHR_cooperative_matrix at subgroup scope.
    matrix_shapes: tuple[MatrixShape, ...] = ()
    # Whether the driver needs so many registers for them that attention, or a deep slice, would spill.
    matrices_waste_registers: bool = False
    # VK_NV_cooperative_matrix2, with all of its feature bits.
    workgroup_matrices: bool = False
    # The names of templates that the driver was seen to compute wrongly.
    faulty_templates: frozenset[str] = frozenset()
    # Avoid float atomics, whose order of summation changes from run to run.
    deterministic: bool = False
    # (problem, tile) pairs that were measured on this device, and that override the defaults.
    tuned: tuple[tuple[Any, Any], ...] = ()
    # "registers", "khr", "nv2", "pieces" or "scaled": use that wherever it applies, even if it looks slower.
    preferred_matmul: str | None = None
    # What work costs there.
    model: DeviceModel = H100
