"""`vktrace info --check`."""

import contextlib
from collections import Counter

import numpy as np
import pytest

import vktrace
from tests.compiler.fuzzing.targets import RICHEST
from vktrace.cli import main, self_test
from vktrace.cli.check_programs import programs
from vktrace.compiler import template
from vktrace.compiler.codegen.shader import Shader
from vktrace.compiler.pipeline import compile_graph
from vktrace.ops import transcendental
from vktrace.runtime.vulkan import trust
from vktrace.runtime.vulkan.tiers import SUBGROUPS, TIERS


def test_the_checks_reach_every_template(monkeypatch):
    reached, launch = set(), Shader.launch

    def note(shader, *arguments, **slots):
        reached.add(shader.choice.template)
        return launch(shader, *arguments, **slots)

    monkeypatch.setattr(Shader, "launch", note)
    for function, arguments in programs().values():
        compile_graph(vktrace.make_graph(function)(*arguments), RICHEST)
    for tier in TIERS:
        assert list(trust.programs_of(tier, RICHEST)), tier.name
    offered = {each for group in template._TEMPLATES.values() for each in group}
    ours = {each for each in offered if each.write.__module__.startswith("vktrace.")}
    assert [f"{each.name} of {each.write.__module__}" for each in ours - reached] == []


def test_a_faulty_tier_fails_and_those_that_need_it_are_not_run(
    short_self_test, device, monkeypatch, tmp_path
):
    monkeypatch.setattr(trust, "_try", lambda *_: trust.Verdict(1, "it is wrong."))
    outcomes = {}
    with contextlib.closing(device.sibling(cache_folder=tmp_path)) as faulty:
        faulty.trust.tiers = TIERS
        assert self_test.run(faulty, outcomes.__setitem__) == 1
    assert outcomes[f"tier {SUBGROUPS}"].status == "FAILED"
    assert Counter(x.status for x in outcomes.values()) == {"FAILED": 1, "not run": len(TIERS) - 1, "ok": 2}


@pytest.mark.slow
def test_a_sound_driver_passes(capsys):
    assert main(["info", "--check"]) == 0
    assert capsys.readouterr().out.endswith("checks passed.\n")


def test_a_faulty_driver_fails_with_the_operation_named(short_self_test, capsys, monkeypatch):
    monkeypatch.setitem(transcendental.tanh.glsl, np.dtype("f4"), "np_tanh({x}) * 1.01")
    assert main(["info", "--check"]) == 1
    output = capsys.readouterr().out
    assert output.count("FAILED") == 1 and "first operation that differs is tanh" in output


def test_without_vulkan_nothing_passes(capsys):
    with vktrace.default_device(vktrace.devices()[-1]):
        assert main(["info", "--check"]) == 1
    assert "no Vulkan device" in capsys.readouterr().out
