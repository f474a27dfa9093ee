"""JAX's smaller public modules and functions, against JAX, and the page that lists the differences."""

import re
from pathlib import Path

import jax
import jax.flatten_util
import numpy as np
import pytest

import vktrace
from benchmarks import numpy_coverage
from tests import parity
from tests.parity import Row, normal
from vktrace import lax
from vktrace import numpy as jnp

segment_row = parity.calls_of(lambda library: library.ops)
X, MATRIX, IDS = normal(6, 3), normal(3, 3), np.array([2, -1, 0, 2, 9, 0], np.int32)


def transposed(linear):
    return lambda m, x, y: m.linear_transpose(lambda v: linear(m, v, x), x)(y)


def derivative_of_a_loop(m, v, x):
    def loop(x):
        return m.lax.scan(lambda carry, row: (m.numpy.sin(carry * row),) * 2, x[0], x)[1]

    return m.linearize(loop, x)[1](v)


def typed_keys(m, mask):
    keys, other = m.random.split(m.random.key(0), 3), m.random.key(1)
    chosen = [
        m.numpy.where(mask, keys, other),
        m.numpy.where(mask[:, None], keys[:2], other),
        m.lax.select(mask, keys, keys[::-1]),
        m.lax.select(mask[0], keys[0], other),
        keys.at[mask.argmin()].set(other),
        keys.at[1:].get(),
        m.numpy.broadcast_to(other, (2,)),
        m.numpy.reshape(m.numpy.tile(keys, 2), (2, 3)).T,
        m.numpy.take(m.numpy.repeat(keys, 2), mask.argmin()),
        m.numpy.expand_dims(m.numpy.roll(m.numpy.flip(keys), 1), (0, -1)).squeeze(0),
        m.numpy.ravel(m.numpy.swapaxes(m.numpy.moveaxis(keys[None], 0, 1), 0, 1)),
    ]
    return [m.random.key_data(key) for key in chosen]


def raveled(m, x, ids):
    results = []
    for tree in [{"x": x, "a": [ids, 1.5]}, (x, x[:0]), None]:
        flat, unravel = m.flatten_util.ravel_pytree(tree)
        results += [flat, unravel(2 * flat)]
    return results


def rare_spellings(m, x):
    def scaled(x, power, scale=1.0):
        return scale * (x**power).sum()

    return [
        m.grad(scaled, 0, False, False, True)(x, 2),
        m.value_and_grad(scaled, argnums=np.int64(2), holomorphic=False)(x, 2, 3.0),
        m.jacobian(scaled, np.int32(0))(x, 3),
        m.jit(m.numpy.sin, inline=True, keep_unused=True)(x),
    ]


ROWS = [
    Row("rare_spellings", rare_spellings, (X,)),
    *(segment_row(name, X, np.array([1, -1, 0, 1, 9, 0]), 2) for name in vktrace.ops.__all__),
    segment_row("segment_min", X, IDS, 4, smooth=False),
    segment_row("segment_sum", 1.0, IDS, 4),
    segment_row("segment_sum", X, IDS, 4),
    segment_row("segment_max", IDS, IDS, num_segments=4),
    segment_row("segment_sum", X, IDS, 4, mode="clip"),
    segment_row("segment_sum", X[:0], IDS[:0], 2),
    Row("transpose_product", transposed(lambda m, v, x: m.numpy.cumsum(v * x, 0)[::-1] @ MATRIX / 2), (X, X)),
    Row("transpose_indexing", transposed(lambda m, v, x: v.at[0].add(v[np.array([1, 1])].sum(0))), (X, X)),
    Row(
        "transpose_branch", transposed(lambda m, v, x: m.lax.cond(x[0, 0] > 0, lambda: -v, lambda: v)), (X, X)
    ),
    Row("transpose_loop", transposed(derivative_of_a_loop), (X, X)),
    Row("typed_keys", typed_keys, (np.array([True, False, True]),)),
    Row("ravel_pytree", raveled, (X, IDS)),
]


@pytest.mark.parametrize("case", ROWS, ids=parity.ids(ROWS))
def test_matches_jax_and_composes(case):
    parity.check_against_jax(case)
    parity.check_vmap(case)
    parity.check_derivatives(case)


def test_segments_are_counted_when_their_ids_are_known():
    assert vktrace.ops.segment_sum(jnp.ones(3), np.array([2, 0, 2])).tolist() == [1, 0, 2]


@pytest.mark.parametrize(
    "function",
    [
        jnp.sin,
        jnp.floor,
        jnp.max,
        vktrace.nn.relu,
        lambda x: x @ x,
        lambda x: 1 / x,
        lambda x: jnp.where(x > 0, x, 0),
        lambda x: lax.cond(jnp.array(True), jnp.negative, jnp.exp, x),
        lambda x: lax.scan(lambda carry, row: (carry * row, None), 1.0, x)[0],
    ],
)
def test_only_a_linear_function_is_transposed(function):
    with pytest.raises(TypeError, match="is not linear"):
        vktrace.eval_shape(lambda: vktrace.linear_transpose(function, X[0]))


