"""Writes the API reference from the docstrings: python docs/make_api.py

Only vktrace's own text goes in, with no annotations, so that every Python and NumPy gives the same pages.
"""

import enum
import functools
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import vktrace
from vktrace.calls.array import DeviceArray
from vktrace.calls.jit import Jitted
from vktrace.calls.profiling import KernelTime, Profile
from vktrace.compiler.program import Program
from vktrace.numpy._at import Indexed
from vktrace.runtime.device import KernelStatistics

UNDOCUMENTED = "**Undocumented.**"

# These go on the second page, and every other public module on the first.
FROM_JAX = {
    "checkpoint_policies", "config", "dtypes", "flatten_util", "image", "lax", "nn", "numpy", "ops", "random",
    "scipy", "tree", "tree_util", "typing",
}  # fmt: skip
# Users hold these, but never import them.
RETURNED = (DeviceArray, Indexed, Jitted, Program, Profile, KernelTime, KernelStatistics)
# Members that are there for other layers of vktrace.
INTERNAL = {
    "Tensor": {"peek", "to_host"},
    "ArrayType": {"as_words"},
    "DeviceArray": {"alias", "live_storage", "retyped"},
    "Device": {"compile", "compile_tuned", "compiles_as", "reload", "timeline", "upload", "upload_constant"},
    "Graph": {"apply", "has_effects", "interpret"},
    "Jitted": {"prepare", "run", "trace"},
    "Program": {"dispatches"},
    "Reference": {"selectors"},
}
LIBRARIES = {"numpy": "NumPy", "onnx": "ONNX", "optree": "optree"}


def public_modules(module: ModuleType = vktrace) -> Iterator[ModuleType]:
    """`module`, and the modules that its `__all__` leads to."""
    yield module
    members = {name: getattr(module, name) for name in module.__all__}
    if module is vktrace:  # These are left out of `__all__`, because each needs an extra.
        members |= {name: importlib.import_module(f"vktrace.{name}") for name in ("jax_plugin", "onnx")}
    for _, member in sorted(members.items()):
        if inspect.ismodule(member):
            yield from public_modules(member)


def _library(thing: Any) -> str:
    return (getattr(thing, "__module__", None) or type(thing).__module__).partition(".")[0]


def _prose(thing: Any) -> str:
    """The docstring on one line, up to its examples."""
    text = re.split(r"(?m)^\s*>>>", thing.__doc__ or "")[0]
    text = re.sub(r"(?m)^ *(\w+)  +", r"`\1`: ", text)  # A table of options.
    # Dataclasses and named tuples make up a docstring from their fields.
    if not text.strip() or (inspect.isclass(thing) and text.startswith(f"{thing.__name__}(")):
        return UNDOCUMENTED
    return " ".join(text.split())


def _default(value: Any) -> str:
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if type(value) in (type(None), bool, int, float, str, tuple):
        return repr(value)
    name = getattr(value, "__name__", "")
    return name if name.isidentifier() else "..."


def _parameters(function: Any, skip: int = 0) -> str:
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    bare = [each.replace(annotation=each.empty, default=each.empty) for each in parameters]
    defaults = {
        each.name: f"={_default(each.default)}" for each in parameters if each.default is not each.empty
    }
    return re.sub(r"\w+", lambda name: name[0] + defaults.get(name[0], ""), str(inspect.Signature(bare)))


def _constructor(cls: type) -> str:
    if issubclass(cls, BaseException | enum.Enum) or cls in RETURNED:
        return ""
    for base in cls.__mro__:
        for name in ("__init__", "__new__"):
            if name in vars(base) and _library(base) == "vktrace":
                return _parameters(getattr(base, name), skip=1)
    return ""


def _members(cls: type) -> Iterator[str]:
    functions = []
    for name, member in vars(cls).items():
        if name.startswith("_") or name in INTERNAL.get(cls.__name__, ()):
            continue
        if not member.__doc__ and any(hasattr(base, name) for base in cls.__mro__[1:]):
            continue  # The base class describes it.
        if isinstance(member, property | functools.cached_property):
            yield f"  - `.{name}`: {_prose(member)}"
        elif inspect.isfunction(member) and member is getattr(vktrace.numpy, name, None):
            functions.append(f"`.{name}`")
        elif inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            method = getattr(cls, name)
            yield f"  - `.{name}{_parameters(method, skip=inspect.isfunction(member))}`: {_prose(method)}"
    if functions:
        yield f"  - As in `vktrace.numpy`: {', '.join(sorted(functions))}."


