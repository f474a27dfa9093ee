"""`lax.fft`."""

import enum
from collections.abc import Sequence

from vktrace import numpy as jnp
from vktrace.core.errors import ShapeError
from vktrace.core.tensor import Tensor, type_of
from vktrace.ops.options import check_choice
from vktrace.ops.promotion import ArrayLike, as_shape


class FftType(enum.IntEnum):
    """Which transform `fft` takes: complex or real, forward or inverse."""

    FFT = 0
    IFFT = 1
    RFFT = 2
    IRFFT = 3


def fft(x: ArrayLike, fft_type: FftType | str, fft_lengths: Sequence[int]) -> Tensor:
    """A Fourier transform along the last axes, whose lengths in the signal must be `fft_lengths`.

    >>> lax.fft(jnp.ones(4), "rfft", (4,)).real.tolist()
    [4.0, 0.0, 0.0]
    """
    name = fft_type.name if isinstance(fft_type, FftType) else fft_type
    check_choice("fft", "fft_type", name, [*FftType.__members__, *map(str.lower, FftType.__members__)])
    kind, given, lengths = name.lower(), type_of(x), as_shape(fft_lengths)
    # The last axis of a spectrum is cropped or padded to what the signal needs.
    checked = slice(-1 if kind == "irfft" else None)
    if len(lengths) > given.ndim or given.shape[given.ndim - len(lengths) :][checked] != lengths[checked]:
        raise ShapeError(f"fft got fft_lengths={lengths}, which do not fit the last axes of {given}.")
    transform = getattr(jnp.fft, f"{kind}n")
    return transform(x, lengths if all(lengths) else None, tuple(range(-len(lengths), 0)))
