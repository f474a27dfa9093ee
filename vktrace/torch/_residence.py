"""What stays on the device between calls from PyTorch: weights until they change, and saved activations."""

import weakref
from typing import Any

import torch

from vktrace.core.errors import UnsupportedError
from vktrace.core.tensor import Tensor
from vktrace.runtime.devices import current_device
from vktrace.torch._tensors import TORCH_DTYPES, uploaded

# Both are by storage, which views share, and which takes its entry along when it goes.
_weights: weakref.WeakKeyDictionary[Any, dict[Any, tuple[int, Tensor]]] = weakref.WeakKeyDictionary()
_activations: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()


def is_resident(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage() in _weights


def resident(tensor: torch.Tensor) -> Tensor:
    """The device's copy of a weight, which is made again if anything may have written to that.

    A tensor's version misses writes through `.data`. So its storage is marked as copy-on-write, and every
    write takes the mark off. Nothing else shares the storage, so nothing is copied.
    """
    storage = tensor.untyped_storage()
    # Others can write unseen to memory that NumPy or another process shares.
    if not storage.resizable() or storage.is_shared():
        _weights.pop(storage, None)
        return uploaded(tensor)
    if not torch._C._is_cow_tensor(tensor) or storage not in _weights:
        _weights[storage] = {}
    copies = _weights[storage]
    view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), current_device())
    version = 0 if tensor.is_inference() else tensor._version
    if view not in copies or copies[view][0] != version:
        copies[view] = version, uploaded(tensor)
        torch._lazy_clone(tensor.detach())
    return copies[view][1]


def stand_in(activation: Tensor) -> torch.Tensor:
    """What autograd saves in the place of an array. It has the array's shape, but only one element."""
    tensor = torch.zeros((), dtype=TORCH_DTYPES[activation.dtype]).expand(activation.shape)
    _activations[tensor.untyped_storage()] = activation
    return tensor


def activation(tensor: torch.Tensor) -> Tensor:
    """The array behind a `stand_in`."""
    found = _activations.get(tensor.untyped_storage())
    if found is None:
        raise UnsupportedError(
            "A hook has copied a tensor that was saved for the backward pass, whose data is on the device.",
            "leave out `saved_tensors_hooks` and `save_on_cpu` around the compiled module.",
        )
    return found
