"""The dtypes that we have, their families, and JAX's rules for promoting them."""

import functools
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np

from vktrace.core import options
from vktrace.core.dtype_records import RECORDS
from vktrace.core.errors import DTypeError, IntegerOverflowError
from vktrace.core.key_dtype import KEY, KEY_RECORD, not_numbers
from vktrace.core.source import warn_user

BOOL = np.dtype(np.bool_)
INT8, INT16, INT32, INT64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
FLOAT16, BFLOAT16, FLOAT32 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16), np.dtype(np.float32)
FLOAT64, COMPLEX64, COMPLEX128 = np.dtype(np.float64), np.dtype(np.complex64), np.dtype(np.complex128)


def _of_kinds(letters: str) -> frozenset[np.dtype]:
    return frozenset(dtype for dtype, record in RECORDS.items() if record.kind in letters)


ALL = frozenset(RECORDS)
SIGNED, UNSIGNED, INTEGERS, BITS = map(_of_kinds, ("i", "u", "iu", "biu"))
NUMBERS = ALL - {BOOL}
FLOATS, COMPLEX = _of_kinds("f"), _of_kinds("c")
REAL_NUMBERS = NUMBERS - COMPLEX
# Two families with the same members, for two questions. Can it be NaN or infinite? Can it have a tangent?
INEXACT = DIFFERENTIABLE = FLOATS | COMPLEX
# Does a kernel hold it as GLSL's `float`?
COMPUTED_IN_FLOAT32 = frozenset(dtype for dtype, record in RECORDS.items() if record.arithmetic == FLOAT32)
HALVES = COMPUTED_IN_FLOAT32 - {FLOAT32}

# What Python's types stand for without `jax_enable_x64`, and with it.
PYTHON_TYPES: dict[type, tuple[np.dtype, np.dtype]] = {
    bool: (BOOL, BOOL),
    int: (INT32, INT64),
    float: (FLOAT32, FLOAT64),
    complex: (COMPLEX64, COMPLEX128),
}
_NARROWED: dict[np.dtype, np.dtype] = {FLOAT64: FLOAT32, COMPLEX128: COMPLEX64, INT64: INT32, UINT64: UINT32}


def default(python_type: type) -> np.dtype:
    """The dtype that `int`, `float` or `complex` stands for now."""
    return PYTHON_TYPES[python_type][options.has_x64()]


def real_of(dtype: np.dtype) -> np.dtype:
    """The dtype of a complex number's parts. A real dtype stays as it is."""
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype in COMPLEX else dtype


def complex_of(dtype: np.dtype) -> np.dtype:
    """The narrowest complex dtype that holds this inexact one."""
    return COMPLEX128 if real_of(dtype) == FLOAT64 else COMPLEX64


def short_name(dtype: np.dtype) -> str:
    """`f32` for float32, and so on."""
    return dtype.name.replace("float", "f").replace("uint", "u").replace("int", "i").replace("complex", "c")


def widened(dtype: np.dtype) -> np.dtype:
    """The dtype in which several steps on `dtype` round only once: float32 for 16-bit floats, else itself."""
    return RECORDS[dtype].arithmetic if dtype in HALVES else dtype


def exact(dtype: Any) -> np.dtype:
    """The dtype that `dtype` names, of whatever width."""
    if isinstance(dtype, type) and dtype in PYTHON_TYPES:
        return default(dtype)
    try:
        found = np.dtype(dtype)
    except TypeError:
        if isinstance(dtype, str) and dtype == KEY.name:
            return KEY
        raise DTypeError(f"{dtype!r} is not a dtype.") from None
    if found in ALL:
        return found
    return KEY if found == KEY_RECORD else _known(found)


def canonical(dtype: Any) -> np.dtype:
    """The dtype that a user's `dtype=` argument stands for."""
    found = exact(dtype)
    if found not in (FLOAT64, COMPLEX128) or options.has_x64():
        return found
    policy = options.in_force().jax_explicit_x64_dtypes
    cure = 'call `vktrace.config.update("jax_enable_x64", True)` first.'
    if policy == "error":
        raise DTypeError(f"{found} was asked for, but 64-bit types are off.", cure)
    if policy == "allow":
        return found
    warn_user(f"64-bit types are off, so {_NARROWED[found]} is used instead of {found}. To keep it, {cure}")
    return _NARROWED[found]


