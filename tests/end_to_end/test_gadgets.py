"""Every build of every sample in samples/gadgets."""

import pytest

from tests.end_to_end.gadget_checks import assert_every_mode_repairs
from tests.support.gadgets import gadgets


@pytest.mark.parametrize("gadget", gadgets("sct", "entry", "sni"), ids=str)
def test_gadget(gadget, subtests, tmp_path):
    assert_every_mode_repairs(gadget.build().path, gadget.group, subtests, tmp_path)
