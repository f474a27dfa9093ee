"""`vktrace info --check`: every tier and every template, on the user's own driver."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from vktrace.cli.check_programs import programs
from vktrace.core.errors import VktraceError
from vktrace.runtime.device import Device
from vktrace.testing import assert_matches_numpy

if TYPE_CHECKING:  # Importing these opens the Vulkan loader, which may be missing.
    from vktrace.runtime.vulkan.device import VulkanDevice
    from vktrace.runtime.vulkan.tiers import Tier
    from vktrace.runtime.vulkan.trust import Trust

OK, FAILED, NOT_RUN, STARTED = "ok", "FAILED", "not run", "started"


class Outcome(NamedTuple):
    status: str
    detail: str = ""


def _check_tier(trust: Trust, tier: Tier) -> Outcome:
    if not trust.may_try(tier):
        return Outcome(NOT_RUN, "It needs subgroups.")
    verdict = trust.check(tier)
    if verdict.fault:
        return Outcome(FAILED, f"{verdict.fault} vktrace will use slower kernels instead.")
    return Outcome(OK) if verdict.trials else Outcome(NOT_RUN, "The device lacks its dtype or its tiles.")


def _check_program(device: Device, function: Callable[..., Any], arguments: list[Any]) -> Outcome:
    assert_matches_numpy(function, *arguments, device=device)
    return Outcome(OK)


def _checks(device: VulkanDevice) -> dict[str, Callable[[], Outcome]]:
    """Tiers come first, so that the programs run as the user's will, without those that are faulty."""
    trust = device.trust
    return {f"tier {tier.name}": functools.partial(_check_tier, trust, tier) for tier in trust.tiers} | {
        name: functools.partial(_check_program, device, *program) for name, program in programs().items()
    }


def run(device: Device, note: Callable[[str, Outcome], None] = lambda name, outcome: None) -> int:
    """Print a line for each check, and return the exit status. `note` hears of each start and end."""
    print("\nSelf-test against NumPy")
    if device.platform == "numpy":
        print("  Not run, because no Vulkan device is in use.")
        return 1
    statuses = []
    for name, check in _checks(cast("VulkanDevice", device)).items():
        # The name goes first, so that a driver's crash shows where it happened.
        print(f"  {name:<24}", end="", flush=True)
        note(name, Outcome(STARTED))
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings(
                    "ignore", ".* failed the check of", RuntimeWarning
                )  # It was just shown.
                outcome = check()
        except VktraceError as error:
            outcome = Outcome(FAILED, str(error.args[0]))
        note(name, outcome)
        statuses.append(outcome.status)
        print("\n    ".join([outcome.status, *map(str.strip, outcome.detail.splitlines())]))
    failures, count = statuses.count(FAILED), len(statuses) - statuses.count(NOT_RUN)
    print(f"{failures} of {count} checks failed." if failures else f"All {count} checks passed.")
    return int(failures > 0)
