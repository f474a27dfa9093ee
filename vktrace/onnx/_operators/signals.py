"""Fourier transforms, and the mel filter bank."""

import numpy as np

from vktrace import lax
from vktrace import numpy as jnp
from vktrace.core.errors import ArgumentError, ShapeError
from vktrace.core.tensor import Tensor
from vktrace.onnx._registry import Static, operator
from vktrace.onnx._values import traced, working_dtype
from vktrace.ops.complex import from_parts, imag, real
from vktrace.ops.promotion import one_axis, widened_if_half
from vktrace.ops.windows import windows


def _transform(x: Tensor, length: int, inverse: int, onesided: int) -> Tensor:
    """Along the last axis but one. The last has the real part and, unless that is zero, the imaginary one."""
    if x.shape[-1] not in (1, 2) or length < 1:
        raise ShapeError(f"It cannot take a transform of length {length} of {x.type}.")
    parts = widened_if_half(x)
    z = parts[..., 0] if x.shape[-1] == 1 else from_parts(parts[..., 0], parts[..., 1])
    if inverse and onesided:
        return jnp.fft.irfft(z, length)[..., None].astype(x.dtype)
    if onesided and x.shape[-1] == 1:
        z = jnp.fft.rfft(z, length)
    else:
        z = (jnp.fft.ifft if inverse else jnp.fft.fft)(z, length)[
            ..., : length // 2 + 1 if onesided else None
        ]
    return jnp.stack([real(z), imag(z)] if inverse else _fit_for_phases(z, x), -1).astype(x.dtype)


def _fit_for_phases(z: Tensor, x: Tensor) -> list[Tensor]:
    """The parts of the spectrum `z` of `x`, moved by far less than their rounding error off two exact zeros.

    ONNX has no atan2, so models take `Atan(imag / real)`, and add pi if `imag > 0` or else subtract it. A bin
    that cancels to 0 would make their whole output NaN. One on the negative real axis would get -pi, where
    the network has learnt +pi.
    """
    peak = jnp.max(abs(widened_if_half(lax.stop_gradient(x))), (-2, -1), initial=0)[..., None]
    is_real = (imag(z) == 0) & jnp.isfinite(peak)
    trace = jnp.where(is_real, peak * float(jnp.finfo(x.dtype).eps) ** 2, 0)
    return [real(z) + jnp.where(real(z) == 0, trace, 0), imag(z) + jnp.where(real(z) < 0, trace, 0)]


@operator("DFT")
def fourier(x: Tensor, length: Static = None, axis: Static = None, *, inverse: int, onesided: int) -> Tensor:
    along = one_axis(-2 if axis is None else int(axis), x.ndim)
    if along == x.ndim - 1:
        raise ArgumentError("The last axis holds real and imaginary parts, and cannot be transformed.")
    natural = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    result = _transform(
        jnp.moveaxis(x, along, -2), natural if length is None else length.item(), inverse, onesided
    )
    return jnp.moveaxis(result, -2, along)


@operator("STFT")
def short_time_fourier(
    signal: Tensor, step: Static, window: Tensor | None = None, length: Static = None, *, onesided: int
) -> Tensor:
    signal = lax.expand_dims(signal, (2,)) if signal.ndim == 2 else signal
    size = length.item() if length is not None else signal.shape[1] if window is None else len(window)
    frames = windows(signal, [1], [size], [step.item()], [1])
    return _transform((frames if window is None else frames * window).swapaxes(-1, -2), size, 0, onesided)


@operator("MelWeightMatrix")
def mel_filters(
    bands: Static, length: Static, rate: Static, lowest: Static, highest: Static, *, output_datatype: int
) -> Tensor:
    low, high = (2595 * np.log10(1 + hertz.item() / 700) for hertz in (lowest, highest))
    hertz = 700 * (10 ** (np.linspace(low, high, bands.item() + 2, endpoint=False) / 2595) - 1)
    edges = (length.item() + 1) * hertz // rate.item()
    bins, left, peak, right = np.arange(length.item() // 2 + 1)[:, None], edges[:-2], edges[1:-1], edges[2:]
    slopes = np.minimum(
        (bins - left) / np.maximum(peak - left, 1), (right - bins) / np.maximum(right - peak, 1)
    )
    weights = np.where(bins == peak, 1, np.maximum(slopes, 0))
    return traced(weights.astype(working_dtype(output_datatype)))
