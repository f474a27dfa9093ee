"""Some checked program reaches each template, and each statement of the compiler's passes."""

import pytest

from tests.compiler.fuzzing import loop_nests
from tests.compiler.fuzzing.cases import build_case, check_case, compile_case, rare_case
from tests.compiler.fuzzing.rare import PROGRAMS
from tests.compiler.fuzzing.reach import PASSES, TEMPLATES, Unreached
from tests.compiler.fuzzing.targets import RICHEST
from tests.compiler.fuzzing.training import DEPTHWISE

pytestmark = pytest.mark.slow

# Together they reach what the directed programs leave.
REACHING_SEEDS = [
    *(0, 3, 10, 12, 15, 18, 20, 21, 27, 39, 42, 56, 62, 63, 64, 70, 83, 84, 94, 106),
    *(149, 177, 185, 192, 196, 200, 205, 229, 242, 253, 306, 343, 360, 382, 413),
]
# A change to the generator changes what a seed builds, and these may make up for that.
SPARE_SEEDS = [seed for seed in range(100) if seed not in REACHING_SEEDS]
# Other tests run the nests and the depthwise convolutions. The long body only has to be declined.
LEFT_OUT = [each[0] for each in (*loop_nests.NESTS.values(), *DEPTHWISE, loop_nests.DECLINED["too long"])]
NUMBERS = [number for number, (function, *_) in enumerate(PROGRAMS) if function not in LEFT_OUT]


@pytest.mark.parametrize("number", NUMBERS)
def test_a_directed_program_matches_the_reference(device, number):
    check_case(rare_case(number, device.target), device)


@pytest.mark.parametrize("seed", REACHING_SEEDS)
def test_a_reaching_graph_matches_the_reference(device, seed):
    check_case(build_case(seed, device.target), device)


def test_they_reach_every_template_and_rewrite(device):
    unreached = Unreached(PASSES, TEMPLATES)

    def reaches_more(make, number):
        before = len(unreached)
        with unreached.watching():
            program = compile_case(make(number, RICHEST))
        unreached.templates -= {dispatch.kernel.name for dispatch in program.dispatches}
        return len(unreached) < before

    for number in range(len(PROGRAMS)):
        reaches_more(rare_case, number)
    for seed in REACHING_SEEDS:
        reaches_more(build_case, seed)
    for seed in SPARE_SEEDS:
        if unreached and reaches_more(build_case, seed):
            check_case(build_case(seed, device.target), device)
    assert not unreached, f"No graph reached:\n{unreached}"
