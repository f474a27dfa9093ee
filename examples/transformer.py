"""Train a tiny transformer to continue a count, then decode from it with a key-value cache."""

from functools import partial

import numpy as np

import vktrace as jax
import vktrace.numpy as jnp
from vktrace import lax, nn

VOCABULARY, LENGTH, WIDTH, HEADS = 10, 8, 16, 2


def initialise(generator):
    shapes = {
        "embed": (VOCABULARY, WIDTH),
        "position": (LENGTH, WIDTH),
        "qkv": (3, WIDTH, HEADS, WIDTH // HEADS),
        "mix": (HEADS, WIDTH // HEADS, WIDTH),
        "up": (WIDTH, 2 * WIDTH),
        "down": (2 * WIDTH, WIDTH),
    }
    return {name: generator.normal(0, 0.2, shape) for name, shape in shapes.items()}


def forward(params, tokens, cache, start):
    """Logits for `tokens`, which stand at `start` onwards, and the cache with them in it."""
    positions = start + jnp.arange(len(tokens))
    x = params["embed"][tokens] + params["position"][positions]
    qkv = jnp.einsum("td,cdhe->cthe", nn.standardize(x), params["qkv"])
    cache = lax.dynamic_update_slice_in_dim(cache, qkv[1:], start, axis=1)
    scores = jnp.einsum("the,she->hts", qkv[0], cache[0]) / (WIDTH // HEADS) ** 0.5
    weights = nn.softmax(jnp.where(jnp.arange(LENGTH) <= positions[:, None], scores, -jnp.inf))
    x += jnp.einsum("hts,she,hed->td", weights, cache[1], params["mix"])
    x += nn.gelu(nn.standardize(x) @ params["up"]) @ params["down"]
    return x @ params["embed"].T, cache


def empty_cache():
    return jnp.zeros((2, LENGTH, HEADS, WIDTH // HEADS))


def loss(params, tokens):
    logits, _ = jax.vmap(lambda row: forward(params, row, empty_cache(), 0))(tokens[:, :-1])
    return -jnp.take_along_axis(nn.log_softmax(logits), tokens[:, 1:, None], axis=-1).mean()


@jax.jit
def train(params, tokens):
    def step(params, _):
        value, grads = jax.value_and_grad(loss)(params, tokens)
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), value

    return lax.scan(step, params, length=25)


@partial(jax.jit, static_argnames="count")
def generate(params, first, count):
    def step(state, position):
        token, cache = state
        logits, cache = forward(params, token[None], cache, position)
        return (logits[0].argmax(), cache), token

    return lax.scan(step, (first, empty_cache()), jnp.arange(count))[1]


def main():
    counts = (np.arange(VOCABULARY)[:, None] + 3 * np.arange(LENGTH + 1)) % VOCABULARY
    params, losses = train(initialise(np.random.default_rng(0)), counts)
    tokens = generate(params, jnp.int32(1), count=LENGTH)
    print(f"loss {losses[0]:.2f} -> {losses[-1]:.2f}")
    print("counting in threes, modulo ten:", tokens)
    return params, losses, tokens


if __name__ == "__main__":
    main()
