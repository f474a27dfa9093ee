"""Resizing, one axis at a time. Which elements an output mixes, and how, is worked out on the host."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from vktrace import numpy as jnp
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError
from vktrace.core.tensor import Tensor
from vktrace.onnx._registry import Static, choose, operator
from vktrace.onnx._values import integers
from vktrace.ops.cubic import cubic_weight
from vktrace.ops.promotion import many_axes

# onnxruntime takes a position this close to a half for a tie.
_TIE = 1e-6
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Axis:
    old: int
    new: int
    scale: float
    crop: tuple[float, float] = (0.0, 1.0)

    def sources(self, transformation: str) -> np.ndarray:
        """Where in the input each element of the output lies."""
        index, (start, end) = np.arange(self.new, dtype=np.float64), self.crop
        centred = (index + 0.5) / self.scale - 0.5
        fraction = index / max(self.new - 1, 1)
        choices = {
            "half_pixel": centred,
            "half_pixel_symmetric": centred + (self.old - self.new / self.scale) / 2,
            "pytorch_half_pixel": centred * (self.new > 1),
            "align_corners": fraction * (self.old - 1),
            "asymmetric": index / self.scale,
            "tf_half_pixel_for_nn": centred + 0.5,
            "tf_crop_and_resize": (start + (fraction + 0.5 * (self.new == 1)) * (end - start))
            * (self.old - 1),
        }
        # A whole or half position must not fall on its wrong side through rounding error.
        return np.round(choose("coordinate_transformation_mode", transformation, choices), 9)

    def nearest_sources(self, transformation: str) -> np.ndarray:
        """`sources` with each step rounded to float32, which decides the pixel at a scale such as 1/3."""
        single = np.float32
        index, scale, half = np.arange(self.new, dtype=single), single(self.scale), single(0.5)
        last, steps, (start, end) = single(self.old - 1), single(max(self.new - 1, 1)), map(single, self.crop)
        centred = (index + half) / scale - half
        margin = single(self.old) / single(2) * (single(1) - single(self.new) / (scale * single(self.old)))
        choices = {
            "half_pixel": centred,
            "half_pixel_symmetric": float(margin) + (index.astype(float) + 0.5) / float(scale) - 0.5,
            "pytorch_half_pixel": centred * (self.new > 1),
            "align_corners": index * last / steps,
            "asymmetric": index / scale,
            "tf_half_pixel_for_nn": (index + half) / scale,
            "tf_crop_and_resize": start * last + index * (end - start) * last / steps
            if self.new > 1
            else half * (start + end) * last + index,
        }
        return choose("coordinate_transformation_mode", transformation, choices).astype(single).astype(float)


def _pick(x: Tensor, axis: int, places: np.ndarray) -> Tensor:
    length = x.shape[axis]
    places = np.clip(places, 0, length - 1).astype(np.int32)
    factor = len(places) // length
    if factor and np.array_equal(places, np.arange(length).repeat(factor)):
        return jnp.repeat(x, factor, axis)  # A view, where a gather would need a table.
    return x[(*[slice(None)] * axis, places)]


def _along(values: np.ndarray, x: Tensor, axis: int) -> np.ndarray:
    return values.reshape(-1, *(1,) * (x.ndim - axis - 1))


def _blend(
    x: Tensor, axis: int, sources: np.ndarray, stretch: float, cubic: float | None, exclude_outside: int
) -> Tensor:
    radius = math.ceil((1 if cubic is None else 2) / stretch)
    places = np.floor(sources) + np.arange(1 - radius, radius + 1)[:, None]
    distances = np.abs(places - sources) * stretch
    weights = np.maximum(1 - distances, 0) if cubic is None else np.asarray(cubic_weight(distances, cubic))
    if exclude_outside:
        weights = weights * ((places >= 0) & (places < x.shape[axis]))
    total = weights.sum(0)
    weights = (weights / np.where(total == 0, 1, total)).astype(np.float32)
    terms = [_pick(x, axis, row) * _along(share, x, axis) for row, share in zip(places, weights, strict=True)]
    return sum(terms[1:], terms[0])


def _plan(lengths: list[int], scales: Static, sizes: Static, policy: str) -> list[tuple[int, float]]:
    """The new length and the scale of each axis."""
    given = [x for x in (scales, sizes) if x is not None and np.size(x)]
    if len(given) != 1 or np.size(given[0]) != len(lengths):
        raise ArgumentError(f"It needs either {len(lengths)} scales or {len(lengths)} sizes.")
    if given[0] is scales:
        pairs = zip(lengths, np.asarray(scales, np.float32), strict=True)
        return [(int(np.float32(length) * scale), float(scale)) for length, scale in pairs]
    ratios = [new / old if old else 1.0 for new, old in zip(integers(sizes), lengths, strict=True)]
    common = choose(
        "keep_aspect_ratio_policy", policy, {"stretch": None, "not_larger": min, "not_smaller": max}
    )
    if common is None:
        return list(zip(integers(sizes), ratios, strict=True))
    return [(int(length * common(ratios) + 0.5), common(ratios)) for length in lengths]


@operator("Resize", since=11)
def resize(
    x: Tensor,
    roi: Static = None,
    scales: Static = None,
    sizes: Static = None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    chosen, is_cropped = many_axes(axes, x.ndim), coordinate_transformation_mode == "tf_crop_and_resize"
    cubic = choose("mode", mode, {"nearest": None, "linear": None, "cubic": cubic_coeff_a})
    plan = _plan([x.shape[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy)
    if (
        mode == "nearest"
        and not is_cropped
        and all(x.shape[axis] == n for axis, (n, _) in zip(chosen, plan, strict=True))
    ):
        return x  # As in onnxruntime, a scale too slight to add a pixel moves none.
    crops = roi.astype(float).reshape(2, -1).T if is_cropped else [(0, 1)] * len(chosen)
    result, outside = x, np.array(False)
    for axis, (length, scale), crop in zip(chosen, plan, crops, strict=True):
        if (length, scale, *crop) == (x.shape[axis], 1, 0, 1):
            continue
        line = _Axis(x.shape[axis], length, scale, (crop[0], crop[1]))
        sources = (line.nearest_sources if mode == "nearest" else line.sources)(
            coordinate_transformation_mode
        )
        if is_cropped:
            outside = outside | _along((sources < 0) | (sources > x.shape[axis] - 1), x, axis)
        if mode == "nearest":
            result = _pick(result, axis, choose("nearest_mode", nearest_mode, _ROUNDINGS)(sources))
        else:
            stretch = min(scale, 1) if antialias else 1
            result = _blend(result.astype(dtypes.FLOAT32), axis, sources, stretch, cubic, exclude_outside)
    if outside.any():
        result = jnp.where(outside, jnp.astype(extrapolation_value, result.dtype), result)
    is_exact = x.dtype in dtypes.FLOATS or result.dtype == x.dtype
    return (result if is_exact else jnp.rint(result)).astype(x.dtype)


@operator("Upsample", since=7)
@operator("Resize", since=10)
def upsample(x: Tensor, scales: Static, *, mode: str) -> Tensor:
    options = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    factors = np.asarray(scales, np.float32)
    # These older operators round down where they enlarge, and up where they shrink.
    for part, rounding in ((np.maximum(factors, 1), "floor"), (np.minimum(factors, 1), "ceil")):
        x = resize(x, None, part, nearest_mode=rounding, **options)  # type: ignore[arg-type]
    return x
