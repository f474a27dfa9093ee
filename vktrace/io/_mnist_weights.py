"""The weight file of a dense network, as docs/mnist.md specifies it."""

import os
import struct
from collections.abc import Iterable, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from vktrace.core.dtypes import BFLOAT16
from vktrace.core.errors import ArgumentError, DTypeError, FileFormatError, ShapeError
from vktrace.core.files import FilePath, replacing

MAGIC = 0x4D4E5354
VERSION = 1
MAX_LAYERS = 4096  # Placeholders count too.
_HEADER = struct.Struct("<II")
_COUNT = struct.Struct("<I")
_VALUE = np.dtype("<f4")

Layer = tuple[np.ndarray, np.ndarray]


class _Span(NamedTuple):
    """Where a tensor's values lie in the file."""

    offset: int
    length: int


def load_mnist_weights(path: FilePath) -> list[Layer]:
    """The file's layers, each `(weight[out, in], bias[out])` in float32, without its placeholders.

    A malformed file raises `FileFormatError` before any tensor is allocated.
    """
    with open(path, "rb") as file:
        try:
            _check_header(file)
            pairs = _without_placeholders(file, _find_pairs(file))
            _check_counts(pairs)
            return [
                (_read(file, weight).reshape(bias.length, -1), _read(file, bias)) for weight, bias in pairs
            ]
        except FileFormatError as error:
            raise FileFormatError(f"Cannot read {os.fspath(path)} as MNIST weights: {error}.") from None


def _check_header(file: BinaryIO) -> None:
    header = file.read(_HEADER.size)
    if len(header) < _HEADER.size:
        raise FileFormatError(f"it is cut off after {len(header)} of its header's {_HEADER.size} bytes")
    magic, version = _HEADER.unpack(header)
    if magic != MAGIC:
        raise FileFormatError(f"its magic number is 0x{magic:08X}, not 0x{MAGIC:08X}")
    if version != VERSION:
        raise FileFormatError(f"its version is {version}, and only version {VERSION} is known")


def _find_pairs(file: BinaryIO) -> list[tuple[_Span, _Span]]:
    size, position = file.seek(0, os.SEEK_END), _HEADER.size
    spans: list[_Span] = []
    while position < size:
        if len(spans) == 2 * MAX_LAYERS:
            raise FileFormatError(f"it has more than the limit of {MAX_LAYERS} layers")
        file.seek(position)
        field = file.read(_COUNT.size)
        if len(field) < _COUNT.size:
            raise FileFormatError(f"it is cut off in the count at byte {position}")
        span = _Span(position + _COUNT.size, *_COUNT.unpack(field))
        if span.length == 0:
            raise FileFormatError(f"the count at byte {position} is 0")
        end = span.offset + span.length * _VALUE.itemsize
        if end > size:
            raise FileFormatError(
                f"the count at byte {position} is {span.length}, which runs past the file's size of "
                f"{size} bytes, so the file is cut off or damaged"
            )
        spans.append(span)
        position = end
    if len(spans) % 2:
        raise FileFormatError("it is cut off after a weight, which has no bias")
    return list(zip(spans[::2], spans[1::2], strict=True))


def _without_placeholders(file: BinaryIO, pairs: list[tuple[_Span, _Span]]) -> list[tuple[_Span, _Span]]:
    def is_placeholder(pair: tuple[_Span, _Span]) -> bool:
        return all(span.length == 1 and _read(file, span)[0] == 0 for span in pair)

    real = [index for index, pair in enumerate(pairs) if not is_placeholder(pair)]
    if not real:
        raise FileFormatError("it holds no layers")
    return pairs[real[0] : real[-1] + 1]


def _check_counts(pairs: list[tuple[_Span, _Span]]) -> None:
    for index, (weight, bias) in enumerate(pairs):
        inputs, rest = divmod(weight.length, bias.length)
        if rest:
            raise FileFormatError(
                f"its counts do not chain: layer {index} has {weight.length} weights, which is not a "
                f"multiple of its {bias.length} biases"
            )
        if index and inputs != (outputs := pairs[index - 1][1].length):
            raise FileFormatError(
                f"its counts do not chain: layer {index} takes {inputs} inputs, but layer {index - 1} "
                f"gives {outputs} outputs"
            )


def _read(file: BinaryIO, span: _Span) -> np.ndarray:
    file.seek(span.offset)
    values = np.fromfile(file, _VALUE, span.length)
    if values.size < span.length:
        raise FileFormatError("it shrank while it was being read")
    return values.astype(np.float32, copy=False)


def save_mnist_weights(path: FilePath, layers: Iterable[Sequence[ArrayLike]]) -> None:
    """Write `(weight[out, in], bias[out])` pairs as float32. If that fails, an existing file is kept.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save_mnist_weights(f"{folder}/weights.bin", [(np.ones((10, 784)), np.zeros(10))])
    ...     [(weight.shape, bias.shape) for weight, bias in load_mnist_weights(f"{folder}/weights.bin")]
    [((10, 784), (10,))]
    """
    checked = [_as_layer(index, layer) for index, layer in enumerate(layers)]
    _check_network(checked)
    with replacing(path) as file:
        file.write(_HEADER.pack(MAGIC, VERSION))
        for layer in checked:
            for tensor in layer:
                file.write(_COUNT.pack(tensor.size))
                file.write(np.ascontiguousarray(tensor, _VALUE).data)


def _as_layer(index: int, layer: Sequence[ArrayLike]) -> Layer:
    if not isinstance(layer, Sequence) or len(layer) != 2:
        raise ArgumentError(f"save_mnist_weights needs (weight, bias) pairs, but layer {index} is not one.")
    weight, bias = map(np.asarray, layer)
    for tensor in (weight, bias):
        if tensor.dtype.kind not in "biuf" and tensor.dtype != BFLOAT16:
            raise DTypeError(f"save_mnist_weights needs real numbers, but layer {index} has {tensor.dtype}.")
    if weight.ndim != 2 or bias.shape != weight.shape[:1] or not 0 < weight.size < 2**32:
        raise ShapeError(
            f"save_mnist_weights needs a weight [out, in] of 1 to 2**32 - 1 values and a bias [out], "
            f"but layer {index} has shapes {weight.shape} and {bias.shape}.",
            "the weight fits when transposed; try `.T`." if weight.shape[1:] == bias.shape != () else None,
        )
    return weight.astype(_VALUE, copy=False), bias.astype(_VALUE, copy=False)


def _check_network(layers: list[Layer]) -> None:
    """Refuses what would not load again as it was."""
    if not 0 < len(layers) <= MAX_LAYERS:
        raise ArgumentError(f"save_mnist_weights needs 1 to {MAX_LAYERS} layers, but got {len(layers)}.")
    for index in range(1, len(layers)):
        inputs, outputs = layers[index][0].shape[1], layers[index - 1][0].shape[0]
        if inputs != outputs:
            raise ShapeError(
                f"save_mnist_weights needs layers that chain, but layer {index} takes {inputs} inputs "
                f"and layer {index - 1} gives {outputs} outputs."
            )
    for layer in (layers[0], layers[-1]):
        if all(tensor.size == 1 and not tensor.any() for tensor in layer):
            raise ArgumentError(
                "save_mnist_weights cannot store a first or last layer of one zero weight and one zero bias, "
                "because that marks a placeholder."
            )
