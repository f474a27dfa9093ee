"""Guesses at how many elements a mask selects, which spare a model from stopping to ask.

PyTorch exports `x[mask] = y` with a `NonZero`, and such a mask often holds everywhere or nowhere. A program
that assumes so also returns the true counts, and a call whose guess was wrong runs again.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vktrace.core.tensor import Tensor
from vktrace.onnx._parser import Body

# A larger mask is not assumed to be full on no evidence, since what follows may cost its square.
MAX_BLIND_SIZE = 4096


class Guess(enum.Enum):
    ALL = "all"
    NONE = "none"
    ASK = "ask"


# One for each mask, in the order that a trace meets them. None stands for asking about all.
Guesses = tuple[Guess, ...] | None


class Count(NamedTuple):
    """Of one mask's true elements."""

    found: Tensor
    assumed: int
    most: int


def first_guesses(body: Body) -> Guesses:
    """A loop might never end after a wrong guess."""
    operators = _operators_in(body)
    return () if operators & {"NonZero", "Compress"} and "Loop" not in operators else None


def _operators_in(body: Body) -> set[str]:
    inner = (each for step in body.steps for each in (*step.subgraphs, step.function) if each)
    return {step.op_type for step in body.steps}.union(*map(_operators_in, inner))


def guess_for(guesses: Guesses, number: int, size: int) -> Guess:
    if guesses is not None and number < len(guesses):
        return guesses[number]
    return Guess.ALL if guesses is not None and size <= MAX_BLIND_SIZE else Guess.ASK


def reviewed(guesses: Sequence[Guess], counts: np.ndarray) -> tuple[tuple[Guess, ...], bool]:
    """Better guesses, from the rows of a program's `Count`s, and whether all that it assumed was true."""
    rows = counts.tolist()
    better = [Guess.ALL if found == most else Guess.ASK if found else Guess.NONE for found, _, most in rows]
    return (*better, *guesses[len(better) :]), all(found == assumed for found, assumed, _ in rows)
