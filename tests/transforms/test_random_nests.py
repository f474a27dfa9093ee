"""Random nests of control flow under `grad`, `jvp` and `vmap`, against JAX.

RANDOM_NESTS sets how many to try, RANDOM_GRAPH_SEED which, and RANDOM_GRAPH_SHARDS into how many tests
they are split, for pytest-xdist.
"""

import functools
import os

import jax
import pytest

import vktrace
from tests.compiler.fuzzing.reach import Unreached
from tests.lax import test_solvers as solvers
from tests.transforms.random_nests import build_nest, check_nest

COUNT = int(os.environ.get("RANDOM_NESTS", "12"))
SEED = int(os.environ.get("RANDOM_GRAPH_SEED", "0"))
SHARDS = int(os.environ.get("RANDOM_GRAPH_SHARDS", "1"))


@pytest.mark.filterwarnings("ignore::vktrace.RecompileWarning")
@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_nests_match_jax(shard):
    failures = {}
    for number in range(shard, COUNT, SHARDS):
        seed = (SEED << 32) + number
        try:
            check_nest(seed)
        except Exception as error:
            failures[seed] = error
        # JAX would otherwise keep every program mapped, until the process can map no more.
        if number // SHARDS % 50 == 49:
            jax.clear_caches()
    if failures:
        raise ExceptionGroup(f"The seeds {list(failures)} fail", list(failures.values())[:3])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::vktrace.RecompileWarning")
def test_random_nests_reach_every_rewrite_of_a_loops_gradient():
    """Each nest that reaches something new is also compared with JAX."""
    unreached = Unreached(
        [f"vktrace.transforms.{name}" for name in ("trails", "undoing", "sparse_sums", "pruning")]
    )
    # The nests hold no implicit solver. Those are compared with JAX where they are defined.
    with unreached.watching():
        vktrace.make_graph(functools.partial(solvers.to_second_order, vktrace, solvers.root))(
            solvers.A, solvers.B
        )
    # The first five are enough, until the generator changes.
    for seed in [94, 66, 60, 38, 5, *range(300)]:
        (function, arguments, _), before = build_nest(seed), len(unreached)
        with unreached.watching():
            vktrace.make_graph(functools.partial(function, vktrace))({**arguments, "kink": 0.0})
        if len(unreached) < before:
            check_nest(seed)
        if not unreached:
            break
    assert not unreached, f"No nest reached:\n{unreached}"
