"""`varying_axes` gives the exact shapes' results from a few programs. Float arguments are padded with NaN."""

import pickle

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from vktrace import lax, nn
from vktrace.calls.recompiles import MAX_QUIET_COMPILES, RecompileWarning
from vktrace.core.errors import ArgumentError, ShapeError

pytestmark = pytest.mark.filterwarnings("ignore::vktrace.calls.recompiles.RecompileWarning")

HOST = vktrace.devices("numpy")[0]
WEIGHTS = np.random.default_rng(0).standard_normal((70, 4)).astype(np.float32)
FILTERS = WEIGHTS[:12].reshape(4, 4, 3)


def convolved(x, filters=FILTERS, **geometry):
    return lax.conv_general_dilated(
        x.T[None], filters, **{"window_strides": (1,), "padding": [(1, 1)]} | geometry
    )


def attention(x):
    scores = jnp.where(jnp.tri(len(x), dtype=bool), x @ x.T / 2, -jnp.inf)
    return nn.softmax(scores) @ x


def skewed(x):
    """Relative positions, as speech models find them."""
    n = len(x)
    flat = jnp.pad(x @ x.T, ((0, 0), (0, 1))).reshape(-1)
    return jnp.pad(flat, (0, n + 1)).reshape(n + 1, n + 1)[:n, 1:]


def recurrence(x, reverse):
    return lax.scan(lambda h, row: (jnp.tanh(h @ WEIGHTS[:4] + row),) * 2, jnp.ones(4), x, reverse=reverse)


