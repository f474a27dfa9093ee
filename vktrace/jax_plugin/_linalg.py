"""Lowers the primitives of `jax.lax.linalg` to custom calls, for `_translation/decompositions.py`.

JAX's own rules for Cholesky, triangular solves and QR already give one operation each. What has no algorithm
on the device runs on JAX's CPU.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from vktrace.jax_plugin import _jax_internals, _on_host

_ON_THE_HOST = ("eig", "geqp3", "hessenberg", "schur", "tridiagonal")
# For each primitive, the parameters that its rule reads.
_ATTRIBUTES: dict[str, tuple[str, ...]] = {
    "cholesky_update": (),
    "eigh": ("lower", "subset_by_index"),
    "lu": (),
    "lu_pivots_to_permutation": (),
    "ormqr": ("left", "transpose"),
    "svd": ("full_matrices", "compute_uv", "subset_by_index"),
    "tridiagonal_solve": (),
}
# These choose a method, allow another order, or say what the results' types do.
_WITHOUT_EFFECT = ("algorithm", "sort_eigenvalues", "permutation_size")


def register(platform: str) -> None:
    rules: dict[str, Callable[..., Any]] = dict.fromkeys(_ATTRIBUTES, _on_the_device)
    for name, rule in (rules | dict.fromkeys(_ON_THE_HOST, _on_host.lower)).items():
        primitive = getattr(jax.lax.linalg, f"{name}_p", None) or _jax_internals.unlisted_primitive(name)
        if primitive is not None:
            _on_host.allow_by_name(primitive)
            mlir.register_lowering(primitive, functools.partial(rule, primitive), platform=platform)
    _jax_internals.allow_export([f"vktrace.{name}" for name in _ATTRIBUTES])


def _on_the_device(
    primitive: Primitive, context: mlir.LoweringRuleContext, /, *operands: Any, **params: Any
) -> Any:
    """Another parameter that is set, such as `perturb_singular` or a later release's, needs JAX's CPU."""
    read = _ATTRIBUTES[primitive.name]
    if any(value for name, value in params.items() if name not in (*read, *_WITHOUT_EFFECT)):
        return _on_host.lower(primitive, context, *operands, **params)
    attributes: dict[str, Any] = {name: bool(params[name]) for name in read if name != "subset_by_index"}
    if subset := params.get("subset_by_index"):
        attributes["first"] = np.int64(subset[0])
    return jax.ffi.ffi_lowering(f"vktrace.{primitive.name}")(context, *operands, **attributes)
