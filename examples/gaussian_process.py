"""Gaussian process regression: fit the kernel by the gradient of the likelihood, and plot the posterior."""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np

import vktrace as jax
import vktrace.numpy as jnp
from vktrace.scipy.linalg import cho_solve, solve_triangular

NOISE = 0.15


class Kernel(NamedTuple):
    """Logarithms, so that every step keeps the three positive."""

    log_length: jax.Array
    log_height: jax.Array
    log_noise: jax.Array

    def between(self, x, y):
        return jnp.exp(2 * self.log_height - 0.5 * ((x[:, None] - y) / jnp.exp(self.log_length)) ** 2)

    def factor(self, x):
        return jnp.linalg.cholesky(self.between(x, x) + jnp.exp(2 * self.log_noise) * jnp.eye(len(x)))


def surprise(kernel, x, y):
    """The negative log likelihood for each point, less a constant."""
    factor = kernel.factor(x)
    whitened = solve_triangular(factor, y, lower=True)
    return jnp.mean(0.5 * whitened**2 + jnp.log(jnp.diag(factor)))


@jax.jit
def fit(x, y):
    def descend(_, kernel):
        return jax.tree.map(
            lambda value, slope: value - 0.3 * slope, kernel, jax.grad(surprise)(kernel, x, y)
        )

    return jax.lax.fori_loop(0, 200, descend, Kernel(*jnp.zeros(3)))


@jax.jit
def predict(kernel, x, y, places):
    """The posterior's mean and standard deviation."""
    factor, across = kernel.factor(x), kernel.between(x, places)
    explained = (solve_triangular(factor, across, lower=True) ** 2).sum(0)
    return cho_solve((factor, True), y) @ across, jnp.sqrt(
        (jnp.exp(2 * kernel.log_height) - explained).clip(0)
    )


def truth(x):
    return np.sin(x) + 0.5 * np.sin(2.3 * x)


def draw(path, x, y, places, mean, deviation):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.fill_between(places, mean - 2 * deviation, mean + 2 * deviation, alpha=0.25, label="two deviations")
    axes.plot(places, mean, label="posterior mean")
    axes.plot(places, truth(places), "k--", linewidth=1, label="truth")
    axes.plot(x, y, "k.", label="observations")
    axes.legend(ncols=4, loc="lower center")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--picture", type=Path, default=Path("out/gaussian_process.png"), help="where to save it"
    )
    picture = parser.parse_args(arguments).picture

    # Nothing is observed in the middle, so the doubt grows there.
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(-6, -1, 30), rng.uniform(1.5, 6, 30)])
    y, places = truth(x) + NOISE * rng.standard_normal(len(x)), np.linspace(-7, 7, 281)
    kernel = fit(x, y)
    print("length {:.2f}, height {:.2f}, noise {:.2f}".format(*map(jnp.exp, kernel)))
    mean, deviation = map(np.asarray, predict(kernel, x, y, places))
    draw(picture, x, y, places, mean, deviation)
    print(f"Saved {picture}")
    return kernel, places, mean, deviation


if __name__ == "__main__":
    main()
