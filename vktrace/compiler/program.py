"""The compiler's result: kernels, the memory that they touch, and the order in which they run."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from vktrace.core.drawing import dot_string, mermaid_string
from vktrace.core.source import SourceLine
from vktrace.core.types import ArrayType

# Push constants hold the table's address (8 bytes) and a 16-bit table slot for each binding.
MAX_BINDINGS = 60
# In a piece of a dispatch, the last two slots make way for the number of its first workgroup.
MAX_BINDINGS_OF_A_PIECE = MAX_BINDINGS - 2
# Every region starts on a multiple of this, and may be read (never written) up to the next one.
ALIGNMENT = 16


class Space(enum.Enum):
    ARGUMENT = "argument"
    RESULT = "result"
    CONSTANT = "constant"
    SCRATCH = "scratch"
    # Workgroup counts and loop flags. Vulkan reads these by handle, so the executable owns them.
    CONTROL = "control"


class Region(NamedTuple):
    """A range of bytes. `index` numbers the argument, result, constant or scratch segment."""

    space: Space
    index: int  # type: ignore[assignment]
    offset: int
    size: int

    def __str__(self) -> str:
        return f"{self.space.value}{self.index}[{self.offset}:{self.offset + self.size}]"


class Binding(NamedTuple):
    region: Region
    reads: bool
    writes: bool


@dataclass(frozen=True)
class Kernel:
    """A complete compute shader. Equal kernels share one pipeline."""

    name: str
    source: str
    # If set, the pipeline must require full subgroups of exactly this size.
    subgroup_size: int | None = None


@dataclass(frozen=True)
class Dispatch:
    kernel: Kernel
    groups: tuple[int, int, int]
    bindings: tuple[Binding, ...]
    # If set, these 12 bytes hold either `groups` or zeros. It is then indirect, unless it `tests_gate`.
    gate: Region | None = None
    flops: int = 0
    bytes_moved: int = 0
    lines: tuple[SourceLine, ...] = ()
    # For a kernel that can be tuned: its problem, and the tile that was chosen for it.
    choice: tuple[Any, Any] | None = None
    # The names of the operations that are fused into it.
    operations: tuple[str, ...] = ()
    # Its last binding is the flag of its gate, and every workgroup ends at once if that is zero.
    tests_gate: bool = False
    # The flops in whose time it is sure to end, if its own say too little. Submissions are cut by this.
    effort: int = 0
    # In a piece of a larger dispatch: the number of its first workgroup, which is a push constant.
    first_group: int | None = None

    @property
    def most_bindings(self) -> int:
        return MAX_BINDINGS if self.first_group is None else MAX_BINDINGS_OF_A_PIECE


@dataclass(frozen=True)
class HostCall:
    """Waits for Python to compute results from operands. It stands alone between barriers."""

    # From NumPy arrays and `result_types` to arrays of those types.
    function: Callable[[Sequence[Any], Sequence[ArrayType]], list[Any]]
    operand_types: tuple[ArrayType, ...]
    result_types: tuple[ArrayType, ...]
    # The operands, which it reads, and then the results, which it writes.
    bindings: tuple[Binding, ...]
    # If set, the call is made only if this word is not zero, and every dispatch after it has a gate too.
    gate: Region | None = None


@dataclass(frozen=True)
class Barrier:
    """Everything before it finishes, and its writes are visible, before anything after it starts."""


@dataclass(frozen=True)
class Repeat:
    """Runs `body` `count` times. The body carries the barriers that its next run needs."""

    count: int
    body: tuple[Step, ...]


@dataclass(frozen=True)
class While:
    """Runs `body` until the 32-bit word at `flag` is zero after a run.

    Once the flag is zero every dispatch in the body is gated off, so extra runs change nothing and
    the host need only look once in a while.
    """

    flag: Region
    body: tuple[Step, ...]
    # A long branch: the body runs once, and the host leaves it out if the flag is zero beforehand.
    is_once: bool = False

    def __str__(self) -> str:
        return "if" if self.is_once else "while"


Step = Dispatch | HostCall | Barrier | Repeat | While


def walk(steps: Iterable[Step]) -> Iterator[Step]:
    """Every step in recording order, with loop bodies visited once."""
    for step in steps:
        yield step
        if isinstance(step, Repeat | While):
            yield from walk(step.body)


@dataclass(frozen=True, eq=False)
class Program:
    """A compiled function, as pure data."""

    steps: tuple[Step, ...]
    argument_sizes: tuple[int, ...]
    result_sizes: tuple[int, ...]
    # Where each output ends up: a whole result, or a whole argument that was passed through or,
    # if donated, updated in place. Two outputs may name one region.
    outputs: tuple[Region, ...]
    donated: frozenset[int] = frozenset()
    # NumPy arrays, or device arrays that the traced function closed over.
    constants: tuple[Any, ...] = ()
    scratch_segments: tuple[int, ...] = ()
    control_bytes: int = 0
    # Why the compiler declined each optimisation that it considered.
    remarks: tuple[str, ...] = ()

    @property
    def dispatches(self) -> tuple[Dispatch, ...]:
        return tuple(step for step in walk(self.steps) if isinstance(step, Dispatch))

    @property
    def host_calls(self) -> tuple[HostCall, ...]:
        """Its calls to Python."""
        return tuple(step for step in walk(self.steps) if isinstance(step, HostCall))

    @property
    def kernels(self) -> tuple[str, ...]:
        """The GLSL of each distinct kernel."""
        return tuple(dict.fromkeys(dispatch.kernel.source for dispatch in self.dispatches))

    @property
    def dispatch_count(self) -> int:
        """Dispatches in the program's text, so a loop's body counts once."""
        return len(self.dispatches)

    @property
    def barrier_count(self) -> int:
        """Barriers in the program's text, so a loop's body counts once."""
        return sum(isinstance(step, Barrier) for step in walk(self.steps))

    @property
    def scratch_bytes(self) -> int:
        """The memory that a call needs besides its arguments and results."""
        return sum(self.scratch_segments)

    def __str__(self) -> str:
        return "\n".join(_describe(self.steps, ""))

    def to_mermaid(self) -> str:
        """A box for each kernel with the operations fused into it. Those side by side need no barrier."""
        lines = ["flowchart TD"]
        for box, label, is_kernel, before in _boxes(self.steps):
            opening, closing = ("[", "]") if is_kernel else ("([", "])")
            lines.append(f"  {box}{opening}{mermaid_string(label)}{closing}")
            lines += [f"  {origin} --> {box}" for origin in before]
        return "\n".join(lines)

    def to_dot(self) -> str:
        """The same drawing as `to_mermaid`, for Graphviz."""
        lines = ["digraph {"]
        for box, label, is_kernel, before in _boxes(self.steps):
            lines.append(f"  {box} [label={dot_string(label)}, shape={'box' if is_kernel else 'oval'}];")
            lines += [f"  {origin} -> {box};" for origin in before]
        return "\n".join([*lines, "}"])

    def _repr_markdown_(self) -> str:
        return f"```mermaid\n{self.to_mermaid()}\n```"


def _labels(steps: Iterable[Step]) -> Iterator[tuple[str, bool]]:
    for step in steps:
        if isinstance(step, Dispatch):
            fused = f": {', '.join(step.operations)}" if step.operations else ""
            yield step.kernel.name + fused + (" (if its gate is open)" if step.gate else ""), True
        elif isinstance(step, HostCall):
            yield f"Python: {step.function}" + (" (if its gate is open)" if step.gate else ""), False
        elif isinstance(step, Barrier):
            yield "barrier", False
        else:
            yield f"repeat {step.count}" if isinstance(step, Repeat) else str(step), False
            yield from _labels(step.body)
            yield "end of loop", False


def _boxes(steps: Iterable[Step]) -> Iterator[tuple[str, str, bool, list[str]]]:
    """For each box: its id, its label, whether it is a kernel, and the boxes that it waits for."""
    fence: list[str] = []
    running: list[str] = []
    for number, (label, is_kernel) in enumerate(_labels(steps)):
        box = f"step{number}"
        yield box, label, is_kernel, fence if is_kernel else running or fence
        fence, running = (fence, [*running, box]) if is_kernel else ([box], [])


def _describe(steps: Iterable[Step], indent: str) -> Iterator[str]:
    for step in steps:
        if isinstance(step, Dispatch | HostCall):
            written = ", ".join(str(b.region) for b in step.bindings if b.writes)
            read = ", ".join(str(b.region) for b in step.bindings if b.reads)
            gate = f" if {step.gate}" if step.gate else ""
            if isinstance(step, Dispatch):
                name = f"{step.kernel.name}<{step.groups[0] * step.groups[1]}>"
            else:
                name = f"python {step.function}"
            yield f"{indent}{written or '()'} = {name}({read}){gate}"
        elif isinstance(step, Barrier):
            yield f"{indent}barrier"
        else:
            yield indent + (f"repeat {step.count}:" if isinstance(step, Repeat) else f"{step} {step.flag}:")
            yield from _describe(step.body, indent + "  ")
