"""Turns a Fourier transform of any length into ones that fit in shared memory and have small factors."""

import itertools
import math

import numpy as np

from vktrace.compiler import sizes
from vktrace.compiler.primitives import fourier_lines
from vktrace.compiler.target import Target
from vktrace.core.primitive import literal
from vktrace.core.tensor import Tensor
from vktrace.ops import views
from vktrace.ops.checks import replaced
from vktrace.ops.complex import conj, from_parts, imag, real
from vktrace.ops.fourier import resized

PRIMES = (2, 3, 5, 7, 11, 13)
# A line leaves a gap after this many points, so that a butterfly's results fall into different banks.
POINTS_BETWEEN_GAPS = 16
# An invocation holds its share of a workgroup's points in registers.
MAX_POINTS_IN_HAND = 16
MAX_TWOS_IN_A_RADIX = 4


def passes(length: int) -> list[tuple[int, int]]:
    """The radix of each pass, and its span, which is the product of those before it.

    The twos come last, in few and even groups. So the highest frequency of a real signal is exactly real.
    """
    twos = (length & -length).bit_length() - 1
    groups = sizes.ceil_div(twos, MAX_TWOS_IN_A_RADIX)
    radices, rest = [], length >> twos
    for prime in PRIMES[1:]:
        while rest % prime == 0:
            radices.append(prime)
            rest //= prime
    radices += [1 << (twos + n) // groups for n in reversed(range(groups))]
    return [(radix, math.prod(radices[:number])) for number, radix in enumerate(radices)]


def room_for_line(length: int) -> int:
    """With its gaps. It is odd, so the same point of neighbouring lines falls into different banks too."""
    return (length + length // POINTS_BETWEEN_GAPS) | 1


def lines_that_fit(length: int, itemsize: int, target: Target) -> int:
    in_registers = MAX_POINTS_IN_HAND * min(target.max_invocations, target.model.largest_fourier_workgroup)
    return min(target.shared_bytes // (itemsize * room_for_line(length)), in_registers // length)


def unit_roots(steps: np.ndarray, length: int) -> np.ndarray:
    """`exp(-2 pi i steps / length)`. Whole quarter turns come off first, so that those are exact."""
    quarters, rest = np.divmod(4 * (steps % length) + length // 2, length)
    return np.exp(-0.5j * np.pi * (rest - length // 2) / length) * np.array([1, -1j, -1, 1j])[quarters % 4]


def _twiddles(length: int) -> np.ndarray:
    """A pass finds its root for point r of butterfly j at `r * span + j`, next to its neighbours'."""
    tables = (
        unit_roots(np.outer(range(1, radix), range(span)), radix * span) for radix, span in passes(length)
    )
    return np.concatenate([[1], *(table.ravel() for table in tables)])


def _without_small_factors(length: int) -> int:
    for prime in PRIMES:
        while length % prime == 0:
            length //= prime
    return length


def expand_fourier(target: Target, z: Tensor, axis: int, count: int) -> Tensor:
    sheets = views.reshape(z, (math.prod(z.shape[:axis]), z.shape[axis], math.prod(z.shape[axis + 1 :])))
    return views.reshape(_transform(sheets, count, target), replaced(z.shape, axis, count))


def _transform(z: Tensor, count: int, target: Target) -> Tensor:
    """The first `count` frequencies along the middle axis."""
    length = z.shape[1]
    if length == 1:
        return z
    if _without_small_factors(length) > 1:
        return _as_convolution(z, count, target)
    if not lines_that_fit(length, z.itemsize, target):
        return _in_two_steps(z, count, target)
    roots = literal(_twiddles(length).astype(z.dtype))
    return from_parts(*fourier_lines.bind([real(z), imag(z), roots], {"count": count}))


def _in_two_steps(z: Tensor, count: int, target: Target) -> Tensor:
    """Cooley and Tukey's split: as a matrix, transform the columns, turn each element, and then the rows."""
    sheets, length, columns = z.shape
    width = next(n for n in range(math.isqrt(length), 1, -1) if length % n == 0)
    height = length // width
    down = _transform(views.reshape(z, (sheets, height, width * columns)), height, target)
    turns = unit_roots(np.outer(np.arange(height), np.arange(width)), length).astype(z.dtype)
    turned = views.reshape(down, (sheets, height, width, columns)) * literal(turns[..., None])
    rows = views.reshape(views.transpose(turned, (0, 2, 1, 3)), (sheets, width, height * columns))
    across = _transform(rows, -(-count // height), target)
    return resized(views.reshape(across, (sheets, across.shape[1] * height, columns)), 1, count)


def _as_convolution(z: Tensor, count: int, target: Target) -> Tensor:
    """Bluestein's method. Since 2 j k = j^2 + k^2 - (k - j)^2, the sum is a convolution with a chirp."""
    length = z.shape[1]
    smooth = (2**twos * odd for twos in itertools.count() for odd in (8, 9, 10, 12, 14, 15))
    size = next(n for n in smooth if n >= length + count - 1)
    chirp = unit_roots(np.arange(length, dtype=np.int64) ** 2, 2 * length)
    taps = np.zeros(size, np.complex128)
    taps[:count], taps[size - length + 1 :] = chirp[:count].conj(), chirp[:0:-1].conj()

    def column(values: np.ndarray) -> Tensor:
        return literal(values.astype(z.dtype)[:, None])

    spectrum = _transform(resized(z * column(chirp), 1, size), size, target) * column(np.fft.fft(taps) / size)
    return conj(_transform(conj(spectrum), count, target)) * column(chirp[:count])
