"""A bidirectional LSTM classifier on padded sequences, trained with clipped Adam."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike


@partial(jax.tree_util.register_dataclass, data_fields=["params", "moments", "step"], meta_fields=["rate"])
@dataclasses.dataclass(frozen=True)
class TrainState:
    params: dict
    moments: tuple
    step: jax.Array
    rate: float = 1e-2


def encode(params, inputs: jax.Array, length: ArrayLike, reverse: bool) -> jnp.ndarray:
    def cell(state, item):
        (h, c), (t, x) = state, item
        i, f, g, o = jnp.split(jnp.concatenate([x, h]) @ params["w"] + params["b"], 4)
        c = jax.nn.sigmoid(f + 1) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        new = jax.nn.sigmoid(o) * jnp.tanh(c), c
        return jax.tree.map(partial(jnp.where, t < length), new, state), None

    steps = jnp.arange(len(inputs)), inputs
    return lax.scan(cell, (jnp.zeros(6),) * 2, steps, reverse=reverse, unroll=2)[0][0]


def loss(params, tokens, lengths, labels):
    with jax.named_scope("encoder"):
        inputs = jnp.take(params["embed"], tokens, axis=0)
        both = [jax.vmap(partial(encode, params, reverse=r))(inputs, lengths) for r in (False, True)]
    logits = jnp.hstack(both) @ params["out"]
    return -jnp.mean(jnp.sum(jax.nn.one_hot(labels, 3) * jax.nn.log_softmax(logits), axis=1))


@partial(jax.jit, donate_argnums=0)
def update(state, batch):
    value, grads = jax.value_and_grad(loss)(state.params, *batch)
    norm = jnp.sqrt(jax.tree.reduce(jnp.add, jax.tree.map(lambda g: jnp.vdot(g, g), grads)))
    grads = jax.tree.map(lambda g: g * jnp.minimum(1, 0.1 / norm), grads)
    step = state.step + 1
    m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state.moments[0], grads)
    v = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * jnp.square(g), state.moments[1], grads)

    def apply(p, m, v):
        return p - state.rate * (m / (1 - 0.9**step)) / (jnp.sqrt(v / (1 - 0.99**step)) + 1e-5)

    params = jax.tree.map(apply, state.params, m, v)
    return dataclasses.replace(state, params=params, moments=(m, v), step=step), value


def main():
    rng = np.random.default_rng(0)
    shapes = {"embed": (11, 4), "w": (10, 24), "b": (24,), "out": (12, 3)}
    params = {name: jnp.asarray(rng.normal(0, 0.4, shape)) for name, shape in shapes.items()}
    moments = tuple(jax.tree.map(jnp.zeros_like, params) for _ in range(2))
    state = TrainState(params, moments, jnp.zeros((), int))
    batch = rng.integers(0, 11, (5, 7)), np.array([7, 3, 1, 5, 6]), rng.integers(0, 3, 5)
    losses = []
    for _ in range(4):
        state, value = update(state, batch)
        losses.append(value.item())
    print("parameters:", sum(leaf.size for leaf in jax.tree.leaves(state.params)))
    return state, losses
