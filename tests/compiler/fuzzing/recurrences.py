"""Loops out of which the compiler moves work: random recurrent nets, and directed programs."""

from dataclasses import replace

import numpy as np

import vktrace
import vktrace.numpy as jnp
from tests.compiler.fuzzing.builder import TAME, Item, not_differentiated
from vktrace import lax, nn
from vktrace.compiler.device_model import H100

F16, F32, I32 = np.float16, np.float32, np.int32


def _squash(z):
    return lax.rem(z, jnp.full_like(z, 3))


def _joined(p, h, x):
    return _squash(jnp.concatenate([x, h], -1) @ p["w"] + p["b"])


def _joined_on_the_left(p, h, x):
    return _squash(p["w"].T @ jnp.concatenate([h, x], -1).T).T


def _sliced_weights(p, h, x):
    return _squash(x @ p["w"][: x.shape[-1]] - h @ p["w"][x.shape[-1] :]) * p["b"]


def _looked_up(p, h, x):
    return _squash(p["w"][abs(x[..., 0]).astype(I32)] + h @ p["w"][x.shape[-1] :])


def _derived_weights(p, h, x):
    return _joined({"w": _squash(p["w"] * p["b"]), "b": p["w"].max(0)}, h, x)


CELLS = [_joined, _joined_on_the_left, _sliced_weights, _looked_up, _derived_weights]


def scanned(cell, p, h, xs, reverse=False):
    def step(h, x):
        h = cell(p, h, x)
        return h, h @ p["w"][-h.shape[-1] :, :2]

    h, ys = lax.scan(step, h, xs, reverse=reverse)
    return h.sum() + ys.sum()


def _counted(cell, p, h, xs, reverse=False):
    def step(i, carry):
        h = cell(p, carry[0], xs[len(xs) - 1 - i if reverse else i])
        return h, carry[1] - (h @ p["w"][-h.shape[-1] :]).sum()

    return lax.fori_loop(0, len(xs), step, (h, jnp.zeros((), h.dtype)))[1]


def _mapped(cell, p, h, xs, reverse=False):
    return vktrace.vmap(lambda h, xs: scanned(cell, p, h, xs, reverse), (0, 1))(h, xs).sum()


def _gradients(loop, cell, w, b, h, xs, reverse=False):
    return vktrace.grad(lambda w, b, xs: loop(cell, {"w": w, "b": b}, h, xs, reverse), (0, 1, 2))(w, b, xs)


@not_differentiated
def recurrent_net(b, item):
    if b.depth:
        return None
    rng = b.rng
    steps, batch, inputs, width = (
        rng.randint(1, 4),
        rng.choice([1, 3, 9, 20]),
        *rng.choices([2, 8, 17, 20], k=2),
    )
    shapes = [(inputs + width, width), (width,), (batch, width), (steps, batch, inputs)]
    w, bias, h, xs = (_squash(b.filled(shape, np.dtype(F32))) for shape in shapes)
    loop, cell, reverse = rng.choice([scanned, _counted, _mapped]), rng.choice(CELLS), rng.random() < 0.3
    if rng.random() < 0.25:
        each = vktrace.vmap(lambda h, xs: _gradients(scanned, cell, w, bias, h, xs, reverse), (0, 1))
        b.gradients += each(h, xs)
    else:
        b.gradients += _gradients(loop, cell, w, bias, h, xs, reverse)
    return Item(_squash(loop(cell, {"w": w, "b": bias}, h, xs, reverse)), TAME)


WEIGHTS = {recurrent_net: 1}


def _totals(h, xs, places):
    """Every kind of running total, of which some are added up after the loop."""

    def step(carry, row):
        (h, a, b, c, d, e, f), (x, place) = carry, row
        h = _squash(h + x)
        outer = h[0][:, None] * x[0]
        return (
            h,
            a - (h.T @ x).astype(F16) + h[0].astype(F16),
            b.at[place].add(h),
            c + (outer + jnp.zeros((20, 20))).sum(0),
            d + h[0, :, None, None] * x[0, :, None] * jnp.ones(2) + h[0, :, None, None] * jnp.ones((20, 2)),
            e + jnp.pad(h.sum(0), 1, constant_values=1),
            f
            + h[:, :, None] @ x[:, None]
            + jnp.broadcast_to(h[0, :, None], f.shape) * jnp.broadcast_to(x[0], f.shape),
        ), (h.sum(1), jnp.sort(h @ x.T), 2 * x)

    shapes = [(5, 20), (20,), (20, 20, 2), (22,), (len(h), 20, 20)]
    return lax.scan(step, (h, jnp.zeros((20, 20), F16), *map(jnp.zeros, shapes)), (xs, places))


