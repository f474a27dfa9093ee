"""Checks each tier against NumPy before its first use on an unknown driver, and remembers the verdict."""

import contextlib
import hashlib
import json
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vktrace.compiler.pipeline import compile_graph
from vktrace.compiler.program import Program
from vktrace.compiler.target import Target
from vktrace.core import reference
from vktrace.core.errors import DeviceError, OutOfMemoryError
from vktrace.core.graph import Graph
from vktrace.core.options import exact_dtypes
from vktrace.core.source import warn_user
from vktrace.core.tracing import trace
from vktrace.core.types import ArrayType
from vktrace.runtime.device import Executable
from vktrace.runtime.vulkan.crashes import watching_for_death
from vktrace.runtime.vulkan.disk_cache import DiskCache
from vktrace.runtime.vulkan.settings import Settings
from vktrace.runtime.vulkan.tiers import SUBGROUPS, TIERS, Tier, Trial

# Raise it when a tier's kernels or trials change enough to make old verdicts worthless.
_FORMAT = "tier verdict 2"
# The drivers on which the whole suite has been executed: (the driver, the device's name).
_KNOWN_DRIVERS = (
    (r"NVIDIA 580\.", r"NVIDIA H100\b"),
    (r"llvmpipe Mesa (22\.3|26\.2)\.", r"llvmpipe .*\b256 bits"),
)

Load = Callable[[Program], Executable]


class Driver(NamedTuple):
    """All that a verdict depends on, besides the target."""

    name: str
    device: str
    identity: str
    compiler: str

    @property
    def is_known(self) -> bool:
        return any(
            re.match(name, self.name) and re.match(device, self.device) for name, device in _KNOWN_DRIVERS
        )


class Verdict(NamedTuple):
    # How many trials took the tier.
    trials: int
    fault: str | None = None


_DEATH = Verdict(1, "the last process to try it crashed or was killed. `vktrace info --check` tries again.")


