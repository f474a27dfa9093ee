"""Fourier transforms over the last axes. StableHLO's inverses divide by the length, and ours do not."""

import math

from vktrace.core.tensor import Tensor
from vktrace.jax_plugin._translation.operation import Operation
from vktrace.jax_plugin._translation.registry import rule
from vktrace.ops import fourier, views
from vktrace.ops.complex import divided


@rule("stablehlo.fft")
def _fft(op: Operation, x: Tensor) -> Tensor:
    if not x.size or not op.result_type.size:
        return views.zeros(op.result_type)
    kind, lengths = op["fft_type"], op["fft_length"]
    *outer, last = range(x.ndim - len(lengths), x.ndim)
    if kind in ("FFT", "RFFT"):
        x = (fourier.forward if kind == "FFT" else fourier.forward_of_real)(x, last)
        for axis in outer:
            x = fourier.forward(x, axis)
        return x
    for axis in outer:
        x = fourier.backward(x, axis)
    x = fourier.backward(x, last) if kind == "IFFT" else fourier.backward_to_real(x, last, lengths[-1])
    return divided(x, float(math.prod(lengths)))
