"""Data-parallel training on MNIST, in a plain loop: mpiexec -n 2 python examples/mnist_data_parallel.py"""

import argparse
import os
from pathlib import Path

import numpy as np
from mnist import bundled_digits, normalize, read_digits
from tqdm import tqdm

import vktrace
from vktrace import distributed, layers, nn, optim

model = layers.Sequential(layers.Dense(128), nn.relu, layers.Dense(10))
optimizer = optim.sgd(0.05, momentum=0.9)


@vktrace.jit
@vktrace.grad
def gradient(params, state, x, labels):
    logits, _ = model.apply(params, state, x)
    return optim.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@vktrace.jit
def update(params, optimizer_state, gradients):
    updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
    return optim.apply_updates(params, updates), optimizer_state


@vktrace.jit
def count_correct(params, state, x, labels):
    return optim.accuracy(model.apply(params, state, x)[0], labels).sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("MNIST_DIR") or None, metavar="DIR")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batch", type=int, default=50, help="for each rank")
    options = parser.parse_args()
    leads = distributed.rank() == 0

    folder = options.data
    training, test = (
        (read_digits(folder, "train"), read_digits(folder, "t10k")) if folder else bundled_digits()
    )
    params, state = distributed.broadcast(model.init(vktrace.random.key(0), normalize(training.pixels[:1])))
    optimizer_state = optimizer.init(params)

    # All ranks shuffle alike, and each takes its own rows of every batch.
    rng, count, size = np.random.default_rng(0), len(training.labels), options.batch * distributed.size()
    batches = [
        rng.permutation(count)[: count - count % size].reshape(-1, size) for _ in range(options.epochs)
    ]
    for rows in tqdm(np.concatenate(batches), unit="step", disable=not leads):
        own = distributed.shard(rows)
        gradients = gradient(params, state, normalize(training.pixels[own]), training.labels[own])
        params, optimizer_state = update(params, optimizer_state, distributed.all_mean(gradients))

    pixels, labels = distributed.shard(test, drop_remainder=False)
    correct = distributed.all_sum(count_correct(params, state, normalize(pixels), labels))
    if leads:
        print(f"Ranks: {distributed.size()}, the first on {correct.device.name}")
        print(f"Test accuracy: {float(correct) / len(test.labels):.2%}")


if __name__ == "__main__":
    main()
