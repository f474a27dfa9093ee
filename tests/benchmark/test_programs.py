"""The benchmark's programs, at their small sizes."""

import re

import jax
import numpy as np
import pytest
from cases import Sample, differences, sample
from catalogue import PROGRAM_SETS, ROWS

import vktrace

PORTABLE = [name for title, rows in PROGRAM_SETS.items() if title != "libraries" for name in rows]


def has_default_float32_product(module):
    products = re.findall(r"stablehlo\.(?:dot_general|convolution)\b.*", module)
    unspecified = [line for line in products if "HIGHEST" not in line and "algorithm" not in line]
    return any(re.search(r": \(tensor<[\dx]*f32>", line) for line in unspecified)


def compile_quickly(lowered):
    options = {"xla_backend_optimization_level": 0}
    try:
        return lowered.compile(options | {"xla_cpu_use_fusion_emitters": False})
    except jax.errors.JaxRuntimeError:  # XLA's options come and go.
        return lowered.compile(options)


@pytest.fixture(params=PORTABLE)
def name(request):
    with jax.enable_x64(ROWS[request.param].needs_x64), vktrace.enable_x64(ROWS[request.param].needs_x64):
        yield request.param


def test_a_program_agrees_with_jax_and_knows_whether_precision_matters(name):
    theirs = ROWS[name].make(jax, True)
    lowered = theirs.function.lower(*theirs.arguments)
    assert has_default_float32_product(lowered.as_text()) == ROWS[name].float32_products
    expected = sample(jax, theirs, compile_quickly(lowered)(*theirs.arguments))

    with vktrace.default_device(vktrace.devices()[-1]):
        ours = ROWS[name].make(vktrace, True)
        found = sample(vktrace, ours, ours.function(*ours.arguments))
    assert all(each.acceptable for each in differences(found, expected, rounded=False))

    zeros = [Sample([np.zeros_like(each) for each in arrays], tolerance) for arrays, tolerance in found]
    assert not any(each.acceptable for each in differences(zeros, expected, rounded=True))
