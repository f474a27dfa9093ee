"""JAX's way of working, on any GPU with a Vulkan driver."""

from vktrace import numpy
from vktrace.array import block_until_ready, device_get, device_put
from vktrace.core.errors import VktraceError
from vktrace.core.graph import Graph
from vktrace.core.tensor import Tensor as Array
from vktrace.core.types import ArrayType as ShapeDtypeStruct
from vktrace.jit import clear_caches, disable_jit, eval_shape, jit, make_graph
from vktrace.runtime.device import Device
from vktrace.runtime.devices import default_device, devices, memory_stats, set_memory_limit
from vktrace.transforms.batching import vmap
from vktrace.transforms.forward import jvp
from vktrace.transforms.reverse import grad, value_and_grad, vjp

__version__ = "0.1.0"

__all__ = [
    "Array",
    "Device",
    "Graph",
    "ShapeDtypeStruct",
    "VktraceError",
    "block_until_ready",
    "clear_caches",
    "default_device",
    "device_get",
    "device_put",
    "devices",
    "disable_jit",
    "eval_shape",
    "grad",
    "jit",
    "jvp",
    "make_graph",
    "memory_stats",
    "numpy",
    "set_memory_limit",
    "value_and_grad",
    "vjp",
    "vmap",
]
