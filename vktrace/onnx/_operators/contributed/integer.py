"""Operators on 8-bit integers, as onnxruntime's dynamic and static quantisers write them."""

from collections.abc import Callable
from typing import Any, Literal

from vktrace import lax, nn
from vktrace import numpy as jnp
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError
from vktrace.core.tensor import Tensor
from vktrace.onnx._operators import quantization
from vktrace.onnx._operators.contributed.fused import Padding
from vktrace.onnx._operators.pooling import average_pool
from vktrace.onnx._operators.quantization import matmul_integer, quantize_dynamically
from vktrace.onnx._operators.recurrent import long_short_term_memory_by
from vktrace.onnx._registry import Frozen, Own, Typed, contributed
from vktrace.onnx._values import Value
from vktrace.ops.promotion import one_axis


@contributed("MatMulIntegerToFloat")
def scaled_product(
    a: Own, b: Own, a_scale: Frozen, b_scale: Frozen, a_zero: Own = None, b_zero: Own = None, bias: Own = None
) -> Tensor:
    sums = matmul_integer(a, b, a_zero, b_zero).astype(dtypes.FLOAT32)
    result = sums * (a_scale.astype(dtypes.FLOAT32) * b_scale.astype(dtypes.FLOAT32))
    return (result if bias is None else result + bias).astype(a_scale.dtype)


@contributed("DynamicQuantizeMatMul")
def dynamic_product(a: Own, b: Own, b_scale: Frozen, b_zero: Own = None, bias: Own = None) -> Tensor:
    levels, scale, zero = quantize_dynamically(a.astype(dtypes.FLOAT32))
    return scaled_product(levels, b, scale, b_scale, zero, b_zero, bias).astype(a.dtype)


@contributed("MatMulInteger16")
def matmul_wide_integers(a: Own, b: Own) -> Tensor:
    is_unsigned = a.dtype == b.dtype == dtypes.UINT16
    return matmul_integer(a, b).astype(dtypes.UINT32 if is_unsigned else dtypes.INT32)


@contributed("QuantizeLinear")
def quantize(x: Own, scale: Frozen, zero: Typed = None, *, axis: int = 1) -> Value:
    return quantization.quantize(x, scale, zero, axis=axis)


@contributed("DequantizeLinear")
def dequantize(x: Own, scale: Frozen, zero: Own = None, *, axis: int = 1) -> Tensor:
    return quantization.dequantize(x, scale, zero, axis=axis)


