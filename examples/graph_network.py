"""A graph network finds two communities from one labelled node in each, passing messages by segment sums."""

import numpy as np

import vktrace as jax
import vktrace.numpy as jnp

NODES = 40
COMMUNITY = np.arange(NODES) * 2 // NODES
LABELLED = np.array([0, NODES - 1])


def random_edges(generator):
    chance = np.where(COMMUNITY[:, None] == COMMUNITY, 0.35, 0.02)
    upper = np.triu(generator.random((NODES, NODES)) < chance)
    return np.nonzero(upper | upper.T | np.eye(NODES, dtype=bool))


def predict(params, senders, receivers):
    degree = jax.ops.segment_sum(jnp.ones(len(senders)), receivers, num_segments=NODES)

    def neighbours_mean(features):
        return jax.ops.segment_sum(features[senders], receivers, num_segments=NODES) / degree[:, None]

    hidden = jnp.tanh(neighbours_mean(params["embed"]))
    return jax.nn.log_softmax(neighbours_mean(neighbours_mean(hidden) @ params["out"]))


@jax.jit
def train_step(params, edges):
    def loss(params):
        scores = predict(params, *edges)
        return -scores[LABELLED, COMMUNITY[LABELLED]].mean(), jnp.mean(scores.argmax(-1) == COMMUNITY)

    (value, accuracy), grads = jax.value_and_grad(loss, has_aux=True)(params)
    return jax.tree.map(lambda p, g: p - 0.5 * g, params, grads), value, accuracy


def main():
    generator = np.random.default_rng(0)
    edges = jax.device_put(random_edges(generator))
    params = {"embed": generator.normal(0, 0.3, (NODES, 8)), "out": generator.normal(0, 0.3, (8, 2))}
    for step in range(61):
        params, loss, accuracy = train_step(params, edges)
        if step % 20 == 0:
            print(f"step {step:2d}: loss {loss:.2f}, {accuracy:.0%} of all nodes right")
    return params, loss, accuracy


if __name__ == "__main__":
    main()
