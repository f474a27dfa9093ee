"""Other vendors' devices, faked by changing what the driver says."""

from dataclasses import replace

import numpy as np
import pytest

import vktrace
from vktrace.compiler.families import FAMILIES
from vktrace.compiler.pipeline import compile_graph
from vktrace.compiler.target import MatrixShape
from vktrace.runtime.vulkan import report
from vktrace.runtime.vulkan.adapter import BFLOAT16, MATRICES_2, Adapter
from vktrace.runtime.vulkan.api import struct, vk
from vktrace.runtime.vulkan.capabilities import find_capabilities
from vktrace.runtime.vulkan.chips import AMD, APPLE, INTEL, NVIDIA, QUALCOMM
from vktrace.runtime.vulkan.counters import Counters
from vktrace.runtime.vulkan.settings import Settings

# Values of `VkDriverId`.
AMD_OWN, RADV, NVIDIA_OWN, INTEL_OWN, ANV, MOLTENVK = 1, 3, 4, 5, 6, 14
CARD, INTEGRATED = "discrete GPU", "integrated GPU"


class Faked(Adapter):
    """It advertises float16 matrices, whatever it is. `sizes` are of subgroups: least, usual and most."""

    matrix_shapes = (MatrixShape(16, 16, 16, "float16"),)

    def __init__(
        self, real, vendor, device, sizes, *, name="GPU", kind=CARD, driver=0, version=26, **answers
    ):
        self._answers = {}
        super().__init__(real.instance, real.handle)
        self.name, self.kind, self._answers = name, kind, answers
        self.properties.vendorID, self.properties.deviceID = vendor, device
        self.properties_12.driverID, self.properties.driverVersion = driver, version << 22
        control = self.size_control
        control.minSubgroupSize, self.properties_11.subgroupSize, control.maxSubgroupSize = sizes
        can_require = answers.get("can_require", driver != MOLTENVK)
        control.requiredSubgroupSizeStages = vk.VK_SHADER_STAGE_COMPUTE_BIT * can_require
        control.maxComputeWorkgroupSubgroups = 64
        self.limits.maxComputeSharedMemorySize = 48 << 10

    def has(self, *features):
        return not any(group in (MATRICES_2, BFLOAT16) for group, _ in features)

    def _query(self, name, extension=None):
        if not any(part in name for part in ("AMD", "NV", "DotProduct")):
            return super()._query(name, extension)
        found = struct(name)
        for field in set(dir(found)) & set(self._answers):
            setattr(found, field, self._answers[field])
        return found


def rdna(device, cores, subgroups_per_simd, has_mixed_dots, driver):
    return (AMD, device, (32, 64, 64)), {
        "driver": driver,
        "activeComputeUnitCount": cores,
        "wavefrontsPerSimd": subgroups_per_simd,
        "integerDotProduct4x8BitPackedMixedSignednessAccelerated": has_mixed_dots,
    }


CHIPS = {
    "RTX 3060": ((NVIDIA, 0x2504, (32, 32, 32)), {"driver": NVIDIA_OWN, "shaderSMCount": 28}),
    "RX 580": ((AMD, 0x67DF, (64, 64, 64)), {"driver": AMD_OWN, "activeComputeUnitCount": 36}),
    "RX 5700": rdna(0x731F, 36, 20, False, AMD_OWN),
    "RX 6600": rdna(0x73FF, 28, 16, False, AMD_OWN),
    "RX 7600": rdna(0x7480, 32, 16, True, RADV),
    "RX 9070": rdna(0x7550, 56, 16, True, AMD_OWN),
    "Iris Xe": ((INTEL, 0x9A49, (8, 32, 32)), {"kind": INTEGRATED, "driver": ANV, "version": 25}),
    "Meteor Lake": ((INTEL, 0x7D55, (8, 32, 32)), {"kind": INTEGRATED, "driver": ANV, "version": 25}),
    "A770": ((INTEL, 0x56A0, (8, 32, 32)), {"driver": INTEL_OWN}),
    "A380": ((INTEL, 0x56A5, (8, 32, 32)), {"driver": ANV}),
    "B580": ((INTEL, 0xE20B, (16, 32, 32)), {"driver": ANV}),
    "a later Intel laptop": ((INTEL, 0xFFFF, (16, 32, 32)), {"kind": INTEGRATED}),
    "M1": ((APPLE, 1, (4, 32, 32)), {"name": "Apple M1", "driver": MOLTENVK}),
    "M2 Max on Linux": ((0x10005, 0, (32, 32, 32)), {"name": "Apple M2 Max (G14C B1)"}),
    "Adreno": ((QUALCOMM, 1, (64, 128, 128)), {}),
    "Mali": ((0x13B5, 1, (16, 16, 16)), {}),
    "Intel Mac": ((INTEL, 0x3E9B, (8, 32, 32)), {"kind": INTEGRATED, "driver": MOLTENVK}),
    "GCN Mac": ((AMD, 0x67EF, (64, 64, 64)), {"driver": MOLTENVK}),
    "RDNA Mac": ((AMD, 0x7340, (32, 64, 64)), {"driver": MOLTENVK}),
    "a width that varies": ((0x1010, 1, (8, 32, 32)), {"can_require": False}),
}


