"""PyTorch's tensors and dtypes, to and from ours."""

from typing import Any

import numpy as np
import torch

from vktrace.calls.array import from_host
from vktrace.core import dtypes
from vktrace.core.errors import DTypeError
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType

TORCH_DTYPES: dict[np.dtype, torch.dtype] = {dtype: getattr(torch, dtype.name) for dtype in dtypes.ALL}
OUR_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """The data of `tensor`, with which it may share memory."""
    if tensor.dtype not in OUR_DTYPES or tensor.layout != torch.strided:
        raise DTypeError(f"vktrace has no arrays of {tensor.dtype} with the layout {tensor.layout}.")
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(dtypes.BFLOAT16)
    return tensor.numpy(force=True)


def to_torch(array: Any) -> torch.Tensor:
    """A copy on the CPU."""
    host = np.array(array, order="C")
    if host.dtype == dtypes.BFLOAT16:
        return torch.from_numpy(host.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(host)


def uploaded(data: torch.Tensor | np.ndarray) -> Tensor:
    """A copy on the device, of exactly the same dtype."""
    # A tensor that NumPy has seen can never be resized again, so NumPy gets a clone.
    host = to_numpy(data.detach().clone()) if isinstance(data, torch.Tensor) else data
    return from_host(np.asarray(host, order="C"), ArrayType(host.shape, host.dtype))


def as_argument(x: Any, dtype: np.dtype) -> Any:
    """`x` for a jitted function that wants this dtype. `jit` itself would narrow 64 bits on the host."""
    if isinstance(x, Tensor):
        return x
    host = to_numpy(x) if isinstance(x, torch.Tensor) else np.asarray(x)
    if dtypes.of_host(host.dtype) == host.dtype or dtypes.of_host(dtype) == dtype:
        return host
    fits = host.dtype.kind == "i" and (not host.size or -(2**31) <= host.min() <= host.max() < 2**31)
    return host if fits else uploaded(host)
