"""What JAX's `buffer_callback` hands to its function: arrays on the host, as it does on JAX's CPU."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from jax.errors import JaxRuntimeError
from jax.experimental.buffer_callback import ExecutionStage

from vktrace.core.types import ArrayType


class _Context:
    stage = ExecutionStage.EXECUTE

    @property
    def stream(self) -> NoReturn:
        raise JaxRuntimeError("XLA FFI GPU context is not available, because the callback runs on the host.")


class _Buffer(np.ndarray):
    @property
    def writeable(self) -> bool:
        return self.flags.writeable


def call_with_buffers(
    function: Callable[..., Any], types: Sequence[ArrayType], aliases: Mapping[int, int], *arrays: np.ndarray
) -> list[np.ndarray]:
    """Have `function` fill in results of these types. `aliases` names the operand that a result starts as."""
    operands = list(arrays)
    for number in aliases.values():
        operands[number] = np.array(operands[number])
    results = [
        operands[aliases[n]] if n in aliases else np.zeros(type.shape, type.dtype)
        for n, type in enumerate(types)
    ]
    inputs = [x.view(_Buffer) for x in operands]
    for x in inputs:
        x.flags.writeable = False
    function(_Context(), *inputs, *(x.view(_Buffer) for x in results))
    return results
