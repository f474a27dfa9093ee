"""The cubic by which resizing and grid sampling weigh the pixels around a position."""

import numpy as np

from vktrace.core.tensor import Tensor


def cubic_weight(distance: np.ndarray | Tensor, slope: float) -> np.ndarray | Tensor:
    """Keys' kernel, which has this slope at 1, for distances that are not negative."""
    # In factors, so that nothing cancels beside the zeros at 1 and 2.
    near = (distance - 1) * (((slope + 2) * distance - 1) * distance - 1)
    far = slope * (distance - 1) * (distance - 2) ** 2
    return near * (distance <= 1) + far * ((distance > 1) & (distance < 2))
