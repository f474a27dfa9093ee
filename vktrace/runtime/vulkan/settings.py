"""The environment variables that change how a Vulkan device runs."""

import os
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from vktrace.compiler.families import FAMILIES
from vktrace.core.environment import choice, is_set, seconds


@dataclass(frozen=True)
class Settings:
    cache_folder: Path
    # Use only the limits and features that every Vulkan device has.
    minimal: bool = False
    # Treat mapped memory as if the device saw host writes only after a flush.
    non_coherent: bool = False
    # "registers", "khr" or "nv2"; empty for the best that the device offers.
    matmul: str = ""
    # A key of `FAMILIES`; empty for the device's own.
    family: str = ""
    # "always" checks the tiers of known drivers too, and "off" those of none.
    tier_check: str = ""
    # The folder of the models that `vktrace calibrate` keeps; empty for one in the cache folder, or "off".
    calibration: str = ""
    # Keep the sizes that the model picks, even where the driver reports spills.
    keep_spills: bool = False
    guard: bool = False
    # Give up float atomics, so that every result repeats bit for bit.
    deterministic: bool = False
    # How many seconds one submission may take.
    timeout: float = 300.0

    @classmethod
    def from_environment(cls) -> "Settings":
        folder = os.environ.get("VKTRACE_CACHE_DIR") or platformdirs.user_cache_dir("vktrace")
        minimal = bool(choice("VKTRACE_LIMITS", "minimal"))
        return cls(
            cache_folder=Path(folder).absolute(),
            minimal=minimal,
            non_coherent=minimal,
            matmul=choice("VKTRACE_MATMUL", "registers", "khr", "nv2"),
            family=choice("VKTRACE_FAMILY", *FAMILIES),
            tier_check=choice("VKTRACE_TIER_CHECK", "always", "off"),
            calibration=os.environ.get("VKTRACE_CALIBRATION", ""),
            keep_spills=is_set("VKTRACE_KEEP_SPILLS"),
            guard=is_set("VKTRACE_GUARD"),
            deterministic=is_set("VKTRACE_DETERMINISTIC"),
            timeout=seconds("VKTRACE_TIMEOUT", cls.timeout),
        )
