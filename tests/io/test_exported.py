"""`export` and `load`."""

import itertools
import json
import os
import random
import struct
import subprocess
import sys
import zlib
from collections import namedtuple

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.compiler.fuzzing.cases import build_case
from tests.compiler.fuzzing.targets import RICHEST
from vktrace import lax, nn
from vktrace.compiler.pipeline import compile_graph
from vktrace.compiler.target import Target
from vktrace.core import reference
from vktrace.core.errors import FileFormatError
from vktrace.core.graph import uses
from vktrace.transforms.host_calls import HOST_CALLS
from vktrace.transforms.user_kernel import kernel_p

WEIGHTS = np.linspace(-1, 1, 16, dtype=np.float32).reshape(4, 4)
ARGUMENTS = ({"x": np.linspace(-2, 3, 12, dtype=np.float32).reshape(3, 4), "none": None}, [np.int32(2)])


def model(batch, counts):
    x, (count,) = batch["x"], counts
    final, rows = lax.scan(lambda h, row: (jnp.tanh(h @ WEIGHTS + row),) * 2, x[0], x, reverse=True)
    grown = lax.fori_loop(0, count, lambda i, y: lax.cond(i > 0, nn.relu, jnp.negative, y), x)
    image = lax.conv(x[None, None], WEIGHTS[None, None, :2, :2], (1, 2), "SAME")
    pooled = lax.reduce_window(x, -np.inf, lax.max, (2, 2), (1, 2), "VALID")
    edited = jnp.concatenate([x.at[count].set(final), x.at[x.argsort(1)[0]].add(1), rows[::-1]]).cumsum(0)
    padded = jnp.pad(x.astype(jnp.bfloat16), 1, constant_values=-np.inf)
    return {"softmax": nn.softmax(edited), "rest": (grown, image, pooled, padded, x[x[0].argmax()] > 0)}


def assert_is_the_model(function):
    with vktrace.default_device(vktrace.devices()[-1]):
        expected = model(*vktrace.device_put(ARGUMENTS))

    def compare(got, wanted):
        assert got.dtype == wanted.dtype
        np.testing.assert_allclose(np.asarray(got, "f4"), np.asarray(wanted, "f4"), rtol=1e-4, atol=1e-6)

    vktrace.tree.map(compare, function(*ARGUMENTS), expected)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.vktrace"


def test_a_function_survives_the_file(path):
    vktrace.export(model, *ARGUMENTS).save(path)
    loaded = vktrace.load(path)
    assert loaded.in_shapes[0]["x"] == vktrace.ShapeDtypeStruct((3, 4), "f4")
    assert_is_the_model(loaded)


def test_it_runs_in_another_process_on_another_device(path):
    resident = vktrace.device_put(WEIGHTS)
    vktrace.export(lambda x: x @ resident, vktrace.ShapeDtypeStruct((4,), "f4")).save(path)
    script = "import sys, numpy, vktrace; print(vktrace.load(sys.argv[1])(numpy.eye(4)[1]).tolist())"
    environment = {**os.environ, "VKTRACE_DEVICE": "numpy"}
    output = subprocess.check_output([sys.executable, "-c", script, path], env=environment)
    assert json.loads(output) == WEIGHTS[1].tolist()


def test_random_graphs_survive_the_file(path):
    cases = (build_case(seed, RICHEST) for seed in itertools.count())
    # A file does not hold the NumPy reference of a user's kernel, nor any other Python.
    portable = (case for case in cases if not uses(case.graph, [kernel_p, *HOST_CALLS]))
    for graph, arguments, *_ in itertools.islice(portable, 40):
        vktrace.export(lambda *inputs, graph=graph: graph.apply(inputs), *arguments).save(path)
        got, wanted = (reference.evaluate(each, arguments) for each in (vktrace.load(path).graph, graph))
        assert [(x.dtype, x.tobytes()) for x in got] == [(x.dtype, x.tobytes()) for x in wanted]


def test_attention_and_its_gradient_survive_the_file(path, rng):
    f = vktrace.value_and_grad(lambda q: nn.dot_product_attention(q, q, q, is_causal=True).sum())
    q = rng.standard_normal((1, 64, 2, 32)).astype(np.float16)
    vktrace.export(f, q).save(path)
    got, wanted = (reference.evaluate(x, [q]) for x in (vktrace.load(path).graph, vktrace.make_graph(f)(q)))
    assert [x.tobytes() for x in got] == [x.tobytes() for x in wanted]


def test_positions_and_negative_powers_survive_the_file(path):
    x = np.float32([2, 4, 1])
    vktrace.export(lambda x: (x.argmax(), x.argmin(), x**-2), x).save(path)
    assert [y.tolist() for y in vktrace.load(path)(x)] == [1, 2, [0.25, 0.0625, 1]]


