"""The attributes that convolutions and pools share."""

from collections.abc import Sequence

from vktrace import lax
from vktrace._front_ends.windows import Window
from vktrace.core.errors import ShapeError
from vktrace.onnx._registry import choose

Numbers = Sequence[int] | None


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
