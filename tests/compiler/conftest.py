"""Every tier that the device has must pass the same tests."""

from dataclasses import replace

import pytest

from vktrace.runtime.devices import current_device


def pytest_generate_tests(metafunc):
    if "tier" in metafunc.fixturenames:
        target = current_device().target
        has_matrices = bool(target.matrix_shapes and target.subgroup_size)
        tiers = ["registers", *["khr"] * has_matrices, *["nv2"] * target.workgroup_matrices]
        metafunc.parametrize("tier", tiers, indirect=True, scope="session")


@pytest.fixture(scope="session")
def tier(request):
    """A device that is held to one tier, whose name is `tier.target.preferred_matmul`."""
    target = current_device().target
    target = replace(
        target,
        preferred_matmul=request.param,
        matrix_shapes=() if request.param == "registers" else target.matrix_shapes,
        workgroup_matrices=request.param == "nv2",
        # Even the shallowest product is then the tier's.
        model=replace(target.model, longest_short_axis=0),
    )
    device = current_device().sibling(target)
    yield device
    messages = list(device.validation_messages)
    device.close()
    assert not messages
