"""Models of sequences."""

import numpy as np
from cases import Case, Tolerance

from programs.kit import Array, Kit, Tree
from programs.networks import adam_step, cross_entropy, perceptron, standardize


def transformer_train(kit: Kit) -> Case:
    """An Adam step of a six-layer decoder whose attention is written out, with dropout."""
    jnp, nn, random = kit.jnp, kit.nn, kit.random
    batch, length, width, depth = kit.size((32, 256, 384, 6), (2, 32, 48, 1))
    heads, vocabulary, kept = 6, 512, 0.9

    def attend(block: Tree, x: Array, key: Array) -> Array:
        queries, keys, values = (
            third.reshape(batch, length, heads, -1).transpose(0, 2, 1, 3)
            for third in jnp.split(x @ block["qkv"], 3, axis=-1)
        )
        causal = jnp.tril(jnp.ones((length, length), bool))
        scores = queries @ keys.swapaxes(-1, -2) / np.float32(width // heads) ** 0.5
        shares = nn.softmax(jnp.where(causal, scores, -jnp.inf))
        shares = jnp.where(random.bernoulli(key, kept, shares.shape), shares / kept, 0)
        return (shares @ values).transpose(0, 2, 1, 3).reshape(batch, length, width) @ block["merge"]

    def loss(weights: Tree, tokens: Array, key: Array) -> Array:
        x = weights["embedding"][tokens]
        for block, block_key in zip(weights["blocks"], random.split(key, depth), strict=True):
            x = x + attend(block, standardize(kit, x), block_key)
            x = x + perceptron(block["perceptron"], standardize(kit, x), nn.gelu)
        return cross_entropy(kit, standardize(kit, x) @ weights["head"], jnp.roll(tokens, -1, axis=1))

    weights = {
        "embedding": kit.normal(vocabulary, width),
        "blocks": [
            {
                "qkv": kit.matrix(width, 3 * width),
                "merge": kit.matrix(width, width),
                "perceptron": kit.dense_layers(width, 4 * width, width),
            }
            for _ in range(depth)
        ],
        "head": kit.matrix(width, vocabulary),
    }
    tokens = kit.integers(batch, length, below=vocabulary)
    return adam_step(kit, loss, weights, tokens, random.PRNGKey(0), gradients=Tolerance(1e-4, 1e-2))


def llama_train_bf16(kit: Kit) -> Case:
    """An Adam step of a Llama with grouped queries, whose eight layers are a `scan`."""
    jnp, lax, nn = kit.jnp, kit.lax, kit.nn
    batch, length, width, depth, vocabulary = kit.size((4, 2048, 1024, 8, 32000), (1, 32, 128, 2, 256))
    head_size = 64

    def rms_norm(x: Array) -> Array:
        power = jnp.mean(jnp.square(x.astype(np.float32)), axis=-1, keepdims=True)
        return (x * lax.rsqrt(power + 1e-6)).astype(x.dtype)

    def rotate(x: Array) -> Array:
        periods = 10000 ** (jnp.arange(0, head_size, 2) / head_size)
        angles = (jnp.arange(length)[:, None] / periods)[:, None]
        real, imaginary = jnp.split(x, 2, axis=-1)
        halves = [
            real * jnp.cos(angles) - imaginary * jnp.sin(angles),
            real * jnp.sin(angles) + imaginary * jnp.cos(angles),
        ]
        return jnp.concatenate(halves, axis=-1).astype(x.dtype)

    def by_head(x: Array) -> Array:
        return x.reshape(batch, length, -1, head_size)

    def layer(x: Array, own: Tree) -> tuple[Array, None]:
        normed = rms_norm(x)
        keys, values = jnp.split(by_head(normed @ own["keys_values"]), 2, axis=2)
        queries = by_head(normed @ own["queries"])
        attended = nn.dot_product_attention(rotate(queries), rotate(keys), values, is_causal=True)
        x = x + attended.reshape(batch, length, width) @ own["merge"]
        normed = rms_norm(x)
        return x + (nn.silu(normed @ own["gate"]) * (normed @ own["up"])) @ own["down"], None

    def loss(weights: Tree, tokens: Array) -> Array:
        narrow = kit.jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), weights)
        x, _ = lax.scan(layer, narrow["embedding"][tokens], narrow["layers"])
        return cross_entropy(kit, rms_norm(x) @ narrow["embedding"].T, jnp.roll(tokens, -1, axis=1))

    embedding = kit.normal(vocabulary, width, scale=0.05)
    layers = {name: kit.matrix(depth, width, width) for name in ("queries", "keys_values", "merge")}
    layers |= {name: kit.matrix(depth, width, 3 * width) for name in ("gate", "up")}
    layers["down"] = kit.matrix(depth, 3 * width, width)
    weights, tokens = {"embedding": embedding, "layers": layers}, kit.integers(batch, length, below=256)
    return adam_step(kit, loss, weights, tokens, gradients=Tolerance(1e-1))


def lstm_train(kit: Kit) -> Case:
    """An Adam step of an LSTM over 128 characters."""
    jnp, nn = kit.jnp, kit.nn
    length, batch, width = kit.size((128, 64, 512), (4, 2, 8))
    alphabet = 256

    def loss(weights: Tree, text: Array) -> Array:
        def cell(state: Tree, x: Array) -> Tree:
            hidden, memory = state
            gates = jnp.concatenate([x, hidden], axis=-1) @ weights["gates"]
            write, keep, candidate, show = jnp.split(gates, 4, axis=-1)
            memory = nn.sigmoid(keep + 1) * memory + nn.sigmoid(write) * jnp.tanh(candidate)
            hidden = nn.sigmoid(show) * jnp.tanh(memory)
            return (hidden, memory), hidden

        blank = jnp.zeros((batch, width))
        _, outputs = kit.lax.scan(cell, (blank, blank), weights["embedding"][text])
        return cross_entropy(kit, outputs @ weights["head"], jnp.roll(text, -1, axis=0))

    weights = {
        "embedding": kit.normal(alphabet, width),
        "gates": kit.matrix(2 * width, 4 * width),
        "head": kit.matrix(width, alphabet),
    }
    text = kit.integers(length, batch, below=alphabet)
    return adam_step(kit, loss, weights, text, gradients=Tolerance(1e-4, 5e-3))


def ssm_grad(kit: Kit) -> Case:
    """The gradient of a gated linear recurrence, which is an `associative_scan`."""
    shape = kit.size((8, 2048, 1024), (1, 16, 8))

    def compose(earlier: Tree, later: Tree) -> Tree:
        (first_decay, first_input), (second_decay, second_input) = earlier, later
        return first_decay * second_decay, second_decay * first_input + second_input

    def energy(gates: Array, inputs: Array) -> Array:
        _, states = kit.lax.associative_scan(compose, (kit.nn.sigmoid(gates), inputs), axis=1)
        return kit.jnp.sum(states**2)

    gradient = kit.jax.grad(energy, argnums=(0, 1))
    return kit.case(gradient, kit.normal(*shape), kit.normal(*shape), tolerance=Tolerance(1e-5))
