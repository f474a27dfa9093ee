"""The spectral fluid solver, against flows whose course is known."""

import zlib

import numpy as np

import vktrace
from examples import spectral_flow
from tests.parity import NUMPY


def test_two_waves_carry_each_other_while_viscosity_damps_both():
    x = np.arange(16) * (2 * np.pi / 16)
    y, viscosity, time = x[:, None], 0.5, 0.01
    # The velocity is (cos y, -cos(2x) / 2), which gives the vorticity the slope below.
    with vktrace.default_device(NUMPY):
        end = spectral_flow.simulate(np.sin(y) + np.sin(2 * x), viscosity, time / 2, steps=2)
    damped = np.exp(-viscosity * time) * np.sin(y) + np.exp(-4 * viscosity * time) * np.sin(2 * x)
    np.testing.assert_allclose((end - damped) / time, -1.5 * np.cos(y) * np.cos(2 * x), atol=0.06)


def test_it_saves_a_picture(tmp_path):
    with vktrace.default_device(NUMPY):
        end = vktrace.image.resize(spectral_flow.main(32, 3, tmp_path / "flow.png"), (128, 128), "cubic")
    data = (tmp_path / "flow.png").read_bytes()
    rows = np.frombuffer(zlib.decompress(data[data.index(b"IDAT") + 4 :]), np.uint8).reshape(128, 385)
    red, blue = rows[::-1, 1::3].astype(int), rows[::-1, 3::3]
    assert data.startswith(b"\x89PNG") and ((red - blue) * np.asarray(end) >= 0).all() and (red != blue).any()
