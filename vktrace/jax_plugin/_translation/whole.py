"""JAX's primitives that `_lowerings` sends as composites, because vktrace has them whole."""

from vktrace import lax
from vktrace.core import dtypes
from vktrace.core.tensor import Tensor
from vktrace.jax_plugin._translation.operation import Operation
from vktrace.jax_plugin._translation.registry import composite
from vktrace.ops import elementwise as ew
from vktrace.ops import reductions, transcendental, views
from vktrace.ops.complex import is_complex
from vktrace.ops.threefry import threefry_first, threefry_second

_PREFIX = "vktrace."
_FUNCTIONS = {
    name: getattr(transcendental, name) for name in ("erf_inv", "erfc", "exp2", "lgamma", "logistic")
}
_RUNNING_TOTALS = {
    name: getattr(lax, name) for name in ("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum")
}
_EXTREMES = {"argmax": reductions.reduce_max, "argmin": reductions.reduce_min}


def _primitive_name(op: Operation) -> str:
    return op["name"].removeprefix(_PREFIX)


@composite(*(_PREFIX + name for name in _FUNCTIONS))
def _function(op: Operation, x: Tensor) -> Tensor:
    return _FUNCTIONS[_primitive_name(op)](x)


@composite(*(_PREFIX + name for name in _RUNNING_TOTALS))
def _running_total(op: Operation, x: Tensor) -> Tensor | None:
    if is_complex(x) and _primitive_name(op) == "cumlogsumexp":
        return None
    return _RUNNING_TOTALS[_primitive_name(op)](x, op["axis"], op["reverse"]) if x.size else x


@composite(*(_PREFIX + name for name in _EXTREMES))
def _position(op: Operation, x: Tensor) -> Tensor | None:
    if is_complex(x):
        return None
    (axis,) = op["axes"]
    return ew.convert(reductions.position_of(_EXTREMES[_primitive_name(op)], x, axis), op.result_type.dtype)


@composite(_PREFIX + "threefry2x32")
def _threefry(op: Operation, *words: Tensor) -> list[Tensor]:
    operands = [views.broadcast_to(x, op.result_types[0].shape) for x in words]
    return [threefry_first(*operands), threefry_second(*operands)]


@composite(_PREFIX + "iota_2x32_shape")
def _counters(op: Operation) -> list[Tensor] | None:
    """The high and the low word of each element's number, for which JAX computes in 64 bits."""
    type = op.result_types[0]
    if type.size > dtypes.extremes(dtypes.INT32)[1]:
        return None
    return [views.zeros(type), views.reshape(ew.convert(views.iota([type.size]), type.dtype), type.shape)]
