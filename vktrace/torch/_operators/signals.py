"""Complex numbers and Fourier transforms."""

import numpy as np

from vktrace import lax
from vktrace import numpy as jnp
from vktrace.core.tensor import Tensor
from vktrace.ops.promotion import cast
from vktrace.torch._registry import operator

# For each of PyTorch's codes, NumPy's name for the same factor in a forward and in an inverse transform.
_FORWARD, _INVERSE = ("backward", "ortho", "forward"), ("forward", "ortho", "backward")

operator("view_as_real")(lambda x: jnp.stack([x.real, x.imag], -1))
operator("view_as_complex")(lambda x: lax.complex(x[..., 0], x[..., 1]))
operator("complex")(lambda real, imaginary: lax.complex(*jnp.broadcast_arrays(real, imaginary)))
operator("polar")(lambda size, angle: size * lax.complex(jnp.cos(angle), jnp.sin(angle)))
operator("_conj _conj_physical")(lambda x: jnp.conj(x))
operator("_neg_view")(lambda x: -x)
operator("angle")(lambda x: jnp.angle(x))


@operator("hann_window hann_window.periodic")
def hann_window(length: int, periodic: bool = True, *, dtype: np.dtype) -> Tensor:
    return cast(np.hanning(length + periodic)[:length] if length > 1 else np.ones(length), dtype)


@operator("_fft_r2c")
def real_to_complex(x: Tensor, dims: list[int], normalization: int, onesided: bool) -> Tensor:
    return (jnp.fft.rfftn if onesided else jnp.fft.fftn)(x, axes=dims, norm=_FORWARD[normalization])


@operator("_fft_c2c")
def complex_to_complex(x: Tensor, dims: list[int], normalization: int, forward: bool) -> Tensor:
    transform, names = (jnp.fft.fftn, _FORWARD) if forward else (jnp.fft.ifftn, _INVERSE)
    return transform(x, axes=dims, norm=names[normalization])


@operator("_fft_c2r")
def complex_to_real(x: Tensor, dims: list[int], normalization: int, last_length: int) -> Tensor:
    lengths = [*(x.shape[dim] for dim in dims[:-1]), last_length]
    return jnp.fft.irfftn(x, lengths, dims, _INVERSE[normalization])
