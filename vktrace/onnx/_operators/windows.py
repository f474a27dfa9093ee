"""The geometry that convolutions and pools share."""

from collections.abc import Sequence
from typing import NamedTuple

from vktrace import lax
from vktrace.core.errors import ShapeError
from vktrace.onnx._registry import choose

Numbers = Sequence[int] | None


class Window(NamedTuple):
    """One entry for each spatial axis."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]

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


def read_window(
    lengths: Sequence[int],
    sizes: Sequence[int],
    strides: Numbers = None,
    dilations: Numbers = None,
    pads: Numbers = None,
    auto_pad: str = "NOTSET",
    kernel_shape: Numbers = None,
) -> Window:
    """A window from a node's attributes, over spatial axes of these `lengths`."""
    rank = len(lengths)
    steps, gaps, ends = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    if {len(sizes), len(steps), len(gaps), len(ends) / 2} != {rank} or min(*sizes, *steps, *gaps) < 1:
        raise ShapeError(
            f"A window of {list(sizes)} with strides {steps}, dilations {gaps} and pads {ends} "
            f"does not fit {rank} spatial axes."
        )
    if kernel_shape and list(kernel_shape) != list(sizes):
        raise ShapeError(f"Its kernel_shape is {kernel_shape}, but its filters have {list(sizes)}.")
    window = Window(
        tuple(sizes), tuple(steps), tuple(gaps), tuple(zip(ends[:rank], ends[rank:], strict=True))
    )
    rules = {"NOTSET": None, "": None, "VALID": "VALID", "SAME_UPPER": "SAME", "SAME_LOWER": "SAME_LOWER"}
    if (rule := choose("auto_pad", auto_pad, rules)) is None:
        return window
    return window._replace(padding=tuple(lax.padtype_to_pads(lengths, window.reaches, steps, rule)))
