"""`pad`, in all of its modes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, ShapeError
from vktrace.core.key_dtype import KEY
from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor
from vktrace.numpy import _reductions
from vktrace.numpy._arithmetic import round
from vktrace.numpy._conversion import asarray
from vktrace.numpy._creation import linspace
from vktrace.numpy._functional import apply_along_axis
from vktrace.numpy._options import holds_tensor, on_host
from vktrace.numpy._statistics import median
from vktrace.ops import views
from vktrace.ops.options import check_choice
from vktrace.ops.promotion import ArrayLike, like, one_axis

__all__ = ["pad"]

_Pair = tuple[Any, Any]
_STATISTICS: dict[str, Callable[..., Tensor]] = {
    "maximum": _reductions.max,
    "minimum": _reductions.min,
    "mean": _reductions.mean,
    "median": median,
}
# Each mode's one option, and its default.
_OPTIONS: dict[str, tuple[str | None, Any]] = {
    "constant": ("constant_values", 0),
    "linear_ramp": ("end_values", 0),
    **dict.fromkeys(["edge", "wrap", "empty"], (None, None)),
    **dict.fromkeys(["reflect", "symmetric"], ("reflect_type", "even")),
    **dict.fromkeys(_STATISTICS, ("stat_length", None)),
}


def _pairs(name: str, values: Any, ndim: int) -> tuple[_Pair, ...]:
    """A (before, after) pair for each axis, of Python scalars unless `values` holds tensors."""
    if type(values) in (int, float):
        return ((values, values),) * ndim
    grid: Any = asarray(values) if holds_tensor(values) else np.array(values, object)
    if grid.shape not in ((), (1,), (2,), (1, 1), (1, 2), (ndim, 1), (ndim, 2)):
        raise ShapeError(
            f"pad needs one value, a pair or {ndim} pairs for `{name}`, not the shape {grid.shape}."
        )
    pairs = tuple((row[0], row[-1]) for row in (grid if grid.ndim == 2 else grid.reshape(1, -1)))
    return pairs if len(pairs) == ndim else pairs * ndim


def _lengths(name: str, values: Any, ndim: int) -> tuple[_Pair, ...]:
    if isinstance(values, dict):
        given = {one_axis(axis, ndim): _lengths(name, pair, 1)[0] for axis, pair in values.items()}
        return tuple(given.get(axis, (0, 0)) for axis in range(ndim))
    host = on_host(values, f"The `{name}` of `pad`")
    if host.size and (host.dtype.kind not in "iu" or min(host.flat) < 0):
        raise ArgumentError(f"pad needs non-negative integers for `{name}`, not {values}.")
    return _pairs(name, host if host.ndim else host.item(), ndim)


def _constant(x: Tensor, widths: _Pair, values: _Pair) -> Tensor:
    for side, (width, value) in enumerate(zip(widths, values, strict=True)):
        if isinstance(value, Tensor | complex | np.complexfloating) or x.dtype is KEY:
            border = views.broadcast_to(like(as_tensor(value), x), (width, *x.shape[1:]))
            x = views.concatenate([x, border] if side else [border, x], 0)
        else:
            padding = [(0, width, 0) if side else (width, 0, 0)] + [(0, 0, 0)] * (x.ndim - 1)
            x = views.pad(x, padding, np.asarray(value).astype(x.dtype).item())
    return x


def _mirrored(x: Tensor, width: int, skip: int, odd: bool) -> Tensor:
    """The `width` slices that follow `x` when it is mirrored at its end, over and over."""
    period, extended = len(x) - skip, x
    while period and len(extended) < len(x) + width:
        image = extended[::-1][skip : skip + (len(extended) - skip) // period * period]
        extended = views.concatenate([extended, like(2 * extended[-1] - image, x) if odd else image], 0)
    return extended[len(x) : len(x) + width] if period else views.broadcast_to(x, (width, *x.shape[1:]))


def _following(x: Tensor, width: int, mode: str, option: Any) -> Tensor:
    """The `width` slices that follow `x` along axis 0."""
    if mode == "wrap":
        count = -(-width // len(x))
        return views.reshape(views.broadcast_to(x, (count, *x.shape)), (count * len(x), *x.shape[1:]))[:width]
    if mode in ("reflect", "symmetric"):
        return _mirrored(x, width, int(mode == "reflect"), option == "odd")
    if mode == "linear_ramp":
        return like(linspace(option, x[-1], width, endpoint=False, dtype=x.dtype)[::-1], x)
    value = x[-1]
    if mode != "edge":
        value = _STATISTICS[mode](x if option is None else x[max(len(x) - option, 0) :], 0)
        value = like(round(value) if x.dtype in dtypes.INTEGERS else value, x)
    return views.broadcast_to(value, (width, *x.shape[1:]))


@fused("x")
def _pad(x: Tensor, widths: tuple[_Pair, ...], mode: str, options: tuple[_Pair, ...]) -> Tensor:
    for axis, ((before, after), option) in enumerate(zip(widths, options, strict=True)):
        if not before and not after:
            continue
        if mode != "constant" and not x.shape[axis]:
            raise ShapeError(f"pad cannot extend the empty axis {axis} of {x.type} in the mode {mode!r}.")
        x = views.move_axis(x, axis, 0)
        if mode == "constant":
            x = _constant(x, (before, after), option)
        else:
            front = [_following(x[::-1], before, mode, option[0])[::-1]] if before else []
            back = [_following(x, after, mode, option[1])] if after else []
            x = views.concatenate([*front, x, *back], 0)
        x = views.move_axis(x, 0, axis)
    return x


def pad(
    array: ArrayLike, pad_width: Any, mode: str | Callable[..., Any] = "constant", **kwargs: Any
) -> Tensor:
    """`array` with a border around it, in any of NumPy's modes.

    >>> jnp.pad(jnp.array([1, 2, 3]), (1, 2), mode="reflect").tolist()
    [2, 1, 2, 3, 2, 1]
    """
    x = as_tensor(array)
    widths = _lengths("pad_width", pad_width, x.ndim)
    if callable(mode):
        x = pad(x, widths)
        for axis in range(x.ndim):
            x = apply_along_axis(mode, axis, x, widths[axis], axis, kwargs)
        return x
    check_choice("pad", "mode", mode, _OPTIONS)
    name, default = _OPTIONS[mode]
    if unknown := kwargs.keys() - {name}:
        raise ArgumentError(f"pad takes no {sorted(unknown)} in the mode {mode!r}.")
    option = kwargs.get(name or "", default)
    if name == "reflect_type":
        check_choice("pad", name, option, ("even", "odd"))
    if mode == "empty":
        mode, option = "constant", 0
    read = _lengths if name == "stat_length" and option is not None else _pairs
    return _pad(x, widths, mode, read(name or "", option, x.ndim))