class Trust:
    """What is known of the tiers that one device's `target` offers.

    Trials run on a device that `open_bench` opens, so they cannot disturb the user's memory or counters.
    """

    def __init__(
        self,
        target: Target,
        driver: Driver,
        settings: Settings,
        open_bench: Callable[[], contextlib.AbstractContextManager[Load]],
    ) -> None:
        self._offered = target
        self._driver, self._open_bench, self._disk = driver, open_bench, DiskCache(settings.cache_folder)
        self._notes = settings.cache_folder / "trials-v1"
        self.is_checking = settings.tier_check == "always" or not (settings.tier_check or driver.is_known)
        self.tiers = [tier for tier in TIERS if tier.is_offered(target)]
        self.verdicts: dict[Tier, Verdict] = {}
        self.faulty: frozenset[Tier] = frozenset()
        self._announced: set[Tier] = set()
        self._lock = threading.RLock()
        # A fault that `vktrace info --check` found counts on a known driver too.
        for tier in self.tiers if settings.tier_check != "off" else ():
            self._recall(tier)

    def without_faults(self, target: Target) -> Target:
        for tier in self.faulty:
            target = tier.without(target)
        return target

    def compile(self, compile_now: Callable[[], Program]) -> Program:
        """A program whose tiers are known or were found to be right. `compile_now` leaves out the faulty."""
        while True:
            faulty = self.faulty
            program = compile_now()
            if self.is_checking:
                self._check_first_uses(program)
            if self.faulty == faulty:
                self._announce_faults()
                return program

    def check_all(self) -> None:
        """For work that may try any tier."""
        for tier in self.tiers if self.is_checking else ():
            self._check_once(tier)
        self._announce_faults()

    def _check_first_uses(self, program: Program) -> None:
        kernels = {dispatch.kernel for dispatch in program.dispatches}
        used = [tier for tier in self.tiers if any(map(tier.has, kernels))]
        for tier in self.tiers:
            if tier in used or (used and tier.name == SUBGROUPS):
                self._check_once(tier)
            if tier in used and self.verdicts.get(tier) == Verdict(0):
                with self._lock:
                    self._adopt(tier, Verdict(0, "none of its trials fits this device."))

    def may_try(self, tier: Tier) -> bool:
        """Matrices on faulty subgroups would never be used, and may crash the driver."""
        return tier.name == SUBGROUPS or tier.is_offered(self.without_faults(self._offered))

    def _check_once(self, tier: Tier) -> None:
        if tier not in self.verdicts:
            with self._lock:
                if tier not in self.verdicts and not self._recall(tier) and self.may_try(tier):
                    self.check(tier)

    def _recall(self, tier: Tier) -> bool:
        if (saved := self._disk.get(*self._key(tier))) is not None:
            self._adopt(tier, Verdict(*json.loads(saved)))
        return saved is not None

    def check(self, tier: Tier) -> Verdict:
        """Run the tier's trials now, whatever is remembered, and act on the verdict."""
        key = self._key(tier)
        note = self._notes / hashlib.sha256(repr(key).encode()).hexdigest()
        with self._lock, self._open_bench() as load, watching_for_death(note) as has_died:
            verdict = _DEATH if has_died else _try(tier, self._offered, load)
            self._disk.put(json.dumps(verdict).encode(), *key)
            self._adopt(tier, verdict)
            return verdict

    def _key(self, tier: Tier) -> tuple[str, ...]:
        target = self._offered
        choices = target.subgroup_size, target.matrix_shapes, target.shared_bytes, target.model.name
        return _FORMAT, *self._driver, repr(choices), tier.name

    def _adopt(self, tier: Tier, verdict: Verdict) -> None:
        """`faulty` changes first, because other threads take a verdict to mean that it has."""
        self.faulty = self.faulty | {tier} if verdict.fault else self.faulty - {tier}
        self.verdicts = self.verdicts | {tier: verdict}

    def _announce_faults(self) -> None:
        for tier, verdict in self.verdicts.items():
            if verdict.fault and tier not in self._announced:
                self._announced.add(tier)
                warn_user(
                    f"{self._driver.device} ({self._driver.name}) failed the check of `{tier.name}`: "
                    f"{verdict.fault} vktrace uses slower kernels instead. A newer driver may help, and "
                    "`vktrace info --report` writes a file for a bug report.",
                    RuntimeWarning,
                )

    def __str__(self) -> str:
        found = [
            f"{tier.name} {'FAULTY' if x.fault else 'ok'}" for tier, x in self.verdicts.items() if x.trials
        ]
        if self.is_checking:
            policy = "each is checked at its first use"
        else:
            policy = "a known driver" if self._driver.is_known else "unchecked, by a setting"
        return "; ".join([policy, *found])


def programs_of(tier: Tier, target: Target) -> Iterator[tuple[Trial, Graph, Program]]:
    """The trials that take the tier on this target, which may lack a dtype or a size."""
    forced = tier.forced(target)
    for trial in tier.trials():
        with exact_dtypes():
            graph = trace(trial.function, [ArrayType(x.shape, x.dtype) for x in trial.arguments]).graph
        program = compile_graph(graph, replace(forced, cores=trial.cores or forced.cores))
        if any(tier.has(dispatch.kernel) for dispatch in program.dispatches):
            yield trial, graph, program


def _try(tier: Tier, target: Target, load: Load) -> Verdict:
    count = 0
    for count, (trial, graph, program) in enumerate(programs_of(tier, target), 1):
        try:
            buffers = zip(load(program)(trial.arguments), graph.output_types, strict=True)
            results = [buffer.read(type.shape, type.dtype) for buffer, type in buffers]
        except OutOfMemoryError:
            raise  # That says nothing of the tier.
        except DeviceError as error:
            return Verdict(count, f"its trial ({trial.name}) did not run. {str(error).splitlines()[0]}")
        for got, wanted in zip(results, reference.evaluate(graph, trial.arguments), strict=True):
            if wrong := _count_wrong(got, wanted, trial.tolerance):
                return Verdict(
                    count, f"{wrong:,} of {got.size:,} results ({trial.name}) differ from NumPy's."
                )
    return Verdict(count)


def _count_wrong(got: np.ndarray, wanted: np.ndarray, tolerance: float) -> int:
    with np.errstate(all="ignore"):
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        return int(np.count_nonzero(~(np.abs(got - wanted) <= tolerance * np.abs(wanted).max())))
