"""A module of JAX's, compiled for one device."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from vktrace.compiler.program import Program
from vktrace.core.errors import UnsupportedError
from vktrace.jax_plugin import _observing
from vktrace.jax_plugin._pjrt.devices import JaxDevice
from vktrace.jax_plugin._pjrt.layouts import layout_of
from vktrace.jax_plugin._pjrt.records import Arena, Record
from vktrace.jax_plugin._pjrt.serialized import Compiled, Saved
from vktrace.jax_plugin._pjrt.storage import TOKEN, TYPE_CODES, Storage, making_room, moved_to_host
from vktrace.jax_plugin._translation import ON_DEVICE, Placement, Signature, translate
from vktrace.runtime.device import Buffer, Device, Executable
from vktrace.runtime.reporting import compile_with_effects


class JaxExecutable:
    def __init__(self, device: JaxDevice, code: bytes, compiled: Compiled | None = None) -> None:
        self._device, self._timeline = device.device, device.open()
        module, self._executable = _reloaded(self._device, compiled) or _compiled(self._device, code)
        self._code, self._signature = code, module
        self._arena = arena = Arena()
        self.fingerprint = hashlib.sha256(device.assignment + code).hexdigest()
        inputs, outputs = module.inputs, module.outputs
        shapes = [() if each.is_token else each.type.shape for each in outputs]
        codes = [TOKEN if each.is_token else TYPE_CODES[each.type.dtype] for each in outputs]
        self._host_inputs, self._host_outputs = _sizes_on_host(inputs), _sizes_on_host(outputs)
        self.record = arena.new(
            "Executable *",
            {
                "device": device.record,
                "name": arena.text(module.name),
                "fingerprint": arena.text(self.fingerprint),
                "input_count": len(inputs),
                "output_count": len(outputs),
                "donated": arena.span("size_t", sorted(module.donated)),
                "output_types": arena.new("int[]", codes),
                "output_ranks": arena.new("size_t[]", [len(shape) for shape in shapes]),
                "output_lengths": arena.new("int64_t[]", [length for shape in shapes for length in shape]),
                "inputs": self._placements(device, inputs),
                "outputs": self._placements(device, outputs),
            },
        )

    def _placements(self, device: JaxDevice, placements: Sequence[Placement]) -> dict[str, Record]:
        if unknown := {each.memory_kind for each in placements} - set(device.memories):
            raise UnsupportedError(f"The vulkan platform has no memory of the kind {unknown.pop()!r}.")
        memories = [device.memories[each.memory_kind] for each in placements]
        layouts = [layout_of(() if each.is_token else each.order) for each in placements]
        return {
            "layouts": self._arena.new("Layout *[]", layouts),
            "memories": self._arena.new("Memory *[]", memories),
            "kinds": self._arena.new("char *[]", [memory.kind.items for memory in memories]),
            "kind_sizes": self._arena.new("size_t[]", [memory.kind.count for memory in memories]),
        }

    @property
    def entry(self) -> Callable[[list[Any]], tuple[int, Sequence[Storage]]]:
        """What native.c calls to run it."""
        return self._run_and_download if self._host_outputs else self._run

    def _run(self, inputs: list[Any]) -> tuple[int, list[Buffer]]:
        """Start the work. Returns the submission that ends it, and the outputs."""
        if (observer := _observing.state.observer) is not None:
            observer(self._device, self._executable, inputs)
        outputs = making_room(self._executable, inputs)
        return self._timeline.submitted, outputs

    def _run_and_download(self, inputs: list[Any]) -> tuple[int, list[Storage]]:
        (serial, outputs), sizes = self._run(inputs), self._host_outputs
        return serial, [moved_to_host(x, sizes[n]) if n in sizes else x for n, x in enumerate(outputs)]

    @property
    def _program(self) -> Program:
        if self._executable.program is None:
            raise UnsupportedError("Only a program that runs on Vulkan has kernels to describe.")
        return self._executable.program

    def saved(self) -> Saved:
        saved, program = Saved(self.record.device.id, self._code), self._executable.program
        if program is None or program.host_calls:
            return saved
        return saved._replace(compiled=Compiled(self._device.compiles_as, self._signature, program))

    @property
    def text(self) -> str:
        return str(self._program)

    @functools.cached_property
    def costs(self) -> tuple[Record, int]:
        """As in XLA, a loop's body counts once."""
        dispatches = self._program.dispatches
        return self._arena.named_values(
            {
                "flops": sum(dispatch.flops for dispatch in dispatches),
                "bytes accessed": sum(dispatch.bytes_moved for dispatch in dispatches),
                "dispatches": len(dispatches),
            }
        )

    def report_memory(self, answer: Record) -> None:
        program = self._program
        answer.code_bytes = answer.host_code_bytes = answer.host_alias_bytes = answer.host_scratch_bytes = 0
        # These pass through the device, so they count there too.
        answer.host_argument_bytes = sum(self._host_inputs.values())
        answer.host_output_bytes = sum(self._host_outputs.values())
        answer.argument_bytes = sum(program.argument_sizes)
        answer.output_bytes = sum(region.size for region in program.outputs)
        answer.alias_bytes = answer.output_bytes - sum(program.result_sizes)
        answer.scratch_bytes = sum(program.scratch_segments)
        answer.peak_bytes = answer.argument_bytes + sum(program.result_sizes) + answer.scratch_bytes


def _compiled(device: Device, code: bytes) -> tuple[Signature, Executable]:
    graph, signature = translate(code)
    return signature, making_room(compile_with_effects, device, graph, signature.donated)


def _reloaded(device: Device, compiled: Compiled | None) -> tuple[Signature, Executable] | None:
    if compiled is None or compiled.compiles_as != device.compiles_as:
        return None
    executable = making_room(device.reload, compiled.program)
    return None if executable is None else (compiled.signature, executable)


def _sizes_on_host(placements: Sequence[Placement]) -> dict[int, int]:
    return {n: each.type.nbytes for n, each in enumerate(placements) if each.memory_kind != ON_DEVICE}
