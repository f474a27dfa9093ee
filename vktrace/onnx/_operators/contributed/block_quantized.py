"""Weights of a few bits each, with a scale for each block of them."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

import numpy as np

from vktrace import numpy as jnp
from vktrace.core import dtypes
from vktrace.core.errors import FileFormatError, ShapeError, UnsupportedError
from vktrace.core.tensor import Tensor
from vktrace.onnx._operators.indexing import gather
from vktrace.onnx._registry import Frozen, Own, Raw, Typed, contributed
from vktrace.onnx._values import Carried, bare, traced
from vktrace.ops.promotion import one_axis
from vktrace.ops.unpacking import UNPACK
from vktrace.quantization import QuantizedArray

# A NumPy array at load, and a tensor in a trace.
Array = Any


def _fields(packed: Array, bits: int) -> Array:
    """The numbers that the bytes of the last axis hold, the lowest bits first."""
    fields = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8(2**bits - 1)
    return fields.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


def _ranges(
    levels: Array, scales: Array, zeros: Array, K: int, N: int, bits: int, block_size: int
) -> tuple[Array, Array]:
    """The scale and the value of level 0, each as float32 [N, blocks]."""
    if block_size < 16 or block_size & (block_size - 1):
        raise ShapeError(f"block_size must be a power of two from 16 on, not {block_size}.")
    blocks = -(-K // block_size)
    is_packed = zeros is not None and zeros.dtype == dtypes.UINT8
    if (
        (levels.dtype, levels.size) != (dtypes.UINT8, N * blocks * block_size * bits // 8)
        or scales.size != N * blocks
        or (zeros is not None and zeros.size != N * (-(-blocks * bits // 8) if is_packed else blocks))
    ):
        raise ShapeError(
            f"Its weights, scales or zero points do not fit {K=}, {N=}, {bits=} and {block_size=}."
        )
    scales = scales.reshape(N, blocks).astype(dtypes.FLOAT32)
    if zeros is None:
        return scales, scales * -(2 ** (bits - 1))
    zeros = _fields(zeros.reshape(N, -1), bits)[:, :blocks] if is_packed else zeros.reshape(N, blocks)
    return scales, -scales * zeros.astype(dtypes.FLOAT32)


def packed_matrix(
    levels: Array, scales: Array, zeros: Array, attributes: Mapping[str, Any]
) -> QuantizedArray:
    """MatMulNBits' weights as [K, N]. Its bytes already are our words, so no level changes."""
    depth, width, bits, block_size = (attributes.get(name, 4) for name in ("K", "N", "bits", "block_size"))
    ranges = _ranges(levels, scales, zeros, depth, width, bits, block_size)
    words = levels.reshape(width, -1).view(dtypes.UINT32)
    return QuantizedArray(words, *ranges, bits, block_size, -2, depth, dtypes.FLOAT32)


def packed_at_load(step: Any, stored: Collection[str], read: Callable[[str], Array]) -> QuantizedArray | None:
    """The matrix of a MatMulNBits step, if initializers decide it. No call then computes its offsets."""
    levels, scales, zeros, groups = (*step.inputs, "", "")[1:5]
    is_fixed = all(name in stored for name in (levels, scales, zeros) if name)
    if groups or not is_fixed or step.attributes.get("bits", 4) not in UNPACK:
        return None
    try:
        return packed_matrix(read(levels), read(scales), read(zeros) if zeros else None, step.attributes)
    except ShapeError as error:
        raise FileFormatError(f"The model's {step} is invalid. {error.args[0]}") from None


@contributed("MatMulNBits", kind="product")
def matmul_packed(
    a: Tensor,
    b: Raw,
    scales: Frozen,
    zero_points: Frozen = None,
    g_idx: Own = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    weight_prepacked: Literal[0] = 0,
) -> Tensor:
    """`accuracy_level` is the least that a runtime may give. We always keep that of `a`."""
    if g_idx is not None and zero_points is not None and zero_points.dtype == dtypes.UINT8:
        raise UnsupportedError("g_idx is not supported together with packed zero points.")
    if isinstance(b, QuantizedArray):  # It was packed at load.
        matrix: Any = b.astype(a.dtype)
    elif g_idx is None and bits in UNPACK:
        sizes = {"K": K, "N": N, "bits": bits, "block_size": block_size}
        matrix = packed_matrix(traced(b), scales, zero_points, sizes).astype(a.dtype)
    else:
        steps, offsets = _ranges(b, scales, zero_points, K, N, bits, block_size)
        blocks = np.arange(K, dtype=np.int32) // block_size if g_idx is None else g_idx[:K]
        levels = _fields(traced(b).reshape(N, -1), bits)[:, :K]
        matrix = (levels * steps[:, blocks] + offsets[:, blocks]).astype(a.dtype).T
    return a @ matrix if bias is None else a @ matrix + bias


@contributed("GatherBlockQuantized")
def gather_packed(
    data: Typed,
    indices: Raw,
    scales: Frozen,
    zero_points: Own = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Data of uint8 holds several levels in a byte, and its zero is the middle level unless it is given."""
    levels, zeros, axis = bare(data), zero_points, one_axis(quantize_axis, scales.ndim)
    if not isinstance(data, Carried):
        levels = _fields(levels, bits)
        zeros = jnp.full(scales.shape, 2 ** (bits - 1)) if zeros is None else _fields(zeros, bits)

    def picked(x: Tensor) -> Tensor:
        return gather(x, indices, axis=gather_axis).astype(dtypes.FLOAT32)

    def spread(x: Tensor) -> Tensor:
        return jnp.repeat(x, block_size, axis)[(*[slice(None)] * axis, slice(levels.shape[axis]))]

    centred = picked(levels) if zeros is None else picked(levels) - picked(spread(zeros))
    return (centred * picked(spread(scales))).astype(scales.dtype)
