"""Sizes, assertions, numbers read from tensors, branches and loops."""

from collections.abc import Callable
from typing import Any

import torch

from vktrace import lax
from vktrace.core import dtypes
from vktrace.core.errors import ShapeError
from vktrace.core.tensor import Tensor
from vktrace.ops.promotion import truth
from vktrace.torch._registry import Context, Operator, operator

Subgraph = Callable[..., list[Any]]

operator("sym_size.int", "view")(lambda x, dim: x.shape[dim])
operator("sym_numel", "view")(lambda x: x.size)


@operator("_assert_tensor_metadata _assert_async _assert_async.msg", "view")
def unchecked(*operands: Any) -> None:
    """A program cannot raise."""


@operator("sym_constrain_range sym_constrain_range_for_size")
def constrain(size: int, *, min: int | None, max: int | None) -> None:
    if (min is not None and size < min) or (max is not None and size > max):
        raise ShapeError(f"The module needs a size from {min} to {max}, but gets {size}.")


@operator("_assert_scalar")
def require(condition: Any, message: str) -> None:
    if not condition:
        raise ShapeError(message)


@operator("_local_scalar_dense")
def item(x: Tensor, *, context: Context) -> Any:
    """A Python number may decide anything, so the rest of the program is compiled for its value."""
    number = context.known(x)
    return float(number.item()) if x.dtype in dtypes.FLOATS else number.item()


def _branch(condition: Any, if_true: Subgraph, if_false: Subgraph, operands: list[Any]) -> list[Any]:
    if not isinstance(condition, Tensor):
        return (if_true if condition else if_false)(*operands)
    return lax.cond(truth(condition).reshape(()), lambda: if_true(*operands), lambda: if_false(*operands))


def _loop(goes_on: Subgraph, step: Subgraph, carry: list[Any], others: list[Any]) -> list[Any]:
    return lax.while_loop(
        lambda carry: goes_on(*carry, *others)[0], lambda carry: step(*carry, *others), carry
    )


HIGHER_ORDER = {
    torch.ops.higher_order.cond: Operator(_branch, "plain", frozenset()),
    torch.ops.higher_order.while_loop: Operator(_loop, "plain", frozenset()),
}
