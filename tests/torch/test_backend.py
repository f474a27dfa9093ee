"""`torch.compile` with our back end."""

import copy
import importlib.metadata
import tomllib
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.torch.comparing import assert_close
from vktrace.errors import UnsupportedError
from vktrace.torch import _residence, backend

pytestmark = pytest.mark.download


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def test_the_entry_point_leads_to_the_back_end():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))
    target = project["project"]["entry-points"]["torch_dynamo_backends"]["vktrace"]
    assert importlib.metadata.EntryPoint("vktrace", target, "torch_dynamo_backends").load() is backend


def test_training_matches_eager_pytorch():
    convolution = (
        nn.Conv2d(2, 4, 3, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(True),
        nn.MaxPool2d(2),
        nn.Flatten(2),
    )
    module = nn.Sequential(*convolution, nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True))
    twin, x = copy.deepcopy(module), torch.randn(3, 2, 6, 6)
    compiled = torch.compile(twin, backend=backend)
    for each in (module, compiled):
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            each(x).sin().mean().backward()
            optimizer.step()
    for name, expected in module.state_dict().items():
        assert_close(twin.state_dict()[name], expected, name=name)
    with torch.no_grad():  # PyTorch now takes its fused layer.
        assert_close(compiled.eval()(x), module.eval()(x))


def test_weights_stay_on_the_device_until_they_change(monkeypatch, numpy_device):
    uploads, upload = [], _residence.uploaded
    monkeypatch.setattr(_residence, "uploaded", lambda x: uploads.append(x.shape) or upload(x))
    module, x = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).eval(), torch.randn(4, 3)
    compiled, weight = torch.compile(module, backend=backend), module[0].weight
    changes = [
        (lambda: None, 6),
        (lambda: None, 0),
        (lambda: weight.mul_(2), 1),
        (lambda: weight.data[0].add_(1), 1),
        (lambda: module[1].running_mean.add_(1), 1),
        (lambda: setattr(weight, "data", torch.randn(2, 3)), 1),
        (lambda: None, 0),
        (lambda: views.append(weight.detach().numpy()), 1),
        (lambda: views[0].fill(3), 1),
    ]
    views = []
    with torch.no_grad():
        for change, count in changes:
            change()
            uploads.clear()
            assert_close(compiled(x), module(x))
            assert len(uploads) == count


def test_dropout_follows_the_seed_and_its_gradient_the_mask(numpy_device):
    compiled, x = torch.compile(nn.Dropout(0.5), backend=backend), torch.ones(1000, requires_grad=True)
    torch.manual_seed(1)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(1)
    assert torch.equal(compiled(x), first) and not torch.equal(first, second)
    first.sum().backward()
    assert torch.equal(x.grad, first)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        y = compiled(x)
    with pytest.raises(UnsupportedError, match="hook has copied"):
        y.sum().backward()


def test_dynamic_sizes_strides_and_writes_to_arguments(numpy_device):
    def function(x, total):
        total += x.sum()
        return (x.T * len(x)).sin(), len(x) + 1

    compiled = torch.compile(function, backend=backend, dynamic=True)
    for length in (4, 7):
        x, totals = torch.randn(length, 3, requires_grad=True), [torch.zeros(()), torch.zeros(())]
        (actual, size), (expected, _) = compiled(x, totals[0]), function(x, totals[1])
        assert size == length + 1 and actual.stride() == expected.stride()
        assert_close(actual, expected)
        assert_close(*totals)
        assert_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (actual, expected)))
