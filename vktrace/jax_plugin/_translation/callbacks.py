"""Calls to Python. A module names each function by a number, which `_callbacks` got here while lowering."""

import itertools
import secrets
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from vktrace.core.errors import OutOfMemoryError, UnsupportedError
from vktrace.core.source import user_line
from vktrace.core.tensor import Tensor
from vktrace.jax_plugin._translation.buffers import call_with_buffers
from vktrace.jax_plugin._translation.operation import Operation
from vktrace.jax_plugin._translation.registry import custom_call
from vktrace.transforms.host_calls import HostFunction, call_host

Function = Callable[..., Sequence[Any]]

TARGET = "xla_ffi_python_cpu_callback"
# A lowered module keeps its functions alive, and later so does the program that is compiled from it.
_functions: weakref.WeakValueDictionary[int, Function] = weakref.WeakValueDictionary()
# No number is used twice, and a module from another process finds none of ours.
_numbers = itertools.count(secrets.randbits(61))


def enrol(function: Function) -> int:
    """The number by which a module may call `function`, for as long as something else holds it."""
    number = next(_numbers)
    _functions[number] = function
    return number


@custom_call(TARGET, "xla_ffi_partitioned_python_cpu_callback")
def _callback(op: Operation, *operands: Tensor) -> list[Tensor]:
    """A token passes through the function like any other array."""
    return _call(op, _function_of(op), operands)


@custom_call("xla_buffer_python_cpu_callback")
def _buffer_callback(op: Operation, *operands: Tensor) -> list[Tensor]:
    attributes, name = op.step.mlir.attributes, "output_operand_aliases"
    listed = ir.ArrayAttr(attributes[name]) if name in attributes else ()
    aliases = {
        next(iter(each.output_tuple_indices), 0): each.operand_index
        for each in map(stablehlo.OutputOperandAlias, listed)
    }
    return _call(op, partial(call_with_buffers, _function_of(op), op.result_types, aliases), operands)


def _function_of(op: Operation) -> Function:
    if (function := _functions.get(int(op["index"]))) is None:
        raise UnsupportedError(
            "The module calls a Python function that is gone, or belongs to another platform or process.",
            "lower the function again, for the platform vulkan.",
        )
    return function


def _call(op: Operation, function: Function, operands: Sequence[Tensor]) -> list[Tensor]:
    def call(*arrays: np.ndarray) -> Sequence[Any]:
        try:
            return function(*arrays)
        except OutOfMemoryError as error:
            # That error means that a program has not started, and so may be tried again.
            raise RuntimeError(f"A callback ran out of memory. {error}") from error

    host = HostFunction(call, int(op["index"]), "callback", user_line())
    return call_host(host, operands, op.result_types, has_effect=bool(op.get("has_side_effect")))
