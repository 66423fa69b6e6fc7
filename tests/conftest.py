import os
from functools import partial

import pytest

from tests.support.hardened import harden_once

pytest.register_assert_rewrite("tests.end_to_end.gadget_checks")


@pytest.fixture(scope="session")
def run_directory(tmp_path_factory):
    """A directory that all workers of this test run share, and no other run."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session")
def hardened(run_directory):
    """`hardened("libsodium.so.23", "--timing", "off")` gives a `Hardened`, made once in a test run."""
    return partial(harden_once, run_directory / "hardened")
