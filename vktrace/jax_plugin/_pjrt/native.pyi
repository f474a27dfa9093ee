"""What native.c offers to Python. A device is given by the address of its record."""

# That of records.h, when this was built.
REVISION: int

def start(server: object, main_thread: int, /) -> object:
    """The capsule with PJRT's table, whose functions call `server`."""

def prepare(device: int, /) -> None:
    """Fill in native.c's own fields."""

def earliest_watched(device: int, /) -> int:
    """Sleep until JAX waits for something of this device. Returns the first submission that it needs."""

def notify(device: int, completed: int, failure: Exception | None, /) -> None:
    """Finish the events up to the submission `completed`, or fail them all."""

def empty_trash() -> int:
    """Release the arrays and executables that JAX has let go of. Returns how many there were."""
