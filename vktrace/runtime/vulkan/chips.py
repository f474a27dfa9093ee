"""Tells a device's family, and its number of cores, from what its driver says of it."""

import re
from typing import NamedTuple

AMD, APPLE, INTEL, NVIDIA, QUALCOMM = 0x1002, 0x106B, 0x8086, 0x10DE, 0x5143

_RDNA_4_DEVICES = range(0x7550, 0x75A0)
# Intel's drivers do not count cores. These are PCI device ids, by the number of Xe-cores.
_INTEL_CORES = {
    2: (0x4680, 0x4682, 0x4690, 0x4692, 0x46D0, 0x46D1, 0xA780),
    6: (0x56A6,),
    8: (0x5693, 0x56A5, 0x56B1, 0x64A0, 0x7D51, 0x7D55),
    12: (0x5697, 0xB080),
    16: (0x5692, 0x56B3, 0xE212),
    18: (0xE20C,),
    20: (0xE20B, 0xE211),
    24: (0x56A2,),
    28: (0x5691, 0x56A1),
    32: (0x5690, 0x56A0),
}
# Nor do Apple's. These are the fewest that any chip of the name has.
_APPLE_CORES = {"Pro": 14, "Max": 24, "Ultra": 48}


class Chip(NamedTuple):
    """What tells devices apart. A figure that the driver does not give is 0."""

    name: str
    kind: str
    vendor: int
    device: int = 0
    narrowest_subgroup: int = 0
    reported_cores: int = 0
    # AMD's generations differ in these two.
    subgroups_per_simd: int = 0
    has_mixed_dot_products: bool = False

    @property
    def family(self) -> str:
        """A key of `FAMILIES`."""
        if self.kind == "CPU":
            return "cpu"
        if self.vendor == AMD:
            return self._amd_family()
        if self.vendor == INTEL:
            return self._intel_family()
        # Mesa's driver for Apple's chips gives Mesa as the vendor.
        if self.vendor == APPLE or self.name.startswith("Apple M"):
            return "apple"
        return {NVIDIA: "nvidia", QUALCOMM: "adreno"}.get(
            self.vendor, "adreno" if "Adreno" in self.name else "unknown"
        )

    def _amd_family(self) -> str:
        if self.narrowest_subgroup != 32:
            return "amd-gcn"
        if self.has_mixed_dot_products:
            return "amd-rdna4" if self.device in _RDNA_4_DEVICES or "GFX12" in self.name else "amd-rdna3"
        return "amd-rdna2" if self.subgroups_per_simd == 16 else "amd-rdna1"

    def _intel_family(self) -> str:
        # Xe2 and its successors, integrated or not, dropped subgroups of 8.
        if self.narrowest_subgroup == 16:
            return "intel-arc-b"
        return "intel-arc-a" if self.kind == "discrete GPU" and self.device >> 8 == 0x56 else "intel-xe"

    @property
    def cores(self) -> int | None:
        if self.reported_cores:
            return self.reported_cores
        if self.vendor == INTEL:
            listed = next((cores for cores, devices in _INTEL_CORES.items() if self.device in devices), None)
            # An integrated Xe2 has far fewer than the family's cards.
            return listed or (4 if self.kind == "integrated GPU" and self.family == "intel-arc-b" else None)
        found = re.match(r"Apple M\d+ (\w+)", self.name)
        return _APPLE_CORES.get(found[1]) if found else None
