"""Reads settings from environment variables, and refuses values that mean nothing."""

import math
import os

from vktrace.core.errors import ArgumentError

_TRUE, _FALSE = ("1", "true", "t", "yes", "y", "on"), ("0", "false", "f", "no", "n", "off", "")


def is_set(variable: str) -> bool:
    return choice(variable, "0", "1") == "1"


def is_true(variable: str) -> bool:
    """For a variable of JAX's, in any of the spellings that JAX takes."""
    value = os.environ.get(variable, "").lower()
    if value not in (*_TRUE, *_FALSE):
        raise ArgumentError(f"{variable} is {value!r}, but must be true or false, or unset.")
    return value in _TRUE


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
