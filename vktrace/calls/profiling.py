"""Where a function's time goes on the device, kernel by kernel."""

import itertools
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from vktrace.calls.jit import Jitted, jit
from vktrace.compiler.program import Dispatch
from vktrace.runtime.device import Executable, KernelStatistics


class KernelTime(NamedTuple):
    """One dispatch. Bytes count each array that it touches once, whole."""

    name: str
    seconds: float
    bytes_moved: int
    flops: int
    lines: tuple[str, ...]


@dataclass(frozen=True)
class Profile:
    """Printing it gives a table, in which dispatches that do the same work share a row."""

    device: str
    kernels: tuple[KernelTime, ...]
    # For each of them, what the driver's compiler says.
    statistics: tuple[KernelStatistics, ...] = ()

    @property
    def seconds(self) -> float:
        """The sum of the kernels' times."""
        return sum(kernel.seconds for kernel in self.kernels)

    def _with_statistics(self) -> Iterator[tuple[KernelTime, KernelStatistics]]:
        return zip(self.kernels, self.statistics or itertools.repeat(KernelStatistics()), strict=False)

    def __str__(self) -> str:
        has_figures = any(each.registers is not None or each.spills is not None for each in self.statistics)

        def columns(*figures: object) -> str:
            return "".join(f" {'' if x is None else x:>9}" for x in figures) if has_figures else ""

        alike: dict[tuple[KernelTime, str], list[float]] = defaultdict(list)
        for kernel, code in self._with_statistics():
            alike[kernel._replace(seconds=0), columns(code.registers, code.spills)].append(kernel.seconds)
        titles = f"{'us':>9} {'share':>6} {'count':>5} {'GB/s':>6} {'TFLOP/s':>7}"
        rows = [f"{titles}{columns('registers', 'spills')}  kernel and source lines"]
        for (kernel, figures), times in sorted(alike.items(), key=lambda item: -sum(item[1])):
            total = max(sum(times), 1e-12)
            rate = f"{kernel.flops * len(times) / total / 1e12:.1f}" if kernel.flops else ""
            rows.append(
                f"{total * 1e6:9.1f} {total / max(self.seconds, total):6.1%} {len(times):5} "
                f"{kernel.bytes_moved * len(times) / total / 1e9:6.0f} {rate:>7}{figures}  "
                f"{kernel.name}  {' '.join(kernel.lines)}"
            )
        rows.append(f"{self.seconds * 1e6:9.1f} us in {len(self.kernels)} dispatches on {self.device}")
        return "\n".join(rows)

    def save_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the dispatches end to end, for Perfetto or `chrome://tracing`."""
        events, now = [], 0.0
        for kernel, code in self._with_statistics():
            details = {"bytes": kernel.bytes_moved, "flops": kernel.flops, "lines": kernel.lines, **code.raw}
            timing = {"ph": "X", "ts": now * 1e6, "dur": kernel.seconds * 1e6, "pid": 0, "tid": 0}
            events.append({"name": kernel.name, **timing, "args": details})
            now += kernel.seconds
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": events, "otherData": {"device": self.device}}, file)


def _name(dispatch: Dispatch) -> str:
    return dispatch.kernel.name + (
        f" {dispatch.choice[0]} in {dispatch.choice[1]}" if dispatch.choice else ""
    )


def profile(fun: Callable[..., Any], *args: Any, **kwargs: Any) -> Profile:
    """Time each kernel of `fun(*args, **kwargs)` with the device's own clock.

    Each runs alone between barriers, and a loop's body counts once, so the sum is not the time of a call.
    Donated arguments are left as they are. Registers and spills are shown if the driver reports them.

    >>> print(vktrace.profile(lambda x: jnp.tanh(x @ x), jnp.ones((256, 256))))
    """
    device, executable, data = (fun if isinstance(fun, Jitted) else jit(fun)).prepare(*args, **kwargs)
    return Profile(device.name, kernel_times(executable, data), kernel_statistics(executable))


def kernel_times(executable: Executable, data: Sequence[Any]) -> tuple[KernelTime, ...]:
    return tuple(
        KernelTime(
            _name(dispatch),
            seconds,
            dispatch.bytes_moved,
            dispatch.flops,
            tuple(dict.fromkeys(line.place for line in dispatch.lines)),
        )
        for dispatch, seconds in executable.profile(data)
    )


def kernel_statistics(executable: Executable) -> tuple[KernelStatistics, ...]:
    """In the order of `kernel_times`."""
    found = executable.statistics()
    dispatches = executable.program.dispatches if found and executable.program else ()
    return tuple(found[dispatch.kernel] for dispatch in dispatches)
