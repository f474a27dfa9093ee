"""How Fourier transforms are compiled. Their values are checked in tests/numpy/test_fft.py."""

import re
from dataclasses import replace

import numpy as np
import pytest

import vktrace
from tests.compiler.fuzzing.reach import FOURIER_PASSES, Unreached
from tests.compiler.fuzzing.targets import RICHEST
from vktrace.compiler.pipeline import compile_graph
from vktrace.numpy import fft

SMALLEST = replace(RICHEST, max_invocations=128, shared_bytes=16 << 10)


def reals(*shape):
    return vktrace.ShapeDtypeStruct(shape, np.float32)


def complexes(*shape):
    return vktrace.ShapeDtypeStruct(shape, np.complex64)


def compiled(function, *types, target=RICHEST):
    return compile_graph(vktrace.make_graph(function)(*types), target)


def convolve(x, taps):
    return fft.irfft(fft.rfft(x) * fft.rfft(taps))


@pytest.mark.parametrize(
    ("function", "types", "count"),
    [
        (lambda x, w: abs(fft.fft(x * w)), [reals(512, 1024), reals(1024)], 1),
        (fft.fft, [complexes(512, 4096)], 1),
        (fft.rfft, [reals(48000, 400)], 1),
        (fft.irfft, [complexes(512, 513)], 1),
        (lambda a, b: fft.irfft(a * b), [complexes(512, 513)] * 2, 1),
        (lambda z, k: fft.ifft(z / k), [complexes(512, 512), reals(512)], 1),
        (fft.ifft2, [complexes(1024, 1024)], 2),
        (fft.fft, [complexes(512, 101)], 2),
        (convolve, [reals(64, 1 << 17), reals(1 << 17)], 6),
    ],
)
def test_only_transforms_pass_over_memory(function, types, count):
    assert compiled(function, *types).dispatch_count == count


def test_neighbouring_invocations_follow_memory():
    def directions(function):
        (kernel,) = compiled(function, complexes(256, 256)).kernels
        return [line.endswith("true;") for line in str(kernel).splitlines() if "bool ACROSS" in line]

    assert directions(fft.fft) == [False, False]
    assert directions(lambda z: fft.fft(z, axis=0)) == [True, True]
    assert directions(lambda z: fft.fft(z.T)) == [True, False]


@pytest.mark.parametrize("shape", [(9, 4, 1), (9, 4, 9), (9, 24, 1), (9, 512, 1), (9, 210, 9)])
def test_a_barrier_parts_every_write_of_shared_memory_from_every_read(shape):
    """Software drivers run a workgroup's invocations in step, and so would not show a race."""
    (kernel,) = compiled(lambda z: fft.fft(z, axis=1), complexes(*shape)).kernels
    text = str(kernel)
    bodies = dict(re.findall(r"^void (\w+)\(\) {\n(.*?)^}", text, re.MULTILINE | re.DOTALL))
    steps = "".join(bodies[name] for name in re.findall(r"(\w+)\(\);", bodies["main"]))
    for stretch in steps.split("barrier();"):
        assert len(re.findall("from_shared|to_shared", stretch)) <= 1
    assert steps.count("from_memory") == steps.count("to_memory") == 1


def test_every_statement_is_reached():
    unreached = Unreached(FOURIER_PASSES)
    with unreached.watching():
        compiled(lambda z: [fft.fft(z, n) for n in (1, 24, 17, 4096)], complexes(2, 8), target=SMALLEST)
    assert not unreached, str(unreached)
