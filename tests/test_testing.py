"""`vktrace.testing` passes what is right, and says where the rest goes wrong."""

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from vktrace import lax
from vktrace.core import options
from vktrace.ops import complex, transcendental
from vktrace.runtime.devices import numpy_device
from vktrace.testing import MismatchError, assert_matches_numpy, check_grads

X = np.linspace(0.5, 2, 12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def faulty_driver(monkeypatch):
    monkeypatch.setitem(transcendental.tanh.glsl, np.dtype("f4"), "np_tanh({x}) * 1.01")


def model(x):
    hidden = jnp.exp(x @ x.T / 9)
    squashed = jnp.tanh(hidden - 1)
    return {"ok": hidden, "loss": (squashed * hidden).sum(1)}


def test_agreement_passes_with_pytrees_nans_and_halves():
    assert_matches_numpy(model, X)
    assert_matches_numpy(lambda t: (jnp.log(t["x"] - 1), t["n"] // 0), {"x": X.astype("f2"), "n": 3})


@pytest.mark.parametrize("transform", [lambda f: f, vktrace.jit, vktrace.checkpoint])
def test_the_first_operation_that_differs_is_named_with_its_line(faulty_driver, transform):
    with pytest.raises(MismatchError) as caught:
        assert_matches_numpy(transform(lambda x: model(x)), X)
    assert "3 of 3 elements differ" in str(caught.value)
    assert "first operation that differs is tanh(f32[3,3])" in str(caught.value)
    assert "in model: squashed = jnp.tanh(hidden - 1)" in str(caught.value)


def test_tolerances_follow_the_size_of_the_data_and_can_be_set(faulty_driver):
    def tiny_and_masked(x):
        return jnp.where(x > 1.9, -1e30, jnp.tanh(x) * 1e-12)

    with pytest.raises(MismatchError):
        assert_matches_numpy(tiny_and_masked, X)
    assert_matches_numpy(tiny_and_masked, X, rtol=0.02)


def test_a_fault_in_a_loop_names_the_loop(faulty_driver):
    with pytest.raises(MismatchError, match="differs is scan"):
        assert_matches_numpy(lambda x: lax.map(jnp.tanh, -x) * 2, X)


def test_numpy_is_not_compared_with_itself():
    with pytest.raises(vktrace.VktraceError, match="with itself"):
        assert_matches_numpy(model, X, device=numpy_device())


def test_right_derivatives_pass_to_second_order():
    check_grads(model, (X,), order=2)
    check_grads(
        lambda x, i, s: lax.scan(lambda c, r: (jnp.sin(c * r),) * 2, x[i], x * s), (X, 1, 0.5), order=2
    )


def sine_with_slope(slope):
    f = vktrace.custom_jvp(jnp.sin)
    f.defjvp(lambda xs, ts: (f(xs[0]), slope(xs[0]) * ts[0]))
    return f


@pytest.mark.parametrize(("mode", "name"), [("fwd", "forward"), ("rev", "reverse")])
@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_a_slightly_wrong_rule_fails(mode, name, factor):
    with pytest.raises(MismatchError, match=f"The {name} derivative fails"):
        check_grads(sine_with_slope(lambda x: jnp.cos(x) * factor), (X,), modes=[mode])


def test_a_rule_that_is_wrong_only_at_second_order():
    f = sine_with_slope(lambda x: lax.stop_gradient(jnp.cos(x)))
    check_grads(f, (X,))
    with pytest.raises(MismatchError, match="forward derivative of the forward derivative"):
        check_grads(f, (X,), order=2)


@pytest.mark.parametrize(
    ("f", "args", "options"),
    [
        (jnp.sin, X, {}),
        (jnp.sin, (1,), {}),
        (jnp.sin, (X.astype("f2"),), {}),
        (jnp.argmax, (X,), {}),
        (jnp.sin, (X,), {"order": 0}),
        (jnp.sin, (X,), {"modes": ["backward"]}),
    ],
)
def test_a_check_that_would_test_nothing_is_refused(f, args, options):
    with pytest.raises(ValueError, match="check_grads"):
        check_grads(f, args, **options)


Z = (X + 1j * X[::-1]).astype(np.complex64)


def test_a_fault_in_the_imaginary_part_alone_is_seen(faulty_driver):
    assert_matches_numpy(lambda z: z * z, Z)
    with pytest.raises(MismatchError, match="differs is tanh"):
        assert_matches_numpy(lambda x: complex.from_parts(x, jnp.tanh(x)), X)


def test_float64_is_held_to_its_own_accuracy(monkeypatch):
    monkeypatch.setitem(transcendental.sqrt.glsl, np.dtype("f8"), "double(sqrt(float({x})))")
    with options.overridden("jax_enable_x64", True):
        assert_matches_numpy(lambda x: x / 3, X.astype(np.float64))
        with pytest.raises(MismatchError, match="differs is sqrt"):
            assert_matches_numpy(jnp.sqrt, X.astype(np.float64))


@pytest.mark.parametrize("has_x64", [False, True])
def test_derivatives_of_complex_and_mixed_arguments(has_x64):
    def mixed(z, x, narrow):
        return jnp.sin(z).conj() * x, abs(z), lax.scan(lambda c, r: (c * r, c), jnp.float32(1), narrow[0])

    with options.overridden("jax_enable_x64", has_x64):
        check_grads(mixed, (Z.astype(np.complex128), X.astype(np.float64), X), order=2)


@pytest.mark.parametrize("mode", ["fwd", "rev"])
def test_a_stray_conjugate_fails(mode):
    with pytest.raises(MismatchError, match="derivative fails"):
        check_grads(sine_with_slope(lambda z: jnp.cos(z).conj()), (Z,), modes=[mode])
