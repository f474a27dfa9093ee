"""Optimisers, schedules and losses against Optax."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import vktrace
import vktrace.numpy as jnp
from vktrace import optim

OPTIMIZERS = {
    "sgd": lambda lib: lib.sgd(0.1),
    "momentum": lambda lib: lib.sgd(lib.linear_schedule(0.1, 0.01, 3), momentum=0.9),
    "nesterov": lambda lib: lib.chain(lib.clip(0.5), lib.sgd(0.1, 0.8, nesterov=True)),
    "adam": lambda lib: lib.adam(0.05, 0.8, 0.99, 1e-3, 1e-4),
    "adamw": lambda lib: lib.adamw(0.05, weight_decay=0.3, mask={"w": True, "b": False}),
    "global norm": lambda lib: lib.chain(lib.clip_by_global_norm(2.5), lib.sgd(0.1)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_match_optax(rng, name):
    def tree():
        return {"w": rng.standard_normal((2, 3), np.float32), "b": rng.standard_normal(3, np.float32)}

    start, gradients = tree(), [tree() for _ in range(5)]

    def descend(lib, jit):
        optimizer = OPTIMIZERS[name](lib)

        @jit
        def step(params, state, gradient):
            updates, state = optimizer.update(gradient, state, params)
            return lib.apply_updates(params, updates), state

        pair = start, optimizer.init(start)
        for gradient in gradients:
            pair = step(*pair, gradient)
        return pair[0]

    found, expected = descend(optim, vktrace.jit), descend(optax, jax.jit)
    for key in start:
        assert_allclose(found[key], expected[key], atol=1e-5)


def test_half_precision_parameters_keep_their_dtype_and_small_gradients_count():
    optimizer, params = optim.adam(0.125), np.ones(2, np.float16)
    updates, _ = vktrace.jit(optimizer.update)(np.full(2, 1e-4, np.float16), optimizer.init(params))
    after = optim.apply_updates(params, updates)
    assert after.dtype == np.float16 and after.tolist() == [0.875, 0.875]


def test_clipping_leaves_a_zero_gradient_alone():
    clipped, _ = vktrace.jit(optim.clip_by_global_norm(1.0).update)(np.zeros(3, np.float32), ())
    assert clipped.tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("constant_schedule", (0.5,)),
        ("linear_schedule", (1.0, 0.2, 6, 2)),
        ("cosine_decay_schedule", (1.0, 8, 0.1)),
        ("warmup_cosine_decay_schedule", (0.1, 1.0, 3, 9, 0.05)),
        ("exponential_decay", (1.0, 3, 0.5, 1, True, 0.2)),
        ("exponential_decay", (1.0, 3, 0.5)),
        ("piecewise_constant_schedule", (1.0, {3: 0.5, 7: 0.1})),
    ],
)
def test_schedules_match_optax(name, arguments):
    expected = [getattr(optax, name)(*arguments)(step) for step in range(12)]
    found = vktrace.jit(vktrace.vmap(getattr(optim, name)(*arguments)))(np.arange(12))
    assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    "name",
    [
        "squared_error",
        "l2_loss",
        "huber_loss",
        "sigmoid_binary_cross_entropy",
        "softmax_cross_entropy",
        "softmax_cross_entropy_with_integer_labels",
    ],
)
def test_losses_and_their_gradients_match_optax(rng, name):
    x = rng.normal(0, 3, (4, 5)).astype(np.float32)
    x[0, :3] = 0, 90, -90
    targets = rng.integers(0, 5, 4) if "integer" in name else rng.dirichlet(np.ones(5), 4).astype(np.float32)

    def both(lib, grad):
        loss = getattr(lib, name)
        return lambda x: (loss(x, targets), grad(lambda x: loss(x, targets).sum())(x))

    found, expected = vktrace.jit(both(optim, vktrace.grad))(x), jax.jit(both(optax, jax.grad))(x)
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)


def test_edge_cases_of_losses():
    @vktrace.jit
    def cases(logits):
        return (
            optim.softmax_cross_entropy_with_integer_labels(logits, jnp.array([0, 2])),
            optim.softmax_cross_entropy(logits, jnp.array([[1.0, 0.0], [1.0, 0.0]])),
            optim.accuracy(logits, jnp.array([0, 1])),
            optim.absolute_error(jnp.array([1], jnp.uint8), jnp.array([3], jnp.uint8)),
        )

    by_number, by_probability, accuracy, distance = cases(np.array([[0, -np.inf], [1, -np.inf]]))
    assert_allclose(by_number, [0, np.nan])
    assert (by_probability.tolist(), accuracy.tolist(), distance.tolist()) == ([0, 0], [1, 0], [2])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: optim.squared_error(np.ones((3, 1)), np.ones(3)), "of one shape"),
        (lambda: optim.accuracy(np.ones((3, 2)), np.ones(3)), "integer labels"),
        (lambda: optim.accuracy(np.ones((3, 2)), np.ones((3, 1), int)), "one label for each row"),
        (lambda: optim.sgd(-1.0), "learning rate"),
        (lambda: optim.adam("0.1"), "learning rate must be a number"),
        (lambda: optim.sgd(0.1, nesterov=True), "needs a momentum"),
        (lambda: optim.adam(0.1, b2=1.0), "b2"),
        (lambda: optim.chain(optim.adam), "chain takes optimisers"),
        (lambda: optim.warmup_cosine_decay_schedule(0, 1, 5, 5), "includes it"),
        (lambda: optim.adamw(0.1).update((), optim.adamw(0.1).init(())), "needs the parameters"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(vktrace.VktraceError, match=message):
        mistake()


def test_accuracy_gives_no_credit_for_nan_or_for_a_single_logit():
    logits = np.array([[np.nan, np.nan], [1, np.nan], [1, 0]])
    assert optim.accuracy(logits, np.array([0, 1, 0])).tolist() == [0, 0, 1]
    with pytest.raises(vktrace.errors.ShapeError, match="two or more classes"):
        optim.accuracy(np.array([[5.0], [-5.0]]), np.array([1, 0]))
