"""The oracle finds nothing in random programs once they are hardened, and stanch reported what it found before."""

import pytest

from tests.end_to_end.gadget_checks import assert_every_mode_repairs
from tests.support.gadgets import leaks_after_a_branch, leaks_on_entry
from tests.support.random_gadgets import random_gadget


@pytest.mark.parametrize("seed", range(8))
def test_random_gadget(seed, subtests, tmp_path):
    original = random_gadget(seed).path
    leaks = leaks_after_a_branch(original) | leaks_on_entry(original)
    assert leaks
    assert_every_mode_repairs(original, leaks, subtests, tmp_path, weaken=False)
