"""The PJRT functions that need Python. native.c calls them, mostly with the address of their arguments."""

import traceback
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from jaxlib.mlir.dialects import stablehlo

import vktrace
from vktrace.core import errors
from vktrace.jax_plugin import _jax_internals
from vktrace.jax_plugin._pjrt import serialized, storage
from vktrace.jax_plugin._pjrt.devices import JaxDevice
from vktrace.jax_plugin._pjrt.executables import JaxExecutable
from vktrace.jax_plugin._pjrt.layouts import row_major_layouts
from vktrace.jax_plugin._pjrt.records import STATUS, Arena, Record, address_of, bytes_in, ffi
from vktrace.jax_plugin._pjrt.storage import HostBytes, Storage, making_room
from vktrace.runtime.devices import offered_devices

# PJRT's status for each kind of exception, the first that fits.
_STATUSES = (
    (errors.OutOfMemoryError, STATUS["RESOURCE_EXHAUSTED"]),
    (errors.UnsupportedError, STATUS["UNIMPLEMENTED"]),
    (errors.UsageError, STATUS["INVALID_ARGUMENT"]),
    (BaseException, STATUS["INTERNAL"]),
)


class Server:
    patient_readers = _jax_internals.PATIENT_READERS

    def __init__(self) -> None:
        self._arena = Arena()
        # By the addresses of their records.
        self._devices: dict[int, JaxDevice] = {}
        self._executables: weakref.WeakValueDictionary[int, JaxExecutable] = weakref.WeakValueDictionary()
        # The jaxlib that writes a module also reads it, so it need not fall back to an older version.
        version = [int(part) for part in stablehlo.get_current_version().split(".")]
        self._attributes = self._arena.named_values({"stablehlo_current_version": version})

    def _devices_of(self, client: Record) -> list[JaxDevice]:
        addresses = ffi.unpack(ffi.cast("uintptr_t *", client.devices.items), client.devices.count)
        return [self._devices[address] for address in addresses]

    def describe(self, error: BaseException) -> tuple[int, bytes]:
        """Its status and text. The text of an error that is not ours, as from a callback, has its frames."""
        status = next(status for kind, status in _STATUSES if isinstance(error, kind))
        is_ours = isinstance(error, errors.VktraceError)
        text = str(error) if is_ours else "".join(traceback.format_exception(error)).rstrip()
        return status, text.encode(errors="backslashreplace")

    def refuse_empty(self, is_deleted: bool) -> NoReturn:
        raise errors.DeletedArrayError(
            "The array has been deleted or donated."
            if is_deleted
            else "The array has no contents, because the call that made it was interrupted."
        )

    def refuse_repeat(self, donated: int, other: int) -> NoReturn:
        raise errors.ArgumentError(
            f"The array that is donated as argument {donated} is also passed as argument {other}.",
            "pass a copy, made with `jnp.array(x)`.",
        )

    def plugin_attributes(self, address: int) -> None:
        ffi.cast("PluginAttributesArguments *", address).attributes = self._attributes

    def create_client(self, address: int) -> None:
        devices = [JaxDevice(device, number) for number, device in enumerate(offered_devices())]
        self._devices.update({device.address: device for device in devices})
        memories = [memory for device in devices for memory in device.memories.values()]
        ffi.cast("CreateClientArguments *", address).client = self._arena.new(
            "Client *",
            {
                "devices": self._arena.span("Device *", [device.record for device in devices]),
                "memories": self._arena.span("Memory *", memories),
                "version": self._arena.text(f"vktrace {vktrace.__version__}"),
                "row_major": self._arena.span("Layout *", row_major_layouts()),
            },
        )

    def look_up_device(self, address: int) -> None:
        arguments = ffi.cast("LookUpDeviceArguments *", address)
        arguments.device = self._numbered(arguments.client, arguments.id).record

    def _numbered(self, client: Record, number: int) -> JaxDevice:
        devices = self._devices_of(client)
        if not 0 <= number < len(devices):
            raise errors.ArgumentError(f"There is no device vulkan:{number}.")
        return devices[number]

    def default_assignment(self, address: int) -> None:
        arguments = ffi.cast("DefaultAssignmentArguments *", address)
        _require_one_device(arguments.replicas * arguments.partitions)
        arguments.ids[0] = 0

    def memory_stats(self, address: int) -> None:
        arguments = ffi.cast("MemoryStatsArguments *", address)
        self._devices[address_of(arguments.device)].report_memory(arguments)

    def upload(self, address: int) -> tuple[int, list[Storage]]:
        arguments = ffi.cast("UploadArguments *", address)
        return self._store(arguments.buffer.memory, storage.source_of(arguments))

    def _store(self, memory: Record, host: np.ndarray) -> tuple[int, list[Storage]]:
        device = self._devices[address_of(memory.device)]
        timeline = device.open()
        stored = making_room(storage.store, device.device, host, memory.kind_id != 0)
        return 0 if isinstance(stored, HostBytes) else timeline.submitted, [stored]

    def copy(self, address: int, source: Storage) -> tuple[int, list[Storage]]:
        """In one memory the bytes are shared until a holder is donated. Between two they cross the host."""
        arguments = ffi.cast("CopyArguments *", address)
        if arguments.copy.memory == arguments.buffer.memory:
            source.shared = True
            return arguments.buffer.serial, [source]
        host = np.empty(storage.size_of(arguments.buffer), np.uint8)
        storage.read_into(source, host)
        return self._store(arguments.copy.memory, host)

    def download_if_ready(self, device: int, serial: int, job: tuple[Storage, int, int]) -> bool:
        if is_ready := self._devices[device].finishes_soon(serial):
            self.download(*job)
        return is_ready

    def download(self, source: Storage, address: int, size: int) -> None:
        storage.download(source, address, size)

    def buffer_size(self, address: int) -> None:
        arguments = ffi.cast("BufferNumberArguments *", address)
        arguments.answer = storage.size_of(arguments.buffer)

    def address_of(self, source: Storage) -> int:
        return source.ctypes.data if isinstance(source, HostBytes) else source.address

    def compile(self, address: int) -> Callable[[list[Any]], Any]:
        arguments = ffi.cast("CompileArguments *", address)
        if (language := bytes_in(arguments.module.format)) != b"mlir":
            raise errors.UnsupportedError(f"The vulkan platform compiles StableHLO, not {language.decode()}.")
        _jax_internals.require_known_options(bytes_in(arguments.options))
        return self._make_executable(arguments, serialized.Saved(0, bytes_in(arguments.module.code)))

    def load(self, address: int) -> Callable[[list[Any]], Any]:
        arguments = ffi.cast("LoadArguments *", address)
        return self._make_executable(arguments, serialized.unpack(bytes_in(arguments.serialized)))

    def _make_executable(self, arguments: Record, saved: serialized.Saved) -> Callable[[list[Any]], Any]:
        """It is for the device that it was saved from, unless the options name one."""
        options = bytes_in(arguments.options)
        count, assignment = _jax_internals.placement_in(options) if options else (1, None)
        _require_one_device(count)
        named = (each for each in self._devices_of(arguments.client) if each.assignment == assignment)
        device = next(named) if assignment else self._numbered(arguments.client, saved.device)
        executable = JaxExecutable(device, saved.code, saved.compiled)
        self._executables[address_of(executable.record)] = executable
        arguments.executable = executable.record
        # native.c keeps this and calls it directly, so running a program never comes by the server.
        return executable.entry

    def serialize(self, address: int) -> bytes:
        """native.c holds the result until jaxlib has copied it."""
        arguments = ffi.cast("SerializeArguments *", address)
        packed = serialized.pack(self._executables[address_of(arguments.executable)].saved())
        arguments.serialized = ffi.from_buffer(packed), len(packed)
        return packed

    def program_text(self, fingerprint: str) -> str:
        found = (reference() for reference in self._executables.valuerefs())
        return next(each for each in found if each is not None and each.fingerprint == fingerprint).text

    def program_cost(self, address: int) -> None:
        arguments = ffi.cast("CostArguments *", address)
        arguments.costs, arguments.count = self._executables[address_of(arguments.executable)].costs

    def program_memory(self, address: int) -> None:
        arguments = ffi.cast("ProgramMemoryArguments *", address)
        self._executables[address_of(arguments.executable)].report_memory(arguments)


def _require_one_device(count: int) -> None:
    if count > 1:
        raise errors.UnsupportedError(
            f"The vulkan platform cannot run one computation on several devices, and this one has {count}.",
            "show JAX one GPU with `VKTRACE_DEVICE=0`, or train on all of them with `vktrace.distributed`.",
        )