def _gated(w, h, xs):
    def step(carry, x):
        a, b = jnp.split(jnp.concatenate([x, carry[0]], -1) @ w, 2, -1)
        c, d = jnp.split(carry[0] @ w[:20], 2, -1)
        return (_squash(a * _squash(b) + c - d), carry[1] + x), None

    def loss(xs):
        last, total = lax.scan(step, (h, h), xs)[0]
        return (last + total).sum()

    once = lax.scan(step, (h, h), xs[:1])[0]
    return vktrace.value_and_grad(loss)(xs), lax.cond(
        h.sum() > 0, lambda: once[0] @ w[20:, 20:], lambda: once[1]
    )


def _stacked_for_another(h, xs, a, compares):
    """As JAX leaves a gradient: the first loop stacks all that the second multiplies by."""

    def there(h, x):
        y = h * x + a
        return _squash(y), (y, y - 1, 2 * h, jnp.floor(y / 2), y.sum(0))

    def back(g, row):
        y, less, twice, half, total = row
        return _squash(g * y + less * twice + (half == g if compares else half) + total), None

    return lax.scan(back, h, lax.scan(there, h, xs)[1], reverse=True)[0]


def _convolutional(w, h, xs):
    def step(h, x, w):
        return _squash(sum(lax.conv(y, w, (1,), "SAME") for y in (h, x))), None

    return vktrace.grad(lambda w: lax.scan(lambda h, x: step(h, x, w), h, xs)[0].sum())(w)


def _layers(ws, x):
    def layer(x, w):
        q = (x @ w).reshape(1, 32, 1, 32)
        return _squash(nn.dot_product_attention(q * 0, q * 0, q).reshape(x.shape) * 32), None

    return vktrace.grad(lambda ws: lax.scan(layer, x, ws)[0].sum())(ws)


def _invariants(x, a, b, n):
    def step(carry):
        table = jnp.floor(4 * jnp.cos(jnp.arange(20.0) // 30))
        peaks = (a / 2.5).max(0)
        mask = lax.rem(a[:, :1], b[:1] * 0 + 2) > 0
        y = carry[1] @ (a * b).astype(F16) + carry[1] @ a.astype(F16).T + (a / 2.5 == peaks) + table + (a + b)
        y = y.at[0].set(lax.rem(a[0, 0], 2.0)) + jnp.zeros_like(a).at[n].set(carry[1][0]) + mask
        return carry[0] + 1, _squash(y).astype(F16)

    return lax.while_loop(lambda carry: carry[0] < n + 4, step, (0, x))[1]


def _with(**changes):
    return lambda target: replace(target, **changes)


def _net(loop, cell, change=_with()):  # noqa: B008
    shapes = [(40, 20), (20,), (18, 20), (3, 18, 20)]
    return lambda *arguments: _gradients(loop, cell, *arguments), shapes, [F32] * 4, change


_STINGY = _with(model=replace(H100, bytes_per_moved_product=16, bytes_per_moved_sum=16))

# As in rare.py.
PROGRAMS = [
    _net(scanned, _joined),
    _net(scanned, _joined_on_the_left),
    (_gated, [(40, 40), (2, 9, 20), (3, 2, 9, 20)], [F32] * 3, _with()),
    _net(_counted, _looked_up),
    _net(_counted, _sliced_weights, _with(memory_bytes=1 << 16)),
    _net(scanned, _joined, _STINGY),
    _net(scanned, _derived_weights, _with(memory_bytes=0)),
    (_totals, [(18, 20), (3, 18, 20), (3, 18)], [F32, F32, I32], _with()),
    (
        lambda h, *xs: [_stacked_for_another(h + flag, *xs, flag) for flag in (0, 1)],
        [(3, 5), (4, 3, 5), (5,)],
        [F32] * 3,
        _with(),
    ),
    (_convolutional, [(2, 2, 3), (1, 2, 6), (2, 1, 2, 6)], [F32] * 3, _with()),
    (_layers, [(2, 32, 32), (32, 32)], [F32] * 2, _with()),
    (_invariants, [(20, 20)] * 3 + [()], [F16, F32, F32, I32], _with()),
]
