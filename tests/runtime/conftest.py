"""Devices of their own for the runtime's tests, which count, limit and break things."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from vktrace.runtime.devices import current_device
from vktrace.runtime.vulkan.device import find_devices

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def hardware():
    chosen = current_device()
    return chosen if chosen.platform == "vulkan" else find_devices()[0]


@pytest.fixture
def open_device(hardware):
    """Opens logical devices. Closing them makes the validation layer report any object that leaked."""
    opened, earlier_messages = [], len(hardware.validation_messages)

    def open_device(target=None, **settings):
        opened.append(hardware.sibling(target, **{"guard": False, **settings}))
        return opened[-1]

    yield open_device
    for device in opened:
        device.close()
    assert hardware.validation_messages[earlier_messages:] == []


@pytest.fixture
def gpu(open_device):
    return open_device()


@pytest.fixture(params=[False, True], ids=["coherent", "non_coherent"])
def either_gpu(request, open_device):
    return open_device(non_coherent=request.param)


@pytest.fixture
def run_python(hardware):
    """Runs a script in a new process, on the same hardware. A variable set to None is removed."""

    def run_python(script, **variables):
        environment = {**os.environ, "VKTRACE_DEVICE": hardware.name, **variables}
        preamble = (
            "from vktrace.runtime.devices import *\nfrom tests.runtime.programs import *\nimport os, sys\n"
        )
        return subprocess.run(
            [sys.executable, "-c", preamble + textwrap.dedent(script)],
            env={name: str(value) for name, value in environment.items() if value is not None},
            cwd=ROOT,
            capture_output=True,
            text=True,
            timeout=120,
        )

    return run_python
