"""Where the time of a JAX program goes on the device, kernel by kernel."""

from collections.abc import Callable
from typing import Any

import jax

from vktrace.calls.profiling import KernelTime, Profile, kernel_statistics, kernel_times
from vktrace.core.errors import UnsupportedError
from vktrace.jax_plugin._observing import observed
from vktrace.runtime.device import Device, Executable, KernelStatistics


def profile(fun: Callable[..., Any], *args: Any, **kwargs: Any) -> Profile:
    """Call `fun(*args, **kwargs)` once, and time each kernel that JAX runs for it, as `vktrace.profile` does.

    `fun` may be jitted in any way, or not at all. Its lines stand beside the kernels that they became.
    """
    kernels: list[KernelTime] = []
    statistics: list[KernelStatistics] = []
    devices: dict[str, None] = {}

    def measure(device: Device, executable: Executable, inputs: list[Any]) -> None:
        kernels.extend(kernel_times(executable, inputs))
        statistics.extend(kernel_statistics(executable))
        devices[device.name] = None

    with observed(measure):
        jax.block_until_ready(fun(*args, **kwargs))
    if not devices:
        raise UnsupportedError("The function ran nothing on Vulkan.", "set `JAX_PLATFORMS=vulkan`.")
    return Profile(" and ".join(devices), tuple(kernels), tuple(statistics))
