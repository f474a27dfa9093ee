"""The functions behind Python's operators."""

from collections.abc import Callable
from typing import Any

from vktrace.core.errors import ShapeError
from vktrace.core.primitive import Primitive, as_tensor
from vktrace.core.tensor import Tensor
from vktrace.eager import fused
from vktrace.numpy._promotion import ArrayLike, align, broadcast, promote
from vktrace.ops import elementwise as ew
from vktrace.ops import matmul as products


def _binary(name: str, primitive: Callable[..., Tensor], to_float: bool = False) -> Callable[..., Tensor]:
    @fused("x", "y")
    def function(x: ArrayLike, y: ArrayLike) -> Tensor:
        return primitive(*align(name, x, y, to_float=to_float))

    return function


add = _binary("add", ew.add)
subtract = _binary("subtract", ew.subtract)
multiply = _binary("multiply", ew.multiply)
divide = _binary("divide", ew.divide, to_float=True)
maximum = _binary("maximum", ew.maximum)
equal = _binary("equal", ew.equal)
not_equal = _binary("not_equal", ew.not_equal)
less = _binary("less", ew.less)
less_equal = _binary("less_equal", ew.less_equal)
bitwise_and = _binary("bitwise_and", ew.bitwise_and)
bitwise_or = _binary("bitwise_or", ew.bitwise_or)


@fused("condition", "x", "y")
def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike) -> Tensor:
    return ew.select(*broadcast("where", condition, *promote(x, y)))


@fused("a", "b")
def matmul(a: ArrayLike, b: ArrayLike) -> Tensor:
    a, b = promote(a, b)
    return products.contract(a, b, ([a.ndim - 1], [0]))
