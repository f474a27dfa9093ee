"""Layers over images, which are `[batch, height, width, channels]`."""

import numbers
from dataclasses import dataclass
from typing import Any

import vktrace.numpy as jnp
from vktrace import lax
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, ShapeError
from vktrace.core.tensor import type_of
from vktrace.layers._base import Key, Layer, Tree, require_counts, require_width, shape_of
from vktrace.layers._dense import initial_weight
from vktrace.ops.promotion import widened

Pair = int | tuple[int, int]
_LAYOUT = "[batch, height, width, channels]"


def _pair(layer: Layer, name: str, value: Any, minimum: int = 1) -> tuple[int, int]:
    both = tuple(value) if isinstance(value, tuple | list) else (value, value)
    if len(both) != 2 or not all(isinstance(n, numbers.Integral) and int(n) >= minimum for n in both):
        others = '"same", "valid", ' if name == "padding" else ""
        raise ArgumentError(
            f"{type(layer).__name__}'s {name} must be {others}an integer of at least {minimum} "
            f"or a pair of them, not {value!r}."
        )
    return int(both[0]), int(both[1])


def _padding(layer: Layer, padding: str | Pair) -> Any:
    if isinstance(padding, str) and padding.upper() in ("SAME", "VALID"):
        return padding.upper()
    return [(n, n) for n in _pair(layer, "padding", padding, 0)]


def _not_empty(layer: Layer, x: Any, y: Any) -> Any:
    if 0 in y.shape[1:3]:
        raise ShapeError(f"The window of {layer} is larger than the image {type_of(x)}.")
    return y


def _floating(x: Any) -> Any:
    return jnp.asarray(x, None if type_of(x).dtype in dtypes.INEXACT else float)


@dataclass(frozen=True)
class Conv2D(Layer):
    """A convolution, with a weight of shape `[height, width, channels / groups, features]`.

    `padding` is "same", "valid", or the zeros to add on each side.
    """

    features: int
    kernel_size: Pair
    stride: Pair = 1
    padding: str | Pair = "same"
    dilation: Pair = 1
    groups: int = 1
    use_bias: bool = True

    def __post_init__(self) -> None:
        require_counts(self, "features", "groups")
        for name in ("kernel_size", "stride", "dilation"):
            _pair(self, name, getattr(self, name))
        _padding(self, self.padding)

    def init(self, key: Key, x: Any) -> tuple[Tree, Tree]:
        channels = shape_of(self, x, _LAYOUT, 4, 4)[-1]
        if channels % self.groups or self.features % self.groups:
            raise ShapeError(
                f"Conv2D's {self.groups} groups must divide its {channels} channels "
                f"and its {self.features} features."
            )
        shape = (*_pair(self, "kernel_size", self.kernel_size), channels // self.groups, self.features)
        bias = {"bias": jnp.zeros(self.features)} if self.use_bias else {}
        return {"weight": initial_weight(key, shape), **bias}, {}

    def apply(
        self, params: Tree, state: Tree, x: Any, *, training: bool = False, key: Key = None
    ) -> tuple[Any, Tree]:
        shape_of(self, x, _LAYOUT, 4, 4)
        require_width(self, x, params["weight"].shape[2] * self.groups)
        dtype = jnp.result_type(x, params["weight"])
        y = lax.conv_general_dilated(
            jnp.asarray(x, dtype),
            jnp.asarray(params["weight"], dtype),
            _pair(self, "stride", self.stride),
            _padding(self, self.padding),
            rhs_dilation=_pair(self, "dilation", self.dilation),
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=self.groups,
        )
        _not_empty(self, x, y)
        return y + params["bias"] if self.use_bias else y, state


@dataclass(frozen=True)
class _Pool(Layer):
    window: Pair = 2
    # None moves by a whole window.
    stride: Pair | None = None
    padding: str | Pair = "valid"

    def __post_init__(self) -> None:
        window, _, padding = self._geometry()
        if not isinstance(padding, str) and any(
            n >= size for (n, _), size in zip(padding, window, strict=True)
        ):
            raise ArgumentError(f"The padding of {self} must be smaller than its window.")

    def _geometry(self) -> tuple[tuple[int, ...], tuple[int, ...], Any]:
        window = _pair(self, "window", self.window)
        stride = window if self.stride is None else _pair(self, "stride", self.stride)
        padding = _padding(self, self.padding)
        return (
            (1, *window, 1),
            (1, *stride, 1),
            padding if isinstance(padding, str) else [(0, 0), *padding, (0, 0)],
        )

    def _fold(self, x: Any, identity: float, combine: Any) -> Any:
        shape_of(self, x, _LAYOUT, 4, 4)
        return _not_empty(self, x, lax.reduce_window(_floating(x), identity, combine, *self._geometry()))


@dataclass(frozen=True)
class MaxPool2D(_Pool):
    """The largest element of each window. The stride defaults to the window."""

    def apply(
        self, params: Tree, state: Tree, x: Any, *, training: bool = False, key: Key = None
    ) -> tuple[Any, Tree]:
        return self._fold(x, -jnp.inf, lax.max), state


@dataclass(frozen=True)
class AveragePool2D(_Pool):
    """The mean of each window, not counting padding. The stride defaults to the window."""

    def apply(
        self, params: Tree, state: Tree, x: Any, *, training: bool = False, key: Key = None
    ) -> tuple[Any, Tree]:
        x = _floating(x)
        # A window's sum can overflow float16 where its mean does not.
        sums = self._fold(widened(x), 0.0, lax.add)
        (_, height, width, _), _, padding = self._geometry()
        counts = (
            height * width
            if padding == "VALID"
            else self._fold(jnp.ones((1, *x.shape[1:3], 1), dtypes.real_of(sums.dtype)), 0.0, lax.add)
        )
        return (sums / counts).astype(x.dtype), state


@dataclass(frozen=True)
class GlobalAveragePool2D(Layer):
    """The mean of each channel over the whole image, as `[batch, channels]`."""

    def apply(
        self, params: Tree, state: Tree, x: Any, *, training: bool = False, key: Key = None
    ) -> tuple[Any, Tree]:
        shape_of(self, x, _LAYOUT, 4, 4)
        return jnp.mean(x, axis=(1, 2)), state
