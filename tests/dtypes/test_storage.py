"""Complex and float64 arrays through files, callbacks, optimisers, layers and graphs."""

import pickle

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests import parity
from vktrace import distributed, io, layers, optim, random
from vktrace.core import options
from vktrace.errors import DTypeError
from vktrace.quantization import quantize
from vktrace.stages import AppliedLoss, FeatureSet, ModelGraph, ModelNode, Sampler

THIRDS = np.arange(1, 7).reshape(2, 3) / 3
HOST = {
    "f": THIRDS,
    "c": THIRDS * (1 - 0.1j),
    "half": (THIRDS * 1j).astype(np.complex64),
    "one": np.array(0.1j),
}
ENDINGS = [".safetensors", ".npz", ".safetensors.index.json"]


@pytest.fixture(autouse=True)
def x64():
    with options.overridden("jax_enable_x64", True):
        yield


def assert_same(found, wanted=HOST):
    for name, x in wanted.items():
        np.testing.assert_array_equal(np.asarray(found[name]), x, strict=True)


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("place", [dict, vktrace.device_put])
def test_checkpoints_round_trip_and_narrow_without_the_option(tmp_path, ending, place):
    path = tmp_path / f"model{ending}"
    io.save_checkpoint(path, {**place(HOST), "number": 0.1 + 2j})
    assert_same(loaded := io.load_checkpoint(path))
    assert loaded["number"] == 0.1 + 2j and type(loaded["number"]) is complex
    with options.overridden("jax_enable_x64", False):
        narrow = {name: x.astype("f4" if name == "f" else "c8") for name, x in HOST.items()}
        assert_same(io.load_checkpoint(path, like={**HOST, "number": 0j}), narrow)
        if place is dict:
            assert_same(io.load_checkpoint(path), narrow)
        else:
            with pytest.warns(UserWarning, match="64-bit types are off"):
                assert_same(io.load_checkpoint(path), narrow)


def test_a_complex_array_does_not_load_into_a_real_one(tmp_path):
    io.save_checkpoint(tmp_path / "z.npz", {"z": HOST["c"]})
    with pytest.raises(vktrace.VktraceError, match=r"complex numbers \[2, 3\], not floats"):
        io.load_checkpoint(tmp_path / "z.npz", like={"z": THIRDS})


def test_pickles_callbacks_and_collectives():
    arrays = vktrace.device_put(HOST)
    assert_same(pickle.loads(pickle.dumps(arrays)))
    assert_same(vktrace.jit(lambda x: vktrace.pure_callback(lambda x: x, x, x))(arrays))
    for exchange in (distributed.all_sum, distributed.all_mean, distributed.broadcast):
        assert_same(exchange(HOST))


def test_a_callback_declared_with_host_arrays_narrows_without_the_option():
    with options.overridden("jax_enable_x64", False), pytest.warns(UserWarning, match="64-bit types are off"):
        assert vktrace.pure_callback(np.negative, THIRDS, THIRDS).dtype == np.float32


def test_an_export_keeps_its_dtypes_whatever_the_option(tmp_path):
    def function(x):
        return {
            name: jnp.pad(x[name] * HOST[name], 1, constant_values=0.1) + jnp.argmax(x["f"]) for name in "fc"
        }

    arrays = vktrace.device_put(HOST)
    vktrace.export(function, arrays).save(tmp_path / "f.vktrace")
    wanted = vktrace.device_get(vktrace.jit(function)(arrays))
    assert_same(vktrace.load(tmp_path / "f.vktrace")(arrays), wanted)
    with options.overridden("jax_enable_x64", False):
        assert_same(vktrace.load(tmp_path / "f.vktrace")(arrays), wanted)


@pytest.mark.parametrize(("name", "message"), [("half", "complex numbers"), ("f", "64-bit")])
def test_a_kernel_refuses_them(name, message):
    with pytest.raises(DTypeError, match=message):
        vktrace.kernel("void main() {}", out_shape=HOST[name], grid=1)(HOST[name])


def test_adam_keeps_float64_and_takes_the_magnitude_of_complex_gradients():
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adam(optim.linear_schedule(0.1, 0.2, 3)))

    @vktrace.jit
    def second_update(gradients):
        state = optimizer.update(gradients, optimizer.init(gradients))[1]
        return optimizer.update(gradients, state)[0]

    gradients = {name: HOST[name] for name in "fc"}
    norm = np.sqrt(sum(np.sum(abs(g) ** 2) for g in gradients.values()))
    for name, update in second_update(gradients).items():
        g = gradients[name] / norm
        np.testing.assert_allclose(update, -(0.1 + 0.1 / 3) * g / (abs(g) + 1e-8), 1e-13)
    assert second_update(THIRDS.astype(np.float32)).dtype == np.float32


@pytest.mark.parametrize("name", "fc")
def test_layers_and_losses(name):
    x = HOST[name]

    @vktrace.jit
    def outputs(x):
        norm, pool = layers.LayerNorm(), layers.AveragePool2D((2, 3))
        pooled = pool.apply({}, {}, x[None, :, :, None])[0]
        return norm.apply(*norm.init(random.key(0), x), x)[0], pooled.ravel(), optim.squared_error(x, 2 * x)

    standard = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    for found, wanted in zip(outputs(x), [standard, x.mean()[None], abs(x) ** 2], strict=True):
        assert found.dtype == wanted.dtype
        np.testing.assert_allclose(found, wanted, 1e-13, 1e-14)


def test_a_model_graph_trains_and_resumes_in_float64(tmp_path):
    data = FeatureSet("data", {"a": THIRDS}, {"y": THIRDS[:, :2]})
    nodes = [
        ModelNode("dense", layers.Dense(2, use_bias=False), data.select("a")),
        AppliedLoss("error", optim.squared_error, "dense"),
        Sampler("batches", data, 2),
    ]
    with vktrace.default_device(parity.NUMPY):
        graph = ModelGraph([data, *nodes], optimizer=optim.sgd(0.1)).build()
        (before,) = map(np.asarray, vktrace.tree.leaves(graph.weights("dense")))
        graph.fit("batches", 1, progress=False)
        graph.save(tmp_path)
        (after,) = vktrace.tree.leaves(ModelGraph.load(tmp_path, {"data": data}).weights("dense"))
    np.testing.assert_allclose(after, before - 0.1 * THIRDS.T @ (THIRDS @ before - THIRDS[:, :2]) / 2, 1e-13)


def test_quantised_weights_keep_their_layout():
    with vktrace.default_device(parity.NUMPY):
        found = np.ones(3) @ quantize(THIRDS).T
    assert found.dtype == np.float64
    np.testing.assert_allclose(found, THIRDS.sum(1), 1e-2)
