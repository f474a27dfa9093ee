"""Learning from tables, graphs and clouds of points."""

from cases import Case, Tolerance

from programs.kit import Array, Kit, Tree
from programs.networks import adam_step, cross_entropy, perceptron


def mlp_train(kit: Kit) -> Case:
    """An Adam step of a perceptron with three hidden layers of 2,048 units."""
    batch, width = kit.size((4096, 2048), (16, 32))

    def loss(layers: Tree, features: Array, labels: Array) -> Array:
        return cross_entropy(kit, perceptron(layers, features, kit.nn.gelu), labels)

    layers = kit.dense_layers(512, width, width, width, 100)
    features, labels = kit.normal(batch, 512), kit.integers(batch, below=100)
    return adam_step(kit, loss, layers, features, labels, gradients=Tolerance(1e-4, 5e-3))


def gnn_train(kit: Kit) -> Case:
    """An Adam step of three layers of graph attention, over a million edges."""
    nn, ops = kit.nn, kit.jax.ops
    nodes, edges = kit.size((100_000, 1_000_000), (50, 200))
    width, classes = 64, 7

    def loss(weights: Tree, x: Array, senders: Array, receivers: Array, labels: Array) -> Array:
        *layers, head = weights
        for projection, attention in layers:
            messages = x @ projection
            sent, received = messages @ attention[:, 0], messages @ attention[:, 1]
            scores = nn.leaky_relu(sent[senders] + received[receivers])
            peaks = ops.segment_max(kit.lax.stop_gradient(scores), receivers, nodes)
            shares = kit.jnp.exp(scores - peaks[receivers])
            shares = shares / ops.segment_sum(shares, receivers, nodes)[receivers]
            x = nn.elu(ops.segment_sum(messages[senders] * shares[:, None], receivers, nodes))
        return cross_entropy(kit, x @ head, labels)

    weights = [
        *((kit.matrix(width, width), kit.matrix(width, 2)) for _ in range(3)),
        kit.matrix(width, classes),
    ]
    graph = kit.normal(nodes, width), kit.integers(edges, below=nodes), kit.integers(edges, below=nodes)
    labels = kit.integers(nodes, below=classes)
    # Rounding moves some scores across the corner of `leaky_relu`.
    return adam_step(kit, loss, weights, *graph, labels, gradients=Tolerance(5e-3, 1e-1))


def kmeans(kit: Kit) -> Case:
    """Five rounds of Lloyd's algorithm, with 128 centres among 500,000 points."""
    jnp = kit.jnp
    count, clusters = kit.size((500_000, 128), (200, 4))

    def cluster(points: Array, centres: Array) -> Array:
        def improve(_: Array, centres: Array) -> Array:
            distances = ((points[:, None] - centres[None]) ** 2).sum(-1)
            nearest = jnp.argmin(distances, axis=1)
            totals = kit.jax.ops.segment_sum(points, nearest, clusters)
            return totals / jnp.maximum(jnp.bincount(nearest, length=clusters), 1)[:, None]

        return kit.lax.fori_loop(0, 5, improve, centres)

    # A point that is as near to two centres may go to either, which moves others in the next round.
    return kit.case(cluster, kit.normal(count, 32), kit.normal(clusters, 32), tolerance=Tolerance(1e-2))


def nearest_neighbours(kit: Kit) -> Case:
    """The ten largest inner products of each of 1,024 queries with 200,000 vectors."""
    asked, stored = kit.size((1024, 200_000), (4, 300))

    def search(queries: Array, vectors: Array) -> Array:
        scores, _ = kit.lax.top_k(queries @ vectors.T, 10)
        return scores

    return kit.case(search, kit.normal(asked, 128), kit.normal(stored, 128), tolerance=Tolerance(1e-5, 1e-3))
