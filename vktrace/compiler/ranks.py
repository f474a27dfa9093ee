"""Primitives that turn an element and its position into one number, whose order decides an argmax."""

import numpy as np

from vktrace.core import dtypes
from vktrace.ops.elementwise import Elementwise, elementwise


def _rank(name: str, sign: int) -> Elementwise:
    """A uint32 that is larger for the better element. NaN is best, and the two zeros tie."""

    def numpy(x: np.ndarray) -> np.ndarray:
        if x.dtype.kind == "f":
            magnitude = np.abs(x).astype(np.float32).view(np.int32).astype(np.int64)
            return np.where(np.isnan(x), 2**32 - 1, 2**31 + sign * np.where(x < 0, -magnitude, magnitude))
        ascending = x.astype(np.int64) + 2**31 * (x.dtype.kind == "i")
        return ascending if sign > 0 else 2**32 - 1 - ascending

    invert = "" if sign > 0 else "~"
    glsl = {
        dtypes.COMPUTED_IN_FLOAT32: "np_rank({x})" if sign > 0 else "np_rank(np_negative({x}))",
        RANKED_DTYPES & dtypes.SIGNED: invert + "(uint({x}) ^ 0x80000000u)",
        RANKED_DTYPES - dtypes.SIGNED - dtypes.FLOATS: invert + "uint({x})",
    }
    return elementwise(name, dtypes=RANKED_DTYPES, numpy=numpy, glsl=glsl, result=dtypes.UINT32)


RANKED_DTYPES = frozenset(dtype for dtype in dtypes.ALL if dtype.itemsize <= 4)
# By whether the largest element is best.
RANKS = {True: _rank("rank_of_large", 1), False: _rank("rank_of_small", -1)}
# The second operand is inverted, so that of equal ranks the first position wins.
ranked_position = elementwise(
    "ranked_position",
    dtypes={dtypes.UINT32},
    numpy=lambda rank, position: rank.astype(np.uint64) << np.uint64(32) | ~position,
    glsl="uint64_t(packUint2x32(uvec2(~{y}, {x})))",
    result=dtypes.UINT64,
)
