"""Read digits from their left and right halves: each half alone, and the two fused into one head."""

import argparse

import numpy as np
from mnist import bundled_digits, normalize

from vktrace import layers, nn, optim
from vktrace.stages import AppliedLoss, ConcatNode, FeatureSet, ModelGraph, ModelNode, Sampler


def load_halves():
    training, test = bundled_digits()
    images = normalize(np.concatenate([training.pixels, test.pixels])).reshape(-1, 28, 28)
    data = FeatureSet(
        "digits",
        features={"left": images[:, :, :14], "right": images[:, :, 14:]},
        targets={"digit": np.concatenate([training.labels, test.labels])},
    )
    return data.with_splits(train=slice(len(training.labels)), test=slice(len(training.labels), None))


def classifier(name, source, weight):
    """A head on `source`, with its loss and its accuracy."""
    head = ModelNode(f"{name} head", layers.Dense(10), source)
    return [
        head,
        AppliedLoss(f"{name} loss", optim.softmax_cross_entropy_with_integer_labels, head, weight=weight),
        AppliedLoss(f"{name} accuracy", optim.accuracy, head, weight=0),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--diagram", action="store_true", help="also print the graph as Mermaid")
    options = parser.parse_args()

    data = load_halves()
    encoder = layers.Sequential(layers.Flatten(), layers.Dense(64), nn.relu, layers.Dropout(0.2))
    graph = ModelGraph(
        [
            data,
            # A layer is only a description, so each node has weights of its own.
            ModelNode("left encoder", encoder, data.select("left")),
            ModelNode("right encoder", encoder, data.select("right")),
            ConcatNode("both", ["left encoder", "right encoder"]),
            *classifier("left", "left encoder", weight=0.3),
            *classifier("right", "right encoder", weight=0.3),
            *classifier("fused", "both", weight=1),
            Sampler("training", data, batch_size=100, split="train"),
            Sampler("testing", data, batch_size=500, split="test"),
        ],
        optimizer=optim.adam(3e-3),
    ).build()
    if options.diagram:
        print(graph.visualize(shapes=True, splits=True))

    graph.fit("training", options.epochs)
    scores = graph.evaluate("testing")
    for name in ("left", "right", "fused"):
        print(f"Test accuracy, {name}: {scores[f'{name} accuracy']:.1%}")


if __name__ == "__main__":
    main()
