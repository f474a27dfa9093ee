"""Work on all pairs of two sets stores no array of the pairs."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.compiler.fuzzing.targets import RICHEST
from tests.compiler.lowering import f32
from vktrace import lax, nn
from vktrace.compiler.pipeline import compile_graph
from vktrace.testing import assert_matches_numpy


def distances(x, y):
    return ((x[:, None] - y) ** 2).sum(-1)


def expanded(x, y):
    return (x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * x @ y.T


def forces(x, y):
    def energy(x):
        d = x[:, None] - x
        d -= 5 * jnp.round(d / 5)
        return ((d * d).sum(-1) + 1) ** -1.5

    return vktrace.grad(lambda x: energy(x).sum())(x)


def transport(x, y):
    def step(_, b):
        a = -nn.logsumexp(b - distances(x, y), 1)
        return -nn.logsumexp(a[:, None] - distances(x, y), 0)

    return lax.fori_loop(0, 2, step, jnp.zeros(len(y)))


CASES = [
    (forces, 3),
    (transport, 2),
    (lambda x, y: distances(x, y).argmin(1), 21),
    (lambda x, y: expanded(x, y).argmin(0), 16),
    (lambda x, y: jnp.exp(-expanded(x, y) / 9) @ y[:, :2], 8),
    (vktrace.grad(lambda x, y: jnp.exp(-(((x[:, None] - y) @ x[:2]) ** 2).sum(-1)).sum()), 2),
    (lambda x, y: jnp.exp(-((x - y.T) ** 2)).mean(1), 1),
    (vktrace.grad(lambda x, y: distances(x, y).min(0).sum() + distances(x, y).min(1).sum()), 3),
    (vktrace.vmap(lambda p, y: jnp.tanh(abs(p - y).sum(1)).sum(), (0, None)), 40),
]


@pytest.fixture
def eager_for_pairs(device, monkeypatch):
    """Few pairs then count as many."""
    model = replace(device.target.model, fewest_pairs=1000)
    monkeypatch.setattr(device, "_target", replace(device.target, model=model))


def compiled(function, *args):
    return compile_graph(vktrace.make_graph(function)(*args), RICHEST)


@pytest.mark.parametrize(("function", "depth"), CASES)
def test_results_are_right_at_ragged_sizes(eager_for_pairs, rng, function, depth):
    x, y = (rng.standard_normal((count, depth), dtype=np.float32) for count in (71, 90))
    assert_matches_numpy(function, x, y)
    assert "pairs" in [d.kernel.name for d in vktrace.jit(function).lower(x, y).dispatches]


@pytest.mark.parametrize(("function", "depth"), CASES)
def test_nothing_is_stored_for_each_pair(function, depth):
    program = compiled(function, f32(8192, depth), f32(8192, depth))
    assert program.scratch_bytes < 8192 * 8192 // 2


def test_one_kernel_folds_along_both_axes():
    names = [dispatch.kernel.name for dispatch in compiled(forces, f32(4096, 3), f32(1, 3)).dispatches]
    assert names.count("pairs") == 1


def test_distances_that_are_stored_take_an_epilogue(rng):
    x, y = (rng.standard_normal((count, 19), dtype=np.float32) for count in (301, 203))
    assert_matches_numpy(lambda x, y: jnp.sqrt(distances(x, y)), x, y)
    dispatches = compiled(lambda x, y: jnp.sqrt(distances(x, y)), x, y).dispatches
    assert dispatches[-1].kernel.name == "pairs"


def test_deep_distances_with_several_passes_are_computed_once():
    program = compiled(lambda x, y: nn.logsumexp(distances(x, y), 1), f32(2048, 256), f32(2048, 256))
    assert [dispatch.kernel.name for dispatch in program.dispatches] == ["map", "pairs", "rows"]


def test_more_pairs_than_an_index_can_count_take_several_dispatches():
    graph = vktrace.make_graph(forces)(f32(1 << 17, 3), f32(1, 3))
    target = replace(RICHEST, cores=64)
    kernels = [d for d in compile_graph(graph, target).dispatches if d.kernel.name == "pairs"]
    assert len(kernels) > 2
    assert max(d.flops for d in kernels) < 1.5 * target.model.submission_flops_per_core * target.cores


def test_a_log_sum_exp_over_a_stored_cost_stores_no_other_matrix():
    def step(cost, b):
        a = -nn.logsumexp((b - cost) / 0.1, 1)
        return nn.logsumexp((a[:, None] - cost) / 0.1, 0)

    assert compiled(step, f32(4096, 4096), f32(4096)).scratch_bytes < 4096 * 4096


def test_a_norms_scales_are_not_pairs():
    def loss(scale, x):
        return jnp.tanh(x * (lax.rsqrt((x * x).mean(1, keepdims=True)) * scale)).sum()

    program = compiled(vktrace.grad(loss, (0, 1)), f32(1024), f32(4096, 1024))
    assert "pairs" not in [dispatch.kernel.name for dispatch in program.dispatches]


def narrow_network(weights, x):
    for w in weights:
        x = jnp.tanh(x @ w)
    return x


@pytest.mark.parametrize("widths", [(64,) * 5, (32,) * 8, (24, 64, 64, 64, 64), (32, 64, 48, 64, 64)])
def test_a_narrow_network_computes_each_product_once(widths):
    weights, x = [f32(*sides) for sides in itertools.pairwise(widths)], f32(20_000, widths[0])
    gradient = vktrace.grad(lambda weights, x: narrow_network(weights, x).sum())
    for function in narrow_network, gradient:
        assert "pairs" not in [d.kernel.name for d in compiled(function, weights, x).dispatches]


def affinities(w, x, y):
    return jnp.exp(narrow_network([w], x) @ narrow_network([w], y).T / 8)


def test_pairs_may_begin_at_the_stored_results_of_a_narrow_layer():
    program = compiled(lambda *args: affinities(*args).sum(1), f32(64, 64), f32(8192, 64), f32(8192, 64))
    assert program.scratch_bytes < 8192 * 8192


def test_such_pairs_are_stored_if_they_are_compared_with_their_extreme(eager_for_pairs, rng):
    def winners(w, x, y):
        found = affinities(w, x, y)
        return (found == found.max(1, keepdims=True)).sum(1)

    program = compiled(winners, f32(64, 64), f32(8192, 64), f32(8192, 64))
    assert program.scratch_bytes >= 4 * 8192 * 8192
    w, x, y = (rng.standard_normal((count, 32), dtype=np.float32) / 3 for count in (32, 71, 90))
    np.testing.assert_array_equal(vktrace.jit(winners)(w, x, y), 1)
