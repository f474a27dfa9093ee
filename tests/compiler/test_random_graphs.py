"""Random graphs on Vulkan against the reference.

RANDOM_GRAPHS sets how many to try, RANDOM_GRAPH_SEED which, and RANDOM_GRAPH_SHARDS into how many tests
they are split, for pytest-xdist.
"""

import os

import hypothesis
import pytest
from hypothesis import strategies as st

from tests.compiler.random_graphs import build_case, check_case

COUNT = int(os.environ.get("RANDOM_GRAPHS", "60"))
SEED = int(os.environ.get("RANDOM_GRAPH_SEED", "0"))
SHARDS = int(os.environ.get("RANDOM_GRAPH_SHARDS", "1"))


@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_graphs_match_the_reference(device, shard):
    # Hypothesis favours small numbers, so without an offset the shards would repeat each other.
    offset = (SEED * SHARDS + shard) << 32

    @hypothesis.seed(offset)
    @hypothesis.settings(
        max_examples=-(-COUNT // SHARDS),
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(seed=st.integers(offset, offset + 2**32 - 1), steps=st.integers(2, 14))
    def check(seed, steps):
        case = build_case(seed, steps, device.target.int64)
        hypothesis.note(f"Donating {case.donated} to {case.graph}")
        check_case(case, device)

    check()
