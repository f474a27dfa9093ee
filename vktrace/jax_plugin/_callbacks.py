"""Lowers JAX's callbacks, prints and checks for the platform "vulkan".

JAX has rules only for the platforms that it knows. Those for its CPU wrap the user's function in all that it
expects, such as arguments on the CPU and checks of the results, so they are run here as if for the CPU.
"""

import functools
from typing import Any

from jax.interpreters import mlir

from vktrace.jax_plugin import _jax_internals
from vktrace.jax_plugin._translation.callbacks import Function, enrol


class _Enrolment:
    """Stands in for a module's list of callbacks, which XLA would keep and PJRT does not pass on.

    A rule appends its function, and names it in the module by the list's last index.
    """

    def __init__(self, module: mlir.ModuleContext) -> None:
        self._module, self._last = module, -1

    def append(self, function: Function) -> None:
        self._module.add_keepalive(function)
        self._last = enrol(function)

    def __len__(self) -> int:
        return self._last + 1


def _lower(
    platform: str, cpu_rule: Any, context: mlir.LoweringRuleContext, /, *operands: Any, **params: Any
) -> Any:
    if cpu_rule is None:
        raise _jax_internals.unsupported_release(f"lower {context.primitive}")
    module = context.module_context
    platforms = tuple("cpu" if name == platform else name for name in module.platforms)
    as_cpu = context.replace(
        module_context=module.replace(platforms=platforms, backend=None, host_callbacks=_Enrolment(module))
    )
    results = cpu_rule(as_cpu, *operands, **params)
    if as_cpu.tokens_out is not None:
        context.set_tokens_out(as_cpu.tokens_out)
    return results


def register(platform: str) -> None:
    for primitive, cpu_rule in _jax_internals.callback_rules():
        mlir.register_lowering(primitive, functools.partial(_lower, platform, cpu_rule), platform=platform)
