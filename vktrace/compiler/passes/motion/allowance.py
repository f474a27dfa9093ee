"""Bounds the memory that a program takes on for the sake of faster loops."""

from vktrace.compiler.program import Program, Space
from vktrace.compiler.sizes import MAX_ARRAY_BYTES, MAX_ARRAY_SIZE
from vktrace.compiler.target import Target
from vktrace.core.types import ArrayType

# Loops may take on one part in so many of the device's memory.
SHARE = 8


class Allowance:
    def __init__(self, memory_bytes: int, target: Target) -> None:
        self.model, self.remaining, self._memory_bytes = target.model, memory_bytes // SHARE, memory_bytes
        self._largest = min(MAX_ARRAY_BYTES, target.max_allocation_bytes)

    def can_stack(self, type: ArrayType, length: int) -> bool:
        """Whether so many arrays of the type can be one."""
        return type.nbytes * length <= self._largest and type.size * length <= MAX_ARRAY_SIZE

    def take(self, size: int) -> bool:
        """Spends so many bytes, if they are left."""
        if size > self.remaining:
            return False
        self.remaining -= size
        return True

    def is_overdrawn_by(self, program: Program) -> bool:
        """Whether some was spent on a program whose scratch takes over half of what its arrays leave free."""
        read = {region for step in program.dispatches for region, _, _ in step.bindings}
        constants = sum(region.size for region in read if region.space is Space.CONSTANT)
        free = self._memory_bytes - sum(program.argument_sizes) - sum(program.result_sizes) - constants
        return self.remaining < self._memory_bytes // SHARE and 2 * program.scratch_bytes > free
