"""Every build of every sample in samples/gadgets."""

import pytest

from tests.end_to_end.gadget_checks import assert_every_mode_repairs, modes_for
from tests.support.gadgets import TOOLCHAINS, gadgets, leaks_after_a_branch, leaks_on_entry
from tests.support.modes import MODES

WEAKENED = [("gcc", "-O0"), ("clang", "-O2")]
"""Taking out each protection in turn is the slow part, so it is done on the two most different builds."""
GADGETS = gadgets("sct", "entry", "sni")


def cases():
    """Every sample goes through every mode in one build, and through one mode in every other of the rest."""
    for number, gadget in enumerate(GADGETS):
        weaken = (gadget.compiler, gadget.level) in WEAKENED
        if gadget.source.suffix == ".s" or (gadget.compiler, gadget.level) == WEAKENED[-1]:
            yield pytest.param(gadget, MODES, True, id=str(gadget))
        else:
            modes = modes_for(gadget.group)
            one = modes[(number + number // len(TOOLCHAINS)) // 2 % len(modes)]
            if (number + number // len(TOOLCHAINS)) % 2:
                yield pytest.param(gadget, [one], False, id=f"{gadget}-{one}")
            yield pytest.param(gadget, MODES, weaken, id=str(gadget), marks=pytest.mark.thorough)


@pytest.mark.parametrize(("gadget", "modes", "weaken"), list(cases()))
def test_gadget(gadget, modes, weaken, subtests, tmp_path):
    library = gadget.build().path
    leaks = leaks_on_entry(library) if gadget.group == "entry" else leaks_after_a_branch(library)
    assert leaks
    modes = [mode for mode in modes if mode in modes_for(gadget.group)]
    assert_every_mode_repairs(library, leaks, subtests, tmp_path, modes=modes, weaken=weaken)
