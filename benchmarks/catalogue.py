"""Every row of the benchmark, in sets, with its target and what the runner must know to schedule it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cases import Case
from operations import OPERATIONS
from programs import inference, language, learning, libraries, science, simulation, vision
from programs.fields import biology, control, estimation, images, tabular
from programs.kit import Kit
from programs.unseen import neural, physics, probability
from workloads import WORKLOADS


class Row(NamedTuple):
    # Takes the library, and whether to be small.
    make: Callable[[Any, bool], Case]
    # On an H100, in milliseconds. A program's is with TF32.
    target: float | None
    # Whether the default precision changes the program, which is then timed at two.
    float32_products: bool = False
    needs_x64: bool = False


def _programs(*entries: tuple[Callable[[Kit], Case], float | None, bool]) -> dict[str, Row]:
    return {
        program.__name__: Row(lambda lib, small, program=program: program(Kit(lib, small)), target, products)
        for program, target, products in entries
    }


def _of_one_size(cases: dict[str, tuple[Callable[[Any], Case], float | None]]) -> dict[str, Row]:
    return {name: Row(lambda lib, _, make=make: make(lib), target) for name, (make, target) in cases.items()}


# Each program, its target, and whether it has float32 products.
PROGRAM_SETS = {
    "everyday": _programs(
        (learning.mlp_train, 1.6, True),
        (language.transformer_train, 7.0, True),
        (language.llama_train_bf16, 38.0, False),
        (vision.resnet18_train_bf16, 5.5, True),
        (vision.convnext_bf16, 2.8, False),
        (language.lstm_train, 5.0, True),
        (language.ssm_grad, 0.55, False),
        (learning.gnn_train, 2.2, True),
        (learning.kmeans, 3.0, False),
        (learning.nearest_neighbours, 1.8, True),
        (simulation.molecular_forces, 0.30, False),
        (inference.hmc_chains, 1.8, True),
        (simulation.mandelbrot, 0.6, False),
        (simulation.conjugate_gradient, 3.0, True),
        (simulation.lattice_boltzmann, 1.5, False),
        (simulation.ode_ensemble, 0.3, False),
    ),
    "fields": _programs(
        (estimation.basket_greeks, None, True),
        (estimation.bootstrap_gini, None, False),
        (estimation.sinkhorn, None, True),
        (control.ppo_pendulum, None, True),
        (control.inverse_kinematics, None, True),
        (images.ray_marching, None, True),
        (images.optical_flow, None, True),
        (images.diffusion_sampling, None, True),
        (biology.smith_waterman, None, False),
        (biology.spiking_grad, None, True),
        (tabular.dlrm_grad, None, True),
        (tabular.boosted_trees, None, False),
    ),
    "unseen": _programs(
        (neural.vae_grad, None, True),
        (neural.experts_bf16, None, False),
        (neural.nerf_grad, None, True),
        (neural.pinn_grad, None, True),
        (neural.wavenet_grad, None, True),
        (probability.hmm_posteriors, None, False),
        (probability.mixture_em, None, True),
        (probability.pagerank, None, False),
        (physics.ising, None, False),
        (physics.seismic_grad, None, False),
        (physics.particle_in_cell, None, False),
        (physics.tomography, None, False),
    ),
    "science": _programs(
        (science.fft_rows, 0.12, False),
        (science.fft_odd_rows, 0.15, False),
        (science.fft_convolution, 0.40, False),
        (science.spectral_flow, 2.8, False),
        (science.gaussian_process_grad, 20.0, False),
        (science.cholesky, 3.5, False),
        (science.solve, 10.0, False),
        (science.small_solves, 0.10, False),
        (science.kalman_filters, 1.5, True),
        (science.least_squares_qr, 8.0, False),
        (science.eigh, 45.0, False),
        (science.small_svds, 0.2, True),
        (science.svd, 60.0, False),
    )
    | {"matmul_f64": Row(lambda lib, small: science.matmul_f64(Kit(lib, small)), 0.9, needs_x64=True)},
    "libraries": _programs(
        (libraries.one_array, 0.030, False),
        (libraries.hundred_arrays, 0.40, False),
        (libraries.linen_gpt_bf16, 15.0, False),
        (libraries.nnx_convnet, 0.45, True),
        (libraries.equinox_gru, 3.0, True),
    ),
}
SETS = {"workloads": _of_one_size(WORKLOADS), "operations": _of_one_size(OPERATIONS)} | PROGRAM_SETS
ROWS = {name: row for rows in SETS.values() for name, row in rows.items()}
SET_OF = {name: title for title, rows in SETS.items() for name in rows}

# Rows whose time is mostly the cost of a call, to which another process's idle context would add.
SHORT = {"mlp_b1", "mlp_train_b128", "gpt2_token", "one_array", "hundred_arrays"}

# Estimates of the device memory that a row holds under the hungrier library, with its allocator's slack.
_LARGE_GIB = {
    "llama_train_bf16": 36,
    "gpt2_grad": 22,
    "linen_gpt_bf16": 10,
    "vit_train": 10,
    "tomography": 8,
    "gpt2_forward": 6,
    "llama_token": 5,
    "transformer_train": 5,
    "resnet18_train_bf16": 3,
    "resnet50_b64": 3,
    "nearest_neighbours": 3,
    "gaussian_process_grad": 3,
    "wavenet_grad": 3,
    "nerf_grad": 2,
    "seismic_grad": 2,
    "convnext_bf16": 2,
    "gnn_train": 2,
    "mobilenet_b32": 1,
    "resnet50_b1": 1,
}


def memory_gib(name: str) -> float:
    return _LARGE_GIB.get(name, 0.75)
