"""Tests run on Vulkan and never fall back: without a device, they fail."""

import os
import signal

import pytest

from tests.paths import is_plugin_built

# The tests already fill the cores, and idle BLAS threads spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("VKTRACE_DEVICE", "vulkan")
# Tests count dispatches by the families' own models.
os.environ.setdefault("VKTRACE_CALIBRATION", "off")
# JAX on a CPU is the oracle, and so the default. The plugin's tests ask for its device by name.
# Without a C compiler there is no plugin, and only those tests should fail.
os.environ["JAX_PLATFORMS"] = "cpu,vulkan" if is_plugin_built() else "cpu"
# Every program that a test compiles goes through the independent hazard checker.
os.environ["VKTRACE_CHECK_HAZARDS"] = "1"
# The oracle runs each program about once, so optimising it costs more than it saves.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")

import numpy as np

from vktrace.runtime.devices import current_device

# A shell starts background jobs with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def device():
    return current_device()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def no_validation_messages():
    yield
    messages = getattr(current_device(), "validation_messages", [])
    seen, messages[:] = list(messages), []
    assert not seen
