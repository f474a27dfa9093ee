"""Has JAX send some primitives whole, which it would otherwise expand for a platform that it does not know.

Each becomes a `stablehlo.composite` with its parameters as attributes, for a rule in `_translation/whole.py`.
The composite's decomposition is JAX's plain lowering, so the module means the same to anyone else.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.extend.core import Primitive, primitives
from jax.interpreters import mlir
from jaxlib.mlir import ir

from vktrace.jax_plugin import _jax_internals

# For each primitive, the parameters that its rule reads.
_ATTRIBUTES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["argmax", "argmin"], ("axes",)),
    **dict.fromkeys(["cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"], ("axis", "reverse")),
    **dict.fromkeys(["erf_inv", "erfc", "exp2", "lgamma", "logistic"], ()),
    **dict.fromkeys(["iota_2x32_shape", "threefry2x32"], ()),
}
# The results' types say all that these do.
_IN_THE_TYPES = ("index_dtype", "shape")


def register(platform: str) -> None:
    for name, attributes in _ATTRIBUTES.items():
        primitive = getattr(primitives, f"{name}_p", None) or _jax_internals.unlisted_primitive(name)
        if primitive is not None and (plain := _jax_internals.plain_lowering(primitive)) is not None:
            rule = functools.partial(_lower, primitive, attributes, plain)
            mlir.register_lowering(primitive, rule, platform=platform)


def _lower(
    primitive: Primitive,
    attributes: Sequence[str],
    plain: Callable[..., Sequence[ir.Value]],
    context: mlir.LoweringRuleContext,
    /,
    *operands: ir.Value,
    **params: Any,
) -> Sequence[ir.Value]:
    values: list[Any] = [*context.avals_in, *context.avals_out]
    is_static = all(isinstance(length, int) for value in values for length in value.shape)
    if not is_static or not _are_known(params, attributes):
        return plain(context, *operands, **params)
    name = ir.StringAttr.get(f"vktrace.{primitive.name}")
    inputs = [x.type for x in operands]
    results: list[ir.Type] = [
        ir.RankedTensorType.get(value.shape, mlir.dtype_to_ir_type(value.dtype))
        for value in values[len(operands) :]
    ]
    # Operations are made by name, because jaxlib generates their classes anew for each release.
    header: dict[str, ir.Attribute] = {
        "sym_name": name,
        "sym_visibility": ir.StringAttr.get("private"),
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(inputs, results)),
    }
    with ir.InsertionPoint(context.module_context.module.body):
        decomposition = ir.Operation.create("func.func", attributes=header, regions=1)
    unique_name = context.module_context.symbol_table.insert(decomposition)
    with ir.InsertionPoint(body := decomposition.regions[0].blocks.append(*inputs)):
        ir.Operation.create("func.return", operands=list(plain(context, *body.arguments, **params)))
    settings: dict[str, ir.Attribute] = {
        "name": name,
        "decomposition": ir.FlatSymbolRefAttr.get(unique_name.value),
        "composite_attributes": ir.DictAttr.get({each: _attribute(params[each]) for each in attributes}),
    }
    return ir.Operation.create("stablehlo.composite", results, list(operands), settings).results


def _are_known(params: Mapping[str, Any], attributes: Sequence[str]) -> bool:
    """A parameter that a later release adds may change the meaning, unless it is None."""
    given = {name for name, value in params.items() if value is not None and name not in _IN_THE_TYPES}
    return given == set(attributes)


def _attribute(value: Any) -> ir.Attribute:
    if isinstance(value, tuple):
        return ir.ArrayAttr.get([_attribute(each) for each in value])
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), int(value))
