"""Recommendation and tree ensembles."""

import numpy as np
from cases import Case, Tolerance

from programs.kit import Array, Kit, Tree
from programs.networks import perceptron


def dlrm_grad(kit: Kit) -> Case:
    """The gradient of a click model with 26 tables of embeddings, whose pairs interact by inner products."""
    jnp, nn = kit.jnp, kit.nn
    batch, tables, rows, width, hidden = kit.size((8192, 26, 50_000, 32, 512), (8, 3, 10, 4, 16))
    first, second = np.triu_indices(tables + 1, k=1)

    def loss(weights: Tree, counts: Array, categories: Array, clicks: Array) -> Array:
        dense = nn.relu(perceptron(weights["bottom"], jnp.log1p(counts), nn.relu))
        looked_up = [table[categories[:, column]] for column, table in enumerate(weights["tables"])]
        features = jnp.stack([dense, *looked_up], axis=1)
        pairs = jnp.einsum("bid,bjd->bij", features, features)[:, first, second]
        logits = perceptron(weights["top"], jnp.concatenate([dense, pairs], axis=1), nn.relu)[:, 0]
        return -jnp.mean(clicks * nn.log_sigmoid(logits) + (1 - clicks) * nn.log_sigmoid(-logits))

    weights = {
        "tables": [kit.normal(rows, width, scale=width**-0.5) for _ in range(tables)],
        "bottom": kit.dense_layers(13, hidden, hidden // 2, width),
        "top": kit.dense_layers(width + len(first), hidden, hidden // 2, 1),
    }
    # Popularity follows a power law.
    categories = ((kit.rng.zipf(1.2, (batch, tables)) - 1) % rows).astype(np.int32)
    examples = np.exp(kit.normal(batch, 13)), categories, (kit.uniform(batch) < 0.25).astype(np.float32)
    # Rounding switches some units of each ReLU.
    tolerances = [Tolerance(1e-5, 2e-3), Tolerance(5e-3, 1e-1)]
    return kit.case(kit.jax.value_and_grad(loss), weights, *examples, tolerance=tolerances)


def boosted_trees(kit: Kit) -> Case:
    """The predictions of 500 trees of depth 8 for 100,000 rows, some of whose values are missing."""
    jax, jnp = kit.jax, kit.jnp
    rows, trees, depth = kit.size((100_000, 500, 8), (20, 5, 3))
    columns, splits = 50, 2**depth - 1

    def walk(tree: Tree, row: Array) -> Array:
        node = jnp.int32(0)
        for _ in range(depth):
            value = row[tree["column"][node]]
            right = jnp.where(jnp.isnan(value), tree["missing_right"][node], value >= tree["threshold"][node])
            node = 2 * node + 1 + right
        return tree["leaf"][node - splits]

    def predict(forest: Tree, row: Array) -> Array:
        return kit.nn.sigmoid(jax.vmap(walk, in_axes=(0, None))(forest, row).sum())

    forest = {
        "column": kit.integers(trees, splits, below=columns),
        "threshold": kit.normal(trees, splits, scale=0.7),
        "missing_right": kit.uniform(trees, splits) < 0.5,
        "leaf": kit.normal(trees, splits + 1, scale=0.05),
    }
    table = kit.normal(rows, columns)
    table[kit.uniform(rows, columns) < 0.05] = np.nan
    return kit.case(jax.vmap(predict, in_axes=(None, 0)), forest, table, tolerance=Tolerance(1e-5))