def _entry(names: list[str], thing: Any) -> Iterator[str]:
    """One item of a list, for a thing under all its names."""
    name, *aliases = names
    also = f" Also {', '.join(f'`{alias}`' for alias in aliases)}." if aliases else ""
    if not inspect.isclass(thing):
        # A ufunc is an object, whose own signature would say nothing.
        parameters = _parameters(thing) if inspect.isroutine(thing) else ""
        yield f"- **`{name}`**{parameters and f'`{parameters}`'}: {_prose(thing)}{also}"
        return
    parameters, text = _constructor(thing), _prose(thing)
    if issubclass(thing, enum.Enum):
        text += f" One of {', '.join(f'`{member}`' for member in thing.__members__)}."
    elif bases := [f"`{base.__name__}`" for base in thing.__mro__[1:] if _is_caught_as(base)]:
        text += f" Caught as {', '.join(bases)}."
    yield f"- **`{name}`**{parameters and f'`{parameters}`'}: {text}{also}"
    yield from _members(thing)


def _is_caught_as(base: type) -> bool:
    is_general = base in (Exception, LookupError, ArithmeticError, Warning)
    return issubclass(base, Exception) and _library(base) == "builtins" and not is_general


def _section(module: ModuleType, described: dict[int, str]) -> Iterator[str]:
    """`described` has the full name of each thing that an earlier section covers, by its id."""
    yield from (f"## {module.__name__}", "", _prose(module), "")
    names_of: dict[int, list[str]] = {}
    lists: dict[str, list[str]] = {}
    for name in sorted(module.__all__, key=lambda name: (name.lower(), name)):
        thing = getattr(module, name)
        if inspect.ismodule(thing) or name.startswith("_"):
            continue
        if _library(thing) in LIBRARIES:
            lists.setdefault(f"{LIBRARIES[_library(thing)]}'s own", []).append(name)
        elif _library(thing) != "vktrace" or isinstance(thing, enum.Enum):
            lists.setdefault("Values", []).append(name)
        elif _prose(thing).startswith("Refused, "):
            lists.setdefault(_prose(thing).removesuffix("."), []).append(name)
        else:
            names_of.setdefault(id(thing), []).append(name)
    for names in names_of.values():  # A thing's own name comes before its aliases.
        names.sort(key=lambda name: name != getattr(getattr(module, name), "__name__", None))
    for identity, names in sorted(names_of.items(), key=lambda item: item[1][0].lower()):
        if identity in described:
            yield from (f"- **`{name}`**: `{described[identity]}`." for name in names)
        else:
            yield from _entry(names, getattr(module, names[0]))
            described[identity] = f"{module.__name__}.{names[0]}"
    for heading, names in sorted(lists.items()):
        yield f"- {heading}: {', '.join(f'`{name}`' for name in names)}."
    yield ""


def _page(title: str, introduction: str, modules: list[ModuleType], described: dict[int, str]) -> list[str]:
    contents = (f"[{each.__name__}](#{each.__name__.replace('.', '')})" for each in modules)
    lines = [f"# {title}", "", "<!-- Written by docs/make_api.py. Change the docstrings, and run it. -->", ""]
    lines += [f"{introduction} `help()` also shows examples.", "", ", ".join(contents), ""]
    return lines + [line for module in modules for line in _section(module, described)]


def pages() -> dict[str, str]:
    """The text of each page, by its file's name."""
    modules = list(public_modules())
    shared = [module for module in modules if f"{module.__name__}.".split(".")[1] in FROM_JAX]
    own = [module for module in modules if module not in shared]
    described: dict[int, str] = {}
    elsewhere = (
        "The modules that follow JAX have [their own page](api-jax.md), as has [vktrace.torch](pytorch.md)."
    )
    first = _page("API reference", elsewhere, own, described)
    first += ["## What calls return", ""]
    first += [line for cls in RETURNED for line in _entry([cls.__name__], cls)]
    introduction = (
        "[Coming from JAX](coming-from-jax.md) says what differs, and [the rest](api.md) has a page too."
    )
    second = _page("API reference: the modules that follow JAX", introduction, shared, described)
    texts = {"api.md": first, "api-jax.md": second}
    return {name: re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip() + "\n" for name, lines in texts.items()}


if __name__ == "__main__":
    for file, text in pages().items():
        Path(__file__).with_name(file).write_text(text, encoding="utf-8", newline="\n")
