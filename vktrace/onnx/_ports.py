"""A model's inputs and outputs as it declares them, and the checks of what a caller passes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from vktrace import numpy as jnp
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from vktrace.core.tensor import Tensor
from vktrace.onnx._values import (
    CARRIERS,
    Carried,
    Value,
    declared_dtype,
    from_declared,
    is_supported,
    working_dtype,
)


@dataclass(frozen=True)
class Port:
    """An input or an output. What the model leaves open is None, and a dynamic axis has its name."""

    name: str
    dtype: np.dtype | None
    shape: tuple[int | str | None, ...] | None
    is_sequence: bool = False
    is_optional: bool = False

    def __str__(self) -> str:
        axes = ["..."] if self.shape is None else ["?" if n is None else str(n) for n in self.shape]
        prefix = "optional " * self.is_optional + "sequence of " * self.is_sequence
        dtype = "any" if self.dtype is None else self.dtype
        return printable(f"{self.name}: {prefix}{dtype}[{', '.join(axes)}]")


def printable(text: str) -> str:
    """Names come from the file, and must not steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def read_port(info: onnx.ValueInfoProto) -> Port:
    declared = info.type
    if is_optional := declared.HasField("optional_type"):
        declared = declared.optional_type.elem_type
    if is_sequence := declared.HasField("sequence_type"):
        declared = declared.sequence_type.elem_type
    if (kind := declared.WhichOneof("value")) not in ("tensor_type", None):
        raise UnsupportedError(f"values of {kind.replace('_', ' ')}")
    tensor = declared.tensor_type
    axes = tuple(
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else axis.dim_param or None
        for axis in tensor.shape.dim
    )
    dtype = declared_dtype(tensor.elem_type) if tensor.elem_type else None
    return Port(info.name, dtype, axes if tensor.HasField("shape") else None, is_sequence, is_optional)


def expectation(ports: Sequence[Port]) -> str:
    return "The model expects:" + ("".join(f"\n  {port}" for port in ports) or " no inputs.")


def by_name(ports: Sequence[Port], args: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments under the names of the inputs, all of which are there."""
    if not isinstance(named, Mapping):
        raise ArgumentError(f"The inputs must be a dict, not a {type(named).__name__}. {expectation(ports)}")
    names = [port.name for port in ports]
    given = dict(zip(names, args, strict=False))
    if len(args) > len(names):
        problem = f"{len(args)} inputs were given."
    elif unknown := [name for name in named if name not in names]:
        problem = f"There is no input named {', '.join(map(repr, unknown))}."
    elif twice := [name for name in named if name in given]:
        problem = f"The input {twice[0]!r} was given twice."
    elif missing := [p.name for p in ports[len(args) :] if p.name not in named and not p.is_optional]:
        problem = f"Nothing was given for {', '.join(map(repr, missing))}."
    else:
        return dict.fromkeys(names) | given | dict(named)
    raise ArgumentError(f"{problem} {expectation(ports)}")


def _fits(x: Any, dtype: np.dtype) -> bool:
    limits = np.iinfo(dtype)
    return x.size == 0 or (limits.min <= int(x.min()) and int(x.max()) <= limits.max)


def _is_acceptable(x: Any, wanted: np.dtype, recast: np.dtype | None) -> bool:
    if x.dtype == wanted:
        return True
    if wanted in dtypes.INTEGERS and x.dtype in dtypes.INTEGERS:
        return np.can_cast(x.dtype, wanted) or (isinstance(x, np.ndarray) and _fits(x, wanted))
    # float64 stands for float32 everywhere in a model.
    allowed = (working_dtype(wanted), recast or wanted)
    return working_dtype(wanted) in dtypes.FLOATS and working_dtype(x.dtype) in allowed


def _accept_tensor(x: Any, port: Port, ports: Sequence[Port], recast: np.dtype | None) -> Value:
    if not isinstance(x, Tensor):
        is_python = isinstance(x, int | float | list | tuple)
        x = np.asanyarray(x)
        if isinstance(x, np.ma.MaskedArray):
            raise ArgumentError(f"The input {port.name!r} is a masked array, which would lose its mask.")
        x = np.asarray(x, x.dtype.newbyteorder("="))
        if is_python and x.dtype.kind in "if" and port.dtype is not None and port.dtype in dtypes.FLOATS:
            x = x.astype(port.dtype)
    wanted = x.dtype if port.dtype is None else port.dtype
    if not is_supported(x.dtype) or not _is_acceptable(x, wanted, recast):
        raise DTypeError(f"The input {port.name!r} has the dtype {x.dtype}. {expectation(ports)}")
    if port.shape is not None and (
        len(port.shape) != x.ndim
        or any(isinstance(n, int) and n != length for n, length in zip(port.shape, x.shape, strict=True))
    ):
        raise ShapeError(f"The input {port.name!r} has the shape {list(x.shape)}. {expectation(ports)}")
    if isinstance(x, Tensor):
        return x
    x = from_declared(x, port.name)
    if isinstance(x, np.ndarray) and x.dtype.itemsize == 8 and not _fits(x, dtypes.of_host(x.dtype)):
        return jnp.asarray(x, dtype=x.dtype)  # `jit` would narrow it, and the model widens it again.
    return x


def accept(x: Any, port: Port, ports: Sequence[Port], recast: np.dtype | None) -> Value:
    """A caller's argument, checked and fit for `jit`. `recast` is a further dtype that floats may have."""
    if x is None and port.is_optional:
        return None
    if not port.is_sequence:
        return _accept_tensor(x, port, ports, recast)
    if not isinstance(x, list | tuple):
        raise ArgumentError(f"The input {port.name!r} must be a list of arrays. {expectation(ports)}")
    return [_accept_tensor(item, port, ports, recast) for item in x]


def conform(value: Value, dtype: np.dtype | None) -> Value:
    """A value, or each one of a sequence, in the dtype that stands for the declared one."""
    if isinstance(value, list):
        return [conform(item, dtype) for item in value]
    if value is None or dtype is None or isinstance(value, Carried):
        return value
    return value.astype(CARRIERS.get(dtype, working_dtype(dtype)))


def to_declared(value: Value, port: Port) -> Any:
    """An output on the host, in exactly the dtype that the model declares."""
    if isinstance(value, list):
        return [to_declared(item, port) for item in value]
    return None if value is None else np.array(value).astype(port.dtype or value.dtype, copy=False)
