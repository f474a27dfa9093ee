"""The call of a model that `vktrace.onnx.load` or `vktrace.torch.load` made, as a layer sees it."""

from collections.abc import Iterator, Mapping
from typing import Any

from vktrace.core.errors import ArgumentError


def is_imported(x: Any) -> bool:
    """By what it offers, since the front ends are optional and lie above this package."""
    return all(hasattr(type(x), name) for name in ("weights", "with_weights", "__call__"))


def _has_modes(model: Any) -> bool:
    """PyTorch's have buffers and a training mode, and take arguments as their module does."""
    return hasattr(type(model), "with_state")


def state_of(model: Any) -> dict[str, Any]:
    return dict(model.state) if _has_modes(model) else {}


def call(model: Any, state: Any, x: Any, training: bool, key: Any) -> tuple[Any, Any]:
    """An array or a flat dict of them, and the next state."""
    if not _has_modes(model):
        return _call_by_ports(model, x, key), state
    args, kwargs = ((), x) if isinstance(x, Mapping) else ((x,), {})
    result, state = (model if training else model.eval()).apply(state, key, *args, **kwargs)
    return dict(_entries(result, ())) if isinstance(result, Mapping | tuple | list) else result, state


def _entries(result: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    result = result._asdict() if hasattr(result, "_asdict") else result
    if isinstance(result, Mapping | tuple | list):
        for name, each in result.items() if isinstance(result, Mapping) else enumerate(result):
            yield from _entries(each, (*path, str(name)))
    elif result is not None:
        yield ".".join(path), result


def _call_by_ports(model: Any, x: Any, key: Any) -> Any:
    names = [port.name for port in model.inputs if not port.is_optional]
    if not isinstance(x, Mapping):
        if len(names) != 1:
            raise ArgumentError(
                f"The model has the inputs {names}, but got one array.",
                f"give it a dict, which in a model graph is `data.select({{{names[0]!r}: 'column', ...}})`.",
            )
        x = {names[0]: x}
    outputs = model.run(x, key=key)
    return next(iter(outputs.values())) if len(outputs) == 1 else outputs
