"""Types for annotations, as in `jax.typing`."""

import numpy as np

from vktrace.core.tensor import Tensor

__all__ = ["ArrayLike", "DTypeLike"]

# Anything that may stand where an array is expected. It also works with `isinstance`.
ArrayLike = Tensor | np.ndarray | np.bool_ | np.number | bool | int | float
DTypeLike = str | type | np.dtype