def _levels(x: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    return quantize(x, scale, jnp.zeros((), like.dtype) if zero is None else zero)


@contributed("QGemm")
def integer_gemm(
    a: Own,
    a_scale: Frozen,
    a_zero: Own,
    b: Own,
    b_scale: Frozen,
    b_zero: Own,
    c: Own = None,
    scale: Frozen = None,
    zero: Own = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    sums = matmul_integer(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    result = (sums if c is None else sums + c).astype(dtypes.FLOAT32) * (alpha * a_scale * b_scale)
    return result if scale is None else _levels(result, scale, zero, a)


def _register_binary(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @contributed(name)
    def apply(
        a: Own,
        a_scale: Frozen,
        a_zero: Own = None,
        b: Own = None,
        b_scale: Frozen = None,
        b_zero: Own = None,
        scale: Frozen = None,
        zero: Own = None,
    ) -> Tensor:
        return _levels(
            function(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero)), scale, zero, a
        )


_register_binary("QLinearAdd", jnp.add)
_register_binary("QLinearMul", jnp.multiply)


@contributed("QLinearSigmoid")
def sigmoid(x: Own, x_scale: Frozen, x_zero: Own = None, scale: Frozen = None, zero: Own = None) -> Tensor:
    return _levels(nn.sigmoid(dequantize(x, x_scale, x_zero)), scale, zero, x)


@contributed("QLinearLeakyRelu")
def leaky_relu(
    x: Own,
    x_scale: Frozen,
    x_zero: Own = None,
    scale: Frozen = None,
    zero: Own = None,
    *,
    alpha: float = 0.01,
) -> Tensor:
    return _levels(nn.leaky_relu(dequantize(x, x_scale, x_zero), alpha), scale, zero, x)


@contributed("QLinearSoftmax")
def softmax(
    x: Own,
    x_scale: Frozen,
    x_zero: Own = None,
    scale: Frozen = None,
    zero: Own = None,
    *,
    opset: int,
    axis: int = -1,
) -> Tensor:
    first = one_axis(axis, x.ndim)
    axes = (first,) if opset >= 13 else tuple(range(first, x.ndim))
    return _levels(nn.softmax(dequantize(x, x_scale, x_zero), axes), scale, zero, x)


@contributed("QLinearConcat")
def concatenate(scale: Frozen, zero: Own, *triples: Frozen, axis: int) -> Tensor:
    parts = [dequantize(*triples[start : start + 3]) for start in range(0, len(triples), 3)]
    return quantize(jnp.concatenate(parts, axis), scale, zero)


@contributed("QLinearWhere")
def where(
    condition: Own,
    x: Own,
    x_scale: Frozen,
    x_zero: Own,
    y: Own,
    y_scale: Frozen,
    y_zero: Own,
    scale: Frozen,
    zero: Own,
) -> Tensor:
    return quantize(
        jnp.where(condition, dequantize(x, x_scale, x_zero), dequantize(y, y_scale, y_zero)), scale, zero
    )


@contributed("QLinearGlobalAveragePool")
def global_average(
    x: Own, x_scale: Frozen, x_zero: Own, scale: Frozen, zero: Own, *, channels_last: int = 0
) -> Tensor:
    axes = tuple(range(1, x.ndim - 1) if channels_last else range(2, x.ndim))
    return quantize(dequantize(x, x_scale, x_zero).mean(axes, keepdims=True), scale, zero)


@contributed("QLinearAveragePool")
def average(
    x: Own,
    x_scale: Frozen,
    x_zero: Own = None,
    scale: Frozen = None,
    zero: Own = None,
    *,
    kernel_shape: list[int],
    auto_pad: Padding = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    channels = -1 if channels_last else 1
    pooled = average_pool(
        jnp.moveaxis(dequantize(x, x_scale, x_zero), channels, 1), kernel_shape=kernel_shape, pads=pads,
        auto_pad=auto_pad, ceil_mode=ceil_mode, count_include_pad=count_include_pad, strides=strides,
    )  # fmt: skip
    return _levels(jnp.moveaxis(pooled, 1, channels), scale, zero, x)


@contributed("DynamicQuantizeLSTM", outputs=3)
def dynamic_long_short_term_memory(
    x: Tensor,
    weights: Own,
    recurrent: Own,
    bias: Tensor | None = None,
    lengths: Own = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    weight_scale: Frozen = None,
    weight_zero: Own = None,
    recurrent_scale: Frozen = None,
    recurrent_zero: Own = None,
    *,
    direction: Literal["forward", "reverse", "bidirectional"] = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    clip: float | None = None,
    activations: list[str] | None = None,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
) -> tuple[Tensor, ...]:
    """The input is rounded to 8 bits as a whole, and the hidden state at every step."""
    if any(part is None for part in (weight_scale, weight_zero, recurrent_scale, recurrent_zero)):
        raise ArgumentError("It needs a scale and a zero point for both of its weights.")

    def project(number: int, x: Tensor) -> Tensor:
        return dynamic_product(x, weights[number], weight_scale[number], weight_zero[number])

    def recall(number: int, state: Tensor) -> Tensor:
        return dynamic_product(state, recurrent[number], recurrent_scale[number], recurrent_zero[number])

    if lengths is not None:  # Steps past the longest row's end have no part in the input's range.
        x = jnp.where(lax.broadcasted_iota(dtypes.INT32, x.shape, 0) < lengths.max(), x, 0)
    options: dict[str, Any] = {
        "activation_alpha": activation_alpha or (),
        "activation_beta": activation_beta or (),
    }
    return long_short_term_memory_by(
        project, recall, x, recurrent.mT, bias, lengths, [hidden, memory], peepholes, direction=direction,
        hidden_size=hidden_size, input_forget=input_forget, clip=clip, activations=activations,
        clears_ended=True, **options,
    )  # fmt: skip
