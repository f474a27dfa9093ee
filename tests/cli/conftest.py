"""A self-test that is cut down to a few programs."""

import pytest

from vktrace.cli import check_programs, self_test
from vktrace.runtime.devices import current_device


@pytest.fixture
def short_self_test(monkeypatch):
    few = {name: check_programs.programs()[name] for name in ("float maths", "random bits")}
    monkeypatch.setattr(self_test, "programs", lambda: few)
    monkeypatch.setattr(current_device().trust, "tiers", [])
