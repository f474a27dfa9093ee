"""Reads settings from environment variables, and refuses values that mean nothing."""

import math
import os

from vktrace.core.errors import ArgumentError


def is_set(variable: str) -> bool:
    return choice(variable, "0", "1") == "1"


def choice(variable: str, *allowed: str) -> str:
    value = os.environ.get(variable, "")
    if value and value not in allowed:
        raise ArgumentError(f"{variable} is {value!r}, but must be {' or '.join(allowed)}, or unset.")
    return value


def seconds(variable: str, default: float) -> float:
    value = os.environ.get(variable)
    try:
        number = float(value or default)
    except ValueError:
        number = math.nan
    if not number > 0:
        raise ArgumentError(f"{variable} is {value!r}, but must be a positive number of seconds, or inf.")
    return number
