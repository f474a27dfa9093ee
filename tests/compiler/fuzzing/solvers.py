"""Iterations with global sums, scalars and occasional branches: random ones, and directed programs."""

from dataclasses import replace

import numpy as np

import vktrace.numpy as jnp
from tests.compiler.fuzzing.builder import TAME, Item, not_differentiated
from vktrace import lax
from vktrace.compiler.device_model import H100

F32, I32 = np.float32, np.int32


def _small(x):
    return lax.rem(x, jnp.full_like(x, 5))


def _descend(i, x, r, log):
    """Shaped like conjugate gradients."""
    q = jnp.roll(r, 1) - x
    alpha = _small(jnp.vdot(r, q)) + _small(q.max())
    r = _small(r - alpha * q)
    return _small(x + _small(jnp.vdot(r, r)) * r), r, log


def _force(i, x, r, log):
    """The first kernel needs only a costly function of the counter."""
    return _small(jnp.roll(x, 1) + _small(_small(3 * i + 1) * 7).astype(x.dtype) * r), x, log


def _record(i, x, r, log):
    return _small(x + r), r, log.at[i % len(log)].set(x)


def _record_sometimes(i, x, r, log):
    def write(log):
        return log[0] + x, log.at[i % len(log)].set(x)

    y, log = lax.cond(i % 2 == 0, write, lambda log: (r, log), log)
    return _small(y), x, log


def _read_after_recording(i, x, r, log):
    def write(log):
        new = log.at[i % len(log)].set(x)
        return new, _small((new * log).sum(0))

    log, y = lax.cond(i % 2 == 0, write, lambda log: (log, r), log)
    return y, x, log


def _choose(i, x, r, log):
    return _small(lax.switch(i, [lambda: x + r, lambda: x - 1, lambda: x * r])), x, log


def _smooth_sometimes(i, x, r, log):
    def smooth(x):
        return lax.fori_loop(0, 4, lambda _, x: _small(jnp.roll(x, 1) + x.sum()), x)

    return lax.cond(i % 3 == 1, smooth, lambda x: x, _small(x + r)), r, log


STEPS = [_descend, _force, _record, _record_sometimes, _read_after_recording, _choose, _smooth_sometimes]


def iterate(step, x, r, count):
    def body(carry):
        i, x, r, log = carry
        # Neighbours meet, so that the loop takes dispatches for each step.
        return i + 1, *step(i, x, jnp.roll(r, 1), log)

    return lax.while_loop(lambda carry: carry[0] < count, body, (0, x, r, jnp.stack([x, r, x])))[1:]


@not_differentiated
def solver(b, item):
    shape = (b.rng.choice([5, 300, 4096, 70001, 80000]),)
    x, r = (_small(b.filled(shape, np.dtype(b.rng.choice([F32, I32])))).astype(F32) for _ in range(2))
    step, count = b.rng.choice(STEPS), abs(b.tame((), np.dtype(I32))) % 3 + b.rng.choice([0, 0, 3])
    x, r, log = iterate(step, x, r, count)
    b.show(log)
    return Item(x if x.size < 5000 else x[:100] + r[-100:], 2 * TAME)


WEIGHTS = {solver: 1}


def _program(step, count, size=80_000):
    """It is too large to run in one kernel."""
    model = replace(H100, least_barriers_to_skip=2, most_idle_groups_per_core=count % 2 * 32)
    return (
        lambda x, r, n: iterate(step, x, r, count + 0 * n),
        [(size,), (size,), ()],
        [F32, F32, I32],
        lambda target: replace(target, model=model),
    )


# As in rare.py.
PROGRAMS = [
    *(_program(step, 3 + number % 2) for number, step in enumerate(STEPS)),
    (lambda x, a: (s := 2 * x.sum(), a * s), [(300,), (4, 4)], [F32] * 2, lambda target: target),
    (lambda x, a: (a * (s := x.sum()), jnp.cumsum(a + s)), [(300,), (40,)], [F32] * 2, lambda target: target),
    (lambda x: lax.cond(x[0] > 0, jnp.sum, jnp.max, x), [(9,)], [F32], lambda target: target),
]
