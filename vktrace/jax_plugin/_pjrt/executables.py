"""A module of JAX's, compiled for one device."""

import functools
import hashlib
from typing import Any

from vktrace.compiler.program import Program
from vktrace.core.errors import UnsupportedError
from vktrace.jax_plugin import _observing
from vktrace.jax_plugin._pjrt.devices import JaxDevice
from vktrace.jax_plugin._pjrt.records import Arena, Record
from vktrace.jax_plugin._pjrt.storage import TOKEN, TYPE_CODES, making_room
from vktrace.jax_plugin._translation import translate
from vktrace.runtime.device import Buffer
from vktrace.runtime.reporting import compile_with_effects


class JaxExecutable:
    def __init__(self, device: JaxDevice, code: bytes) -> None:
        module = translate(code)
        self._device, self._timeline = device.device, device.open()
        self._executable = making_room(compile_with_effects, device.device, module.graph, module.donated)
        self._arena = arena = Arena()
        inputs, outputs = module.graph.input_types, module.graph.output_types
        shapes = [() if n in module.token_outputs else type.shape for n, type in enumerate(outputs)]
        codes = [TOKEN if n in module.token_outputs else TYPE_CODES[x.dtype] for n, x in enumerate(outputs)]
        kind, kind_size = arena.text("device")
        kind_count = max(len(inputs), len(outputs))
        self.record = arena.new(
            "Executable *",
            {
                "device": device.record,
                "name": arena.text(module.name),
                "fingerprint": arena.text(hashlib.sha256(device.assignment + code).hexdigest()),
                "input_count": len(inputs),
                "output_count": len(outputs),
                "donated": arena.span("size_t", sorted(module.donated)),
                "output_types": arena.new("int[]", codes),
                "output_ranks": arena.new("size_t[]", [len(shape) for shape in shapes]),
                "output_lengths": arena.new("int64_t[]", [length for shape in shapes for length in shape]),
                "memory_kinds": arena.new("char *[]", [kind] * kind_count),
                "memory_kind_sizes": arena.new("size_t[]", [kind_size] * kind_count),
            },
        )

    def run(self, inputs: list[Any]) -> tuple[int, list[Buffer]]:
        """Start the work. Returns the submission that ends it, and the outputs."""
        if (observer := _observing.state.observer) is not None:
            observer(self._device, self._executable, inputs)
        outputs = making_room(self._executable, inputs)
        return self._timeline.submitted, outputs

    @property
    def _program(self) -> Program:
        if self._executable.program is None:
            raise UnsupportedError("Only a program that runs on Vulkan has a cost.")
        return self._executable.program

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
        answer.code_bytes, answer.host_bytes = 0, [0] * len(answer.host_bytes)
        answer.argument_bytes = sum(program.argument_sizes)
        answer.output_bytes = sum(region.size for region in program.outputs)
        answer.alias_bytes = answer.output_bytes - sum(program.result_sizes)
        answer.scratch_bytes = sum(program.scratch_segments)
        answer.peak_bytes = answer.argument_bytes + sum(program.result_sizes) + answer.scratch_bytes
