"""A shader gets the definitions that it needs from the maths library, and no others."""

import re

import pytest

from vktrace.compiler.codegen.library import definitions_for, float64_definitions_for, kernel_folder
from vktrace.core.dtypes import COMPLEX, FLOAT64
from vktrace.ops import elementwise, transcendental


def defined_names(source, library=definitions_for):
    return re.findall(r"^\w+ (np_\w+)\(", library(source), re.MULTILINE)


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


@pytest.mark.parametrize("is_float64", [False, True])
def test_every_function_that_a_primitive_names_is_defined(is_float64):
    members = [*vars(elementwise).values(), *vars(transcendental).values()]
    spellings = [member.glsl for member in members if isinstance(member, elementwise.Elementwise)]
    source = " ".join(
        text
        for glsl in spellings
        for dtype, text in glsl.items()
        if (dtype == FLOAT64) == is_float64 and dtype not in COMPLEX
    )
    named = set(re.findall(r"np_\w+", source))
    assert "np_erf" in named
    assert named <= set(
        defined_names(f"float64_t {source}", float64_definitions_for if is_float64 else definitions_for)
    )


def test_float64_definitions_come_only_with_that_type():
    assert float64_definitions_for("float y = np_exp(x);") == ""


@pytest.mark.parametrize("folder", ["maths", "float64"])
def test_no_function_keeps_a_loop(folder):
    """Templates stay within lavapipe's 65,535 iterations by counting only their own."""
    for file in (kernel_folder() / folder).iterdir():
        assert not re.findall(r"(?<!\[\[unroll]] )\b(?:for|while) \(.*", file.read_text("utf-8")), file.name
