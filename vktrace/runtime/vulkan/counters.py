"""Counts of the costly things that a device has done."""

from dataclasses import dataclass


@dataclass(slots=True)
class Counters:
    """Every count only rises, so tests can show that a repeated call does none of these again."""

    glsl_compiles: int = 0
    pipelines: int = 0
    # Command buffers recorded for programs. The one-off commands of a transfer do not count.
    recordings: int = 0
    driver_allocations: int = 0
    submissions: int = 0
