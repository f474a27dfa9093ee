"""Lets `memoryview` find a class's `__buffer__` method on Python 3.11, as it does by itself from 3.12 on."""

import ctypes
import sys
from typing import TYPE_CHECKING, Any

import _cffi_backend

# From Python's stable C interface.
_GET_BUFFER_SLOT = 1
_MAY_BE_A_BASE = 1 << 10


class _Slot(ctypes.Structure):
    _fields_ = (("number", ctypes.c_int), ("function", ctypes.c_void_p))


class _TypeSpec(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("size", ctypes.c_int),
        ("item_size", ctypes.c_int),
        ("flags", ctypes.c_uint),
        ("slots", ctypes.POINTER(_Slot)),
    )


def _python_function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def _base_with_buffer_slot() -> type:
    fill = _python_function(
        "PyObject_GetBuffer", ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int
    )
    cast, python_object = ctypes.cast, ctypes.py_object

    def get_buffer(exporter: int, view: int, flags: int) -> int:
        return fill(cast(exporter, python_object).value.__buffer__(flags), view, flags)

    # No callback can raise. One of ctypes' would then return garbage, where cffi's reports a failure.
    ffi: Any = _cffi_backend.FFI()
    callback = ffi.callback("int(uintptr_t, uintptr_t, int)", get_buffer, -1, lambda *error: None)
    slots = (_Slot * 2)(_Slot(_GET_BUFFER_SLOT, int(ffi.cast("uintptr_t", callback))))
    spec = _TypeSpec(f"{__name__}.ExportsBuffer".encode(), 0, 0, _MAY_BE_A_BASE, slots)
    base = _python_function("PyType_FromSpec", ctypes.py_object, ctypes.POINTER(_TypeSpec))(spec)
    base._callback = callback  # The slot holds only its address.
    return base


if TYPE_CHECKING or sys.version_info >= (3, 12):

    class ExportsBuffer:
        __slots__ = ()

else:
    ExportsBuffer = _base_with_buffer_slot()
