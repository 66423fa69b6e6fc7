"""Random functions give the same results after repair, and traces that no longer depend on the key."""

import pytest

from tests.support.build import build_library
from tests.support.policies import SHAPES_BUILDS
from tests.support.random_leaks import ARGUMENTS, program
from tests.support.repairing import ATTACKERS, leaking, repair

COUNT = 4


@pytest.mark.parametrize("seed", range(4))
def test_results_stay_and_traces_agree(seed, tmp_path):
    (compiler, level), attacker = SHAPES_BUILDS[seed % 4], ATTACKERS[seed % 3]
    library = build_library(program(seed, COUNT), compiler=compiler, flags=[level, "-w"]).path
    functions = {f"f{index}": ARGUMENTS for index in range(COUNT)}
    repaired = repair(library, functions, tmp_path, attacker)
    closed = functions.keys() - repaired.reasons.keys()
    assert not repaired.hardening.unknown
    assert repaired.changed(count=50) == []
    assert len(closed & leaking(library, functions, attacker)) >= 1
    assert leaking(repaired.path, functions, attacker, closed) == set()
