"""The maths library, as devices of either kind get it."""

import re

from vktrace.compiler.codegen.library import definitions_for, read_kernel_file


def signatures(source):
    return re.findall(r"^\w+ np_\w+\(.*?\)", source, re.MULTILINE)


def test_a_shorter_version_replaces_one_overload_and_leaves_the_others():
    shorter = read_kernel_file("common/fused_multiply_add.glsl")
    assert signatures(shorter)
    for signature in signatures(shorter):
        name = re.search(r"np_\w+", signature)[0]
        plain, fused = (definitions_for(f"{name} int64_t", fuses) for fuses in (False, True))
        overloads = [sorted(x for x in signatures(text) if f" {name}(" in x) for text in (plain, fused)]
        assert overloads[0] == overloads[1] and plain != fused
