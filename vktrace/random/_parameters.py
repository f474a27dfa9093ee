"""The dtype, shape and parameters of a sample.

Samplers work in 32 bits or more, and round only their result.
Noise of 16 bits has too few values, and no tails.
"""

from typing import Any

import numpy as np

from vktrace.core import dtypes
from vktrace.core.errors import ShapeError
from vktrace.core.tensor import Tensor, type_of
from vktrace.core.types import ArrayType, Shape
from vktrace.ops.checks import check_real
from vktrace.ops.promotion import ArrayLike, DTypeLike, as_shape, cast, common_dtype, working_dtype
from vktrace.ops.views import broadcast_to
from vktrace.random._keys import dtype_in

ShapeLike = Any


def float_dtype(dtype: DTypeLike) -> np.dtype:
    return dtype_in(dtypes.FLOATS, "a floating-point", float if dtype is None else dtype)


def noise_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype in which a sample of this dtype is drawn and worked on."""
    return dtypes.widened(float_dtype(dtype))


def noise_like(value: ArrayLike) -> np.dtype:
    """The same for samples whose dtype says nothing about their precision, so that a parameter's does."""
    return dtypes.real_of(working_dtype(value))


def integer_dtype(dtype: DTypeLike) -> np.dtype:
    return dtype_in(dtypes.INTEGERS, "an integer", int if dtype is None else dtype)


def sample_shape(shape: ShapeLike, *parameter_shapes: Shape) -> Shape:
    """`shape`, which the parameters must broadcast to. None stands for their common shape."""
    given = None if shape is None else as_shape(shape)
    try:
        common = np.broadcast_shapes(*parameter_shapes, given or ())
    except ValueError:
        common = None
    if common is None or given not in (None, common):
        target = "together" if given is None else f"to the shape {given}"
        raise ShapeError(
            f"A distribution's parameters, of shapes {parameter_shapes}, do not broadcast {target}."
        )
    return common


def parameter(value: ArrayLike, dtype: DTypeLike) -> Tensor:
    """The value in the `noise_dtype`."""
    check_real("A distribution's parameter", type_of(value))
    return cast(value, noise_dtype(dtype))


def parameters(shape: ShapeLike, dtype: DTypeLike, *values: ArrayLike) -> list[Tensor]:
    """The values in the `noise_dtype`, each with the sample's shape."""
    shape = sample_shape(shape, *(type_of(value).shape for value in values))
    return [broadcast_to(parameter(value, dtype), shape) for value in values]


def rounded(sample: Tensor, dtype: DTypeLike, *promoting: ArrayLike) -> Tensor:
    """The sample in the dtype that was asked for, which the parameters in `promoting` may widen."""
    return cast(sample, common_dtype(ArrayType((), float_dtype(dtype)), *promoting)[0])