# Each takes f32[n,4].
SHARED = {
    "mean": lambda x: x.sum() / x.shape[0] + x.mean(0) + x.var(0),
    "extremes": lambda x: (x.max(0), x.min(), x.argmax(0), x.argmin(), (1 + x / 9).prod(0), (x > -9).all()),
    "arange": lambda x: (
        x[:, 0] * jnp.arange(len(x)),
        jnp.arange(2 * len(x)).sum(),
        jnp.linspace(0, 1, len(x)),
    ),
    "numpy_constants": lambda x: x * np.arange(len(x))[:, None] / np.sqrt(len(x)) + WEIGHTS[: len(x)],
    "from_the_end": lambda x: (x[-1], x[-2:], x[1:-1], x[len(x) // 2], x[::-1], x[::2], x[1::3]),
    "indices": lambda x: (x[jnp.array([-1, 0, 99])], jnp.take(x, jnp.array([-2, 40]), 0, mode="clip")),
    "table": lambda x: x + jnp.asarray(WEIGHTS)[: len(x)],
    "products": lambda x: (x.T @ x, x @ x.T, jnp.stack([x, 2 * x]) @ WEIGHTS[:4]),
    "softmax": lambda x: (nn.softmax(x, 0), nn.log_softmax(x, 0), nn.logsumexp(x), nn.softmax(x.T).sum(0)),
    "attention": attention,
    "concatenate": lambda x: (
        jnp.concatenate([x, x[:1], 2 * x]),
        jnp.concatenate([x[:2], x]),
        jnp.roll(x, 2, 0),
    ),
    "reshape": lambda x: (x.T.reshape(-1), x.T.reshape(-1, 2).sum(0), x.reshape(2, -1), jnp.tile(x, (2, 1))),
    "merged": lambda x: jnp.cumsum(x.T.reshape(-1) + jnp.arange(x.size) / x.size),
    "skewed": skewed,
    "pad": lambda x: (jnp.pad(x, 2, constant_values=3), lax.pad(x, 1.0, [(1, -1, 2), (0, 0, 0)])),
    "reflect": lambda x: jnp.pad(x, ((2, 2), (0, 0)), "reflect"),
    "running": lambda x: (jnp.cumsum(x, 0), lax.cummax(x, 0, reverse=True), jnp.diff(x, axis=0)),
    "sort": lambda x: (jnp.sort(x, 0), jnp.argsort(-x[:, 0]), lax.top_k(x.T, 2), jnp.median(x, 0)),
    "scatter": lambda x: (x.at[-1].set(5), jnp.zeros((3, 4)).at[jnp.arange(len(x)) % 3].add(x)),
    "dynamic": lambda x: (
        lax.dynamic_slice_in_dim(x, jnp.int32(50), 2),
        lax.dynamic_update_slice(x, x[:2], (jnp.int32(50), 0)),
        lax.dynamic_update_slice(jnp.zeros((70, 4)), x, (jnp.int32(60), 0)),
    ),
    "convolution": lambda x: (
        convolved(x),
        convolved(x, window_strides=(2,)),
        convolved(x, lhs_dilation=(2,)),
    ),
    "filters": lambda x: convolved(x, x[0, 0] * FILTERS),
    "pool": lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (3, 1), (1, 1), "SAME"),
    "scan": lambda x: (recurrence(x, False), recurrence(x, True)),
    "layers": lambda x: lax.scan(lambda h, w: (h * w - h.mean(0), None), x, WEIGHTS[:3])[0],
    "cond": lambda x: lax.cond(x[0, 0] > 0, lambda: x - x.mean(), lambda: x[::-1]),
    "recurrence": lambda x: lax.associative_scan(
        lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (jnp.tanh(x), x), reverse=True
    ),
    "spectra": lambda x: jnp.fft.rfft(x).real * (2 + x[:, :1] ** 2) ** -2,
    "random": lambda x: x * vktrace.random.normal(vktrace.random.key(0), x.shape),
}
FORWARD_ONLY = {
    "while": lambda x: lax.while_loop(lambda y: abs(y).sum() > 1, lambda y: y / 2, x),
    "whiles": vktrace.vmap(lambda row: lax.while_loop(lambda y: ~(abs(y).sum() < 1), lambda y: y / 2, row)),
    "fori": lambda x: lax.fori_loop(0, len(x), lambda i, total: total / 2 + x[i], jnp.zeros(4)),
    "narrow": lambda x: ((x * 9).astype(jnp.int8).T, (x > 0).T, x.astype(jnp.float16).T),
}


def with_gradient(function):
    def loss(x):
        floats = [y for y in vktrace.tree.leaves(function(x)) if y.dtype == np.float32]
        return sum(jnp.sin(y).sum() for y in floats)

    return lambda x: (function(x), vktrace.grad(loss)(x))


def assert_same(actual, expected):
    for got, wanted in zip(vktrace.tree.leaves(actual), vktrace.tree.leaves(expected), strict=True):
        assert got.type is wanted.type
        np.testing.assert_allclose(got, wanted, rtol=2e-4, atol=2e-4)


def programs_for(function, shapes, device, rng, varying_axes=0):
    """How many it takes. Every result must be that of the exact shape."""
    padded, exact = (
        vktrace.jit(function, varying_axes=varying_axes, device=device),
        vktrace.jit(function, device=HOST),
    )
    graphs = set()
    for number, shape in enumerate(shapes):
        x = rng.standard_normal(shape, np.float32)
        given = vktrace.device_put(x, device) if number % 2 else x
        assert_same(padded(given), exact(x))
        executable = padded.prepare(given)[1]
        graphs.add(getattr(executable, "_inner", executable))
    return len(graphs)


@pytest.mark.parametrize("name", [*SHARED, *FORWARD_ONLY])
def test_lengths_share_programs_and_give_exact_results(name, rng):
    function = FORWARD_ONLY.get(name) or with_gradient(SHARED[name])
    lengths = [11, 12, *rng.permutation(np.arange(13, 32))[:6], 32]
    assert programs_for(function, [(n, 4) for n in lengths], HOST, rng) <= 4


@pytest.mark.parametrize("name", ["mean", "from_the_end", "concatenate", "reshape", "narrow"])
def test_on_the_device(name, device, rng):
    assert programs_for((SHARED | FORWARD_ONLY)[name], [(n, 4) for n in (9, 10, 17, 31)], device, rng) <= 3


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SHARED, *FORWARD_ONLY])
def test_on_the_device_under_grad(name, device, rng):
    function = FORWARD_ONLY.get(name) or with_gradient(SHARED[name])
    programs_for(function, [(n, 4) for n in (35, 41, 63)], device, rng)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if len(x) > 3 else x + 1,
        lambda x: x * (5.0 if len(x) == 7 else 1.0),
        lambda x: x[-1] * (0.0 if len(x) % 2 else -0.0) ** 1 + sum(row for row in x) if len(x) else x,
        lambda x: x * jnp.asarray(len(x) / 2 if len(x) == 8 else len(x)).astype(jnp.bfloat16).astype(x.dtype),
        lambda x: jnp.pad(x, 1, constant_values=len(x)),
        lambda x: x[: min(len(x), 5)].sum(0) + x[len(x) // 3 :].sum(0),
        lambda x: jnp.fft.rfft(x, axis=0).real if len(x) else x,
    ],
)
def test_python_sees_only_true_lengths(function, rng):
    programs_for(function, [(n, 4) for n in (5, 6, 7, 8, 4, 3, 2, 1, 0, 9, 7)], HOST, rng)


