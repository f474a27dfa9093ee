"""Loops that one kernel can run. Their numbers stay small and whole, so all results are exact."""

from dataclasses import replace

import numpy as np

import vktrace
import vktrace.numpy as jnp
from tests.compiler.fuzzing.builder import MAX_SIZE, TAME, Item
from vktrace import lax, random
from vktrace.compiler.device_model import H100

F16, F32, I32 = np.float16, np.float32, np.int32
EXAMPLES = 6


def lone(target):
    """A target on which an example gets one invocation, wherever that is possible."""
    return replace(target, model=replace(H100, dispatch_time=1e12, barrier_time=1e6))


def teams(target):
    """One on which it gets a workgroup, wherever that shortens a step."""
    model = replace(H100, dispatch_time=1e12, barrier_time=0, operation_latency=1e3)
    return replace(target, model=model, max_invocations=min(target.max_invocations, 128))


def plain_teams(target):
    return replace(teams(target), subgroup_size=None, matrix_shapes=(), workgroup_matrices=False)


def _without_spare_memory(target):
    return replace(lone(target), memory_bytes=0)


def _with_model(**changes):
    return lambda target: replace(target, model=replace(H100, **changes))


def _small(x):
    return x % 7 - 3


def _repeated(step, count=3, wrap=False):
    return lambda *xs: lax.fori_loop(0, count, lambda _, x: step(x), list(xs) if wrap else xs[0])


def _scanned(step, first, length=5):
    return lax.scan(lambda carry, _: step(carry), first, None, length=length)


def state_vector(s):
    def step(s):
        return _small(jnp.stack([s[1] - s[0], s[0] * s[2], s.sum() + jnp.dot(s, s)])), s[0]

    return _scanned(step, s, 20)


def stencil(u):
    def step(_, u):
        smooth = _small(u * u + 1)
        return jnp.roll(smooth, 1) + jnp.pad(smooth, (0, 1))[1:] - smooth.max()

    return lax.fori_loop(0, 4, step, u)


