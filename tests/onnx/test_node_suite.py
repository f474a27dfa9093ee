"""Every node case of the onnx package passes, unless node_suite.toml says how it ends instead."""

import tomllib
from pathlib import Path

import pytest

from tests.onnx.node_suite import cases, outcome

pytestmark = pytest.mark.onnx_suite

EXPECTED = tomllib.loads(Path(__file__).with_name("node_suite.toml").read_text())
REASONS = {name: reason for reason, names in EXPECTED["refused"].items() for name in names}
# Making the cases takes seconds, which a test for each would add to every collection.
SHARES = 16


def test_the_list_names_only_cases_that_exist():
    assert len(cases()) == 2228
    assert REASONS.keys() | EXPECTED["rounds"].keys() <= {case.name for case in cases()}


def _is_expected(name, kind, detail):
    if name in REASONS:
        return kind == "refused" and REASONS[name] in detail
    # Another driver may round a little better or worse.
    return kind == "passes" or (kind == "rounds" and detail <= 2 * EXPECTED["rounds"].get(name, 0))


@pytest.mark.parametrize("share", range(SHARES))
def test_each_case_ends_as_listed(share):
    surprises = {}
    for case in cases()[share::SHARES]:
        try:
            ending = outcome(case)
        except Exception as error:
            ending = "fails", repr(error)
        if not _is_expected(case.name, *ending):
            surprises[case.name] = ending
    assert not surprises
