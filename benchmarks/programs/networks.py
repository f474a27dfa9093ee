"""Layers, a loss and an optimiser that several programs share."""

import math
from collections.abc import Callable

import numpy as np
from cases import Case, Tolerance

from programs.kit import Array, Kit, Tree


def perceptron(layers: Tree, x: Array, activation: Callable[[Array], Array]) -> Array:
    *hidden, (last_weights, last_bias) = layers
    for weights, bias in hidden:
        x = activation(x @ weights + bias)
    return x @ last_weights + last_bias


def convolve(kit: Kit, images: Array, filters: Array, stride: int = 1, groups: int = 1) -> Array:
    return kit.lax.conv_general_dilated(
        images,
        filters.astype(images.dtype),
        window_strides=(stride, stride),
        padding="SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
    )


def standardize(kit: Kit, x: Array, axes: int | tuple[int, ...] = -1) -> Array:
    wide = x.astype(np.float32)
    centred = wide - wide.mean(axes, keepdims=True)
    return (centred * kit.lax.rsqrt(wide.var(axes, keepdims=True) + 1e-5)).astype(x.dtype)


def cross_entropy(kit: Kit, logits: Array, labels: Array) -> Array:
    log_probabilities = kit.nn.log_softmax(logits.astype(np.float32))
    return -kit.jnp.take_along_axis(log_probabilities, labels[..., None], axis=-1).mean()


def adam_tolerances(gradients: Tolerance) -> list[Tolerance]:
    """For a first step's loss, weights and two moments, given how closely the gradients agree."""

    def derived(rule: Callable[[float], float]) -> Tolerance:
        rounded = gradients.rounded and rule(gradients.rounded)
        return gradients._replace(exact=rule(gradients.exact), rounded=rounded)

    # That step moves each weight by its gradient's sign. An error of e flips about that share of the signs.
    weights = derived(lambda error: math.sqrt(error) / 4)
    squares = derived(lambda error: min(2 * error, 0.8))
    return [derived(lambda error: min(error, 2e-2)), weights, gradients, squares]


def adam_step(
    kit: Kit, loss: Callable[..., Array], weights: Tree, *batch: Array, gradients: Tolerance
) -> Case:
    """The first step of Adam, with the gradient clipped to a length of 1."""
    jnp, tree = kit.jnp, kit.jax.tree

    def step(weights: Tree, means: Tree, squares: Tree, *batch: Array) -> Tree:
        value, slopes = kit.jax.value_and_grad(loss)(weights, *batch)
        length = jnp.sqrt(sum(jnp.sum(slope * slope) for slope in tree.leaves(slopes)))
        slopes = tree.map(lambda slope: slope * jnp.minimum(1, 1 / length), slopes)
        means = tree.map(lambda old, slope: 0.9 * old + 0.1 * slope, means, slopes)
        squares = tree.map(lambda old, slope: 0.999 * old + 0.001 * slope * slope, squares, slopes)
        weights = tree.map(
            lambda old, mean, square: old - 1e-3 * mean / (jnp.sqrt(square) + 1e-8), weights, means, squares
        )
        # Clipping hides the gradient's length from the other results.
        return value + length, weights, means, squares

    moments = [tree.map(np.zeros_like, weights) for _ in range(2)]
    return kit.case(step, weights, *moments, *batch, tolerance=adam_tolerances(gradients))
