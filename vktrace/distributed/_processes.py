"""Where a script runs, under JAX's names: its backend, its devices and its place among MPI's processes."""

from vktrace.core.errors import ArgumentError
from vktrace.distributed._world import rank, size
from vktrace.runtime.device import Device
from vktrace.runtime.devices import backend_of, current_device, devices, first_of_backend


def default_backend() -> str:
    """Either "gpu" or "cpu", for the device that runs this thread's work."""
    return backend_of(current_device())


def process_index(backend: str | None = None) -> int:
    """This process's rank under MPI, and otherwise 0."""
    return rank()


def process_count(backend: str | None = None) -> int:
    """The number of ranks under MPI, and otherwise 1."""
    return size()


def local_devices(process_index: int | None = None, backend: str | None = None) -> list[Device]:
    """This process's devices of a backend, by default the current one. Under MPI each process has one."""
    if process_index not in (None, rank()):
        raise ArgumentError(f"Process {rank()} cannot list the devices of process {process_index}.")
    if size() > 1:
        return [current_device() if backend in (None, default_backend()) else first_of_backend(str(backend))]
    return devices(backend or ("numpy" if current_device().platform == "numpy" else default_backend()))


def local_device_count(backend: str | None = None) -> int:
    """The length of `local_devices`."""
    return len(local_devices(backend=backend))


def device_count(backend: str | None = None) -> int:
    """`local_device_count`, over all processes."""
    return local_device_count(backend) * process_count()
