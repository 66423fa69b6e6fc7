"""Debian's nettle, hogweed and mbedcrypto behave the same when hardened."""

from pathlib import Path

import pytest

from tests.support.build import build_program
from tests.support.modes import DEFAULT, MODES
from tests.support.process import run, run_against
from tests.support.upstream import nettle_suite

NETTLE, HOGWEED, MBEDCRYPTO = "libnettle.so.8", "libhogweed.so.6", "libmbedcrypto.so.7"


@pytest.fixture
def harden(hardened):
    return lambda soname, mode=DEFAULT: hardened(soname, *mode.harden_options, "--allow-partial")


@pytest.mark.parametrize("soname", [NETTLE, HOGWEED, MBEDCRYPTO])
def test_nearly_everything_is_repaired(harden, soname):
    report = harden(soname).report
    findings = [finding["status"] for finding in report["findings"]]
    functions = [function["status"] for function in report["functions"]]
    assert findings.count("repaired") >= 0.99 * len(findings) > 0
    assert functions.count("unknown") <= 0.01 * len(functions)


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_nettles_upstream_tests_pass(harden, mode):
    suite = nettle_suite()
    assert len(suite.programs) == 106
    assert suite.failures([harden(NETTLE, mode).path, harden(HOGWEED).path]) == {}


def test_nettles_code_for_older_processors_passes_too(harden):
    without_extensions = {"NETTLE_FAT_OVERRIDE": "vendor:intel"}
    assert nettle_suite().failures(harden(NETTLE).path, env=without_extensions) == {}


def test_mbedcrypto_computes_the_same(harden):
    driver = build_program(Path(__file__).with_name("mbedcrypto_driver.c"), flags=["-O1", "-lmbedcrypto"])
    expected = run([driver]).stdout
    assert "passed" in expected
    assert run_against(harden(MBEDCRYPTO).path, [driver]).stdout == expected
