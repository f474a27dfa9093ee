"""Elementwise functions of several steps, which 16-bit floats would overflow or round at each."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from vktrace.calls.eager import fused
from vktrace.core.tensor import Tensor
from vktrace.ops.promotion import align, like, widened


def at_least_float32(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Give the function operands of one shape and at least 32 bits, and round its result to their dtype."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def promoting(*args: Any, **kwargs: Any) -> Tensor:
        given = signature.bind(*args, **kwargs)
        given.apply_defaults()
        operands = align(function.__name__, *given.args, to_float=True)
        return like(function(*map(widened, operands)), operands[0])

    return fused(*signature.parameters)(promoting)
