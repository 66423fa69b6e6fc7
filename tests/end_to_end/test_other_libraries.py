"""Debian's nettle, hogweed and mbedcrypto behave the same when hardened."""

from pathlib import Path

import pytest

from tests.support.build import build_program
from tests.support.modes import DEFAULT, MODES
from tests.support.process import CORES, run, run_against, run_stanch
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


@pytest.mark.parametrize(
    "mode", [DEFAULT, *(pytest.param(each, marks=pytest.mark.thorough) for each in MODES[1:])], ids=str
)
def test_nettles_upstream_tests_pass(harden, mode):
    suite = nettle_suite()
    assert len(suite.programs) == 106
    assert suite.failures([harden(NETTLE, mode).path, harden(HOGWEED).path]) == {}


@pytest.mark.thorough
def test_nettles_code_for_older_processors_passes_too(harden):
    without_extensions = {"NETTLE_FAT_OVERRIDE": "vendor:intel"}
    assert nettle_suite().failures(harden(NETTLE).path, env=without_extensions) == {}


def test_mbedcrypto_computes_the_same(harden):
    driver = build_program(Path(__file__).with_name("mbedcrypto_driver.c"), flags=["-O1", "-lmbedcrypto"])
    expected = run([driver]).stdout
    assert "passed" in expected
    assert run_against(harden(MBEDCRYPTO).path, [driver]).stdout == expected


def test_output_does_not_depend_on_jobs_or_hash_seed(harden, tmp_path):
    """The fixture used every core and a random seed."""
    copy, jobs = harden(HOGWEED), "1" if CORES > 1 else "2"
    command = ["harden", copy.original, "-o", tmp_path / HOGWEED, "--jobs", jobs, *DEFAULT.harden_options]
    run_stanch(*command, env={"PYTHONHASHSEED": "1"}, check=True)
    assert (tmp_path / HOGWEED).read_bytes() == copy.path.read_bytes()
