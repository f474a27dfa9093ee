"""The inspection interface of the Python Array API standard."""

from typing import Any

import numpy as np

from vktrace.core import dtypes as known
from vktrace.numpy._dtypes import isdtype
from vktrace.runtime import devices as runtime
from vktrace.runtime.device import Device

__all__ = []

__array_api_version__ = "2024.12"


class __array_namespace_info__:
    """Says which devices, dtypes and optional features this namespace has."""

    def capabilities(self) -> dict[str, Any]:
        # As in JAX: both work eagerly, but a library cannot count on them, because they fail under `jit`.
        return {"boolean indexing": False, "data-dependent shapes": False, "max dimensions": 64}

    def default_device(self) -> Device:
        return runtime.current_device()

    def devices(self) -> list[Device]:
        return list(runtime.devices())

    def default_dtypes(self, *, device: Device | None = None) -> dict[str, np.dtype]:
        return {"real floating": known.FLOAT32, "integral": known.INT32, "indexing": known.INT32}

    def dtypes(self, *, device: Device | None = None, kind: Any = None) -> dict[str, np.dtype]:
        standard = sorted(known.ALL - known.HALVES, key=lambda dtype: (dtype.kind, dtype.itemsize))
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}
