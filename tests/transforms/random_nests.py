"""Random nests of control flow under random transformations, written once for vktrace and for JAX.

A nest is a function `(m, state, around) -> state`, where `m` is the library. The state has fixed shapes, and
`around` holds vectors that the enclosing levels offer to close over. Every choice is made while the nest is
built, so both libraries run the same program.
"""

import functools
import random
from types import SimpleNamespace
from typing import NamedTuple

import jax
import numpy as np

import vktrace
from tests.parity import NUMPY

ROWS, WIDTH = 24, 3
SHAPES = {"h": (WIDTH,), "w": (WIDTH, WIDTH), "buffer": (ROWS, WIDTH)}
FLOATS = tuple(SHAPES)
# "n" is an integer that differs between examples, and "i" one that does not. Nothing reads "spare".
NAMES = (*FLOATS, "n", "i", "spare")


def _set_twice(m, s, v, k):
    first = s["buffer"].at[k % ROWS].set(m.numpy.sin(v))
    return first.at[(k + 5) % ROWS].add(m.numpy.tanh(first[(k + 1) % ROWS] * first[k % ROWS]))


def _set_transposed(m, s, v, k):
    return s["buffer"].T.at[:, m.numpy.stack([k % 7, 7 + k % 5])].set(v[:, None]).T


def _diffuse(m, s, v, k):
    return ((s["buffer"] + m.numpy.roll(s["buffer"], 1, 0)) / 2).at[k % ROWS].set(v)


def _apply_to_own_tangent(m, s, v, k):
    @m.custom_jvp
    def turn(w, x):
        return x @ w

    turn.defjvp(lambda xs, ts: (turn(*xs), turn(xs[0], ts[1]) + turn(ts[0], xs[1])))
    return m.numpy.tanh(turn(s["w"], v))


def _count_up(m, s, v, k):
    """The float has a derivative, but only the integer is used."""
    return m.lax.while_loop(lambda c: c[0] < k % 4, lambda c: (c[0] + 1, c[1] * v), (0, v))[0] + s["n"]


# What each replaces, and how: from the library, the state, a vector and an integer.
STEPS = {
    "mix": ("h", lambda m, s, v, k: m.numpy.tanh(s["h"] @ s["w"] + v)),
    "scale": ("h", lambda m, s, v, k: m.numpy.sin(s["h"] * v + k % 3)),
    "forget": ("h", lambda m, s, v, k: m.numpy.arange(WIDTH) * 0.25),
    "stop": ("h", lambda m, s, v, k: s["h"] * m.lax.stop_gradient(m.numpy.cos(v))),
    "self_applied": ("h", _apply_to_own_tangent),
    "read_row": ("h", lambda m, s, v, k: m.numpy.sin(s["buffer"][k % ROWS] * s["h"] + v)),
    "read_corner": ("h", lambda m, s, v, k: m.numpy.sin(v * s["buffer"][k % ROWS, 1:].sum())),
    "read_rows": ("h", lambda m, s, v, k: m.numpy.sin(s["buffer"][m.numpy.stack([k, k, 2]) % ROWS] @ v)),
    "read_all": ("h", lambda m, s, v, k: m.numpy.sin(s["buffer"] @ v) @ s["buffer"] / ROWS),
    "learn": ("w", lambda m, s, v, k: 0.9 * s["w"] + 0.1 * m.numpy.outer(s["h"], m.numpy.sin(v))),
    "transpose": ("w", lambda m, s, v, k: s["w"].T),
    "set": (
        "buffer",
        lambda m, s, v, k: s["buffer"].at[k % 30].set(m.numpy.sin(s["buffer"][k % ROWS - 1] + v)),
    ),
    "set_fixed": ("buffer", lambda m, s, v, k: s["buffer"].at[2:4, 1].set(m.numpy.cos(v[:2]))),
    "set_twice": ("buffer", _set_twice),
    "set_transposed": ("buffer", _set_transposed),
    "set_flat": ("buffer", lambda m, s, v, k: s["buffer"].ravel().at[k % 50].set(v[0]).reshape(ROWS, WIDTH)),
    "set_if": ("buffer", lambda m, s, v, k: m.numpy.where(k % 2, s["buffer"].at[k % 5].set(v), s["buffer"])),
    "window": (
        "buffer",
        lambda m, s, v, k: m.lax.dynamic_update_slice(s["buffer"], v[:, None], (k % 30, k % 4)),
    ),
    "add": ("buffer", lambda m, s, v, k: s["buffer"].at[m.numpy.stack([k % 3, k % 2, k % 30])].add(v / 4)),
    "multiply": ("buffer", lambda m, s, v, k: s["buffer"].at[k % ROWS].multiply(m.numpy.cos(v))),
    "decay": ("buffer", lambda m, s, v, k: s["buffer"] * m.numpy.cos(v)),
    "diffuse": ("buffer", _diffuse),
    "count": ("i", lambda m, s, v, k: s["i"] + 1),
    "shuffle": ("n", lambda m, s, v, k: (3 * s["n"] + k) % 31),
    "count_up": ("n", _count_up),
    "drop_spare": ("spare", lambda m, s, v, k: v.sum()),
}


