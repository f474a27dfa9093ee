"""JAX's trees in a job of one rank. test_mpi.py has them in a job of two."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from vktrace import distributed
from vktrace.errors import DTypeError, UnsupportedError


def test_jax_arrays_stay_jax_arrays_in_their_containers():
    state = nnx.state(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
    assert distributed.all_mean(state) is state
    gathered = distributed.all_gather(state)
    assert isinstance(gathered["kernel"][...], jax.Array) and gathered["kernel"].shape == (1, 2, 3)
    total = distributed.all_sum([jnp.array([True, False]), 2.5, np.ones(2)])
    assert [(isinstance(x, jax.Array), x.dtype, x.tolist()) for x in total] == [
        (True, np.int32, [1, 0]),
        (True, np.float32, 2.5),
        (True, np.float32, [1, 1]),
    ]


@pytest.mark.parametrize(
    ("exchange", "kind", "message"),
    [
        (lambda: jax.jit(distributed.all_sum)(1.0), UnsupportedError, "cannot run inside jit"),
        (lambda: distributed.all_sum(jnp.ones(2, jnp.float8_e5m2)), UnsupportedError, "float8_e5m2"),
        (lambda: distributed.all_sum(jax.random.key(0)), DTypeError, "A sum over the ranks"),
    ],
)
def test_what_cannot_be_exchanged_is_refused(exchange, kind, message):
    with pytest.raises(kind, match=message):
        exchange()
