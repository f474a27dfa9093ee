"""Under a bare `grad`, Python may read a traced value only where that loses no derivative."""

import math

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from vktrace import grad, lax
from vktrace.errors import ConcretizationError


@vktrace.custom_vjp
def sine_by_vjp(x):
    return jnp.asarray(np.sin(np.asarray(x)))


@vktrace.custom_jvp
def sine_by_jvp(x):
    return jnp.asarray(np.sin(np.asarray(x)))


sine_by_vjp.defvjp(lambda x: (sine_by_vjp(x), np.asarray(x)), lambda x, g: (np.cos(x) * g,))
sine_by_jvp.defjvp(lambda xs, ts: (sine_by_jvp(xs[0]), np.cos(np.asarray(xs[0])) * ts[0]))

DERIVATIVES = {
    "grad": lambda f: grad(f)(2.5),
    "jvp": lambda f: vktrace.jvp(f, (2.5,), (1.0,))[1],
    "linearize": lambda f: vktrace.linearize(f, 2.5)[1](1.0),
    "jacfwd": lambda f: vktrace.jacfwd(f)(2.5),
    "jacrev": lambda f: vktrace.jacrev(f)(2.5),
}
LOSING = {
    "asarray": lambda x: x * np.asarray(x),
    "list": lambda x: jnp.asarray(np.array([x, x])).sum(),
    "float": lambda x: x * float(2 * x + 1),
    "math": math.sin,
    "tolist": lambda x: x * x.tolist(),
    "after a branch": lambda x: x * float(x) if x > 0 else x,
    "after a loop": lambda x: x * float(lax.fori_loop(0, 3, lambda _, y: y * y, x)),
    "checkpoint": vktrace.checkpoint(lambda x: x * float(x) if x > 0 else x),
    "inner grad": lambda x: grad(lambda y: y * float(x + 1))(1.0),
    "inner jit": lambda x: vktrace.jit(lambda y: y * float(x + 1))(1.0),
}
HARMLESS = {
    "int": (lambda x: x * int(x), 2),
    "item": (lambda x: x * x.item(), 2.5),
    "stop_gradient": (lambda x: x * np.asarray(lax.stop_gradient(x) * 2), 5),
    "comparison": (lambda x: x * float(jnp.where(x > 0, 3.0, 4.0)), 3),
    "floor": (lambda x: x * float(jnp.floor(x)), 2),
    "constant": (lambda x: x * float(jnp.ones(3).sum()), 3),
    "length": (lambda x: x * len(jnp.arange(x)), 3),
    "device_get": (lambda x: x * vktrace.device_get(x), 5),
    "custom_jvp": (sine_by_jvp, math.cos(2.5)),
}


@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("case", LOSING)
def test_a_conversion_that_would_lose_the_derivative_raises(derivative, case):
    with pytest.raises(ConcretizationError, match=r"(?s)off from its derivative.*stop_gradient"):
        DERIVATIVES[derivative](LOSING[case])


@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("case", HARMLESS)
def test_other_reads_work(derivative, case):
    function, slope = HARMLESS[case]
    assert float(DERIVATIVES[derivative](function)) == pytest.approx(slope, rel=1e-6)


@pytest.mark.parametrize("sine", [sine_by_vjp, sine_by_jvp])
def test_a_rule_written_in_numpy_gives_one_derivative_and_refuses_a_second(sine):
    assert float(grad(sine)(2.5)) == pytest.approx(math.cos(2.5), rel=1e-6)
    with pytest.raises(ConcretizationError, match="off from its derivative"):
        grad(grad(sine))(2.5)


@pytest.mark.parametrize(
    "transform",
    [
        vktrace.grad,
        lambda f: lambda x: vktrace.jvp(f, (x,), (x,)),
        lambda f: vktrace.grad(vktrace.grad(f)),
        lambda f: vktrace.grad(vktrace.checkpoint(f)),
    ],
)
def test_printing_shows_values(transform):
    seen = []

    def f(x):
        y = x * jnp.array([1.0, 2.0])
        seen.extend([str(x), str(y), f"{y[1]:.2f}", f"{y}", repr(y)])
        return y.sum()

    transform(f)(jnp.float32(0.1))
    assert seen == ["0.1", "[0.1 0.2]", "0.20", "[0.1 0.2]", "Traced<f32[2]>([0.1 0.2])"]


@pytest.mark.parametrize("outer", [vktrace.jit, lambda f: lambda x: vktrace.vmap(f)(x[None])])
def test_printing_shows_the_type_where_there_is_no_value(outer):
    seen = []

    def f(x):
        seen.extend([x, str(x), f"{x}"])
        with pytest.raises(vktrace.VktraceError, match=r"debug\.print"):
            format(x, ".2f")
        return x

    outer(vktrace.grad(f))(jnp.float32(1))
    assert list(map(str, seen)) == ["Traced<f32[]>"] * 3
