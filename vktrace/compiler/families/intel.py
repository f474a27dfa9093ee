"""Intel's families. A core is an Xe-core, or a dual subslice."""

from typing import Any

from vktrace.compiler.families.base import SMALL_REGISTER_TILES, estimated, tiles

# A subgroup has a fixed number of bytes in registers, so a wider one leaves each invocation fewer.
_SIZES: dict[str, Any] = {
    "subgroup_size": 16,
    "most_totals": 32,
    "usual_totals": 32,
    "most_row_elements": 16,
    "usual_row_elements": 8,
}
_MATRIX_TILES = {(64, 64, 32, 16, 16): (0.22, 2), (32, 32, 32, 16, 16): (0.14, 8)}

# Iris Xe. It has no matrix units, and Mesa 25.0 takes minutes to compile the matrices that it advertises.
XE = estimated(
    "intel-xe", 6, 2.1, 68, tiles=tiles("registers", 2.1, SMALL_REGISTER_TILES), uses_matrices=False, **_SIZES
)
# A770. ggml measured its matrices to be slower than its registers.
ARC_A = estimated(
    "intel-arc-a",
    32,
    17,
    560,
    tiles=tiles("registers", 17, SMALL_REGISTER_TILES),
    uses_matrices=False,
    **_SIZES,
)
# B580.
ARC_B = estimated(
    "intel-arc-b",
    20,
    13.7,
    456,
    tiles=tiles("registers", 13.7, SMALL_REGISTER_TILES) | tiles("khr", 110, _MATRIX_TILES),
    **_SIZES,
)
