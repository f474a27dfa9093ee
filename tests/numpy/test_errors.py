"""A mistake raises an error that names its cause."""

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp

X = vktrace.ShapeDtypeStruct((4, 5), np.float32)


def test_a_matmul_error_has_the_shapes_the_line_and_the_cure():
    def predict(x, w1):
        return x @ w1

    with pytest.raises(TypeError) as caught:
        vktrace.eval_shape(predict, np.ones((32, 784)), np.ones((128, 784)))
    lines = str(caught.value).splitlines()
    assert lines[:3] == [
        "matmul cannot multiply f32[32,784] by f32[128,784].",
        "  The left operand's last axis (784) must equal the right operand's",
        "  second-to-last axis (128).",
    ]
    assert "in predict: return x @ w1" in lines[3]
    assert lines[4] == "  Hint: the right operand fits when transposed; try `.T`."


def test_there_is_no_hint_that_would_not_work():
    with pytest.raises(TypeError) as caught:
        vktrace.eval_shape(jnp.matmul, np.ones((2, 3)), np.ones((4, 5)))
    assert "Hint" not in str(caught.value)


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda x: x + x.T, TypeError, r"add cannot broadcast f32\[4,5\] and f32\[5,4\]"),
        (lambda x: x + [1], TypeError, "jnp.array"),  # noqa: RUF005
        (lambda x: x // 1j, TypeError, r"floor_divide needs real values, but got c64\[4,5\]"),
        (lambda x: x.astype(jnp.complex64).argmax(), TypeError, "argmax needs real values"),
        (lambda x: x & x, TypeError, "integer or boolean"),
        (lambda x: x.astype(int) ** -1, TypeError, "negative power"),
        (lambda x: x.reshape(3, -1), TypeError, "20 elements"),
        (lambda x: x.sum(2), ValueError, "Axis 2"),
        (lambda x: x.sum(out=np.ones(())), NotImplementedError, "immutable"),
        (lambda x: x[:0].max(), ValueError, "empty axis"),
        (lambda x: x.squeeze(0), ValueError, "length 1"),
        (lambda x: x[0, 0, 0], IndexError, "Too many"),
        (lambda x: x[1.0], TypeError, "cannot be an index"),
        (lambda x: x[x], TypeError, "integers or booleans"),
        (lambda x: x[:0][0], IndexError, "empty"),
        (lambda x: x[x > 0], IndexError, "jnp.where"),
        (lambda x: x[np.ones(3, bool)], IndexError, "mask of shape"),
        (lambda x: x[: x.argmax()], IndexError, "dynamic_slice"),
        (lambda x: x[np.arange(2), np.arange(3)], IndexError, "broadcast"),
        (lambda x: x.__setitem__(0, 1), TypeError, r"\.at\[index\]\.set"),
        (lambda x: x.at[0].set(x), ValueError, "do not broadcast"),
        (lambda x: x.at[0].get(mode="wrap"), ValueError, "mode='wrap'"),
        (lambda x: jnp.unique(x), TypeError, "size="),
        (lambda x: jnp.nonzero(x), TypeError, "size="),
        (lambda x: jnp.arange(x.argmax()), TypeError, "arange"),
        (lambda x: jnp.array([[1], [2, 3]]), ValueError, "equal lengths"),
        (lambda x: jnp.array([2**40]), OverflowError, "does not fit"),
        (lambda x: jnp.arange(300, dtype=jnp.uint8), OverflowError, "does not fit"),
        (lambda x: jnp.stack([x, x.T]), ValueError, "one shape"),
        (lambda x: jnp.split(x, 3), ValueError, "array_split"),
        (lambda x: jnp.pad(x, -1), ValueError, "non-negative"),
        (lambda x: jnp.pad(x, 1, "edge", constant_values=1), ValueError, "constant_values"),
        (lambda x: jnp.einsum("ij,jk", x, x), ValueError, "lengths for 'j'"),
        (lambda x: jnp.einsum("ij->k", x), ValueError, "must name"),
        (lambda x: jnp.quantile(x, 0.5, method="hazen"), ValueError, "hazen"),
        (lambda x: jnp.put(x, 0, 1), ValueError, "inplace=False"),
        (lambda x: jnp.linalg.norm(x, 3), ValueError, "ord=3"),
        (lambda x: np.add(x, x, out=np.ones((4, 5))), NotImplementedError, "immutable"),
        (lambda x: np.sin(x, where=True), NotImplementedError, "where"),
        (lambda x: np.busday_count(x, x), NotImplementedError, "no such function"),
    ],
)
def test_mistakes(mistake, kind, words):
    with pytest.raises(kind, match=words) as caught:
        vktrace.eval_shape(mistake, X)
    assert isinstance(caught.value, vktrace.VktraceError)
