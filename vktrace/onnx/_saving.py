"""Keeps what a file has besides its large tensors, and writes a model back from that."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import numpy_helper

from vktrace.core import dtypes
from vktrace.core.errors import DTypeError
from vktrace.core.files import replacing
from vktrace.onnx._files import read_tensor
from vktrace.onnx._ports import Port
from vktrace.onnx._values import declared_dtype

# A message cannot exceed 2 GiB.
MAX_INLINE_BYTES = 2**31 - 2**20
_LARGEST_KEPT_INLINE = 1024


def _copy_except(source: Any, target: Any, skipped: str) -> None:
    for field, value in source.ListFields():
        if field.name == skipped:
            continue
        if isinstance(value, str | bytes | int | float):
            setattr(target, field.name, value)
        else:
            getattr(target, field.name).MergeFrom(value)


def _tensors(message: Message) -> Iterator[onnx.TensorProto]:
    for field in message.DESCRIPTOR.fields:
        if field.type == field.TYPE_MESSAGE and field.name not in ("type", "value_info"):
            value = getattr(message, field.name)
            for item in [value] * message.HasField(field.name) if isinstance(value, Message) else value:
                yield from [item] if isinstance(item, onnx.TensorProto) else _tensors(item)


def outline(proto: onnx.ModelProto, path: Path | None, omitted: Collection[str]) -> bytes:
    """The model with no external data, in which the `omitted` initializers have only a type."""
    copy = onnx.ModelProto()
    _copy_except(proto, copy, "graph")
    _copy_except(proto.graph, copy.graph, "initializer")
    copy.graph.initializer.extend(
        onnx.TensorProto(name=x.name, data_type=x.data_type, dims=x.dims) if x.name in omitted else x
        for x in proto.graph.initializer
    )
    for number, sparse in reversed(list(enumerate(copy.graph.sparse_initializer))):
        if sparse.values.name in omitted:
            copy.graph.initializer.add(
                name=sparse.values.name, data_type=sparse.values.data_type, dims=sparse.dims
            )
            del copy.graph.sparse_initializer[number]
    has_external = path is not None  # No other model gets this far with external data.
    for tensor in _tensors(copy) if has_external else ():
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.CopyFrom(numpy_helper.from_array(read_tensor(tensor, path), tensor.name))
    return copy.SerializeToString()


def _filled(tensor: onnx.TensorProto, data: np.ndarray) -> onnx.TensorProto:
    """`data` with the name, dtype and shape that the file has for it."""
    dtype = declared_dtype(tensor.data_type)
    with np.errstate(over="ignore"):
        converted = data.astype(dtype, copy=False)
    if dtype in dtypes.FLOATS and data.dtype != dtype and (np.isinf(converted) & np.isfinite(data)).any():
        raise DTypeError(f"The weight {tensor.name!r} has values that are too large for the file's {dtype}.")
    return numpy_helper.from_array(converted.reshape(tuple(tensor.dims)), tensor.name)


def _declaration(port: Port) -> onnx.ValueInfoProto:
    if port.dtype is None:
        return onnx.ValueInfoProto(name=port.name)
    return onnx.helper.make_tensor_value_info(
        port.name, onnx.helper.np_dtype_to_tensor_dtype(port.dtype), port.shape
    )


def write(path: Path, outline: bytes, outputs: Sequence[Port], arrays: Mapping[str, Any]) -> None:
    """`arrays` has a function for each omitted initializer, which fetches its data."""
    model = onnx.ModelProto.FromString(outline)
    declared = {x.name: x for x in (*model.graph.value_info, *model.graph.input, *model.graph.output)}
    chosen = [declared.get(port.name) or _declaration(port) for port in outputs]
    model.graph.ClearField("output")
    model.graph.output.extend(chosen)
    omitted = [x for x in model.graph.initializer if x.name in arrays]
    size = len(outline) + sum(math.prod(x.dims) * declared_dtype(x.data_type).itemsize for x in omitted)
    with replacing(path) as file:
        if size <= MAX_INLINE_BYTES:
            for tensor in omitted:
                tensor.CopyFrom(_filled(tensor, arrays[tensor.name]()))
        else:
            _write_beside(path.with_name(f"{path.name}.data"), omitted, arrays)
        file.write(model.SerializeToString())


def _write_beside(path: Path, tensors: Sequence[onnx.TensorProto], arrays: Mapping[str, Any]) -> None:
    with replacing(path) as file:
        for tensor in tensors:
            filled = _filled(tensor, arrays[tensor.name]())
            if len(data := filled.raw_data) <= _LARGEST_KEPT_INLINE:
                tensor.CopyFrom(filled)
                continue
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": path.name, "offset": file.tell(), "length": len(data)}.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(data)
