"""Hands arrays to other libraries by DLPack, as copies on the host, since none takes Vulkan's memory."""

from typing import Any

import jax
import numpy as np

from vktrace.jax_plugin import _jax_internals

# DLPack's kind of device, and its number.
_HOST = 1, 0


def register(platform: str) -> None:
    """jaxlib can describe only the memory of the platforms that it knows, so its methods are wrapped."""
    if (arrays := _jax_internals.array_class()) is None:
        return
    export, device_of = arrays.__dlpack__, arrays.__dlpack_device__

    def is_ours(x: Any) -> bool:
        return [device.platform for device in x.sharding.device_set] == [platform]

    def export_a_copy(x: jax.Array, *, copy: bool | None = None, **options: Any) -> Any:
        if not is_ours(x):
            return export(x, copy=copy, **options)
        if copy is False:
            raise BufferError("An array on Vulkan can only be exported as a copy, but `copy` is False.")
        # JAX keeps what `np.asarray` gives, and the taker may write to this.
        with jax.enable_x64():
            return export(jax.device_put(np.array(x, order="C"), jax.devices("cpu")[0]), **options)

    arrays.__dlpack__ = export_a_copy
    arrays.__dlpack_device__ = lambda x: _HOST if is_ours(x) else device_of(x)
