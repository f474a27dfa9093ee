"""Activations, products and convolutions that onnxruntime has joined with their neighbours."""

from collections.abc import Callable, Sequence
from typing import Literal

from vktrace import nn
from vktrace import numpy as jnp
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, ShapeError
from vktrace.core.tensor import Tensor
from vktrace.onnx._operators.activations import ACTIVATIONS
from vktrace.onnx._operators.convolution import convolve
from vktrace.onnx._operators.products import gemm
from vktrace.onnx._registry import contributed
from vktrace.ops.promotion import one_axis, widened_if_half

Padding = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]

# Each function, and how many parameters it takes.
_EPILOGUES: dict[str, tuple[Callable[..., Tensor], int]] = {
    "": (lambda x: x, 0),
    "Clip": (jnp.clip, 2),
    "Elu": (ACTIVATIONS["Elu"], 1),
    "HardSigmoid": (ACTIVATIONS["HardSigmoid"], 2),
    "HardSwish": (nn.hard_swish, 0),
    "LeakyRelu": (nn.leaky_relu, 1),
    "Relu": (nn.relu, 0),
    "Selu": (ACTIVATIONS["Selu"], 2),
    "Sigmoid": (nn.sigmoid, 0),
    "Softplus": (nn.softplus, 0),
    "Softsign": (nn.soft_sign, 0),
    "Tanh": (jnp.tanh, 0),
    "ThresholdedRelu": (ACTIVATIONS["ThresholdedRelu"], 1),
}


def _activated(x: Tensor, name: str, parameters: Sequence[float]) -> Tensor:
    function, count = _EPILOGUES[name]
    if len(parameters) < count:
        raise ArgumentError(f"The activation {name} takes {count} parameters, but has {list(parameters)}.")
    return function(widened_if_half(x), *parameters[:count]).astype(x.dtype)


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return widened_if_half(x) if bias is None else widened_if_half(x) + bias


@contributed("Gelu", "BiasGelu")
def gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return nn.gelu(_biased(x, bias), approximate=False).astype(x.dtype)


@contributed("FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return nn.gelu(_biased(x, bias), approximate=True).astype(x.dtype)


@contributed("QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return ACTIVATIONS["Swish"](widened_if_half(x), alpha).astype(x.dtype)


def _arranged(x: Tensor, transposes: int, rows_come_first: int) -> Tensor:
    if rows_come_first and x.ndim < 3:
        raise ShapeError(f"transBatchA and transBatchB need three axes or more, not {x.type}.")
    x = jnp.moveaxis(x, 0, one_axis(-2, x.ndim)) if rows_come_first else x
    return x.mT if transposes and x.ndim > 1 else x


@contributed("FusedMatMul", "TransposeMatMul", kind="product")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    left, right = _arranged(a, transA, transBatchA), _arranged(b, transB, transBatchB)
    return (jnp.matmul(left, right, preferred_element_type=dtypes.widened(a.dtype)) * alpha).astype(a.dtype)


@contributed("FusedGemm", kind="product")
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: Literal[
        "", "Elu", "HardSigmoid", "LeakyRelu", "Relu", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh",
        "ThresholdedRelu",
    ] = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Tensor:  # fmt: skip
    second = activation_gamma if activation == "Selu" else activation_beta
    parameters = [] if activation_alpha is None else [x for x in (activation_alpha, second) if x is not None]
    return _activated(
        gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB), activation, parameters
    )


@contributed("FusedConv", kind="product")
def fused_convolution(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    activation: Literal["", "Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh"] = "",
    activation_params: list[float] | None = None,
    auto_pad: Padding = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    window = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    result = convolve(x, filters, bias, group=group, auto_pad=auto_pad, **window)
    return _activated(result if addend is None else result + addend, activation, activation_params or ())
