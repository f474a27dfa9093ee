"""A shader gets the definitions that it needs from the maths library, and no others."""

import re

from vktrace.compiler.codegen.library import definitions_for
from vktrace.ops import elementwise, transcendental


def defined_names(source):
    return re.findall(r"^\w+ (np_\w+)\(", definitions_for(source), re.MULTILINE)


def test_definitions_come_once_and_after_those_that_they_use():
    names = defined_names("np_logistic(np_exp(x))")
    assert len(names) == len(set(names))
    assert names.index("np_exp_curve") < names.index("np_exp") < names.index("np_logistic")
    assert "np_expm1" not in names


def test_comments_and_longer_names_ask_for_nothing():
    assert definitions_for("float my_np_exp = np_exponent;  // np_exp(x)") == ""


def test_the_order_of_mentions_does_not_matter():
    assert definitions_for("np_sin(np_log(x))") == definitions_for("np_log(np_sin(x))")


def test_64_bit_overloads_come_only_with_a_64_bit_type():
    assert "int64_t" not in definitions_for("int z = np_fmod(x, y);")
    assert "uint64_t np_fmod(" in definitions_for("int64_t z = np_fmod(x, y);")


def test_every_function_that_a_primitive_names_is_defined():
    members = [*vars(elementwise).values(), *vars(transcendental).values()]
    primitives = [member for member in members if isinstance(member, elementwise.Elementwise)]
    source = " ".join(text for primitive in primitives for text in primitive.glsl.values())
    named = set(re.findall(r"np_\w+", source))
    assert "np_erf" in named
    assert named <= set(defined_names(source))
