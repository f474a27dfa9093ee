"""Random graphs on Vulkan against the reference.

RANDOM_GRAPHS sets how many to try, RANDOM_GRAPH_SEED which, and RANDOM_GRAPH_SHARDS into how many tests
they are split, for pytest-xdist. A failure names its seed, which `build_case` turns into the graph again.
"""

import os

import pytest

from tests.compiler.fuzzing.cases import build_case, check_case

COUNT = int(os.environ.get("RANDOM_GRAPHS", "24"))
SEED = int(os.environ.get("RANDOM_GRAPH_SEED", "0"))
SHARDS = int(os.environ.get("RANDOM_GRAPH_SHARDS", "4"))


@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_graphs_match_the_reference(device, shard):
    first, failures = (SEED + 1) * 10**6, []
    for seed in range(first + shard, first + COUNT, SHARDS):
        try:
            check_case(build_case(seed, device.target), device)
        except Exception as error:
            failures.append(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split()):.300}")
    assert not failures, "\n".join(failures)