def test_a_loaded_function_composes_but_never_drops_a_custom_derivative(path):
    vktrace.export(lambda x: x * x, 1.0).save(path)
    assert vktrace.vmap(vktrace.grad(vktrace.load(path)))(np.arange(2.0)).tolist() == [0, 2]
    clipped = vktrace.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, slope: (slope / 2,))
    vktrace.export(clipped, 1.0).save(path)
    with pytest.raises(NotImplementedError, match="export the gradient itself"):
        vktrace.grad(vktrace.load(path))(1.0)


def test_glsl_is_loaded_only_when_allowed(path):
    vktrace.export(vktrace.kernel("void main() { out0[0] = 7; }", out_shape=np.int32(0), grid=1)).save(path)
    with pytest.raises(vktrace.VktraceError, match="allow_kernels=True"):
        vktrace.load(path)
    assert int(vktrace.load(path, allow_kernels=True)()) == 7


def test_a_kernel_keeps_its_flops(path):
    seven = vktrace.kernel("void main() { out0[0] = 7; }", out_shape=np.int32(0), grid=1, flops=12345)
    vktrace.export(seven).save(path)
    (dispatch,) = vktrace.jit(vktrace.load(path, allow_kernels=True)).lower().dispatches
    assert dispatch.flops == 12345


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: vktrace.export(jnp.sin, 1.0)(np.ones(2)), r"exported for x: f32\[\], but got f32\[2\]"),
        (lambda: vktrace.export(jnp.sin, 1.0)([1.0]), "takes"),
        (lambda: vktrace.export(lambda x: namedtuple("Point", "x")(x), 1.0), "holds no classes"),
        (lambda: vktrace.export(lambda x: vktrace.debug.print("{}", x), 1.0), "prints"),
        (lambda: vktrace.jit(lambda y: vktrace.export(lambda x: x + y, 1.0))(1.0), "closes over"),
    ],
)
def test_a_mistake_is_explained(mistake, message):
    with pytest.raises(vktrace.VktraceError, match=message):
        mistake()


def split_file(whole):
    (length,) = struct.unpack_from("<Q", whole, 16)
    return whole[32 : 32 + length], whole[32 + length :]


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "model.vktrace"
    vktrace.export(model, *ARGUMENTS).save(path)
    return split_file(path.read_bytes())


def packed(text, constants, version=1):
    header = struct.pack("<IIQQ", version, zlib.crc32(text + constants), len(text), len(constants))
    return b"\x89VKTRACE" + header + text + constants


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text, data: b"", "not an exported function"),
        (lambda text, data: packed(text, data)[:20], "cut off"),
        (lambda text, data: packed(text, data)[:-1], "should have"),
        (lambda text, data: packed(text, data, version=3), "has format 3"),
        (lambda text, data: packed(text, data)[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda text, data: packed(text, data[:8]), "outside the file"),
        (lambda text, data: packed(b"[" * 100_000, data), "malformed"),
        (lambda text, data: packed(text.replace(b'"tanh"', b'"empty"'), data), "'empty' is not an operation"),
        (lambda text, data: packed(text.replace(b'"tanh"', b'"add"'), data), "add takes 2 operands"),
        (lambda text, data: packed(text.replace(b'"highest"', b'"low"'), data), "precision"),
        (lambda text, data: packed(text.replace(b'"rank":2', b'"rank":7'), data), "distinct axes"),
        (lambda text, data: packed(text.replace(b'"order":[1,', b'"order":[true,'), data), "wrong kind"),
        (lambda text, data: packed(text.replace(b'{"float":"-inf"}', b'"0); }"'), data), "wrong kind"),
    ],
)
def test_a_damaged_file_is_named_with_the_cause(path, parts, damage, message):
    path.write_bytes(damage(*parts))
    with pytest.raises(FileFormatError, match=rf"model\.vktrace.*{message}"):
        vktrace.load(path)


def places(item):
    for key in item if isinstance(item, dict) else range(len(item)) if isinstance(item, list) else ():
        yield item, key
        yield from places(item[key])


def test_a_mutated_graph_is_refused_or_compiles(path, parts):
    rng, (text, data), refused = random.Random(0), parts, 0
    oddities = [
        None,
        -1,
        0,
        1,
        2,
        7,
        2**31,
        10**30,
        0.5,
        True,
        "",
        "add",
        [],
        [0],
        [[-1]],
        {},
        {"float": "nan"},
    ]
    count = int(os.environ.get("MUTATED_FILES", "300"))
    for _ in range(count):
        contents = json.loads(text)
        everywhere = list(places(contents))
        (holder, key), (other, other_key) = rng.choices(everywhere, k=2)
        holder[key] = rng.choice(oddities) if rng.random() < 0.7 else json.loads(json.dumps(other[other_key]))
        path.write_bytes(packed(json.dumps(contents).encode(), data))
        try:
            loaded = vktrace.load(path)
        except FileFormatError:
            refused += 1
        else:
            compile_graph(loaded.graph, Target())
    assert count / 2 < refused < count
