"""The main job, on Debian's own libsodium."""

import json
import shutil

import pytest

from tests.support.modes import DEFAULT, MODES
from tests.support.process import run, run_stanch
from tests.support.system import system_library
from tests.support.upstream import libsodium_suite

SONAME = "libsodium.so.23"
EVERY_MODE = [DEFAULT, *(pytest.param(each, marks=pytest.mark.thorough) for each in MODES[1:])]


@pytest.fixture
def sodium(hardened):
    return hardened(SONAME, *DEFAULT.harden_options)


def test_check_fails_on_the_original_and_says_where_it_leaks():
    library = system_library(SONAME)
    result = run_stanch("check", library, *DEFAULT.check_options, "--format", "json")
    assert result.returncode == 1, result.stderr
    findings = json.loads(result.stdout)["files"][0]["findings"]
    listing = run(["objdump", "--disassemble", "--no-show-raw-insn", library]).stdout
    instructions = {"0x" + line.partition(":")[0].strip() for line in listing.splitlines()}
    assert findings
    assert {finding["address"] for finding in findings} <= instructions
    assert all(finding["trace"][-1] == finding["address"] for finding in findings)


@pytest.mark.parametrize("mode", EVERY_MODE, ids=str)
def test_nothing_is_left_open_or_unknown(hardened, mode):
    result = hardened(SONAME, *mode.harden_options)
    assert {finding["status"] for finding in result.report["findings"]} == {"repaired"}
    assert not [function for function in result.report["functions"] if function["status"] == "unknown"]


@pytest.mark.parametrize("mode", EVERY_MODE, ids=str)
def test_upstream_tests_pass(hardened, mode):
    suite = libsodium_suite()
    assert len(suite.programs) == 77
    assert suite.failures(hardened(SONAME, *mode.harden_options).path) == {}


def test_output_still_works_and_passes_check_after_strip(sodium, tmp_path):
    stripped = tmp_path / SONAME
    assert run(["strip", "-o", stripped, sodium.path]).stderr == ""
    assert libsodium_suite().failures(stripped) == {}
    run_stanch("check", stripped, *DEFAULT.check_options, check=True)


def test_hardening_again_in_place_changes_nothing(sodium, tmp_path):
    again = shutil.copy(sodium.path, tmp_path)
    run_stanch("harden", again, "-o", again, *DEFAULT.harden_options, check=True)
    assert (tmp_path / SONAME).read_bytes() == sodium.path.read_bytes()
