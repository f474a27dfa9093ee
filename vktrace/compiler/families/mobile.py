"""Apple's and Qualcomm's families. Their compilers give no cycles, so instructions stand for those."""

from vktrace.compiler.families.base import FEW_REGISTERS, SMALL_SUBMISSIONS, Specimen, estimated

# M1. Neither MoltenVK nor Mesa offers its matrices.
APPLE = estimated(
    "apple",
    Specimen(cores=8, gigabytes_per_second=68, teraflops=2.6, registers_per_core=52 << 10),
    registers={
        (128, 128, 8, 8, 8): 51,
        (128, 64, 16, 8, 4): 53,
        (64, 64, 16, 8, 4): 54,
        (64, 64, 16, 4, 4): 61,
        (32, 32, 16, 4, 4): 68,
        (32, 32, 8, 4, 4): 77,
    },
    most_totals=64,
    largest_workgroup=512,
)
# Adreno 740.
ADRENO = estimated(
    "adreno",
    Specimen(cores=6, gigabytes_per_second=67, teraflops=2.1),
    registers={
        (64, 64, 8, 8, 4): 29,
        (64, 64, 16, 4, 4): 27,
        (32, 32, 16, 4, 4): 30,
        (32, 32, 8, 4, 4): 37,
    },
    subgroup_size=64,
    **FEW_REGISTERS,
    **SMALL_SUBMISSIONS,
)
