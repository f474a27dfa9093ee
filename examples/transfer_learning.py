"""Train an encoder on the digits 0 to 4 with two heads, then teach it 5 to 9 from a few examples.

The encoder is frozen, its classifier is replaced, and its two blocks are unfrozen one after the other.
"""

import argparse

import numpy as np
from mnist import bundled_digits

from vktrace import layers, nn, optim
from vktrace.stages import AppliedLoss, FeatureSet, ModelGraph, ModelNode, Sampler

FEW = 250


def load_tasks():
    training, test = bundled_digits()
    pixels, digits = (np.concatenate(pair) for pair in zip(training, test, strict=True))
    held_out = np.arange(len(digits)) >= len(training.labels)
    few = np.random.default_rng(0).choice(np.flatnonzero((digits >= 5) & ~held_out), FEW, replace=False)
    data = FeatureSet("digits", {"pixels": pixels.astype(np.float32) / 255}, {"class": digits % 5})
    return data.with_splits(
        low=(digits < 5) & ~held_out,
        low_test=(digits < 5) & held_out,
        high=few,
        high_test=(digits >= 5) & held_out,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=6, help="for each of the four phases")
    epochs = parser.parse_args().epochs

    data = load_tasks()
    graph = ModelGraph(
        [
            data,
            ModelNode("lower", layers.Sequential(layers.Dense(96), nn.relu), data),
            ModelNode("upper", layers.Sequential(layers.Dense(48), nn.relu), "lower"),
            ModelNode("classifier", layers.Dense(5), "upper"),
            ModelNode("decoder", layers.Dense(784), "upper"),
            AppliedLoss("classify", optim.softmax_cross_entropy_with_integer_labels, "classifier"),
            AppliedLoss(
                "redraw", optim.sigmoid_binary_cross_entropy, "decoder", data.select("pixels"), weight=10
            ),
            AppliedLoss("accuracy", optim.accuracy, "classifier", weight=0),
        ],
        optimizer=optim.adam(2e-3),
    ).build()

    def train(title, split):
        graph.fit(Sampler("training", data, 50, split=split), epochs, progress=False)
        scores = graph.evaluate(Sampler("testing", data, 500, split=f"{split}_test"), "accuracy")
        print(f"{title}: {scores['accuracy']:.1%}")

    train("Digits 0 to 4, two heads", "low")

    graph.freeze("lower", "upper")
    graph.remove_node("redraw")
    graph.remove_node("decoder")
    # The new head starts from nothing, so it gets a higher rate than the encoder will.
    graph.replace_node("classifier", ModelNode("new classifier", layers.Dense(5), optimizer=optim.adam(1e-2)))
    train("Digits 5 to 9, encoder frozen", "high")

    for block in ("upper", "lower"):
        graph.unfreeze(block)
        train(f"Digits 5 to 9, {block} block unfrozen", "high")


if __name__ == "__main__":
    main()
