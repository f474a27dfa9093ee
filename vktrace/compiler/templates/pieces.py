"""Two products of bfloat16 that multiply float32 within the error of TensorFloat-32, over its whole range.

Vulkan has no TF32. float16 has as many digits but not the range, and bfloat16 the range but 8 bits of 11.
Cutting each operand into a high and a low part takes three products. Two are enough if both pieces are
nearly the whole number, and the second makes up for the first one's rounding:

    a1 = round(a)            a2 = round(4 * (a - 15/16 * a1))      which is about a / 4
    b1 = round(15/16 * b)    b2 = round(4 * (b - b1))              which is about b / 4

With a = a1 + r and b1 = 15/16 * b + s, and before the second pieces are rounded,

    a1 * b1 + a2 * b2 = a1 * (15/16 * b + s) + (a1 + 16 * r) * (b / 16 - s) = a * b - 16 * r * s.

Rounding errs by at most u = 2^-8, so that term is below 15 * u^2 of the product. The second product is a
sixteenth of the whole, and its two roundings add little more than u / 8. Together they stay under
0.77 * 2^-10, where TF32's two roundings reach 2^-10. Nothing is scaled, so no element depends on any other.
Kernels that cut as they go use kernels/maths/pieces.glsl.
"""

import numpy as np

from vktrace.compiler.target import Target
from vktrace.compiler.templates.matrices import matrix_shape
from vktrace.core.dtypes import BFLOAT16, FLOAT32
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops import views

# The first product's share of the whole.
SHARE = 15 / 16
LARGEST_BFLOAT16 = 255 * 2.0**120


def may_cut(dtype: np.dtype | None, precision: str, target: Target) -> bool:
    is_allowed = dtype == FLOAT32 and precision == "tensorfloat32"
    return is_allowed and target.model.cuts_float32 and matrix_shape(BFLOAT16, target) is not None


def cut(x: Tensor, is_left: bool) -> tuple[Tensor, Tensor]:
    """Both pieces, as formulas. One operand of a product must be cut as the left, and the other not."""
    is_finite, largest = ew.is_finite(x), views.full(x.type, LARGEST_BFLOAT16)
    near = ew.minimum(ew.maximum(x, -largest), largest) if is_left else x * SHARE
    first = ew.convert(ew.select(is_finite, near, x), BFLOAT16)
    rest = x - ew.convert(first, FLOAT32) * (SHARE if is_left else 1)
    # An infinity takes part in the first product only.
    return first, ew.convert(ew.select(is_finite, rest * 4, views.zeros(x.type)), BFLOAT16)
