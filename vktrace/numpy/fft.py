"""The names of `jax.numpy.fft`. Each raises, because vktrace has no Fourier transforms."""

from vktrace.numpy._options import unsupported

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift", "ihfft",
    "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

_LACK = "Fourier transforms"

fft = unsupported("fft.fft", _LACK)
fft2 = unsupported("fft.fft2", _LACK)
fftfreq = unsupported("fft.fftfreq", _LACK)
fftn = unsupported("fft.fftn", _LACK)
fftshift = unsupported("fft.fftshift", _LACK)
hfft = unsupported("fft.hfft", _LACK)
ifft = unsupported("fft.ifft", _LACK)
ifft2 = unsupported("fft.ifft2", _LACK)
ifftn = unsupported("fft.ifftn", _LACK)
ifftshift = unsupported("fft.ifftshift", _LACK)
ihfft = unsupported("fft.ihfft", _LACK)
irfft = unsupported("fft.irfft", _LACK)
irfft2 = unsupported("fft.irfft2", _LACK)
irfftn = unsupported("fft.irfftn", _LACK)
rfft = unsupported("fft.rfft", _LACK)
rfft2 = unsupported("fft.rfft2", _LACK)
rfftfreq = unsupported("fft.rfftfreq", _LACK)
rfftn = unsupported("fft.rfftn", _LACK)
