"""Real libraries with every function copied and edited, and traps over the old code."""

from tests.support.relinking import PUSH, copy_everything, install, lift_file, without_old_bodies
from tests.support.system import system_library
from tests.support.upstream import libsodium_suite, nettle_suite


def relinked(soname, directory):
    library = lift_file(system_library(soname))
    linked = copy_everything(library, PUSH)
    assert linked.failures == {}
    return install(without_old_bodies(library, linked), directory, soname)


def test_libsodium(tmp_path):
    assert libsodium_suite().failures(relinked("libsodium.so.23", tmp_path)) == {}


def test_nettle(tmp_path):
    assert nettle_suite().failures(relinked("libnettle.so.8", tmp_path)) == {}
