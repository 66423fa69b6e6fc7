import sys

import pytest

from tests.stanch.fuzzing import TARGETS
from tests.stanch.libraries import ROOT
from tests.support.process import run

CASES = 60


@pytest.mark.parametrize("target", TARGETS)
def test_damage_never_crashes_hangs_or_passes(target):
    """Every subject leaks in several places, so a pass would mean that damage hid code."""
    lines = run([sys.executable, "-m", "tests.stanch.fuzzing", target, 0, CASES], cwd=ROOT).stdout.splitlines()
    assert len(lines) == CASES
    allowed = {"2"} if target == "truncation" else {"1", "2", "3"}
    assert [line for line in lines if line.split()[1] not in allowed] == []