def along_any(choices, x):
    """One random operation along one random axis. The choices do not depend on the shape."""
    axis, other = (int(n) for n in choices.permutation(3)[:2])
    size, first = x.shape[axis], (slice(None),) * axis
    merged = jnp.moveaxis(x, (axis, other), (0, 1))
    flat = merged.reshape(size * x.shape[other], merged.shape[2])
    operations = [
        lambda: x - x.mean(axis, keepdims=True),
        lambda: x * x.max((axis, other), keepdims=True),
        lambda: nn.softmax(x, axis) * size,
        lambda: jnp.flip(x, axis) + x,
        lambda: jnp.cumsum(x, axis) / size,
        lambda: jnp.concatenate([x, jnp.cos(x[(*first, slice(-2, None))])], axis),
        lambda: x[(*first, slice(size // 3, None))],
        lambda: x[(*first, slice(None, None, 2))],
        lambda: jnp.pad(x, [(1, size % 3) if n == axis else (0, 0) for n in range(3)], constant_values=1),
        lambda: jnp.repeat(x, 2, axis),
        lambda: jnp.sort(x, axis),
        lambda: x.swapaxes(axis, other),
        lambda: x.reshape(x.shape[::-1]),
        lambda: flat[None],
        lambda: (flat + jnp.arange(len(flat))[:, None] / len(flat)).reshape(merged.shape),
        lambda: nn.softmax(flat, 0).T[:, None] @ flat,
        lambda: jnp.tanh(merged @ merged.mT),
        lambda: jnp.take(x, jnp.arange(size + 1) * 3 % size, axis),
        lambda: x.at[(*first, slice(1, None))].add(x[(*first, slice(None, -1))]),
        lambda: jnp.concatenate(
            [x, x[(*first, slice(0))].sum(other, keepdims=True) + x[(*first, slice(0))]], axis
        ),
    ]
    return operations[choices.integers(len(operations))]()


def check_random_program(seed, device, rng):
    def function(x):
        choices = np.random.default_rng(seed)
        for _ in range(4):
            x = along_any(choices, x)
        return x

    shapes = [(a, b, 3) for a, b in [(5, 5), (6, 6), *rng.integers(1, 12, (5, 2))]]
    programs_for(with_gradient(function), shapes, device, rng, {0, 1})


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_give_exact_results(seed, rng):
    check_random_program(seed, HOST, rng)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12, 15))
def test_random_programs_on_the_device(seed, device, rng):
    check_random_program(seed, device, rng)


def test_two_axes_vary_apart(rng):
    def function(x):
        return (x @ WEIGHTS[:4]).mean(1), x.reshape(-1, 4)[-3], x.transpose(1, 0, 2).reshape(len(x), -1)

    shapes = [(a, b, 4) for a in (3, 4, 6, 2) for b in (3, 4, 9, 2, 6)]
    assert programs_for(with_gradient(function), shapes, HOST, rng, {0, 1}) <= 5


@pytest.mark.parametrize("differentiated", [False, True])
def test_padded_attention_reaches_the_flash_kernels(differentiated, device, rng):
    function = vktrace.grad(lambda x: jnp.sin(attention(x)).sum()) if differentiated else attention
    x = np.zeros((100, 16), np.float32)
    padded = vktrace.jit(function, varying_axes=0, device=device).lower(x)
    exact = vktrace.jit(function, device=device).lower(x)
    flash = [
        [d.kernel.name for d in program.dispatches if "attention" in d.kernel.name]
        for program in (padded, exact)
    ]
    assert padded.argument_sizes[0] == 128 * 16 * 4
    assert len(flash[0]) == len(flash[1]) > 0


def test_results_are_ordinary_arrays(device, rng):
    x = rng.standard_normal((4, 11), np.float32)
    step = vktrace.jit(
        lambda total, x: (total + x.sum(), x + 1), varying_axes=(None, 1), donate_argnums=(0, 1)
    )
    total, y = step(*step(jnp.zeros(()), x=vktrace.device_put(x, device)))
    np.testing.assert_allclose(total, (2 * x + 1).sum(), rtol=1e-5)
    np.testing.assert_allclose(
        vktrace.jit(lambda y: y.at[0].set(0), donate_argnums=0)(y)[1:], x[1:] + 2, 1e-5
    )


def test_what_has_no_rule_says_so_and_warns():
    spectrum = vktrace.jit(lambda x: jnp.fft.fft(x), varying_axes=0, device=HOST)
    assert "because fourier at" in spectrum.lower(np.ones(8, np.float32)).remarks[0]
    with pytest.warns(RecompileWarning, match="fourier at .* transforms an axis whose length varies"):
        for n in range(MAX_QUIET_COMPILES + 1):
            spectrum(np.ones(n + 2, np.float32))


def test_a_pickled_function_keeps_its_axes():
    copy = pickle.loads(pickle.dumps(vktrace.jit(attention, varying_axes=0)))
    assert copy.lower(np.ones((5, 4), np.float32)).argument_sizes[0] > 5 * 4 * 4


@pytest.mark.parametrize(
    ("axes", "error", "message"),
    [
        (2, ShapeError, "axis 2 of f32"),
        ((0, 0), ArgumentError, "2 entries"),
        (((0, 1),), ArgumentError, "set of axes"),
        ("rows", ArgumentError, "not 'rows'"),
    ],
)
def test_bad_axes_are_named(axes, error, message):
    with pytest.raises(error, match=message):
        vktrace.jit(lambda x: x, varying_axes=axes)(np.ones((3, 4), np.float32))
