"""Intel's families. A core is an Xe-core, which older chips call a dual subslice.

A subgroup has a fixed number of bytes in registers, so a wide one leaves each invocation few.
"""

from typing import Any

from vktrace.compiler.families.base import FEW_REGISTERS, Specimen, estimated

_SIZES: dict[str, Any] = FEW_REGISTERS | {"subgroup_size": 16}

# Iris Xe. It has no matrix units, and Mesa 25.0 takes minutes to compile the matrices that it advertises.
XE = estimated(
    "intel-xe",
    Specimen(cores=6, gigabytes_per_second=68, teraflops=2.1, registers_per_core=112 << 10),
    registers={
        (128, 128, 8, 8, 4): 12748,
        (128, 64, 8, 8, 4): 13110,
        (64, 64, 8, 8, 4): 12547,
        (64, 64, 8, 4, 4): 15140,
        (32, 32, 16, 4, 4): 16723,
        (32, 32, 8, 4, 4): 15702,
    },
    **_SIZES,
)
# A770. ggml found that its matrices make products slower.
ARC_A = estimated(
    "intel-arc-a",
    Specimen(cores=32, gigabytes_per_second=560, teraflops=17, registers_per_core=128 << 10),
    registers={
        (128, 128, 8, 8, 4): 12666,
        (128, 64, 8, 8, 4): 13310,
        (64, 64, 8, 8, 4): 11446,
        (64, 64, 8, 4, 4): 15610,
        (32, 32, 16, 4, 4): 17498,
        (32, 32, 8, 4, 4): 14664,
    },
    **_SIZES,
)
# B580.
ARC_B = estimated(
    "intel-arc-b",
    Specimen(
        cores=20, gigabytes_per_second=456, teraflops=13.7, matrix_teraflops=110, registers_per_core=128 << 10
    ),
    registers={
        (128, 128, 8, 8, 4): 9884,
        (128, 64, 8, 8, 4): 9697,
        (64, 64, 8, 8, 4): 9289,
        (64, 64, 8, 4, 4): 12247,
        (32, 32, 16, 4, 4): 12772,
        (32, 32, 8, 4, 4): 10987,
    },
    matrices={
        (128, 64, 64, 16, 16): 9600,
        (128, 128, 16, 32, 16): 16818,
        (128, 64, 32, 16, 16): 15408,
        (64, 64, 32, 16, 16): 15424,
        (32, 32, 32, 16, 16): 16387,
    },
    **(_SIZES | {"decoding": (2, 2, 256), "depthwise_strip": (2, 16)}),
)
