"""The names of dtypes, questions about them, and NumPy's constants."""

import builtins
from typing import Any

import ml_dtypes
import numpy as np

from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError
from vktrace.core.key_dtype import KEY
from vktrace.core.options import has_x64
from vktrace.core.tensor import Tensor, type_of
from vktrace.numpy._conversion import asarray
from vktrace.ops.promotion import DTypeLike

__all__ = [
    "ComplexWarning",
    "bfloat16", "bool", "bool_", "can_cast", "cdouble", "character", "complex64", "complex128", "complex_",
    "complexfloating", "csingle", "double", "dtype", "e", "euler_gamma", "finfo", "flexible", "float16",
    "float32", "float64", "float_", "floating", "generic", "iinfo", "inexact", "inf", "int8", "int16",
    "int32", "int64", "int_", "integer", "iscomplexobj", "isdtype", "isrealobj", "isscalar", "issubdtype",
    "nan", "ndarray", "newaxis", "number", "object_", "pi", "promote_types", "result_type", "signedinteger",
    "single", "uint", "uint8", "uint16", "uint32", "uint64", "unsignedinteger",
]  # fmt: skip


class _ScalarType(type):
    """Serves as a dtype, and makes an array when called."""

    dtype: np.dtype

    def __call__(cls, x: Any = 0) -> Tensor:
        return asarray(x, cls.dtype)

    def __eq__(cls, other: object) -> builtins.bool:
        return cls is other or cls.dtype.type == other

    def __hash__(cls) -> int:
        return hash(cls.dtype.type)

    def __instancecheck__(cls, instance: object) -> builtins.bool:
        return isinstance(instance, cls.dtype.type)


def _scalar_type(host_type: Any) -> Any:
    found = np.dtype(host_type)
    members = {"dtype": found, "__module__": "vktrace.numpy", "__doc__": f"The dtype {found}."}
    return _ScalarType(found.name, (), members)


class _DefaultType(_ScalarType):
    """One of two scalar types, of which `jax_enable_x64` picks the second."""

    choices: tuple[np.dtype, np.dtype]

    @property
    def dtype(cls) -> np.dtype:  # type: ignore[override]
        return cls.choices[has_x64()]

    def __eq__(cls, other: object) -> builtins.bool:
        return cls.dtype.type == (other.dtype.type if isinstance(other, _ScalarType) else other)

    def __hash__(cls) -> int:
        return hash(cls.choices[0].type)  # It must not change with the option.


def _default_type(name: str, narrow: Any, wide: Any) -> Any:
    summary = f"The dtype {narrow.dtype}, or with `jax_enable_x64` {wide.dtype}."
    members = {"choices": (narrow.dtype, wide.dtype), "__module__": "vktrace.numpy", "__doc__": summary}
    return _DefaultType(name, (), members)


bool = bool_ = _scalar_type(np.bool_)
int8, int16, int32, int64 = map(_scalar_type, (np.int8, np.int16, np.int32, np.int64))
uint8, uint16, uint32, uint64 = map(_scalar_type, (np.uint8, np.uint16, np.uint32, np.uint64))
float16, bfloat16, float32 = map(_scalar_type, (np.float16, ml_dtypes.bfloat16, np.float32))
# Without `jax_enable_x64`, float64 and complex128 give arrays of half their width, with a warning.
float64, complex64, complex128 = map(_scalar_type, (np.float64, np.complex64, np.complex128))
single, double, csingle, cdouble = float32, float64, complex64, complex128
int_, uint = _default_type("int_", int32, int64), _default_type("uint", uint32, uint64)
float_, complex_ = _default_type("float_", float32, float64), _default_type("complex_", complex64, complex128)

dtype, ndarray, ComplexWarning = np.dtype, Tensor, np.exceptions.ComplexWarning
generic, number, inexact, floating = np.generic, np.number, np.inexact, np.floating
integer, signedinteger, unsignedinteger = np.integer, np.signedinteger, np.unsignedinteger
complexfloating, flexible, character, object_ = np.complexfloating, np.flexible, np.character, np.object_
e, euler_gamma, inf, nan, pi, newaxis = np.e, np.euler_gamma, np.inf, np.nan, np.pi, None

_ABSTRACT = (generic, number, inexact, floating, integer, signedinteger, unsignedinteger, complexfloating)
_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


def _described(x: Any) -> np.dtype:
    """The dtype of an array, or the one that `x` names."""
    return x.dtype if isinstance(x, Tensor | np.ndarray) else np.dtype(x)


def finfo(dtype: DTypeLike) -> Any:
    """The limits of a floating dtype."""
    return ml_dtypes.finfo(_described(dtype))


def iinfo(int_type: DTypeLike) -> Any:
    """The limits of an integer dtype."""
    return ml_dtypes.iinfo(_described(int_type))


def issubdtype(arg1: DTypeLike, arg2: DTypeLike) -> builtins.bool:
    """Whether the first dtype is the second, or of its kind. bfloat16 counts as floating."""
    if arg1 == dtypes.BFLOAT16.type or (isinstance(arg1, np.dtype | str) and arg1 == dtypes.BFLOAT16):
        arg1 = np.float32 if any(arg2 is kind for kind in _ABSTRACT) else arg1
    if arg1 is KEY or arg2 is KEY:
        kind = KEY.type if arg2 is KEY else arg2
        return arg1 is KEY and isinstance(kind, type) and issubclass(KEY.type, kind)
    return np.issubdtype(arg1, arg2)


def isdtype(dtype: DTypeLike, kind: Any) -> builtins.bool:
    """Whether `dtype` is of a kind such as `"integral"`, or one of a tuple of kinds and dtypes."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    found = np.dtype(dtype)
    if not isinstance(kind, str):
        return found == np.dtype(kind)
    if kind not in _KINDS:
        raise ArgumentError(f"isdtype got the kind {kind!r}, but takes one of {list(_KINDS)}.")
    return ("f" if found in dtypes.FLOATS else found.kind) in _KINDS[kind]


def _dtype_and_weakness(x: Any) -> tuple[np.dtype, builtins.bool]:
    if x is KEY or isinstance(x, type | str | np.dtype):
        return dtypes.canonical(x), x is int or x is float or x is complex
    return type_of(x).dtype, type_of(x).weak_type


def result_type(*args: Any) -> np.dtype:
    """The dtype that these arrays, scalars and dtypes promote to."""
    if not args:
        raise ArgumentError("result_type needs at least one array or dtype.")
    return dtypes.promote(frozenset(map(_dtype_and_weakness, args)))[0]


def promote_types(a: DTypeLike, b: DTypeLike) -> np.dtype:
    """The dtype that two dtypes promote to."""
    return result_type(a, b)


def can_cast(from_: Any, to: DTypeLike, casting: Any = "safe") -> builtins.bool:
    """Whether NumPy's rule `casting` allows the conversion."""
    return np.can_cast(_described(from_), to, casting)


def isscalar(element: Any) -> builtins.bool:
    """Whether `element` is a scalar or an array with no axes."""
    return np.isscalar(element) or (isinstance(element, Tensor | np.ndarray) and not element.ndim)


def iscomplexobj(x: Any) -> builtins.bool:
    """Whether `x` has a complex dtype."""
    return x.dtype in dtypes.COMPLEX if isinstance(x, Tensor) else np.iscomplexobj(x)


def isrealobj(x: Any) -> builtins.bool:
    """Whether `x` has a dtype that is not complex."""
    return not iscomplexobj(x)
