"""AMD's families. A core is a compute unit."""

from vktrace.compiler.families.base import SMALL_MATRIX_TILES, SMALL_REGISTER_TILES, estimated, tiles

_REGISTER_TILES = {(128, 128, 8, 8, 8): (0.6, 2), (128, 64, 8, 8, 8): (0.48, 4), **SMALL_REGISTER_TILES}
_MATRIX_TILES = {(128, 128, 32, 64, 64): (0.6, 2), **SMALL_MATRIX_TILES}

# RX 580. ggml met the watchdog on small cards with more than this budget.
GCN = estimated(
    "amd-gcn",
    36,
    6.2,
    256,
    tiles=tiles("registers", 6.2, _REGISTER_TILES),
    subgroup_size=64,
    uses_matrices=False,
    submission_flops_per_core=5e8,
)
# RX 5700 XT and RX 6800. They have no matrix units, though AMD's own driver advertises matrices.
RDNA_1 = estimated(
    "amd-rdna1", 40, 9.8, 448, tiles=tiles("registers", 9.8, _REGISTER_TILES), uses_matrices=False
)
RDNA_2 = estimated(
    "amd-rdna2", 60, 16, 512, tiles=tiles("registers", 16, _REGISTER_TILES), uses_matrices=False
)
# RX 7900 XTX and RX 9070 XT.
RDNA_3 = estimated(
    "amd-rdna3", 96, 31, 960, tiles=tiles("registers", 31, _REGISTER_TILES) | tiles("khr", 123, _MATRIX_TILES)
)
RDNA_4 = estimated(
    "amd-rdna4", 64, 24, 640, tiles=tiles("registers", 24, _REGISTER_TILES) | tiles("khr", 195, _MATRIX_TILES)
)
