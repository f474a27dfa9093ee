"""A model for each family of devices. Only NVIDIA's was timed; `base.py` says where the others come from."""

from dataclasses import replace

from vktrace.compiler.device_model import H100, DeviceModel
from vktrace.compiler.families import amd, intel, mobile
from vktrace.compiler.families.base import UNKNOWN

__all__ = ["FAMILIES"]

# A driver that runs on the processor is for testing what a GPU would run, so it shares NVIDIA's figures.
# It only leaves out the largest register tile, which takes it long to compile.
_CPU = replace(
    H100,
    name="cpu",
    tiles={
        tile: speed
        for tile, speed in H100.tiles.items()
        if tile.template != "matmul_registers" or tile.part_size <= H100.usual_totals
    },
)

FAMILIES: dict[str, DeviceModel] = {
    model.name: model
    for model in (
        H100,
        *(amd.GCN, amd.RDNA_1, amd.RDNA_2, amd.RDNA_3, amd.RDNA_4),
        *(intel.XE, intel.ARC_A, intel.ARC_B),
        *(mobile.APPLE, mobile.ADRENO),
        _CPU,
        UNKNOWN,
    )
}
