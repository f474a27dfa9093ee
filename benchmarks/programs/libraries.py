"""Two bare calls, and training steps written with Flax, Equinox and Optax. They run under real JAX only.

Each program imports its own libraries, which take seconds to load and which no other program needs.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from cases import Case, Tolerance

from programs.kit import Array, Kit, Tree
from programs.networks import adam_tolerances


def one_array(kit: Kit) -> Case:
    """The cost of a call with one small argument."""
    return kit.case(lambda x: x + 1, kit.normal(1024), tolerance=Tolerance(0.0))


def hundred_arrays(kit: Kit) -> Case:
    """The cost of a call with a hundred small arguments and results."""
    arrays = [kit.normal(1024) for _ in range(100)]
    return kit.case(lambda arrays: [x + 1 for x in arrays], arrays, tolerance=Tolerance(0.0))


def _adamw_step(
    kit: Kit, model: Callable[[Tree, Array], Array], weights: Tree, *batch: Array, gradients: Tolerance
) -> Case:
    import optax

    optimizer = optax.adamw(1e-3)

    def loss(weights: Tree, inputs: Array, labels: Array) -> Array:
        logits = model(weights, inputs).astype(np.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(weights: Tree, state: Tree, inputs: Array, labels: Array) -> Tree:
        value, slopes = kit.jax.value_and_grad(loss)(weights, inputs, labels)
        changes, state = optimizer.update(slopes, state, weights)
        return value, optax.apply_updates(weights, changes), state

    def parts(result: Tree) -> Tree:
        value, weights, (moments, *_) = result
        return value, weights, moments.mu, moments.nu

    # Biases start at zero, and that of attention's keys has no gradient but rounding errors.
    tolerances = adam_tolerances(gradients._replace(pooled=True))
    return kit.case(step, weights, optimizer.init(weights), *batch, tolerance=tolerances)._replace(
        parts=parts
    )


def linen_gpt_bf16(kit: Kit) -> Case:
    """An AdamW step of a six-layer GPT in Flax Linen."""
    from flax import linen

    batch, length, width, depth, vocabulary = kit.size((8, 1024, 768, 6, 8192), (1, 32, 48, 1, 64))
    dtype = kit.jnp.bfloat16

    class Decoder(linen.Module):
        @linen.compact
        def __call__(self, tokens: Array) -> Array:
            causal = linen.make_causal_mask(tokens)
            x = linen.Embed(vocabulary, width, dtype=dtype)(tokens)
            for _ in range(depth):
                attention = linen.MultiHeadDotProductAttention(num_heads=12, dtype=dtype)
                x = x + attention(linen.LayerNorm(dtype=dtype)(x), mask=causal)
                hidden = linen.Dense(4 * width, dtype=dtype)(linen.LayerNorm(dtype=dtype)(x))
                x = x + linen.Dense(width, dtype=dtype)(linen.gelu(hidden))
            return linen.Dense(vocabulary, dtype=dtype)(x)

    model, tokens = Decoder(), kit.integers(batch, length, below=vocabulary)
    weights = kit.jax.jit(model.init)(kit.random.key(0), tokens)
    return _adamw_step(
        kit, model.apply, weights, tokens, np.roll(tokens, 1, axis=1), gradients=Tolerance(5e-2)
    )


def nnx_convnet(kit: Kit) -> Case:
    """An AdamW step of a small convolutional network in Flax NNX, on 256 images of 28 x 28."""
    from flax import nnx

    class Classifier(nnx.Module):
        def __init__(self, rngs: Any) -> None:
            self.lower = nnx.Conv(1, 32, kernel_size=(3, 3), rngs=rngs)
            self.upper = nnx.Conv(32, 64, kernel_size=(3, 3), rngs=rngs)
            self.dense = nnx.Linear(7 * 7 * 64, 256, rngs=rngs)
            self.head = nnx.Linear(256, 10, rngs=rngs)

        def __call__(self, images: Array) -> Array:
            x = nnx.max_pool(nnx.relu(self.lower(images)), window_shape=(2, 2), strides=(2, 2))
            x = nnx.max_pool(nnx.relu(self.upper(x)), window_shape=(2, 2), strides=(2, 2))
            return self.head(nnx.relu(self.dense(x.reshape(x.shape[0], -1))))

    definition, weights = nnx.split(Classifier(nnx.Rngs(0)))

    def classify(weights: Tree, images: Array) -> Array:
        return nnx.merge(definition, weights)(images)

    batch = kit.size(256, 2)
    images, labels = kit.normal(batch, 28, 28, 1), kit.integers(batch, below=10)
    return _adamw_step(kit, classify, weights, images, labels, gradients=Tolerance(2e-3, 5e-2))


def equinox_gru(kit: Kit) -> Case:
    """An AdamW step of a GRU in Equinox, which classifies 64 sequences of 200 steps."""
    import equinox

    batch, length, width = kit.size((64, 200, 128), (2, 9, 8))
    cell_key, head_key = kit.random.split(kit.random.key(0))
    modules = equinox.nn.GRUCell(16, width, key=cell_key), equinox.nn.Linear(width, 10, key=head_key)
    weights, static = equinox.partition(modules, equinox.is_array)

    def classify(weights: Tree, sequences: Array) -> Array:
        cell, head = equinox.combine(weights, static)

        def read(sequence: Array) -> Array:
            last, _ = kit.lax.scan(lambda state, x: (cell(x, state), None), kit.jnp.zeros(width), sequence)
            return head(last)

        return kit.jax.vmap(read)(sequences)

    sequences, labels = kit.normal(batch, length, 16), kit.integers(batch, below=10)
    return _adamw_step(kit, classify, weights, sequences, labels, gradients=Tolerance(1e-4, 5e-3))
