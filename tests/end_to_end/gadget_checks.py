"""What must hold for every gadget, as judged by the wrong-path oracle and by the processor."""

import re

import pytest
from elftools.elf.constants import P_FLAGS
from elftools.elf.elffile import ELFFile

import stanch
from tests.support.gadgets import leaks_after_a_branch, leaks_on_entry, results_on_the_processor
from tests.support.modes import MODES

GROUPS = {"sct": ("sct", "entry"), "sni": ("sct", "entry", "sni")}
LFENCE, NOP = bytes.fromhex("0faee8"), bytes.fromhex("0f1f00")


def assert_every_mode_repairs(original, group, subtests, tmp_path):
    leaks = leaks_on_entry(original) if group == "entry" else leaks_after_a_branch(original)
    assert leaks, "the oracle sees no leak in the unhardened sample"
    results = results_on_the_processor(original)

    for mode in (mode for mode in MODES if group in GROUPS[mode.spectre]):
        options = {"spectre": mode.spectre, "timing": "off", "jobs": 1}
        hardened = tmp_path / mode.name / original.name
        hardened.parent.mkdir()
        with subtests.test(mode=mode.name):
            report = stanch.harden(original, hardened, spectre_repair=mode.repair, **options).files[0]
            assert set(map(hex, leaks)) <= {finding.address for finding in report.findings}
            assert {finding.status for finding in report.findings} == {"repaired"}
            assert not set(map(hex, leaks_after_a_branch(hardened) | leaks_on_entry(hardened)))
            assert results_on_the_processor(hardened) == results
            assert_every_fence_is_needed(original, hardened, options)


def assert_every_fence_is_needed(original, hardened, options):
    data, weakened = hardened.read_bytes(), hardened.with_name("weakened.so")
    fences = sorted(fence_offsets(hardened) - fence_offsets(original))
    assert fences
    for offset in fences:
        weakened.write_bytes(data[:offset] + NOP + data[offset + len(NOP) :])
        if not stanch.check(weakened, **options).files[0].findings:
            missed = leaks_after_a_branch(weakened) | leaks_on_entry(weakened)
            assert not missed, f"check calls {weakened} clean, but it leaks at {[hex(address) for address in missed]}"
            pytest.fail(f"the fence at file offset {offset:#x} of {hardened} is not needed")


def fence_offsets(library):
    with library.open("rb") as file:
        code = [segment for segment in ELFFile(file).iter_segments("PT_LOAD") if segment["p_flags"] & P_FLAGS.PF_X]
        return {part["p_offset"] + found.start() for part in code for found in re.finditer(LFENCE, part.data())}
