"""What `load` promises beyond operators: weights, modes, shapes, gradients that stop, and refusals."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import vktrace
from tests.torch.comparing import Function, assert_close
from vktrace.errors import ArgumentError, ShapeError, UnsupportedError
from vktrace.torch import load

pytestmark = pytest.mark.download


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_training_matches_pytorch_and_goes_back_into_the_module():
    module = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten(), nn.Linear(36, 2)
    )
    x, trained = torch.randn(6, 2, 5, 5), copy.deepcopy(module)
    model, optimizer = load(module, (x,)), torch.optim.SGD(trained.parameters(), 0.1)

    @vktrace.jit
    def step(model, state, x):
        def loss(model):
            y, next_state = model.apply(state, None, x)
            return (y**2).mean(), next_state

        gradients, state = vktrace.grad(loss, has_aux=True)(model)
        return vktrace.tree.map(lambda w, g: w - 0.1 * g, model, gradients), state

    state = model.state
    for _ in range(3):
        model, state = step(model, state, x.numpy())
        optimizer.zero_grad()
        (trained(x) ** 2).mean().backward()
        optimizer.step()
    model = model.with_state(state)
    assert_close(model.eval()(x[:1]), trained.eval()(x[:1]))
    assert module.training and not module[1].num_batches_tracked
    module.load_state_dict(model.state_dict())
    for name, expected in trained.state_dict().items():
        assert_close(module.state_dict()[name], expected, name=name)


def test_dropout_takes_a_key_and_keeps_the_mean():
    x = np.ones((100, 100), np.float32)
    model = load(nn.Sequential(nn.Dropout(0.25), nn.Dropout(0.2)), x)
    first, again, other = (np.asarray(model.apply({}, vktrace.random.key(n), x)[0]) for n in (0, 0, 1))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    np.testing.assert_allclose(np.unique(first), [0, 1 / 0.6], rtol=1e-6)
    assert abs(first.mean() - 1) < 0.03
    np.testing.assert_array_equal(model.eval()(x), x)
    with pytest.raises(ArgumentError, match="takes a key"):
        model(x)


def test_attention_drops_weights_and_keeps_their_mean(numpy_device):
    x = torch.ones(2, 4, 64, 8)
    model = load(Function(lambda x: nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)), x)
    y = np.asarray(model.apply({}, vktrace.random.key(0), x)[0])
    assert abs(y.mean() - 1) < 0.03 and 0.1 < y.std() < 0.15


def test_tied_weights_are_one_leaf_and_a_copy(numpy_device):
    module = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    module[1].weight = module[0].weight
    ids = torch.tensor([1, 4])
    model = load(module, ids)
    module(ids).sum().backward()
    module[0].weight.data.zero_()
    (gradient,) = vktrace.tree.leaves(vktrace.grad(lambda model: model(ids).sum())(model))
    assert_close(gradient, module[0].weight.grad)
    assert list(model.state_dict()) == ["0.weight", "1.weight"]
    assert np.isnan(model(np.array([5, -1]))).all()
    with pytest.raises(ShapeError, match=r"'0.weight' has the shape \(5, 3\)"):
        model.with_weights({"0.weight": np.ones((3, 5))})


def test_gradients_stop_where_the_module_says(numpy_device):
    def forward(x):
        with torch.no_grad():
            scale = x.abs().max()
        rounded = x + (x.round() - x).detach()
        shifted = x * 1
        shifted[0] += x[1].detach()
        return (rounded * scale * shifted).sum()

    x = torch.randn(4, requires_grad=True)
    forward(x).backward()
    assert_close(vktrace.grad(load(Function(forward), x))(x.detach().numpy()), x.grad)


def test_a_custom_backward_is_not_silently_replaced(numpy_device):
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.view_as(x))
        backward = staticmethod(lambda context, cotangent: -cotangent)

    x = np.ones(3, np.float32)
    model = load(Function(lambda x: Reversed.apply(x).sum()), x)
    assert model(x) == 3
    with pytest.raises(UnsupportedError, match="Reversed, whose own `backward`"):
        vktrace.grad(model)(x)


def test_shapes_that_an_export_does_not_cover_are_exported_again(numpy_device, exports):
    module = Function(lambda x: x * x.numel() if 1 < x.numel() < 10 and x.numel() % 2 == 0 else -x)
    model = load(module, torch.ones(4), dynamic_shapes={"args": ({0: torch.export.Dim.AUTO},)})
    for length, count in [(6, 1), (8, 1), (1, 2), (12, 3), (5, 4), (12, 4)]:
        assert_close(model(np.ones(length)), module(torch.ones(length)))
        assert len(exports) == count


def test_dicts_keep_their_order_and_other_arguments_are_static(numpy_device):
    module = Function(lambda parts, scale=1: {"z": torch.cat(list(parts.values())) * scale, "a": None})
    parts = {"b": torch.ones(1), "a": torch.zeros(2)}
    model = load(module, (parts,))
    assert list(model(parts)) == ["z", "a"]
    assert vktrace.jit(lambda parts: model(parts))(parts)["z"].tolist() == [1, 0, 0]
    assert [model(parts, scale=n)["z"].tolist() for n in (2, 3)] == [[2, 0, 0], [3, 0, 0]]
    assert vktrace.jit(lambda parts: model(parts, scale=4))(parts)["z"].tolist() == [4, 0, 0]


def test_recurrent_and_transformer_layers(numpy_device):
    x = torch.randn(2, 3, 4)
    for module in (nn.LSTM(4, 3, bidirectional=True), nn.GRU(4, 3, batch_first=True)):
        assert_close(load(module, x)(x)[0], module(x)[0])
    module = nn.TransformerDecoderLayer(4, 2, 8).eval()
    assert_close(load(module, (x, x))(x, x), module(x, x))


def test_all_that_is_unsupported_is_listed_at_once():
    def forward(x):
        return (
            torch.special.zeta(x, x) + torch.special.zeta(x, -x),
            torch.special.airy_ai(x),
            x.to(torch.float8_e5m2),
        )

    with pytest.raises(UnsupportedError) as caught:
        load(Function(forward), torch.ones(2))
    for part in ("special_zeta.default (2 uses", "special_airy_ai", "torch.float8_e5m2"):
        assert part in str(caught.value)


def test_what_is_no_usable_module_is_named():
    with pytest.raises(ArgumentError, match="not function"):
        load(lambda x: x, torch.ones(2))
    with pytest.raises(ArgumentError, match="'weight' is on meta"):
        load(nn.Linear(2, 2, device="meta"), torch.ones(2))
    with pytest.raises(ArgumentError, match="no shape yet"):
        load(nn.LazyLinear(2), torch.ones(2))


def test_a_model_survives_pickling_and_checkpoints(numpy_device, tmp_path):
    module, x = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3)).eval(), torch.randn(2, 2, 4)
    model = load(module, x)
    assert_close(pickle.loads(pickle.dumps(model))(x), module(x))
    vktrace.io.save_checkpoint(tmp_path / "model.safetensors", model)
    blank = vktrace.tree.map(lambda weight: weight * 0, model)
    assert_close(vktrace.io.load_checkpoint(tmp_path / "model.safetensors", like=blank)(x), module(x))


def test_a_module_that_has_changed_is_not_exported_again(numpy_device):
    module, x = nn.Linear(2, 2), torch.ones(3, 2)
    model, expected = load(module, x), module(x)
    module.half()
    assert_close(model(x), expected)
    with pytest.raises(ArgumentError, match="'bias' has been cast, moved or replaced"):
        model(x[:2])
