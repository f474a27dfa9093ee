"""Apple's and Qualcomm's families."""

from vktrace.compiler.families.base import SMALL_REGISTER_TILES, estimated, tiles

# M1.
APPLE = estimated(
    "apple", 8, 2.6, 68, tiles=tiles("registers", 2.6, SMALL_REGISTER_TILES), uses_matrices=False
)
# Adreno 740.
ADRENO = estimated(
    "adreno",
    6,
    2.1,
    67,
    tiles=tiles("registers", 2.1, SMALL_REGISTER_TILES),
    subgroup_size=64,
    uses_matrices=False,
    submission_flops_per_core=5e8,
)
