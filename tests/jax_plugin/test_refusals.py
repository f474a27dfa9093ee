"""Every operation has a rule or a clear refusal, and both know the user's line."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import chlo, sdy, stablehlo

from tests.jax_plugin.oracle import assert_text_agrees, run_function, run_text
from vktrace.jax_plugin._translation import translate
from vktrace.jax_plugin._translation.registry import OPERATIONS


def names_in(dialect):
    return {each.OPERATION_NAME for each in vars(dialect).values() if hasattr(each, "OPERATION_NAME")}


def test_every_operation_of_stablehlo_and_shardy_has_a_rule():
    structure = {"stablehlo.return", "sdy.return", "sdy.mesh"}
    refused_for_their_types = {
        "stablehlo.uniform_quantize",
        "stablehlo.uniform_dequantize",
    }
    assert (names_in(stablehlo) | names_in(sdy)) - set(OPERATIONS) == structure | refused_for_their_types


def test_every_operation_of_chlo_arrives_as_stablehlo():
    floats, integers, flags = ("%a", "[3xf32]"), ("%b", "[3xi32]"), ("%c", "[3xi1]")
    logic = [f"broadcast_{name}" for name in ("and", "or", "xor", "shift_left")]
    logic += ["broadcast_shift_right_logical", "broadcast_shift_right_arithmetic", "mulhi"]
    forms = {
        **{name: ([integers] * 2, integers, "") for name in logic},
        **{name: ([floats], flags, "") for name in ("is_inf", "is_neg_inf", "is_pos_inf")},
        **{name: ([floats] * 2, floats, "") for name in ("next_after", "zeta", "polygamma")},
        "broadcast_compare": ([floats] * 2, flags, "comparison_direction = #chlo<comparison_direction LE>"),
        "constant": ([], floats, "value = dense<[1.0, 2.0, 3.0]> : [3xf32]"),
        "constant_like": ([floats], floats, "value = 2.5 : f32"),
    }
    # Three have tests of their own, and two take or give complex numbers.
    left_out = {"top_k", "scan", "ragged_dot", "_asin_acos_kernel", "broadcast_complex"}
    # jaxlib itself cannot lower this one for a plugin, and says so. JAX never emits it.
    left_out.add("broadcast_select")
    lines, results = [], {}
    for name in sorted({name.removeprefix("chlo.") for name in names_in(chlo)} - left_out):
        operands, (_, result), attributes = forms.get(
            name, ([floats] * (1 + ("broadcast" in name)), floats, "")
        )
        values, types = (", ".join(operand[part] for operand in operands) for part in (0, 1))
        lines.append(f'%{name} = "chlo.{name}"({values}) {{{attributes}}} : ({types}) -> {result}')
        results[f"%{name}"] = result
    body = "\n".join([*lines, f"return {', '.join(results)} : {', '.join(results.values())}"])
    arguments = (
        np.array([0.25, 2, 3], np.float32),
        np.array([-7, 3, 2**30], np.int32),
        np.array([1, 0, 1], bool),
    )
    assert_text_agrees(body, *arguments, tolerance=1e-4)


@pytest.mark.parametrize(
    ("function", "name", "feature"),
    [
        (lambda x: x.astype(jnp.float8_e5m2), "convert_element_type", "floats of 8 bits or fewer"),
        (lambda x: x.astype(jnp.int4), "convert_element_type", "integers of fewer than 8 bits"),
    ],
)
def test_what_comes_later_is_refused_with_its_name_and_line(function, name, feature):
    place = f"test_refusals.py:{function.__code__.co_firstlineno}"
    with jax.enable_x64(), pytest.raises(Exception, match=rf"`{name}` .* needs {feature}, .*\n.*{place}"):
        run_function("vulkan", function, np.eye(3, dtype=np.float32))


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        ("stablehlo.custom_call @lapack_sgemm(%a) : ([2xi32]) -> [2xi32]", "lapack_sgemm.* another platform"),
        (
            '"stablehlo.collective_broadcast"(%a) {replica_groups = dense<[[1, 0]]> : [1x2xi64]}'
            ": ([2xi32]) -> [2xi32]",
            "collective_broadcast.* several devices",
        ),
        (
            "stablehlo.set_dimension_size %a, %b, dim = 0 : ([2xi32], [i32]) -> [2xi32]",
            "set_dimension_size.* unknown until a program runs",
        ),
    ],
)
def test_other_refusals_name_their_cause(operation, message):
    with pytest.raises(Exception, match=message):
        run_text(
            "vulkan", f"%0 = {operation}\nreturn %0 : [2xi32]", np.zeros(2, np.int32), np.array(1, np.int32)
        )


def test_a_refusal_with_no_operation_to_blame_names_the_calling_line(vulkan):
    def passing_on(z):
        return z

    with pytest.raises(
        Exception, match=r"passing_on` needs integers of fewer.*\n.*test_refusals.py.*jax.jit"
    ):
        jax.jit(passing_on)(jax.device_put(np.ones(2, jnp.int4), vulkan))


def artifact(text):
    with mlir.make_ir_context():
        return stablehlo.serialize_portable_artifact(ir.Module.parse(text), stablehlo.get_current_version())


def test_nodes_know_the_users_line_even_inside_jaxs_own_functions():
    def model(x):
        first = jnp.sort(x)
        second = jnp.sort(x * x)
        return jax.lax.cond(x[0] > 0, lambda: first, lambda: second)

    lowered = jax.jit(model).lower(np.ones(3, np.float32))
    graph = translate(artifact(lowered.as_text(debug_info=True))).graph
    start = inspect.getsourcelines(model)[1]
    lines = [
        (node.primitive.name, node.source.line - start)
        for node in graph.nodes
        if node.source.function == "model"
    ]
    assert [line for line in lines if line[0] in ("argsort", "multiply", "cond")] == [
        ("argsort", 1),
        ("multiply", 2),
        ("argsort", 2),
        ("cond", 3),
    ]


def test_a_translation_tells_of_donations_and_tokens():
    translation = translate(
        artifact("""module @step {
          func.func @main(%t: !stablehlo.token, %x: tensor<2xf32> {tf.aliasing_output = 0 : i32})
              -> (tensor<2xf32>, !stablehlo.token) {
            %c = stablehlo.constant dense<[1.0, 2.0]> : tensor<2xf32>
            %0 = stablehlo.add %x, %c : tensor<2xf32>
            return %0, %t : tensor<2xf32>, !stablehlo.token
          }
        }""")
    )
    assert (translation.signature.name, translation.signature.donated) == ("step", {1})
    assert [each.is_token for each in translation.signature.outputs] == [False, True]
    result, token = translation.graph(np.zeros(0, bool), np.ones(2, np.float32))
    assert (result.tolist(), token.shape) == ([2, 3], (0,))
