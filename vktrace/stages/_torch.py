"""A PyTorch module as a stage."""

import contextlib
import importlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from vktrace import tree
from vktrace.core import dtypes
from vktrace.core.errors import GraphError, ShapeError
from vktrace.core.tensor import type_of
from vktrace.stages._foreign import ForeignModel, LossGradient, json_as_array, json_from_array


def _torch() -> Any:
    return importlib.import_module("torch")


def _to_numpy(tensor: Any) -> Any:
    if isinstance(tensor, Mapping):
        return {name: _to_numpy(each) for name, each in tensor.items()}
    if not isinstance(tensor, _torch().Tensor):
        raise ShapeError(f"A PyTorch stage must give one tensor or a dict, not a {type(tensor).__name__}.")
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype == _torch().bfloat16 else tensor).numpy().copy()


class TorchModel(ForeignModel):
    """A `torch.nn.Module`, which its `torch.optim` optimiser trains on the node's losses."""

    backend = "PyTorch"
    refuses_missing = True

    def __init__(self, module: Any, optimizer: Any = None) -> None:
        self.module, self.optimizer = module, optimizer

    def output_type(self, x: Any, target: np.ndarray | None) -> Any:
        if self.optimizer is not None and not any(True for _ in self.module.parameters()):
            raise GraphError("It has an optimiser, but no weights to train.")
        try:
            return tree.map(type_of, self.predict(tree.map(lambda each: np.zeros(each.shape, each.dtype), x)))
        except RuntimeError as error:
            raise ShapeError(f"PyTorch says: {error}") from error

    def predict(self, x: np.ndarray) -> np.ndarray:
        with self._mode(training=False), _torch().no_grad():
            return _to_numpy(self._call(x))

    def train(
        self, x: np.ndarray, target: np.ndarray | None, gradient: LossGradient | None, seed: int
    ) -> np.ndarray:
        if gradient is None or not any(p.requires_grad for p in self.module.parameters()):
            return self.predict(x)
        if self.optimizer is None:
            raise GraphError("It has a loss but no optimiser.", "give it a `torch.optim` one, or freeze it.")
        torch = _torch()
        # Dropout then depends on the step alone, as resuming needs, and the user's generator is left alone.
        with self._mode(training=True), torch.enable_grad(), torch.random.fork_rng():
            torch.manual_seed(seed)
            self.optimizer.zero_grad()
            output = self._call(x)
            result = _to_numpy(output)
            outputs = tree.leaves(dict(output) if isinstance(output, Mapping) else output)
            pairs = [
                x for x in zip(outputs, tree.leaves(gradient(result)), strict=True) if x[0].requires_grad
            ]
            cotangents = [torch.from_numpy(np.array(cotangent)).to(y) for y, cotangent in pairs]
            torch.autograd.backward([y for y, _ in pairs], cotangents)
            self.optimizer.step()
        return result

    def get_state(self) -> dict[str, np.ndarray]:
        state = {f"module/{name}": _to_numpy(x) for name, x in self.module.state_dict().items()}
        if self.optimizer is not None:
            saved = self.optimizer.state_dict()
            plain: dict[str, dict[str, Any]] = {}
            for number, entries in saved["state"].items():
                for name, value in entries.items():
                    if _torch().is_tensor(value):
                        state[f"optimizer/{number}/{name}"] = _to_numpy(value)
                    else:
                        plain.setdefault(number, {})[name] = value
            state["settings"] = json_as_array({"groups": saved["param_groups"], "state": plain})
        return state

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        def under(prefix: str) -> dict[str, Any]:
            chosen = {name: x for name, x in state.items() if name.startswith(prefix)}
            return {name.removeprefix(prefix): _torch().from_numpy(np.array(x)) for name, x in chosen.items()}

        try:
            self.module.load_state_dict(under("module/"))
        except RuntimeError as error:
            raise ShapeError(f"PyTorch says: {error}") from error
        if self.optimizer is not None and "settings" in state:
            settings = json_from_array(state["settings"])
            entries = {int(number): plain for number, plain in settings["state"].items()}
            for path, tensor in under("optimizer/").items():
                number, name = path.split("/", 1)
                entries.setdefault(int(number), {})[name] = tensor
            self.optimizer.load_state_dict({"state": entries, "param_groups": settings["groups"]})

    def _call(self, x: Any) -> Any:
        if isinstance(x, dict):
            return self.module(**{name: self._to_torch(each) for name, each in x.items()})
        return self.module(self._to_torch(x))

    def _to_torch(self, x: np.ndarray) -> Any:
        torch, weight = _torch(), next(self.module.parameters(), None)
        if x.dtype.kind in "biu":
            tensor = torch.from_numpy(x.astype(bool if x.dtype == bool else np.int64))
            return tensor if weight is None else tensor.to(weight.device)
        tensor = torch.from_numpy(x.astype(dtypes.widened(x.dtype)))
        if weight is None:
            return tensor
        return (
            tensor.to(weight.device) if tensor.is_complex() and not weight.is_complex() else tensor.to(weight)
        )

    @contextlib.contextmanager
    def _mode(self, training: bool) -> Iterator[None]:
        before = [(part, part.training) for part in self.module.modules()]
        self.module.train(training)
        try:
            yield
        finally:
            for part, was_training in before:
                part.training = was_training