@pytest.fixture
def fake(hardware):
    """The adapter of one of `CHIPS`, its capabilities, and the settings that they were found with."""

    def fake(chip, changes=(), **settings):
        adapter = Faked(hardware.adapter, *CHIPS[chip][0], **CHIPS[chip][1] | dict(changes))
        chosen = Settings(hardware.settings.cache_folder, calibration="off", **settings)
        return adapter, find_capabilities(adapter, chosen, Counters()), chosen

    return fake


def dispatches(function, target, *shapes, dtype=np.float16):
    graph = vktrace.make_graph(function)(*(vktrace.ShapeDtypeStruct(shape, dtype) for shape in shapes))
    return compile_graph(graph, target).dispatches


def large_product(target, dtype=np.float16):
    return dispatches(lambda a: a @ a, target, (4096, 4096), dtype=dtype)[0].choice[1]


@pytest.mark.parametrize(
    ("chip", "family", "cores", "subgroup_size", "template"),
    [
        ("RTX 3060", "nvidia", 28, 32, "khr"),
        ("RX 580", "amd-gcn", 36, 64, "registers"),
        ("RX 5700", "amd-rdna1", 36, 32, "registers"),
        ("RX 6600", "amd-rdna2", 28, 32, "registers"),
        ("RX 7600", "amd-rdna3", 32, 32, "khr"),
        ("RX 9070", "amd-rdna4", 56, 32, "khr"),
        ("Iris Xe", "intel-xe", 6, 16, "registers"),
        ("Meteor Lake", "intel-xe", 8, 16, "registers"),
        ("A770", "intel-arc-a", 32, 16, "registers"),
        ("A380", "intel-arc-a", 8, 16, "registers"),
        ("B580", "intel-arc-b", 20, 16, "khr"),
        ("a later Intel laptop", "intel-arc-b", 4, 16, "khr"),
        ("M1", "apple", 8, 32, "registers"),
        ("M2 Max on Linux", "apple", 24, 32, "registers"),
        ("Adreno", "adreno", 6, 64, "registers"),
        ("Mali", "unknown", 16, 16, "khr"),
    ],
)
def test_a_chip_gets_its_familys_choices(fake, chip, family, cores, subgroup_size, template):
    target = fake(chip)[1].target
    assert (target.model, target.cores, target.subgroup_size) == (FAMILIES[family], cores, subgroup_size)
    assert large_product(target).template == f"matmul_{template}"
    assert bool(target.matrix_shapes) == (template == "khr")


@pytest.mark.parametrize("chip", ["Intel Mac", "GCN Mac", "RDNA Mac", "a width that varies"])
def test_subgroups_are_not_used_where_their_width_or_shuffles_cannot_be_trusted(fake, chip):
    target = fake(chip)[1].target
    assert target.subgroup_size is None and not target.matrix_shapes
    (softmax,) = dispatches(vktrace.nn.softmax, target, (512, 1024))
    assert softmax.kernel.subgroup_size is None


def test_matrices_that_are_passed_over_are_explained_and_can_be_forced(fake):
    adapter, found, settings = fake("A770")
    described = report.describe(adapter, found, found.target, settings)
    assert "not worth using" in described["float16 matrices"] and "intel-arc-a" in described["Family"]
    assert large_product(fake("A770", matmul="khr")[1].target).template == "matmul_khr"


def test_the_family_counts_the_registers_and_no_extension_does(fake):
    def totals(target):
        tile = large_product(target, np.float32)
        return tile.part_m * tile.part_n

    nvidia, intel = (fake(chip)[1].target for chip in ("RTX 3060", "A770"))
    assert not nvidia.workgroup_matrices and totals(nvidia) == 128
    assert totals(replace(intel, workgroup_matrices=True)) == 32


@pytest.mark.parametrize(("version", "template", "is_deep"), [(25, "portable", False), (26, "khr", True)])
def test_an_old_mesa_gets_no_kernel_whose_matrices_it_would_spill(fake, version, template, is_deep):
    target = fake("B580", {"version": version})[1].target
    target = replace(target, matrix_shapes=(MatrixShape(8, 16, 16, "float16"),))
    found = dispatches(lambda q: vktrace.nn.dot_product_attention(q, q, q), target, (2, 512, 4, 64))
    assert f"attention_{template}" in {dispatch.kernel.name for dispatch in found}
    assert (large_product(target).k > 32) == is_deep


def test_a_family_can_be_forced_as_far_as_the_device_allows(fake, monkeypatch):
    monkeypatch.setenv("VKTRACE_FAMILY", "intel-xe")
    target = fake("RX 7600", family=Settings.from_environment().family)[1].target
    assert (target.model.name, target.subgroup_size, target.matrix_shapes) == ("intel-xe", 32, ())
    monkeypatch.setenv("VKTRACE_FAMILY", "voodoo")
    with pytest.raises(vktrace.errors.ArgumentError, match=r"VKTRACE_FAMILY is 'voodoo'.*amd-rdna3"):
        Settings.from_environment()
