"""Runs a primitive that has no algorithm on the device on JAX's CPU, as a callback."""

import functools
import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from vktrace.core.errors import UnsupportedError
from vktrace.core.source import user_line
from vktrace.core.tensor import Tensor
from vktrace.jax_plugin import _jax_internals
from vktrace.jax_plugin._translation import callbacks
from vktrace.jax_plugin._translation.operation import Operation
from vktrace.jax_plugin._translation.registry import custom_call
from vktrace.transforms.host_calls import HostFunction, call_host

_TARGET = "vktrace.on_host"
# A module can name these, and so be exported and cached. It knows any other only by a function's number.
_named: dict[str, Primitive] = {}


def register(platform: str) -> None:
    """For the primitives that only JAX's CPU has a rule for, such as `spsolve` and some libraries' own."""
    _jax_internals.lower_the_cpu_s_own(platform, lower)
    _jax_internals.allow_export([_TARGET])


def allow_by_name(primitive: Primitive) -> None:
    _named[primitive.name] = primitive


def lower(primitive: Primitive, context: mlir.LoweringRuleContext, /, *operands: Any, **params: Any) -> Any:
    if primitive.abstract_eval(*context.avals_in, **params)[1]:
        raise UnsupportedError(f"`{primitive.name}` has an effect, and no lowering rule for this platform.")
    is_plain = all(value is None or isinstance(value, bool) for value in params.values())
    if is_plain and _named.get(primitive.name) is primitive:
        attributes = {"primitive": primitive.name, "parameters": json.dumps(params, sort_keys=True)}
        return jax.ffi.ffi_lowering(_TARGET)(context, *operands, **attributes)
    run = functools.partial(_run, primitive, params)
    context.module_context.add_keepalive(run)
    return jax.ffi.ffi_lowering(callbacks.TARGET)(context, *operands, index=np.uint64(callbacks.enrol(run)))


@custom_call(_TARGET)
def _call_by_name(op: Operation, *operands: Tensor) -> list[Tensor]:
    name, parameters = op["primitive"], op["parameters"]
    if name not in _named:
        raise op.lacking(f"the primitive `{name}`")
    run = functools.partial(_run, _named[name], json.loads(parameters))
    return call_host(HostFunction(run, (name, parameters), name, user_line()), operands, op.result_types)


def _run(primitive: Primitive, params: Mapping[str, Any], *arrays: np.ndarray) -> list[np.ndarray]:
    cpu = jax.devices("cpu")[0]
    # The caller may have left the setting under which the function was traced.
    with jax.enable_x64(), jax.transfer_guard("allow"), jax.default_device(cpu):
        results = primitive.bind(*jax.device_put(arrays, cpu), **params)
        return [np.asarray(x) for x in jax.tree.leaves(results)]
