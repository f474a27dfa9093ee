"""Count the public names of `jax.numpy` that `vktrace.numpy` covers, and list the others."""

import inspect
from types import ModuleType

import jax
import jax.numpy

import vktrace.numpy
from vktrace.core.errors import UnsupportedError


def public_names(module: ModuleType, prefix: str = "") -> dict[str, object]:
    names: dict[str, object] = {}
    for name, value in vars(module).items():
        if name in ("linalg", "fft") and inspect.ismodule(value):
            names |= public_names(value, f"{name}.")
        elif not name.startswith("_") and not inspect.ismodule(value):
            names[prefix + name] = value
    return names


def only_raises(name: str, value: object) -> bool:
    """Whether the name exists just to say that it is not supported."""
    if not (inspect.getdoc(value) or "").startswith("Refused"):
        return False
    try:
        value(0)  # type: ignore[operator]
    except UnsupportedError:
        return True
    raise AssertionError(f"{name} is described as refused, but it did not raise.")


def main() -> None:
    theirs, ours = public_names(jax.numpy), public_names(vktrace.numpy)
    missing = sorted(theirs.keys() - ours.keys())
    refused = sorted(name for name in theirs.keys() & ours.keys() if only_raises(name, ours[name]))
    covered = len(theirs) - len(missing) - len(refused)
    print(f"vktrace.numpy covers {covered} of the {len(theirs)} public names of jax.numpy {jax.__version__}.")
    print(f"{len(refused)} raise UnsupportedError: {', '.join(refused)}")
    print(f"{len(missing)} are missing: {', '.join(missing)}")


if __name__ == "__main__":
    main()