def collatz(n):
    def step(state):
        n, count, trail = state
        return jnp.where(n % 2 == 0, n // 2, 3 * n + 1), count + 1, trail.at[count].set(n)

    return lax.while_loop(lambda state: state[0] > 1, step, (abs(n) * 7 + 13, 0, jnp.zeros(24, I32)))


def nested_whiles(x):
    def step(x, rounds):
        y = lax.while_loop(lambda y: y.sum() < 60 + rounds, lambda y: y + 1, x)
        z = lax.fori_loop(0, abs(x[0]), lambda i, z: z[::-1] + i, y)
        return _small(z + y), z.max()

    return lax.scan(step, x, jnp.arange(12))


def nested_counts(x):
    def step(x):
        x, inner = _scanned(lambda y: (_small(y * x + x.sum()), y.min()), x, 3)
        return x + inner.sum(), inner

    return _scanned(step, x)


def branches(x):
    def step(i, x):
        peak = (x * x).max()
        loop = lambda x: lax.while_loop(lambda y: y[0] < 5, lambda y: y + 2, x)  # noqa: E731
        return _small(lax.switch(i % 3, [lambda x: x + peak, lambda x: x * x.sum(), loop], x) + peak)

    return lax.fori_loop(0, 7, step, x)


def bounded_while(x):
    """As Equinox spells one. Its bound is too far for one dispatch, and examples share its test."""

    def repeated(count, step):
        guarded = lambda state: lax.cond(state[0] < 700, step, lambda state: state, state)  # noqa: E731
        return lambda state: lax.fori_loop(0, count, lambda _, state: guarded(state), state)

    def step(state):
        count, x = state
        return count + 1, _small(jnp.roll(x, 1) * x + count)

    return repeated(4, repeated(16, repeated(16, step)))((0, x))


def random_walk(x):
    def step(state):
        key, x = state
        key, used = random.split(key)
        return (key, x + random.randint(used, x.shape, -1, 2)), x

    (_, last), path = _scanned(step, (random.fold_in(random.key(1), x[0]), x))
    return last, path


def table(q):
    """Reads and updates of single entries, as in Q-learning."""

    def step(state):
        q, s = state
        best = q[s].argmax()
        after = (5 * s + best + 1) % len(q)
        return (q.at[s, best].add(q[after].min() - 1), after), q[s, 0]

    return _scanned(step, (q, 0), 9)


def scatters(x):
    def step(i, x):
        places = (x[:3] * 5 + i) % (len(x) + 2)
        x = x.at[places].add(x[3:6]).at[places[::-1] // 2].max(i)
        return _small(lax.dynamic_update_slice(x.at[places].set(x[:3] + 1), -x[1:3], (x[0] * 9,)))

    return lax.fori_loop(0, 4, step, x)


def swaps(x):
    def step(i, x):
        j = (x[i] * 3 + i) % len(x)
        return x.at[i].set(x[j]).at[jnp.stack([j, 2 * i, j])].set(jnp.stack([i, x[0], x[i] + 1]))

    return lax.fori_loop(0, 8, step, x)


def ranks(x):
    def step(x):
        order = jnp.argsort(jnp.where(x == 2, np.nan, x))
        return _small(jnp.cumsum(x[order]) + lax.cummax(x) + jnp.argsort(x > 0)), order

    return _scanned(step, x, 3)


def _weights(*shape, dtype=F32):
    return np.random.default_rng(0).integers(-1, 2, shape).astype(dtype)


def network(h):
    w, v, xs = (
        _weights(48, len(h), dtype=h.dtype),
        _weights(48, len(h), dtype=h.dtype),
        _weights(20, 48, dtype=h.dtype),
    )

    def step(h, x):
        hidden = w @ h + x
        return _small(_small(hidden) @ v + hidden[: len(h)]), hidden

    return lax.scan(step, h, xs, reverse=True)


def half_network(h):
    return network(h)


def deep_product(w):
    data = _weights(1030, len(w))
    return lax.fori_loop(0, 3, lambda _, w: _small(_small(data @ w) @ data), w)


def matrices(m):
    return _scanned(lambda m: (_small(m @ m.T + m.sum(0)), jnp.trace(m)), m)


def long_formula(x):
    def step(_, x):
        for n in range(50):
            x = jnp.where(x > n % 3, x - 2, x + 1)
        return x

    return lax.fori_loop(0, 2, step, x)


def gradient(x):
    return vktrace.grad(lambda x: _scanned(lambda y: (jnp.roll(y, 1) * x[0] - y, y.sum()), x, 4)[1].sum())(x)


def narrow_carries(x):
    def step(state):
        byte, flag, half = state
        return byte * 37 + flag, ~flag | (byte.sum() > 0), half + byte[0].astype(F16) * 16

    state = (x.astype(np.int8), x > 0, x.astype(F16))
    return lax.fori_loop(0, 150 + x[0] * 0, lambda _, state: step(state), state)


def common_parameters(x):
    """Each step adds sums over all examples to the parameters' gradient, and to a mean."""

    def loss(p):
        def step(_, state):
            y, mean = state
            return jnp.stack([y[:, 1] * p[0], p[1] - y[:, 0]], 1), mean + y.sum() / 4 + p[1] * y[:, 0].sum()

        y, mean = lax.fori_loop(0, 6, step, (x, 0.0))
        return (y * x).sum() + mean

    return vktrace.value_and_grad(loss)(jnp.array([-1.0, 2.0]))


def running_extremes(x):
    def step(state):
        y, high, low, other = state
        y = _small(y * y + x)
        return [y, jnp.maximum(high, y.max()), jnp.minimum(y[None].min(1), low), jnp.maximum(other, -1.0)]

    return _repeated(step, 4, wrap=True)(x, -9.0, jnp.ones(1), x[0])


def tallies(x):
    def step(state):
        counts, bins, place = state
        counts = lax.cond(place > 2, lambda: counts.at[place[None], place[None] % 2].add(2), lambda: counts)
        return counts, bins.at[jnp.stack([place, place // 2])].add(1), (3 * place + counts[1, 0] + 1) % 19

    return _repeated(lambda state: list(step(state)), 6, wrap=True)(jnp.stack([x, x], 1), -x, abs(x[0]))


def scans_and_checkpoints(x):
    def step(x):
        sums = lax.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (x % 2, x))[1]
        return _small(sums + vktrace.grad(vktrace.checkpoint(lambda y: (y * y * y).sum()))(x))

    return _repeated(step)(x)


def until_none(x):
    """Its own test ends in `any`, and views the carry in the shape that it had before."""
    return lax.while_loop(lambda y: (y.ravel() < 3).any(), lambda y: y + 1, x.reshape(2, -1))


def signed_zeros(x):
    return 1 / _repeated(jnp.cumsum)(abs(x) * -0.0)


def pointer_jumps(x):
    def step(x):
        for _ in range(20):
            x = x[(x + 1) % len(x)]
        return x

    return _repeated(step)(x)


def leapfrog(x):
    """A long chain of sums, with very many paths through it."""

    def step(state):
        x, v = state
        for _ in range(25):
            v = v - 2 * x
            x = x + 3 * v
        return [x, v]

    return _repeated(step, wrap=True)(x, x * x)


def order_in_a_branch(x, keys):
    """The sort is the same at every step, and nothing has hoisted it."""
    return lax.fori_loop(0, 5, lambda i, x: lax.cond(x > -9, lambda: x + jnp.argsort(keys)[i], lambda: -x), x)


def constant_sum(x, w):
    """The same sum is a term of the total, and a factor."""

    def step(state):
        y, total = state
        return [_small(y * y + x), total + (w.sum() + w.sum() * y.sum())]

    return _repeated(step, wrap=True)(x, 0)


# One example's function, the shape and dtype of its argument, and the targets to try.
_BOTH = (lone, teams)
_PER_EXAMPLE = [
    (state_vector, (3,), F32, [lone]),
    (stencil, (37,), I32, _BOTH),
    (collatz, (), I32, _BOTH),
    (nested_whiles, (5,), I32, _BOTH),
    (nested_counts, (7,), I32, [lone, plain_teams]),
    (branches, (9,), I32, _BOTH),
    (bounded_while, (9,), I32, _BOTH),
    (random_walk, (5,), I32, [lone]),
    (table, (20, 4), I32, _BOTH),
    (scatters, (11,), I32, _BOTH),
    (swaps, (21,), I32, _BOTH),
    (ranks, (7,), F32, [teams]),
    (network, (24,), F32, [teams]),
    (half_network, (24,), F16, [plain_teams]),
    (deep_product, (5,), F32, [teams]),
    (matrices, (4, 4), I32, _BOTH),
    (long_formula, (2,), I32, [lone]),
    (gradient, (5,), F32, [lone]),
    (tallies, (19,), I32, [teams]),
    (scans_and_checkpoints, (5,), F32, [lone]),
    (narrow_carries, (5,), I32, [teams]),
    (until_none, (80,), I32, [teams]),
    (signed_zeros, (5,), F32, [teams]),
    (pointer_jumps, (9,), I32, [teams]),
    (leapfrog, (), I32, [lone]),
]
# As in rare.py.
NESTS = {
    f"{function.__name__}-{target.__name__}": (vktrace.vmap(function), [(EXAMPLES, *shape)], [dtype], target)
    for function, shape, dtype, targets in _PER_EXAMPLE
    for target in targets
} | {
    "common_parameters": (common_parameters, [(600, 2)], [F32], _without_spare_memory),
    "running_extremes": (running_extremes, [(3000,)], [F32], _without_spare_memory),
    "two_vmaps": (vktrace.vmap(vktrace.vmap(collatz)), [(2, 3)], [I32], lone),
    "two_vmaps_until_none": (vktrace.vmap(vktrace.vmap(until_none)), [(9, 8, 4)], [I32], lone),
    "order_in_a_branch": (order_in_a_branch, [(), (300,)], [I32] * 2, lone),
    "constant_sum": (constant_sum, [(600,), (41,)], [I32] * 2, _without_spare_memory),
    "long_sum": (
        lambda x: lax.fori_loop(0, 3, lambda _, y: (x * y + 1).sum() % 5, 1),
        [(1500,)],
        [I32],
        lone,
    ),
    "slices": (_repeated(lambda x: _small(x[::-1] * 2), 900), [(4,)], [I32], lone),
    "in_a_branch": (
        lambda x: lax.cond(x[0] > -5, _repeated(jnp.cumsum), lambda x: jnp.sort(x).cumsum(), x),
        [(4,)],
        [I32],
        lone,
    ),
    "transposed_inputs": (
        vktrace.vmap(lambda xs: lax.scan(lambda y, x: (_small(y * x + 1), None), 0, xs)[0]),
        [(8, 9)],
        [I32],
        lone,
    ),
    "few_weights": (_repeated(lambda h: _small(_weights(20, 20) @ h)), [(20,)], [F32], teams),
    "transposed_weights": (
        lambda w, h: _repeated(lambda h: _small(w @ h))(h),
        [(36, 36), (36,)],
        [F32] * 2,
        teams,
    ),
}


def _many_steps(x):
    for n in range(300):
        x = (x + n).sum(1, keepdims=True) % 5 + x % 3
    return x


def _until_all(test, mask):
    return lambda x: lax.while_loop(lambda x: test(x).any(), lambda x: jnp.where(mask(x), x + 1, x), x)


_OWN_SHADER = vktrace.kernel(
    "void main() { out0[0] = in0[0] + 1; }",
    out_shape=vktrace.ShapeDtypeStruct((1,), I32),
    grid=1,
    workgroup=1,
    reference=lambda x: x + 1,
)
# Each keeps its dispatches, for the reason that it is listed under.
DECLINED = {
    "longer than its dispatches": (
        _repeated(lambda x: x + 1),
        [(4,)],
        [I32],
        _with_model(dispatch_time=0, cache_miss_factor=1e9),
    ),
    "could meet the watchdog": (
        _repeated(lambda x: x + 1),
        [(4,)],
        [I32],
        _with_model(submission_flops_per_core=1),
    ),
    "fit in shared memory": (
        _repeated(lambda x: _small(x @ _weights(64, 64))),
        [(64,)],
        [F32],
        lambda target: replace(teams(target), shared_bytes=600, max_allocation_bytes=1 << 20),
    ),
    "too many arrays": (_repeated(lambda xs: [x + 1 for x in xs], wrap=True), [(2,)] * 31, [I32] * 31, lone),
    "too long": (_repeated(_many_steps), [(2, 8)], [I32], lone),
    "an empty array": (
        _repeated(lambda xs: [xs[0] + 1, xs[1] + 1], wrap=True),
        [(2,), (0,)],
        [I32] * 2,
        lone,
    ),
    "its body has kernel": (_repeated(_OWN_SHADER), [(1,)], [I32], lone),
    "stop at different times": (
        lambda x: lax.while_loop(lambda x: (x < 4).any(), lambda x: jnp.where(x < 4, x + 1 + x[0] % 2, x), x),
        [(70,)],
        [I32],
        lone,
    ),
}
PROGRAMS = [
    *NESTS.values(),
    *DECLINED.values(),
    # These look like the loops that `vmap` makes, and are not.
    (_until_all(lambda x: x < 1, lambda x: x < 4), [(5,)], [I32], lone),
    (_until_all(lambda x: x.sum(0) < 1, lambda x: x.sum(0) < 1), [(5, 3)], [I32], lone),
    (lambda x: lax.while_loop(lambda x: x < 5, lambda x: x + 1, x), [()], [I32], lone),
    (lambda x: lax.while_loop(lambda x: False, lambda x: x + 1, x), [()], [I32], lone),
]


def looping_examples(b, item):
    """A random loop for each example. With `while`, each stops at a time of its own."""
    x, seed, steps = b.within(item, TAME).x, b.rng.getrandbits(32), b.rng.randint(1, 4)
    if b.depth or not x.ndim or not 0 < x.size <= MAX_SIZE // 16:
        return None
    is_counted, count = b.menu.is_differentiated or b.rng.random() < 0.6, b.rng.choice([2, 5, 14])

    def step(x, number):
        inner = b.inner(seed, [number, x], steps)
        return inner.tame(x.shape, x.dtype), inner.tame((), np.dtype(I32))

    def example(x):
        if is_counted:
            return lax.scan(step, x, jnp.arange(count) % 4)
        start = 0, x, b.inner(seed, [x], 0).tame((), np.dtype(I32))
        return lax.while_loop(
            lambda s: s[0] + s[2] % 3 < count, lambda s: (s[0] + 1, *step(s[1], s[0] % 4)), start
        )[1:]

    last, others = vktrace.vmap(example, b.rng.randrange(x.ndim))(x)
    b.pool.append(Item(others, TAME))
    return Item(last, TAME)


WEIGHTS = {looping_examples: 3}
