"""Exchanges of pytrees between ranks. Every rank must make the same calls, in the same order."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, ShapeError, UnsupportedError
from vktrace.core.types import ArrayType
from vktrace.distributed._packing import Layout, accumulator
from vktrace.distributed._trees import describe, flattened
from vktrace.distributed._world import World, rank, size, world
from vktrace.ops.promotion import inexact

Tree = Any
# MPI counts elements in a 32-bit integer, so a larger buffer goes in several messages.
MESSAGE_BYTES = 1 << 28
# Every device allows an array of this size. It may not depend on the device, since all ranks must cut alike.
BUFFER_BYTES = 1 << 28


def _messages(buffer: np.ndarray) -> Iterator[slice]:
    length = MESSAGE_BYTES // buffer.itemsize
    return (slice(start, start + length) for start in range(0, len(buffer), length))


def _exchange(
    action: str,
    x: Tree,
    send: Callable[[World, np.ndarray], np.ndarray],
    *,
    result: Callable[[np.dtype], np.dtype] = lambda dtype: dtype,
    carrier: Callable[[np.dtype], np.dtype] = lambda dtype: dtype,
    divisor: int = 1,
    growth: int = 1,
) -> Tree:
    """`send` turns each buffer into one that is `growth` times as large."""
    own = flattened(x)
    if own.is_traced:
        raise UnsupportedError(
            f"{action} cannot run inside jit, grad or vmap.", "return the values, and exchange them outside."
        )
    types = own.types
    results = tuple(ArrayType(each.shape, result(each.dtype)) for each in types)
    job = world()
    if job is None and own.is_on_device(results):
        return x
    if job is not None:
        job.agree(action, describe(own))
    layout = Layout(results, tuple(carrier(each.dtype) for each in results), BUFFER_BYTES // growth)
    return own.exchange(layout, None if job is None else functools.partial(send, job), divisor)


def _sum(job: World, own: np.ndarray) -> np.ndarray:
    total = np.empty_like(own)
    for part in _messages(own):
        job.communicator.Allreduce(own[part], total[part], job.mpi.SUM)
    return total


def all_sum(x: Tree) -> Tree:
    """Each leaf summed over all ranks. Booleans and narrow integers give int32."""
    return _exchange(
        "all_sum",
        x,
        _sum,
        result=lambda dtype: dtype if dtype in dtypes.FLOATS else accumulator(dtype),
        carrier=accumulator,
    )


def all_mean(x: Tree) -> Tree:
    """Each leaf averaged over all ranks. Integers and booleans give floats.

    >>> gradients = distributed.all_mean({"w": jnp.ones(3)})
    """
    return _exchange(
        "all_mean",
        x,
        _sum,
        result=inexact,
        carrier=accumulator,
        divisor=size(),
    )


def broadcast(x: Tree, root: int = 0) -> Tree:
    """The tree of rank `root`. The other ranks pass one with the same structure, shapes and dtypes."""
    if root not in range(size()):
        raise ArgumentError(f"The root must be a rank from 0 to {size() - 1}, not {root!r}.")

    def send(job: World, own: np.ndarray) -> np.ndarray:
        data = np.array(own).view(np.uint8)
        for part in _messages(data):
            job.communicator.Bcast(data[part], root)
        return data.view(own.dtype)

    return _exchange(f"broadcast from rank {root}", x, send)


def all_gather(x: Tree) -> Tree:
    """Each leaf of all ranks, stacked along a new first axis in the order of the ranks."""

    def send(job: World, own: np.ndarray) -> np.ndarray:
        data = own.view(np.uint8)
        gathered = np.empty((job.size, len(data)), np.uint8)
        for part in _messages(data):
            gathered[:, part] = job.gather(data[part])
        return gathered.view(own.dtype)

    gathered = flattened(_exchange("all_gather", x, send, growth=size()))
    return gathered.structure.unflatten([leaf if size() > 1 else leaf[None] for leaf in gathered.leaves])


def barrier() -> None:
    """Wait until every rank has come here."""
    if (job := world()) is not None:
        job.agree("barrier")


def shard(data: Tree, *, drop_remainder: bool = True) -> Tree:
    """This rank's rows of every array in `data`: row `rank()`, and every `size()`th after it.

    The last few rows are dropped so that all ranks get equally many, and so take equally many steps.

    >>> images, labels = distributed.shard((np.zeros((8, 784)), np.arange(8)))
    """
    own = flattened(data)
    shapes = [np.shape(leaf) for leaf in own.leaves]
    if not all(shapes) or len({shape[0] for shape in shapes}) != 1:
        raise ShapeError(f"shard needs arrays with one common number of rows, but got the shapes {shapes}.")
    rows = shapes[0][0]
    if drop_remainder and rows < size():
        raise ShapeError(f"shard cannot give each of {size()} ranks an equal share of {rows} rows.")
    stop = rows - rows % size() if drop_remainder else rows
    return own.structure.unflatten([leaf[rank() : stop : size()] for leaf in own.leaves])
