"""Random targets, each of which asks no more of a device than its own does."""

import random
from dataclasses import replace

from tests.compiler.fuzzing import ordering
from vktrace.compiler.device_model import H100
from vktrace.compiler.target import MatrixShape, Target

# Every feature, for programs that are compiled and not run.
RICHEST = Target(
    max_invocations=1024,
    shared_bytes=48 << 10,
    memory_bytes=80 << 30,
    cores=132,
    subgroup_size=32,
    int64=True,
    float64=True,
    float_atomics=True,
    preserves_nan=True,
    preserves_nan_in_float64=True,
    rounds_float16=True,
    fuses_multiply_add=True,
    matrix_shapes=tuple(
        MatrixShape(*shape, dtype)
        for shape in [(16, 16, 16), (16, 8, 16), (8, 8, 8)]
        for dtype in ("float16", "bfloat16")
    ),
    workgroup_matrices=True,
)


def _random_model(rng):
    """Costs change the choices, and must never change a result."""
    options = {
        "bytes_per_addition": [0.02, 4.0],
        "dispatch_time": [0.01, 50.0],
        "invocations_per_core": [256, 2048],
        "usual_workgroup": [128, 512],
        "lanes": [16, 64],
        "most_row_elements": [16, 64],
        "small_size": [64, 4096],
        "largest_sibling": [16],
        "smallest_vector_map": [16],
        "most_cost_to_stretch": [0, 100],
        "most_thin_flops": [1 << 12, 1 << 18],
        "shortest_part": [256],
        **ordering.MODEL_OPTIONS,
        "barrier_time": [0, 10.0],
        "operation_latency": [0, 0.02],
        "longest_short_axis": [1, 4],
        "fewest_serial_rows": [1],
    }
    # Otherwise a convolution in phases, or all pairs of two sets, would be too large to check.
    usual = replace(H100, least_phased_multiplications=1000, fewest_pairs=256)
    return replace(
        usual, **{name: rng.choice(values) for name, values in options.items() if rng.random() < 0.2}
    )


def random_target(rng, own):
    """It draws the same numbers whatever `own` is."""

    def keeps(chance=0.75):
        return rng.random() < chance

    tier = rng.choice([None, "registers", "khr", "khr", "nv2", "nv2"])
    has_subgroups, has_matrices = keeps(0.85), keeps(0.9)
    shapes = own.matrix_shapes if has_subgroups and has_matrices else ()
    largest = rng.choice([8**3, 16 * 8 * 16, *[32**3] * 4])
    shapes = tuple(shape for shape in shapes if shape.m * shape.n * shape.k <= largest)
    target = replace(
        own,
        max_invocations=min(own.max_invocations, rng.choice([128, 192, 256, 448, 512, 896, 1024, 1024])),
        shared_bytes=min(own.shared_bytes, rng.choice([16, 16, 24, 32, 48]) << 10),
        # No device allows so few, but only then does a small grid fold into its second dimension.
        max_groups_x=min(own.max_groups_x, rng.choice([7, 65535, 65535, 65535])),
        cores=rng.choice([1, 4, 16, 40, 132]),
        subgroup_size=own.subgroup_size if has_subgroups else None,
        float_atomics=keeps() and own.float_atomics,
        preserves_nan=keeps(0.9) and own.preserves_nan,
        rounds_float16=keeps() and own.rounds_float16,
        matrix_shapes=shapes,
        workgroup_matrices=own.workgroup_matrices and tier != "khr" and bool(shapes),
        deterministic=keeps(0.2),
        preferred_matmul=tier,
    )
    return own if keeps(0.2) else replace(target, model=_random_model(random.Random(str(rng.getstate()))))
