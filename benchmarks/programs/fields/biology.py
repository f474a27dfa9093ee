"""Bioinformatics and neuroscience."""

import numpy as np
from cases import Case, Tolerance

from programs.kit import Array, Kit, Tree
from programs.networks import cross_entropy


def smith_waterman(kit: Kit) -> Case:
    """The best local alignments of one protein with 4,096 others, with affine gaps, by antidiagonals."""
    jnp = kit.jnp
    proteins, query_length, length = kit.size((4096, 256, 350), (3, 7, 9))
    amino_acids, opening, extension = 20, 11, 1

    def shift(diagonal: Array) -> Array:
        return jnp.pad(diagonal[:-1], (1, 0))

    def align(scores: Array, query: Array, subject: Array) -> Array:
        def sweep(state: Tree, number: Array) -> Tree:
            older, previous, across, down, best = state
            columns = number - jnp.arange(query_length)
            inside = (columns >= 0) & (columns < length)
            matched = shift(older) + scores[query, subject[jnp.clip(columns, 0, length - 1)]]
            across = jnp.maximum(previous - opening, across - extension)
            down = shift(jnp.maximum(previous - opening, down - extension))
            current = jnp.where(inside, jnp.maximum(jnp.maximum(matched, 0), jnp.maximum(across, down)), 0)
            return (previous, current, across, down, jnp.maximum(best, current.max())), None

        blank = jnp.zeros(query_length, np.int32)
        start = blank, blank, blank, blank, jnp.int32(0)
        return kit.lax.scan(sweep, start, jnp.arange(query_length + length - 1))[0][-1]

    halves = kit.integers(amino_acids, amino_acids, below=3)
    scores = halves + halves.T - 3 + 7 * np.eye(amino_acids, dtype=np.int32)
    sequences = (
        kit.integers(query_length, below=amino_acids),
        kit.integers(proteins, length, below=amino_acids),
    )
    return kit.case(
        kit.jax.vmap(align, in_axes=(None, None, 0)), scores, *sequences, tolerance=Tolerance(0.0)
    )


def spiking_grad(kit: Kit) -> Case:
    """The surrogate gradient of a layer of leaky integrate-and-fire neurons, over 100 time steps."""
    jax, jnp = kit.jax, kit.jnp
    steps, batch, channels, neurons = kit.size((100, 256, 700, 512), (8, 2, 40, 16))
    classes, synapse_decay, membrane_decay = 20, 0.8, 0.9

    @jax.custom_jvp
    def fire(excess: Array) -> Array:
        return (excess > 0).astype(np.float32)

    @fire.defjvp
    def fast_sigmoid_slope(primals: Tree, tangents: Tree) -> Tree:
        return fire(primals[0]), tangents[0] / (1 + 10 * jnp.abs(primals[0])) ** 2

    def loss(weights: Tree, events: Array, labels: Array) -> Array:
        def tick(state: Tree, arriving: Array) -> Tree:
            current, voltage, readout = state
            spikes = fire(voltage - 1)
            current = synapse_decay * current + arriving.astype(np.float32) @ weights["hidden"]
            voltage = (membrane_decay * voltage + current) * (1 - kit.lax.stop_gradient(spikes))
            readout = membrane_decay * readout + spikes @ weights["readout"]
            return (current, voltage, readout), (readout, spikes)

        rest = jnp.zeros((batch, neurons))
        _, (readouts, spikes) = kit.lax.scan(tick, (rest, rest, jnp.zeros((batch, classes))), events)
        return cross_entropy(kit, readouts.mean(axis=0), labels) + 1e-3 * jnp.mean(spikes.sum(axis=0) ** 2)

    weights = {"hidden": 0.5 * kit.matrix(channels, neurons), "readout": kit.matrix(neurons, classes)}
    events, labels = kit.uniform(steps, batch, channels) < 0.05, kit.integers(batch, below=classes)
    # A voltage within rounding of the threshold moves a spike by a step.
    tolerances = [Tolerance(1e-4, 1e-3), Tolerance(5e-3, 5e-2)]
    return kit.case(jax.value_and_grad(loss), weights, events, labels, tolerance=tolerances)
