"""The window of a convolution or a pool, which slides along an array's last axes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vktrace import lax
from vktrace import numpy as jnp
from vktrace.core.tensor import Tensor
from vktrace.ops import views
from vktrace.ops.windows import windows

# What comes before and after the data, for each spatial axis.
Padding = tuple[tuple[int, int], ...]


class Window(NamedTuple):
    """One entry for each spatial axis."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: Padding

    @property
    def reaches(self) -> list[int]:
        return [(size - 1) * step + 1 for size, step in zip(self.sizes, self.dilations, strict=True)]

    def slack(self, lengths: Sequence[int]) -> list[int]:
        """How far a window can slide along each padded axis."""
        return [
            n + sum(ends) - reach for n, ends, reach in zip(lengths, self.padding, self.reaches, strict=True)
        ]

    def counts(self, lengths: Sequence[int]) -> list[int]:
        return [room // stride + 1 for room, stride in zip(self.slack(lengths), self.strides, strict=True)]

    def fitted(self, lengths: Sequence[int], ceil_mode: bool) -> Window:
        """Padded just as far as the last window reaches, which may be short of the data's end.

        With `ceil_mode`, one more window may overhang the padding, if it starts inside the data.
        """
        padding = []
        for length, room, stride, (before, after) in zip(
            lengths, self.slack(lengths), self.strides, self.padding, strict=True
        ):
            last_start = (-(-room // stride) if ceil_mode else room // stride) * stride
            if ceil_mode and last_start >= length + before:
                last_start -= stride
            padding.append((before, after + last_start - room))
        return self._replace(padding=tuple(padding))

    def slid(self, x: Tensor, fill: Any) -> Tensor:
        """[..., *which window, *offset]"""
        first = x.ndim - len(self.sizes)
        padded = views.pad(x, [*[(0, 0, 0)] * first, *((*ends, 0) for ends in self.padding)], fill)
        return windows(padded, range(first, x.ndim), self.sizes, self.strides, self.dilations)

    def sums(self, x: Tensor) -> Tensor:
        return lax.reduce_sum(self.slid(x, 0), range(x.ndim, x.ndim + len(self.sizes)))

    def divisor(self, lengths: Sequence[int], counted: Padding | None) -> np.ndarray | float:
        """How many elements of each window lie in the data, or in the `counted` padding around it."""
        spans = []
        for length, count, size, stride, dilation, (start, _), (before, after) in zip(
            lengths, self.counts(lengths), *self, counted or [(0, 0)] * len(lengths), strict=True
        ):
            places = np.arange(count)[:, None] * stride + np.arange(size) * dilation - start
            spans.append(((places >= -before) & (places < length + after)).sum(1, dtype=np.float32))
        table = functools.reduce(np.multiply.outer, spans)
        return float(table.flat[0]) if len(np.unique(table)) == 1 else table

    def forward(self) -> dict[str, Any]:
        """As keywords of `lax.conv_general_dilated`."""
        return {"window_strides": self.strides, "padding": self.padding, "rhs_dilation": self.dilations}

    def transposed(self, extra: Sequence[int]) -> dict[str, Any]:
        """The same for the transposed convolution, whose result is longer by `extra`. See `mirrored`."""
        padding = tuple(
            (reach - 1 - before, reach - 1 - after + more)
            for reach, (before, after), more in zip(self.reaches, self.padding, extra, strict=True)
        )
        spread = {"window_strides": (1,) * len(self.sizes), "lhs_dilation": self.strides}
        return {**spread, "padding": padding, "rhs_dilation": self.dilations}


def mirrored(filters: Tensor, groups: int) -> Tensor:
    """A transposed convolution's filters, which are [in, out of a group, *window], for an ordinary one."""
    inputs, outputs, *sizes = filters.shape
    swapped = filters.reshape(groups, inputs // groups, outputs, *sizes).swapaxes(1, 2)
    merged = swapped.reshape(groups * outputs, inputs // groups, *sizes)
    return jnp.flip(merged, tuple(range(2, filters.ndim)))
