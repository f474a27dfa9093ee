"""Every row of table.txt against PyTorch: results, dtypes and gradients. A heading's rows are one module."""

import ast
import contextlib
import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch._higher_order_ops import while_loop
from torch.utils._pytree import tree_leaves

import vktrace
import vktrace.numpy as jnp
from tests.torch.comparing import Function, assert_close
from vktrace.torch._registry import OPERATORS
from vktrace.torch._tensors import to_numpy, uploaded

F = torch.nn.functional
NAMES = {"torch": torch, "F": F, "sdpa": F.scaled_dot_product_attention, "while_loop": while_loop}
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Case(NamedTuple):
    code: str
    exceptions: str


def read_table():
    table = {}
    for line in Path(__file__).with_name("table.txt").read_text(encoding="utf-8").splitlines():
        if line.startswith("["):
            cases = table[line.strip("[]")] = []
        elif line and not line.startswith("#"):
            exceptions, row = re.fullmatch(r"(?:([fw]+): )?(.*)", line).groups("")
            cases += [Case(ast.unparse(each), exceptions) for each in ast.parse(f"{row},").body[0].value.elts]
    return table


TABLE = read_table()


def operands(dtype):
    torch.manual_seed(0)
    shape = (3, 4, 5)
    floats = {
        "x": torch.randn(shape),
        "y": torch.randn(shape),
        "p": torch.rand(shape) + 0.5,
        "u": torch.rand(shape) * 1.8 - 0.9,
        "k": torch.randint(-2, 3, shape).float(),  # Ties, and the places of kinks.
        "e": torch.tensor([torch.nan, -2, -0.0, torch.inf, 0.5, -torch.inf, 3]),
        "s": torch.tensor(1.5),
        "m": torch.randn(4, 5),
        "q": torch.randn(2, 4, 6, 8),
        "img": torch.randn(2, 4, 7, 6),
        "g": torch.randn(2, 3, 4, 2) * 1.5,
        "w": torch.randn(4, 4, 3, 2),
    }
    return {name: x.to(dtype) for name, x in floats.items()} | {
        "i": torch.randint(-7, 8, shape),
        "j": torch.randint(1, 4, shape) * (torch.randint(2, shape) * 2 - 1),
        "b": torch.arange(60).reshape(shape) % 3 == 1,
        "n": torch.tensor([1, 4, 1, 0]),
        "o": torch.rand(shape).argsort(),
    }


def as_module(cases, dtype):
    """Each case has operands of its own, and so gradients of its own."""
    given = operands(dtype)
    inputs = [
        {name: given[name].clone() for name in given if re.search(rf"(?<![\w.]){name}\b", case.code)}
        for case in cases
    ]
    functions = [
        eval(f"lambda {', '.join(own)}: {case.code}", NAMES) for case, own in zip(cases, inputs, strict=True)
    ]

    def evaluate(inputs):
        return [tree_leaves(function(**own)) for function, own in zip(functions, inputs, strict=True)]

    return Function(evaluate), inputs


def compare(cases, actual, expected, tolerance):
    failures = []
    for case, ours, theirs in zip(cases, actual, expected, strict=True):
        try:
            for x, y in zip(ours, theirs, strict=True):
                assert_close(x, y, tolerance)
        except AssertionError as error:
            failures.append(f"{case.code}: {str(error)[:500]}")
    assert not failures, "\n".join(failures)


def weighted_sum(results, convert):
    leaves = [x for own in results for x in own if "float" in str(x.dtype)]
    return sum(
        (
            x
            * convert(
                torch.arange(x.shape.numel() if hasattr(x.shape, "numel") else x.size).cos().reshape(x.shape)
            )
        ).sum()
        for x in leaves
    )


def floats_of(inputs):
    return [{name: x for name, x in own.items() if x.is_floating_point()} for own in inputs]


def torch_gradients(module, inputs, cases):
    floats = [[own[name].requires_grad_() for name in sorted(own)] for own in floats_of(inputs)]
    results = module(inputs)
    total = weighted_sum(
        [own for own, case in zip(results, cases, strict=True) if "f" not in case.exceptions], lambda x: x
    )
    flat = iter(torch.autograd.grad(total, tree_leaves(floats), materialize_grads=True))
    return results, [[next(flat) for _ in own] for own in floats]


def check(heading, dtype):
    cases = [case for case in TABLE[heading] if dtype == torch.float32 or "w" not in case.exceptions]
    module, inputs = as_module(cases, dtype)
    model = vktrace.torch.load(module, (inputs,))
    compare(cases, model(inputs), module(inputs), TOLERANCES[dtype])
    if dtype != torch.float32 or all("f" in case.exceptions for case in cases):
        return

    def total(floats):
        results = model([own | changed for own, changed in zip(inputs, floats, strict=True)])
        wanted = [own for own, case in zip(results, cases, strict=True) if "f" not in case.exceptions]
        return weighted_sum(wanted, lambda x: jnp.asarray(to_numpy(x)))

    gradients = vktrace.jit(vktrace.grad(total))(vktrace.tree.map(uploaded, floats_of(inputs)))
    actual = [[own[name] for name in sorted(own)] for own in gradients]
    compare(cases, actual, torch_gradients(module, inputs, cases)[1], TOLERANCES[dtype])


@pytest.mark.download
@pytest.mark.parametrize("heading", TABLE)
def test_results_and_gradients(heading, numpy_device):
    check(heading, torch.float32)


@pytest.mark.large_models
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("heading", TABLE)
def test_every_dtype_on_the_device(heading, dtype):
    check(heading, dtype if any("w" not in case.exceptions for case in TABLE[heading]) else torch.float32)


@pytest.mark.large_models
@pytest.mark.parametrize(
    "heading", [name for name in TABLE if name not in ("sizes that data decides", "control flow")]
)
def test_the_backward_passes_that_pytorch_derives(heading, numpy_device):
    cases = [case for case in TABLE[heading] if "f" not in case.exceptions]
    if not cases:
        cases, context = TABLE[heading], torch.no_grad()
    else:
        context = contextlib.nullcontext()
    module, inputs = as_module(cases, torch.float32)
    torch.compiler.reset()
    compiled = torch.compile(module, backend=vktrace.torch.backend, dynamic=False)
    with context:
        if not torch.is_grad_enabled():
            return compare(cases, compiled(inputs), module(inputs), 1e-5)
    for actual, expected in zip(
        *(torch_gradients(each, inputs, cases) for each in (compiled, module)), strict=True
    ):
        compare(cases, actual, expected, 1e-5)


@pytest.mark.download
def test_every_core_operator_is_covered():
    from vktrace.torch._decompositions import without_ours

    rewritten = {str(op) for op in without_ours(torch.export.default_decompositions())}
    core = set()
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::") and not packet.endswith("_") and overload != "out":
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            core |= {str(op)} if torch.Tag.core in op.tags else set()
    # Arrays have no strides, and a graph never holds the form of batch norm that writes to its operands.
    assert core - rewritten - OPERATORS.keys() <= {
        "aten._native_batch_norm_legit.default",
        "aten.sym_storage_offset.default",
    }