def _known(dtype: np.dtype) -> np.dtype:
    native = dtype if dtype.isnative else dtype.newbyteorder("=")
    if native not in ALL:
        raise DTypeError(
            f"vktrace has no arrays of dtype {dtype}.", "use a boolean, integer, floating or complex dtype."
        )
    return native


def of_host(dtype: np.dtype) -> np.dtype:
    """The dtype that host data takes on entering: 64-bit types become 32-bit, unless they are on."""
    known = _known(dtype)
    return known if options.has_x64() else _NARROWED.get(known, known)


def narrow(host: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Host data as `dtype`, refusing integers that would change."""
    if host.dtype == dtype:
        return host
    if dtype in INTEGERS and host.size:
        # NumPy's reductions take microseconds to start, which an eager call would pay for each scalar.
        require_fit(map(int, host.flat if host.size <= 2 else (host.min(), host.max())), dtype)
    with np.errstate(over="ignore"):
        return host.astype(dtype)


def require_fit(integers: Iterable[int], dtype: np.dtype) -> None:
    lowest, highest = extremes(dtype)
    for integer in integers:
        if not lowest <= integer <= highest:
            raise IntegerOverflowError(
                f"The integer {integer} does not fit in {dtype}.",
                "ask for a wider dtype, as in `jnp.asarray(x, dtype=jnp.int64)`, or use a float.",
            )


@functools.cache
def extremes(dtype: np.dtype) -> tuple[Any, Any]:
    """The lowest and the highest value, which for floats are the infinities."""
    if dtype in FLOATS:
        return -np.inf, np.inf
    if dtype in COMPLEX:
        return complex(-np.inf, -np.inf), complex(np.inf, np.inf)
    if dtype == BOOL:
        return False, True
    return np.iinfo(dtype).min, np.iinfo(dtype).max


# The kinds that promote to each in one step. Python's weakly typed scalars go by their types' names.
_PROMOTED_FROM = {
    "int": ("bool",),
    "float": ("uint64", "int64"),
    "complex": ("float",),
    **{dtype.name: record.promoted_from for dtype, record in RECORDS.items()},
}
_WEAK_KINDS = {"i": "int", "u": "int", "f": "float", "c": "complex"}


@functools.cache
def _at_least(kind: str) -> frozenset[str]:
    wider = (each for each, sources in _PROMOTED_FROM.items() if kind in sources)
    return frozenset({kind}).union(*map(_at_least, wider))


def promote(operands: frozenset[tuple[np.dtype, bool]]) -> tuple[np.dtype, bool]:
    """The narrowest `(dtype, weak)` that all of the `(dtype, weak)` operands promote to."""
    return next(iter(operands)) if len(operands) == 1 else _promote(operands, options.has_x64())


@functools.lru_cache(maxsize=4096)
def _promote(operands: frozenset[tuple[np.dtype, bool]], has_x64: bool) -> tuple[np.dtype, bool]:
    if (KEY, False) in operands:
        raise not_numbers("Promotion", " and ".join(sorted(dtype.name for dtype, _ in operands)))
    kinds = {_WEAK_KINDS[RECORDS[dtype].kind] if weak else dtype.name for dtype, weak in operands}
    common = frozenset.intersection(*map(_at_least, kinds))
    least = max(common, key=lambda kind: len(_at_least(kind)))
    for python_type, (narrow, wide) in PYTHON_TYPES.items():
        if least == python_type.__name__:
            # A weak 64-bit number that exists is never narrowed, though the option may be off by now.
            kept = (INT64, UINT64) if python_type is int else (FLOAT64, COMPLEX128)
            is_wide = has_x64 or any(dtype in kept for dtype, _ in operands)
            return wide if is_wide else narrow, python_type is not bool
    if least == "int64" and least not in kinds and not has_x64:
        return INT32, False  # 64-bit integers appear only when asked for.
    return np.dtype(least), False