def _part(state, names):
    return {name: state[name] for name in names}


class _Builder(NamedTuple):
    rng: random.Random
    # A line for each thing that it builds.
    log: list
    # Which kinds of derivative the nest must have.
    forward: bool
    reverse: bool
    # Custom rules multiply the true derivative by this, so that ignoring one shows.
    distortion: float
    depth: int = 0

    def note(self, text):
        self.log.append("  " * self.depth + text)

    def inner(self, **modes):
        return self._replace(depth=self.depth + 1, **modes).sequence()

    def some_names(self):
        return [name for name in NAMES if name == "h" or self.rng.random() < 0.75]

    def sequence(self):
        kinds = [self.scan, self.scan, self.fori_loop, self.branch, self.checkpoint, self.custom_jvp]
        kinds += [self.custom_vjp] * (not self.forward) + [self.while_loop] * 2 * (not self.reverse)
        count = self.rng.randint(1, 3) + (self.depth > 0)
        nests = self.rng.random() < (1, 0.6, 0.3, 0)[self.depth]
        place = self.rng.randrange(count) if nests else None
        parts = [self.rng.choice(kinds)() if number == place else self.step() for number in range(count)]
        return lambda m, state, around: functools.reduce(lambda s, part: part(m, s, around), parts, state)

    def step(self):
        name, source, index = self.rng.choice(list(STEPS)), self.rng.randrange(6), self.rng.choice("nii")
        self.note(f"{name} with vector {source} and {index}")
        target, function = STEPS[name]

        def run(m, state, around):
            vectors = [state["h"], *around]
            return {**state, target: function(m, state, vectors[-source % len(vectors)], state[index])}

        return run

    def _loop_body(self, names):
        """Counts the steps in "i", and closes over what is not carried."""
        body = self.inner()

        def run(m, state, carry, around):
            new = body(m, {**state, **carry}, [*around, state["h"]])
            return _part({**new, "i": new["i"] + 1}, names)

        return run

    def scan(self):
        names, length, reverse = (
            self.some_names(),
            self.rng.choice([0, 1, 2, 3, 4, 9]),
            self.rng.random() < 0.4,
        )
        keeps_carry, stacks = self.rng.random() < 0.8, self.rng.choice(["old", "new", "row", None])
        self.note(f"scan {names} {length=} {reverse=} {keeps_carry=} {stacks=}")
        body = self._loop_body(names)

        def run(m, state, around):
            def step(carry, x):
                new = body(m, state, carry, [*around, x])
                row = {**state, **carry}["buffer"][new.get("i", 0) % ROWS]
                return new, {"old": carry["h"], "new": new["h"], "row": row, None: None}[stacks]

            final, ys = m.lax.scan(step, _part(state, names), state["buffer"][:length], reverse=reverse)
            state = {**state, **final} if keeps_carry else state
            return (
                {**state, "h": m.numpy.sin(state["h"] + m.numpy.cumsum(ys, 0).sum(0) / 8)}
                if stacks
                else state
            )

        return run

    def fori_loop(self):
        names, upper = self.some_names(), self.rng.choice([0, 2, 3, 4, 10] + [None] * 3 * (not self.reverse))
        self.note(f"fori_loop {names} {upper=}")
        body = self._loop_body(names)

        def run(m, state, around):
            def step(number, carry):
                return body(m, {**state, "i": number}, carry, around)

            stop = state["n"] % 5 if upper is None else upper
            return {**state, **m.lax.fori_loop(1, stop, step, _part(state, names))}

        return run

    def while_loop(self):
        names, index = self.some_names(), self.rng.choice("ni")
        self.note(f"while_loop {names} by {index}")
        body = self._loop_body(names)

        def run(m, state, around):
            def step(pair):
                return pair[0] - 1, body(m, state, pair[1], around)

            start = (state[index] + 2) % 4, _part(state, names)
            return {**state, **m.lax.while_loop(lambda pair: pair[0] > 0, step, start)[1]}

        return run

    def branch(self):
        names, index, count = self.some_names(), self.rng.choice("ni"), self.rng.choice([2, 2, 3])
        self.note(f"{'cond' if count == 2 else 'switch'} {names} by {index}")
        bodies = []
        for number in range(count):
            self.note(f"branch {number}")
            bodies.append(self.inner() if number == 0 or self.rng.random() < 0.6 else lambda m, s, around: s)

        def run(m, state, around):
            functions = [lambda own, f=f: _part(f(m, {**state, **own}, around), names) for f in bodies]
            if count == 2:
                return {**state, **m.lax.cond(state[index] % 2 == 0, *functions, _part(state, names))}
            return {**state, **m.lax.switch(state[index] % 5 - 1, functions, _part(state, names))}

        return run

    def checkpoint(self):
        names = self.some_names()
        self.note(f"checkpoint {names}")
        body = self.inner()
        return lambda m, state, around: m.checkpoint(lambda own: body(m, {**state, **own}, around))(
            _part(state, names)
        )

    def _custom(self, kind, define, **modes):
        self.note(kind)
        body = self.inner(**modes)

        def run(m, state, around):
            def plain(floats, integers):
                return _part(body(m, {**floats, **integers, "spare": floats["h"][0]}, []), FLOATS)

            function = getattr(m, kind)(plain)
            define(m, function, plain, lambda tree: m.tree.map(lambda x: x * self.distortion, tree))
            return {**state, **function(_part(state, FLOATS), _part(state, "ni"))}

        return run

    def custom_jvp(self):
        calls_itself = self.rng.random() < 0.5

        def define(m, function, plain, distorted):
            @function.defjvp
            def rule(primals, tangents):
                result, slope = m.jvp(lambda floats: plain(floats, primals[1]), primals[:1], tangents[:1])
                return function(*primals) if calls_itself else result, distorted(slope)

        return self._custom("custom_jvp", define, forward=True)

    def custom_vjp(self):
        def define(m, function, plain, distorted):
            def backward(saved, cotangent):
                return distorted(
                    m.vjp(lambda floats: plain(floats, saved[1]), saved[0])[1](cotangent)[0]
                ), None

            # JAX mixes up residuals that are the arguments themselves, in a second derivative of a loop.
            function.defvjp(lambda *xs: (function(*xs), m.tree.map(lambda x: 1 * x, xs)), backward)

        return self._custom("custom_vjp", define, reverse=True)


