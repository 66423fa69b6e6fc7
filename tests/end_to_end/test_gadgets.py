"""Every build of every sample in samples/gadgets."""

import pytest

from tests.end_to_end.gadget_checks import assert_every_mode_repairs
from tests.support.gadgets import gadgets, leaks_after_a_branch, leaks_on_entry

WEAKENED = [("gcc", "-O0"), ("clang", "-O2")]
"""Taking out each protection in turn is the slow part, so it is done on the two most different builds."""


@pytest.mark.parametrize("gadget", gadgets("sct", "entry", "sni"), ids=str)
def test_gadget(gadget, subtests, tmp_path):
    library = gadget.build().path
    leaks = leaks_on_entry(library) if gadget.group == "entry" else leaks_after_a_branch(library)
    assert leaks
    weaken = (gadget.compiler, gadget.level) in WEAKENED
    assert_every_mode_repairs(library, leaks, subtests, tmp_path, group=gadget.group, weaken=weaken)
