"""A loaded program, and the path of each call to it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from vktrace.compiler.program import Dispatch, Kernel, Program, Space
from vktrace.core.errors import ArgumentError, UnsupportedError
from vktrace.runtime.device import Buffer, Executable, KernelStatistics
from vktrace.runtime.vulkan.blocks import align
from vktrace.runtime.vulkan.commands import Commands
from vktrace.runtime.vulkan.memory import Memory, VulkanBuffer
from vktrace.runtime.vulkan.pipelines import Pipelines
from vktrace.runtime.vulkan.profiling import Timer
from vktrace.runtime.vulkan.recording import Recording
from vktrace.runtime.vulkan.stream import INBOX_BYTES
from vktrace.runtime.vulkan.table import Table

_HOST_ARRAYS = (np.ndarray, np.generic)


class VulkanExecutable(Executable):
    program: Program

    def __init__(self, memory: Memory, pipelines: Pipelines, program: Program) -> None:
        self.program = program
        self._memory, self._context = memory, memory.stream.context
        self._table = table = Table(program, memory.stream.table.address)
        self._outputs = [table.array_slot(region.space, region.index) for region in program.outputs]
        arguments, results = len(program.argument_sizes), len(program.result_sizes)
        written = [*sorted(program.donated), *range(arguments, arguments + results)]
        self._written = [(slot, table.mirrors.get(slot)) for slot in written]
        # Arguments that outlive the call or change in it, and so need a buffer even if they are small.
        self._resident = program.donated.union(slot for slot in self._outputs if slot < arguments)
        self._shared = [
            slot
            for slot, uses in Counter(self._outputs).items()
            if uses > 1 or (slot < arguments and slot not in program.donated)
        ]
        self._scratch_version = -1

        dispatches = program.dispatches
        for size in (*program.result_sizes, *program.scratch_segments):
            memory.require_allowed(size)
        self._require_allowed_grids(dispatches)
        self._pipelines = pipelines.get(dispatch.kernel for dispatch in dispatches)
        with self._context.lock:
            self._context.require_working()
            self._constants = [self._hold(constant) for constant in program.constants]
            self._control = memory.allocate(self._control_bytes) if self._control_bytes else None
            has_work = dispatches or program.host_calls
            self._recording = (
                Recording(memory, program.steps, self._control, self._emit) if has_work else None
            )

    @property
    def _control_bytes(self) -> int:
        return self.program.control_bytes

    def _require_allowed_grids(self, dispatches: Sequence[Dispatch]) -> None:
        limits = (
            self._memory.device.target.max_groups_x,
            *self._context.adapter.limits.maxComputeWorkGroupCount[1:3],
        )
        for dispatch in dispatches:
            if any(count > limit for count, limit in zip(dispatch.groups, limits, strict=True)):
                raise UnsupportedError(
                    f"Kernel {dispatch.kernel.name} asks for {dispatch.groups} workgroups, "
                    f"and the device allows {limits}."
                )

    def _hold(self, constant: Buffer | np.ndarray) -> VulkanBuffer:
        if not isinstance(constant, Buffer):
            constant = self._memory.device.upload_constant(constant)
        if not isinstance(constant, VulkanBuffer) or constant.device is not self._memory.device:
            raise self._misplaced("A captured array", constant)
        constant.shared = True
        return constant

    def _misplaced(self, what: str, buffer: Buffer) -> ArgumentError:
        return ArgumentError(
            f"{what} is on {buffer.device}, but the function runs on {self._memory.device}.",
            "move it with `vktrace.device_put`.",
        )

    def _emit(self, commands: Commands, dispatch: Dispatch) -> None:
        pipeline, constants = self._pipelines[dispatch.kernel], self._table.push_constants(dispatch)
        if dispatch.gate is None or dispatch.tests_gate:
            commands.dispatch(pipeline, constants, dispatch.groups)
        else:
            assert self._control is not None
            commands.dispatch(pipeline, constants, self._memory.place(self._control, dispatch.gate.offset))

    def __call__(self, arguments: Sequence[Buffer | np.ndarray]) -> list[Buffer]:
        with self._context.lock:
            arrays = self._launch(arguments, self._recording)
        return self._outputs_among(arrays)

    def _outputs_among(self, arrays: Sequence[Any]) -> list[Buffer]:
        for slot in self._shared:
            arrays[slot].shared = True
        return [arrays[slot] for slot in self._outputs]

    def _launch(self, arguments: Sequence[Any], recording: Recording | None) -> list[Any]:
        """Start the work. Returns the arguments as the kernels see them, followed by the results."""
        memory, table = self._memory, self._table
        arrays, addresses, inline = self._place_arrays(arguments)
        if recording is None:
            return arrays
        # This comes last, because any allocation may take the arena away to make room.
        if self._scratch_version != memory.scratch_version:
            memory.reserve_scratch(self.program.scratch_segments)
            self._bind(memory.scratch)
            self._scratch_version = memory.scratch_version
        contents = self._send_if_large(table.pack(addresses, inline))
        serial = recording.replay(contents, bool(table.mirror_list.entries))
        for slot, mirror in self._written:
            array = arrays[slot]
            array.serial = serial
            array.mirror = mirror
        return arrays

    def _place_arrays(self, arguments: Sequence[Any]) -> tuple[list[Any], list[int], bytes]:
        """The arguments and new results, their addresses, and the arguments that ride in the table."""
        memory, program = self._memory, self.program
        device, arrays = memory.device, list(arguments)
        if len(arrays) != len(program.argument_sizes):
            raise ArgumentError(f"Expected {len(program.argument_sizes)} arguments, but got {len(arrays)}.")
        # NumPy arrays have a `device` too, so one cheap pass sorts out hundreds of arguments.
        addresses = [array.address if array.device is device else 0 for array in arrays]
        inline = b"" if all(addresses) else self._place_host_arguments(arrays, addresses)
        for slot in program.donated:
            if arrays[slot].shared:
                arrays[slot] = memory.copy(arrays[slot])
                addresses[slot] = arrays[slot].address
        for size in program.result_sizes:
            result = memory.allocate(size)
            arrays.append(result)
            addresses.append(result.address)
        return arrays, addresses, inline

    def _send_if_large(self, table: bytes) -> bytes:
        """What is left of the table for the next submission to carry."""
        if len(table) <= INBOX_BYTES:
            return table
        self._memory.staging.write(self._memory.stream.table_for_transfer(), np.frombuffer(table, np.uint8))
        return b""

    def _place_host_arguments(self, arrays: list[Any], addresses: list[int]) -> bytes:
        """Give each host argument an address. Returns those that are small enough to ride in the table."""
        memory, start, inline, slot = self._memory, self._table.inline_start, b"", -1
        for _ in range(addresses.count(0)):
            slot = addresses.index(0, slot + 1)
            host, size = arrays[slot], self.program.argument_sizes[slot]
            if not isinstance(host, _HOST_ARRAYS):
                raise self._misplaced(f"Argument {slot}", host)
            if host.nbytes != size:
                raise ArgumentError(f"Argument {slot} has {host.nbytes} bytes, but must have {size}.")
            offset = start + len(inline)
            if offset + size < INBOX_BYTES and slot not in self._resident:
                addresses[slot] = memory.stream.table.address + offset
                inline += host.tobytes().ljust(align(size))
            else:
                arrays[slot] = memory.upload(np.asarray(host))
                addresses[slot] = arrays[slot].address
        return inline

    def _bind(self, scratch: Sequence[VulkanBuffer]) -> None:
        self._table.set_bases(
            {
                Space.CONSTANT: [constant.address for constant in self._constants],
                Space.SCRATCH: [segment.address for segment in scratch],
                Space.CONTROL: [self._control.address] if self._control else [],
            }
        )

    def profile(
        self, arguments: Sequence[Buffer | np.ndarray], repeats: int = 10
    ) -> list[tuple[Dispatch, float]]:
        """Each of `program.dispatches` with its median time in seconds, alone between barriers.

        Loop bodies run once. Donated arguments are left as they are.
        """
        if repeats < 1:
            raise ArgumentError(f"profile needs at least one repeat, but got {repeats}.")
        if self._recording is None:
            return []
        memory, samples = self._memory, []
        with self._context.lock, Timer(memory.stream, self.program, self._emit) as timer:
            recording = Recording(memory, timer.steps, self._control, timer.emit)
            for _ in range(repeats):
                copies = [
                    memory.copy(array) if slot in self.program.donated and self._is_ours(array) else array
                    for slot, array in enumerate[Any](arguments)
                ]
                timer.reset()
                self._launch(copies, recording)
                samples.append(timer.read())
        return list(zip(self.program.dispatches, np.median(samples, axis=0).tolist(), strict=True))

    def statistics(self) -> dict[Kernel, KernelStatistics]:
        return self._memory.device.statistics(self._pipelines)

    def _is_ours(self, array: Any) -> bool:
        return array.device is self._memory.device
