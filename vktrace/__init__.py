"""JAX's way of working, on any GPU with a Vulkan driver."""

import importlib as _importlib
from typing import Any as _Any

from vktrace import (
    checkpoint_policies,
    config,
    debug,
    distributed,
    dtypes,
    errors,
    flatten_util,
    image,
    io,
    lax,
    layers,
    nn,
    numpy,
    ops,
    optim,
    quantization,
    random,
    scipy,
    stages,
    testing,
    tree,
    tree_util,
    typing,
)
from vktrace._builder import GraphBuilder
from vktrace._compatibility import missing_attribute as _missing_attribute
from vktrace._compatibility import named_scope, typeof
from vktrace._moved import register_former_names as _register_former_names
from vktrace.calls.array import block_until_ready, device_get, device_put
from vktrace.calls.callbacks import pure_callback
from vktrace.calls.jit import clear_caches, eval_shape, jit, make_graph
from vktrace.calls.modes import disable_jit
from vktrace.calls.profiling import profile
from vktrace.calls.recompiles import RecompileWarning
from vktrace.config import default_matmul_precision, enable_x64
from vktrace.core.errors import VktraceError
from vktrace.core.graph import Graph
from vktrace.core.tensor import Tensor as Array
from vktrace.core.types import ShapeDtypeStruct
from vktrace.debug import check_nans as debug_nans
from vktrace.distributed._processes import (
    default_backend,
    device_count,
    local_device_count,
    local_devices,
    process_count,
    process_index,
)
from vktrace.io._exported import Exported, export, load
from vktrace.runtime.device import Device
from vktrace.runtime.devices import default_device, devices, memory_stats, set_memory_limit
from vktrace.transforms.batching import vmap
from vktrace.transforms.custom import custom_jvp, custom_vjp
from vktrace.transforms.forward import jvp
from vktrace.transforms.jacobians import hessian, jacfwd, jacrev, linearize
from vktrace.transforms.jacobians import jacrev as jacobian
from vktrace.transforms.rematerialize import checkpoint
from vktrace.transforms.rematerialize import checkpoint as remat
from vktrace.transforms.reverse import grad, value_and_grad, vjp
from vktrace.transforms.transposition import linear_transpose
from vktrace.transforms.user_kernel import kernel

_register_former_names()

__version__ = "0.2.0"

__all__ = [
    "Array",
    "Device",
    "Exported",
    "Graph",
    "GraphBuilder",
    "RecompileWarning",
    "ShapeDtypeStruct",
    "VktraceError",
    "block_until_ready",
    "checkpoint",
    "checkpoint_policies",
    "clear_caches",
    "config",
    "custom_jvp",
    "custom_vjp",
    "debug",
    "debug_nans",
    "default_backend",
    "default_device",
    "default_matmul_precision",
    "device_count",
    "device_get",
    "device_put",
    "devices",
    "disable_jit",
    "distributed",
    "dtypes",
    "enable_x64",
    "errors",
    "eval_shape",
    "export",
    "flatten_util",
    "grad",
    "hessian",
    "image",
    "io",
    "jacfwd",
    "jacobian",
    "jacrev",
    "jit",
    "jvp",
    "kernel",
    "lax",
    "layers",
    "linear_transpose",
    "linearize",
    "load",
    "local_device_count",
    "local_devices",
    "make_graph",
    "memory_stats",
    "named_scope",
    "nn",
    "numpy",
    "ops",
    "optim",
    "process_count",
    "process_index",
    "profile",
    "pure_callback",
    "quantization",
    "random",
    "remat",
    "scipy",
    "set_memory_limit",
    "stages",
    "testing",
    "tree",
    "tree_util",
    "typeof",
    "typing",
    "value_and_grad",
    "vjp",
    "vmap",
]


def __getattr__(name: str) -> _Any:
    # These need an extra each, and are slow to import.
    if name in ("onnx", "torch"):
        return _importlib.import_module(f"vktrace.{name}")
    raise _missing_attribute(name)
