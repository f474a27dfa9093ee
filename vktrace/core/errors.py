"""Our errors. Each also derives from the built-in that JAX raises for the same mistake."""

import difflib
from collections.abc import Iterable

from vktrace.core.source import user_line


class VktraceError(Exception):
    """The base of every error that vktrace raises."""


class UsageError(VktraceError):
    """A mistake in the user's program. The message gains the user's line and, if given, the cure."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.hint = hint
        self.source = user_line()

    def __str__(self) -> str:
        lines = [str(self.args[0])]
        if self.source is not None:
            lines.append(f"at {self.source}")
        if self.hint is not None:
            lines.append(f"Hint: {self.hint}")
        return "\n".join(lines).replace("\n", "\n  ")


class ArgumentError(UsageError, TypeError, ValueError):
    """An argument of the wrong kind or value."""


class ShapeError(UsageError, TypeError, ValueError):
    """Shapes that an operation cannot accept."""


class DTypeError(UsageError, TypeError, ValueError):
    """A dtype that an operation cannot accept."""


class IndexingError(UsageError, IndexError, ValueError, TypeError):
    """An index or an axis that is out of range or malformed."""


class IntegerOverflowError(UsageError, OverflowError):
    """An integer that does not fit its dtype."""


class ConcretizationError(UsageError, TypeError):
    """Python asked for the value of a traced tensor, which has none yet."""


class LeakedTracerError(UsageError):
    """A traced tensor was used after its trace had ended."""


class UnsupportedError(UsageError, NotImplementedError):
    """Something that vktrace, or this device, does not offer."""


class GraphError(UsageError, ValueError):
    """Operations or models that are wired together wrongly."""


class DeletedArrayError(UsageError, RuntimeError):
    """An array was used after it had been donated or deleted."""


class FileFormatError(VktraceError, ValueError):
    """A file that is not what it should be."""


class DeviceError(VktraceError, RuntimeError):
    """A device, its driver or the shader compiler is missing or has failed."""


class OutOfMemoryError(DeviceError, MemoryError):
    """The device has no room for an array."""


class DistributedError(VktraceError, RuntimeError):
    """MPI is missing, or the ranks of a job disagree."""


def suggestion(name: str, known: Iterable[str]) -> str | None:
    """A hint that offers the known name nearest to a misspelt one, if any is near."""
    lowered = {each.lower(): each for each in known}
    near = difflib.get_close_matches(str(name).lower(), lowered, n=1)
    return f"did you mean {lowered[near[0]]!r}?" if near else None