@pytest.mark.parametrize("name", vktrace.checkpoint_policies.__all__)
def test_a_policy_changes_what_is_recomputed_but_no_value(name):
    @vktrace.checkpoint(policy=getattr(vktrace.checkpoint_policies, name))
    def layer(x):
        return jnp.sin(x @ MATRIX).sum()

    gradient = vktrace.jit(vktrace.grad(layer), device=parity.NUMPY)
    parity.assert_trees_close(gradient(X), np.cos(X @ MATRIX) @ MATRIX.T)
    primitives = [node.primitive.name for node in vktrace.make_graph(layer)(X).nodes]
    assert ("checkpoint" in primitives) == (name != "everything_saveable")


def test_a_checkpoint_keeps_named_static_arguments_as_they_are():
    @vktrace.checkpoint(static_argnames="name")
    def apply(x, name):
        return getattr(jnp, name)(x)

    assert vktrace.grad(apply)(0.0, name="sin") == 1


def test_named_scope_is_a_context_and_a_decorator():
    double = vktrace.named_scope("inner")(lambda x: 2 * x)
    with vktrace.named_scope("outer"):
        assert double(double(1)) == 4


def test_backends_and_processes():
    local, backend = vktrace.local_devices(), vktrace.default_backend()
    assert jnp.ones(1).device in local
    assert backend == ("gpu" if local[0].platform == "vulkan" and local[0].kind != "CPU" else "cpu")
    assert vktrace.device_count() == vktrace.local_device_count() == len(local)
    assert (vktrace.process_index(), vktrace.process_count()) == (0, 1)
    gpus = [x for x in vktrace.devices()[:-1] if x.kind != "CPU"]
    assert vktrace.devices("cpu") == (
        [x for x in vktrace.devices()[:-1] if x not in gpus] or vktrace.devices()[-1:]
    )
    for missing in ["tpu"] if gpus else ["tpu", "gpu"]:
        with pytest.raises(RuntimeError, match=f"no device of the backend '{missing}'"):
            vktrace.devices(missing)


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
@pytest.mark.parametrize("has_x64", [False, True])
def test_questions_about_dtypes_get_jaxs_answers(has_x64):
    def answers(m):
        values = [True, 1, 1.5, 1j, X, IDS.astype(np.int64), np.float16(1), np.ones(2)]
        kinds = [bool, int, float, np.uint8, np.float64, "complex128", m.numpy.bfloat16]
        with m.enable_x64(has_x64):
            return [
                [
                    m.dtypes.result_type(x, y, return_weak_type_flag=True)
                    for x in values
                    for y in values + kinds
                ],
                [(m.dtypes.canonicalize_dtype(x), m.dtypes.itemsize_bits(np.dtype(x))) for x in kinds],
                [m.dtypes.scalar_type_of(x) for x in values],
                [(x.shape, x.dtype, x.weak_type) for x in map(m.typeof, values)],
            ]

    for ours, theirs in zip(answers(vktrace), answers(jax), strict=True):
        assert ours == theirs


def test_array_like_admits_what_jax_admits():
    for value in [1, 1.5, True, X, np.float32(1), [1], "1", None]:
        assert isinstance(value, vktrace.typing.ArrayLike) == isinstance(value, jax.typing.ArrayLike)
    assert isinstance(jnp.array(1), vktrace.typing.ArrayLike)


@pytest.mark.parametrize("library", [jax, vktrace])
@pytest.mark.parametrize(
    ("error", "function"),
    [
        ("ConcretizationTypeError", lambda x: float(x[0])),
        ("TracerBoolConversionError", lambda x: bool(x[0])),
        ("TracerIntegerConversionError", lambda x: range(x[0])),
        ("TracerArrayConversionError", np.asarray),
        ("NonConcreteBooleanIndexError", lambda x: x[x > 0]),
    ],
)
def test_errors_are_caught_by_the_same_names(library, error, function):
    with pytest.raises(getattr(library.errors, error)):
        library.eval_shape(function, IDS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ids: vktrace.ops.segment_sum(X, ids), "num_segments"),
        (lambda ids: vktrace.ops.segment_sum(X, ids[1:], 3), "an integer id for each row"),
        (lambda ids: vktrace.ops.segment_sum(X, ids, 3, bucket_size=2), "no buckets"),
        (lambda ids: vktrace.linear_transpose(jnp.negative, ids), "floating-point"),
        (lambda ids: vktrace.flatten_util.ravel_pytree(X)[1](X[0]), r"like f32\[18\]"),
        (lambda ids: vktrace.flatten_util.ravel_pytree((1.0, ids[1:]))[1](ids), "mixes dtypes"),
        (lambda ids: vktrace.grad(jnp.sin, holomorphic=True)(1.0), "needs complex"),
        (lambda ids: vktrace.make_jaxpr, "make_graph"),
        (lambda ids: vktrace.pmap, "one device"),
    ],
)
def test_bad_arguments_name_their_cause(call, message):
    with pytest.raises(vktrace.VktraceError, match=message):
        vktrace.eval_shape(call, IDS)


def test_the_guide_gives_the_true_count_of_names(capsys):
    numpy_coverage.main()
    report = capsys.readouterr().out
    guide = (Path(__file__).parents[1] / "docs" / "coming-from-jax.md").read_text(encoding="utf-8")
    pattern = r"covers (\d+) of the (\d+) public names of `?jax.numpy`? (\d+\.\d+)"
    (claimed,), (counted,) = re.findall(pattern, guide), re.findall(pattern, report)
    # Each release of JAX adds names, so the total holds only for the release that the guide names.
    assert claimed == counted if claimed[2] == counted[2] else claimed[0] == counted[0]
