"""The benchmark's programs at full size, for any target, without their data."""

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import catalogue
import models
import more_models
import numpy as np
import workloads
from cases import Case

import vktrace
from vktrace.compiler.program import Program
from vktrace.compiler.target import Target
from vktrace.runtime.numpy_device import NumpyDevice


def _hollow(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return np.broadcast_to(np.zeros((), dtype), shape)


def _types_of(tree: Any) -> Any:
    return vktrace.tree.map(
        lambda x: vktrace.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, np.ndarray) else x, tree
    )


@contextlib.contextmanager
def _hollow_weights() -> Iterator[None]:
    """The workloads' gigabytes of random numbers would take longer to draw than their kernels to compile."""
    numpy = types.SimpleNamespace(
        **vars(np) | {"roll": lambda x, shift: x, "resize": lambda x, shape: _hollow(shape, x.dtype)}
    )
    with (
        mock.patch.object(workloads, "normal", lambda _, *shape, dtype="f4", scale=1: _hollow(shape, dtype)),
        mock.patch.object(
            models.Random, "__call__", lambda self, _, *shape, mean=0: _hollow(shape, self.dtype)
        ),
        mock.patch.object(more_models, "np", numpy),
    ):
        yield


@functools.cache
def _case(name: str) -> Case:
    library = types.SimpleNamespace(**{name: getattr(vktrace, name) for name in dir(vktrace)})
    library.device_put = _types_of
    with _hollow_weights():
        return catalogue.ROWS[name].make(library, False)


@functools.cache
def lower(name: str, target: Target) -> Program:
    device = NumpyDevice()
    device.target = target
    with vktrace.default_device(device), vktrace.enable_x64(catalogue.ROWS[name].needs_x64):
        case = _case(name)
        return case.function.lower(*case.arguments)
