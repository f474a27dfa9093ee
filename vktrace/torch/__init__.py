"""PyTorch modules as ordinary traceable functions, and the back end for `torch.compile`."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError("PyTorch modules need PyTorch: pip install 'vktrace[torch]'", name="torch")

from vktrace.torch._backend import backend
from vktrace.torch._model import Model, load

__all__ = ["Model", "backend", "load"]
