"""The error for what the back end lacks."""

from vktrace.core.errors import UnsupportedError

SEVERAL_DEVICES = "several devices in one program"
DYNAMIC_SHAPES = "shapes that are unknown until a program runs"

_ON_THE_CPU = (
    'run that part under `jax.default_device(jax.devices("cpu")[0])`, with JAX_PLATFORMS=vulkan,cpu.'
)
_HINTS = {
    SEVERAL_DEVICES: "use a mesh of one device. `vktrace.distributed` trains with a process for each GPU.",
}


def lacking(subject: str, feature: str) -> UnsupportedError:
    """`subject` names an operation, and `feature` what it would take."""
    return UnsupportedError(
        f"{subject} needs {feature}, which the Vulkan back end does not support.",
        _HINTS.get(feature, _ON_THE_CPU),
    )
