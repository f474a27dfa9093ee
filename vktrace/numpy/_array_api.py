"""The inspection interface of the Python Array API standard."""

from typing import Any

import numpy as np

from vktrace.core import dtypes as known
from vktrace.core.options import has_x64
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
        kinds = {"real floating": float, "complex floating": complex, "integral": int, "indexing": int}
        return {kind: known.default(python_type) for kind, python_type in kinds.items()}

    def dtypes(self, *, device: Device | None = None, kind: Any = None) -> dict[str, np.dtype]:
        absent = known.HALVES if has_x64() else known.HALVES | {known.FLOAT64, known.COMPLEX128}
        standard = sorted(known.ALL - absent, key=lambda dtype: (dtype.kind, dtype.itemsize))
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}