def _grad(names, function, m, arguments):
    def loss(own):
        leaves = m.tree.leaves(function(m, {**arguments, **own}))
        return sum(m.numpy.sin(x + number).sum() for number, x in enumerate(leaves))

    return m.value_and_grad(loss)(_part(arguments, names))


def _jvp(names, function, m, arguments):
    point = _part(arguments, names)
    return m.jvp(lambda own: function(m, {**arguments, **own}), (point,), (m.tree.map(m.numpy.cos, point),))


def _vmap(axes, function, m, arguments):
    return m.vmap(functools.partial(function, m), ({name: axes.get(name) for name in arguments},))(arguments)


class Nest(NamedTuple):
    # `function(m, arguments)`, where `arguments["kink"]` is 0 to give "spare" an infinite slope.
    function: object
    arguments: dict
    description: str


def build_nest(seed):
    rng, log = random.Random(seed), []
    order = rng.choices(["grad", "jvp", "vmap"], [3, 2, 2], k=rng.choice([1, 1, 2, 2, 2, 3]))
    # JAX's gradient of a scan forgets the rules inside, so a further derivative agrees only for true rules.
    distortion = 1 if "grad" in [kind for kind in order if kind != "vmap"][:-1] else 0.5
    body = _Builder(rng, log, "jvp" in order, "grad" in order, distortion).sequence()
    results = ["h", *(name for name in FLOATS[1:] if rng.random() < 0.5)]

    def function(m, arguments):
        h = arguments["h"]
        spare = m.numpy.sqrt(arguments["kink"] + ((h - m.lax.stop_gradient(h)) ** 2).sum())
        return _part(body(m, {**_part(arguments, NAMES[:-1]), "spare": spare}, []), results)

    shapes = {**SHAPES, "n": ()}
    for kind in order:
        names = rng.sample(list(shapes) if kind == "vmap" else FLOATS, rng.randint(1, 3))
        if kind == "vmap":
            size = rng.choice([1, 2, 3, 3])
            names = {name: rng.choice([0, len(shapes[name])]) for name in names}
            shapes |= {
                name: (*shapes[name][:axis], size, *shapes[name][axis:]) for name, axis in names.items()
            }
        function = functools.partial({"grad": _grad, "jvp": _jvp, "vmap": _vmap}[kind], names, function)
        log.append(f"then {kind} for {names}")

    values = np.random.default_rng(seed)
    arguments = {name: values.uniform(-0.8, 0.8, shapes[name]).astype(np.float32) for name in FLOATS}
    arguments |= {
        "n": values.integers(0, 31, shapes["n"], np.int32),
        "i": values.integers(0, 31, (), np.int32),
    }
    return Nest(function, arguments, "\n".join([f"returning {results} from", *log]))


