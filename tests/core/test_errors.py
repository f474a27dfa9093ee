"""A user's mistake names the operation, the values, the user's line and the cure."""

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from vktrace import ShapeDtypeStruct as Type
from vktrace import jit, lax
from vktrace.runtime.devices import numpy_device

X, W = np.ones((32, 784), np.float32), np.ones((128, 784), np.float32)


def leaked():
    kept = []
    vktrace.make_graph(lambda x: kept.append(x * 2))(X)
    return kept[0]


def deleted():
    x = jnp.zeros(3)
    x.delete()
    return x


def traced(f, *args):
    return vktrace.make_graph(f)(*args)


MISTAKES = {
    "matmul": (
        lambda: traced(lambda x, w: x @ w, X, W),
        TypeError,
        "matmul|f32[32,784]|f32[128,784]|Hint|.T",
    ),
    "broadcast": (lambda: traced(lambda x, w: x + w, X, W), ValueError, "add|32,784|128,784"),
    "reshape": (lambda: traced(lambda x: x.reshape(5, 5), X), TypeError, "reshape|f32[32,784]|(5, 5)"),
    "axis": (lambda: traced(lambda x: x.sum(2), X), ValueError, "axis 2"),
    "dtype": (lambda: traced(lambda x: x << x, X), TypeError, "integer|f32[32,784]"),
    "if": (lambda: jit(lambda x: 1 if x > 0 else 0)(1.0), TypeError, "`if`|argument `x`|lax.cond"),
    "if of many": (lambda: jit(lambda x: bool(x))(X), ValueError, "single element|f32[32,784]|.any()"),
    "size": (lambda: jit(lambda n: [0] * n.__index__())(3), TypeError, "size|`n`|static_argnums"),
    "to NumPy": (lambda: jit(lambda x: np.asarray(x))(X), TypeError, "NumPy array|f32[32,784]"),
    "float index": (lambda: range(jnp.float32(2)), TypeError, "integer scalar|f32[]"),
    "len": (lambda: len(jnp.float32(2)), TypeError, "no length"),
    "leak": (lambda: leaked() + 1, Exception, "outside the function|kept.append(x * 2)|return it"),
    "leak in a trace": (lambda: traced(lambda x: x + leaked(), X), Exception, "outside the function"),
    "leak as an argument": (lambda: jit(jnp.exp)(leaked()), Exception, "outside the function"),
    "leak read": (lambda: leaked().tolist(), Exception, "outside the function"),
    "leak placed": (lambda: vktrace.device_put(leaked()), Exception, "outside the function"),
    "unhashable": (lambda: jit(lambda x, n: x, static_argnums=1)(1, [2]), ValueError, "1 is a list|tuple"),
    "string": (lambda: jit(lambda x, mode: x)(1, "fast"), TypeError, "`mode`|str|static_argnames"),
    "result": (lambda: jit(lambda x: "done")(1), TypeError, "A result|str"),
    "no function": (lambda: jit(3), TypeError, "needs a function"),
    "no device": (lambda: jit(abs, device="gpu"), TypeError, "needs a device|devices()"),
    "no device to put on": (lambda: vktrace.device_put(1, 0), TypeError, "needs a device|devices()"),
    "static position": (
        lambda: jit(lambda x: x, static_argnums=1),
        ValueError,
        "static_argnums=1|1 positional",
    ),
    "static name": (lambda: jit(lambda x: x, static_argnames="y"), ValueError, "['y']|['x']"),
    "both": (lambda: jit(lambda x: x, static_argnums=0, donate_argnames="x"), ValueError, "both static and"),
    "donated twice": (
        lambda: jit(jnp.add, donate_argnums=0)(*[jnp.ones(2)] * 2),
        ValueError,
        "twice|jnp.array",
    ),
    "deleted": (lambda: deleted() + 1, RuntimeError, "donated or deleted|donate_argnums"),
    "deleted read": (lambda: np.asarray(deleted()), RuntimeError, "donated or deleted"),
    "overflow": (lambda: jit(lambda x: x)(np.array([2**40])), OverflowError, "1099511627776|int32|int64"),
    "dates": (lambda: jit(lambda x: x)(np.zeros(2, "M8[s]")), TypeError, "datetime64"),
    "masked": (lambda: jit(lambda x: x)(np.ma.masked_array([1.0])), TypeError, "mask|.filled"),
    "no data": (lambda: jit(lambda x: x)(Type((2,), "f4")), TypeError, "no data|eval_shape"),
    "no dtype": (lambda: Type((2,), "real"), TypeError, "'real' is not a dtype"),
    "negative length": (lambda: Type((-2,), "f4"), ValueError, "negative length"),
    "graph count": (lambda: traced(jnp.exp, X)(X, X), TypeError, "f32[32,784]|2 arguments"),
    "graph type": (lambda: traced(jnp.exp, X)(W), TypeError, "f32[32,784]|f32[128,784]"),
    "too large": (
        lambda: jit(jnp.exp).lower(Type((1 << 33,), "f4")),
        NotImplementedError,
        "too large|lax.map",
    ),
    "wraps": (
        lambda: jit(lambda x: (x[:, None] * x).sum()).lower(Type((99_991,), "f4")),
        Exception,
        "32 bits",
    ),
    "in a body": (lambda: lax.scan(lambda c, x: (c @ c, x), X, X), TypeError, "matmul|f32[32,784]"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_explained(name):
    mistake, built_in, parts = MISTAKES[name]
    with pytest.raises(built_in) as caught:
        mistake()
    assert isinstance(caught.value, vktrace.VktraceError)
    for part in [*parts.split("|"), f"at test_errors.py:{mistake.__code__.co_firstlineno},"]:
        assert part in str(caught.value)


def test_arrays_committed_to_two_devices_do_not_mix(device):
    here, there = vktrace.device_put(X, device), vktrace.device_put(X, numpy_device())
    with pytest.raises(ValueError, match=r"(?s)cannot mix devices.*device_put"):
        here + there


def test_float64_warns_and_gives_float32():
    with pytest.warns(UserWarning, match="64-bit types are off"):
        assert Type((), np.float64).dtype == np.float32


@pytest.mark.parametrize(
    "ask",
    [
        lambda: Type((), np.float64),
        lambda: jnp.zeros(2, np.float64),
        lambda: jit(lambda x: x.astype(np.float64))(1.0),
    ],
)
def test_a_warning_points_at_the_users_line(ask):
    with pytest.warns(UserWarning, match="64-bit types are off") as caught:
        ask()
    assert {(w.filename, w.lineno) for w in caught} == {(__file__, ask.__code__.co_firstlineno)}


def test_a_failed_trace_leaves_eager_mode_working():
    with pytest.raises(ZeroDivisionError):
        jit(lambda x: 1 / 0)(1.0)
    assert float(jnp.add(1.0, 2.0)) == 3


def test_a_layers_constructor_blames_the_line_that_called_it():
    with pytest.raises(vktrace.VktraceError, match=r"at test_errors.py:\d+, in .*: vktrace.layers.Dense"):
        vktrace.layers.Dense(-1)
