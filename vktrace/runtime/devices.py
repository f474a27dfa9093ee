"""Finds the devices and chooses the one that runs the user's work."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from vktrace.core.errors import ArgumentError, DeviceError
from vktrace.core.per_thread import PerThread
from vktrace.core.source import warn_user
from vktrace.runtime.device import Device
from vktrace.runtime.launcher import local_rank, may_have_peers
from vktrace.runtime.numpy_device import NumpyDevice

__all__ = [
    "DeviceReference",
    "backend_of",
    "chosen_device",
    "current_device",
    "default_device",
    "devices",
    "first_of_backend",
    "memory_stats",
    "numpy_device",
    "release_memory",
    "set_default_device",
    "set_memory_limit",
]


class _Search(NamedTuple):
    found: tuple[Device, ...]
    # Why nothing was found, and the cure.
    problem: str = ""


class _Override(PerThread):
    device: Device | None = None


_NUMPY_DEVICE = NumpyDevice()
_override = _Override()
_lock = threading.RLock()
_search: _Search | None = None
_chosen: Device | None = None


def numpy_device() -> Device:
    """The device that interprets graphs with NumPy. It is the reference for the others."""
    return _NUMPY_DEVICE


def devices(backend: str | None = None) -> list[Device]:
    """Every usable device, best first: discrete, integrated and virtual GPUs, CPU drivers, then NumPy.

    A `backend` picks some, and raises if there are none. "gpu" means the GPUs, and "cpu" the Vulkan drivers
    that run on the CPU, or else NumPy. "vulkan" and "numpy" go by `platform`.
    With `VKTRACE_DEVICE=numpy`, Vulkan is not searched.

    >>> vktrace.devices()[-1].platform
    'numpy'
    """
    known = [*_search_vulkan().found, _NUMPY_DEVICE]
    if backend is None:
        return known
    found = [device for device in known if backend in (device.platform, backend_of(device))]
    if not found:
        raise DeviceError(
            f"There is no device of the backend {backend!r}, which may be 'gpu', 'cpu', 'vulkan' or 'numpy'. "
            f"The devices are {known}. {_search_vulkan().problem}".rstrip()
        )
    return [device for device in found if device is not _NUMPY_DEVICE] or found


def backend_of(device: Device) -> str:
    return "cpu" if device.platform == "numpy" or device.kind == "CPU" else "gpu"


def current_device() -> Device:
    """The device of the innermost `default_device` block, else `VKTRACE_DEVICE`'s, else the best."""
    return _override.device or _chosen or _choose()


@contextlib.contextmanager
def default_device(device: Device) -> Iterator[Device]:
    """Run this thread's work on `device` for the length of a `with` block.

    >>> with vktrace.default_device(vktrace.devices()[-1]):
    ...     jnp.ones(3).device.platform
    'numpy'
    """
    if not isinstance(device, Device):
        raise ArgumentError(f"default_device needs a device, but got {device!r}.", "pick one of `devices()`.")
    with _override.overridden("device", device):
        yield device


def set_default_device(device: Device | None) -> None:
    """For every thread that is not inside a `default_device` block. None undoes it."""
    _override.set_everywhere("device", device)


def chosen_device() -> Device | None:
    """The device of `default_device` or `set_default_device`, if either is in force."""
    return _override.device


def first_of_backend(backend: str) -> Device:
    return _for_this_rank(devices(backend))


class DeviceReference(NamedTuple):
    """A device, or None, that can be copied. A pickle holds its name, and which of that name it is."""

    device: Device | None

    def __deepcopy__(self, memo: object) -> "DeviceReference":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self.device is None:
            return DeviceReference, (None,)
        namesakes = _named(self.device.name)
        if self.device not in namesakes:
            raise ArgumentError(f"{self.device} cannot be pickled, because it is not one of `devices()`.")
        return _find_again, (self.device.name, namesakes.index(self.device))


def _named(name: str) -> list[Device]:
    return [device for device in devices() if device.name == name]


def _find_again(name: str, number: int) -> DeviceReference:
    if number >= len(namesakes := _named(name)):
        raise DeviceError(
            f"The pickle asks for device {number} of those named {name!r}, but there are {devices()}."
        )
    return DeviceReference(namesakes[number])


def memory_stats(device: Device | None = None) -> dict[str, int]:
    """Byte counts of a device's memory, by default the current one's. Empty for the NumPy device."""
    return (device or current_device()).memory_stats()


def set_memory_limit(limit: int | None, device: Device | None = None) -> None:
    """Let arrays and scratch take at most `limit` bytes of a Vulkan device. `None` lifts the limit."""
    (device or current_device()).set_memory_limit(limit)


def release_memory() -> None:
    """Make every device that is in use give back the memory that it keeps only for reuse."""
    for device in _search.found if _search else ():
        device.release_memory()


def offered_devices() -> list[Device]:
    """What to show a library that shares work out among all the devices that it sees, the chosen one first.

    That is every GPU, unless `VKTRACE_DEVICE` or an MPI launcher picks one. NumPy must be asked for.
    """
    request = _request().lower()
    if not request and not _search_vulkan().found:
        raise DeviceError(_search_vulkan().problem)
    chosen = _choose()
    if request not in ("", "vulkan") or may_have_peers():
        return [chosen]
    # A driver that runs on the CPU is left out where there is a GPU.
    others = [each for each in _search_vulkan().found if (each.kind == "CPU") == (chosen.kind == "CPU")]
    return list(dict.fromkeys([chosen, *others]))


def _request() -> str:
    return os.environ.get("VKTRACE_DEVICE", "").strip()


def _search_vulkan() -> _Search:
    global _search
    if _request().lower() == "numpy":
        return _Search(())
    with _lock:
        if _search is None:
            try:
                # Importing this opens the Vulkan loader, which may be missing.
                from vktrace.runtime.vulkan.device import find_devices

                _search = _Search(find_devices())
            except DeviceError as error:
                _search = _Search((), str(error))
        return _search


def _choose() -> Device:
    global _chosen
    with _lock:
        if _chosen is None:
            if request := _request():
                _chosen = _match(request)
            else:
                _chosen = _for_this_rank(devices())
                if _chosen is _NUMPY_DEVICE:
                    warn_user(
                        f"vktrace is running on NumPy, which is slow. {_search_vulkan().problem} "
                        "To choose NumPy and silence this, set VKTRACE_DEVICE=numpy.",
                        RuntimeWarning,
                    )
        return _chosen


def _for_this_rank(candidates: list[Device]) -> Device:
    """The best candidate or, under MPI, the one of its kind that falls to this process's local rank."""
    peers = [device for device in dict.fromkeys(candidates) if device.kind == candidates[0].kind]
    return peers[local_rank() % len(peers)]


def _match(request: str) -> Device:
    known, wanted = devices(), request.lower()
    # A number past the end of the list may still be part of a name, such as 4090.
    if wanted.isdecimal() and int(wanted) < len(known):
        return known[int(wanted)]
    matches = [device for device in known if device.platform == wanted]
    if not wanted.isdecimal() or len(wanted) > 2:
        matches += [device for device in known if wanted in device.name.lower()]
    if matches:
        return _for_this_rank(matches)
    listing = "; ".join(f"{index}: {device.name}" for index, device in enumerate(known))
    raise DeviceError(
        f"VKTRACE_DEVICE={request} matches no device. The devices are {listing}. "
        f"{_search_vulkan().problem}".rstrip()
    )


def _renew_lock() -> None:
    # The thread that held it does not exist in a forked child.
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
