"""AMD's families. A core is a compute unit."""

from vktrace.compiler.families.base import SMALL_SUBMISSIONS, Cycles, Specimen, estimated

# RX 580.
GCN = estimated(
    "amd-gcn",
    Specimen(cores=36, gigabytes_per_second=256, teraflops=6.2),
    registers={
        (128, 128, 8, 8, 8): 280,
        (128, 64, 8, 8, 8): 286,
        (64, 64, 16, 8, 4): 287,
        (64, 64, 16, 4, 4): 293,
        (32, 32, 16, 4, 4): 313,
        (32, 32, 8, 4, 4): 325,
    },
    subgroup_size=64,
    most_totals=64,
    largest_workgroup=512,
    **SMALL_SUBMISSIONS,
)

# The RX 5700 XT and the RX 6800 have no matrix units, though AMD's own driver advertises matrices for them.
_SINGLE_ISSUE: Cycles = {
    (128, 128, 8, 8, 8): 139,
    (128, 64, 8, 8, 8): 142,
    (64, 64, 16, 8, 4): 141,
    (64, 64, 16, 4, 4): 150,
    (32, 32, 16, 4, 4): 151,
    (32, 32, 8, 4, 4): 160,
}
RDNA_1, RDNA_2 = (
    estimated(name, chip, _SINGLE_ISSUE, most_totals=64, largest_workgroup=512)
    for name, chip in {
        "amd-rdna1": Specimen(cores=40, gigabytes_per_second=448, teraflops=9.8),
        "amd-rdna2": Specimen(cores=60, gigabytes_per_second=512, teraflops=16),
    }.items()
)

_DUAL_ISSUE: Cycles = {
    (128, 128, 8, 8, 8): 74,
    (128, 64, 8, 8, 8): 76,
    (64, 64, 16, 8, 4): 76,
    (64, 64, 16, 4, 4): 77,
    (32, 32, 16, 4, 4): 86,
    (32, 32, 8, 4, 4): 90,
}
# RX 7900 XTX. Each half of a subgroup holds a whole copy of an operand, so parts of 64 x 64 leave no room.
RDNA_3 = estimated(
    "amd-rdna3",
    Specimen(
        cores=96, gigabytes_per_second=960, teraflops=61, matrix_teraflops=123, registers_per_core=96 << 10
    ),
    _DUAL_ISSUE,
    matrices={
        (128, 128, 32, 64, 32): 95,
        (128, 64, 32, 64, 32): 97,
        (64, 64, 64, 32, 32): 97,
        (64, 64, 32, 32, 32): 122,
        (32, 32, 64, 16, 16): 132,
        (32, 32, 32, 16, 16): 183,
    },
    most_totals=64,
    largest_workgroup=512,
    most_unrolled_nodes=1200,
)
# RX 9070 XT. float32 in pieces of bfloat16 takes twice the cycles that it takes in registers.
RDNA_4 = estimated(
    "amd-rdna4",
    Specimen(
        cores=64, gigabytes_per_second=640, teraflops=49, matrix_teraflops=195, registers_per_core=96 << 10
    ),
    _DUAL_ISSUE,
    matrices={
        (128, 128, 64, 64, 32): 49,
        (128, 128, 32, 64, 32): 62,
        (128, 64, 32, 64, 32): 64,
        (64, 64, 64, 32, 32): 65,
        (64, 64, 32, 32, 32): 90,
        (32, 32, 64, 16, 16): 99,
        (32, 32, 32, 16, 16): 151,
    },
    most_totals=64,
    largest_workgroup=512,
    most_unrolled_nodes=1200,
)