def _looped(function, in_axes):
    """`vmap`, as one call for each example."""
    axes = {name: axis for name, axis in in_axes[0].items() if axis is not None}

    def run(arguments):
        examples = {name: jax.numpy.moveaxis(arguments[name], axis, 0) for name, axis in axes.items()}
        rows = [dict(zip(examples, row, strict=True)) for row in zip(*examples.values(), strict=True)]
        return jax.tree.map(lambda *ys: jax.numpy.stack(ys), *(function(arguments | row) for row in rows))

    return run


# What `vmap` means. JAX's own cannot transpose a rule in which examples take different branches, and counts
# the cotangent of a `custom_vjp`'s shared result once for each example. Loops are slower to compile, though.
JAX_WITH_LOOPS = SimpleNamespace(**vars(jax) | {"vmap": _looped})


def _answer(m, function, arguments):
    # JAX gets a finite slope for the unused value, because its loops turn an infinite one into NaN.
    return jax.jit(functools.partial(function, m))({**arguments, "kink": np.float32(1)})


def _assert_close(found, expected):
    for ours, theirs in zip(vktrace.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        allowed = 1e-3 * max(1, np.abs(theirs).max())
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=allowed, equal_nan=False, strict=True)


def check_nest(seed):
    """One operation at a time on the NumPy device, and then jitted on the device under test."""
    function, arguments, description = build_nest(seed)
    try:
        ours, arguments = functools.partial(function, vktrace), {**arguments, "kink": np.float32(0)}
        with vktrace.default_device(NUMPY):
            eager = ours(vktrace.tree.map(vktrace.numpy.asarray, arguments))
        try:
            _assert_close(eager, expected := _answer(jax, function, arguments))
        except (AssertionError, NotImplementedError):
            _assert_close(eager, expected := _answer(JAX_WITH_LOOPS, function, arguments))
        _assert_close(vktrace.jit(ours)(arguments), expected)
    except Exception as error:
        error.add_note(f"Repeat this with `check_nest({seed})`. The nest is\n{description}")
        raise
