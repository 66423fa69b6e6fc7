"""Samples in the shape of the paper's three workloads: no fence runs in an innermost loop of their real work."""

import pytest

import stanch
from lifter.elf import load_image
from lifter.ir import Kind
from lifter.library import lift
from tests.support.build import build_library
from tests.support.cache import ROOT

OPTIONS = {"spectre": "sni", "timing": "off", "jobs": 1}


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("name", ["rounds", "network", "stream"])
def test_no_fence_is_left_in_an_inner_loop(name, compiler, tmp_path):
    original = build_library(ROOT / "samples" / "sni" / f"{name}.c", compiler=compiler).path
    report = stanch.harden(original, tmp_path / original.name, spectre_repair="fence", **OPTIONS).files[0]
    assert {finding.status for finding in report.findings} == {"repaired"}

    library = lift(load_image((tmp_path / original.name).read_bytes()))
    bodies = [library.ssa(function) for function in library.functions.values()]
    inner = [
        [op.kind for node in loop for op in node.ops]
        for body in bodies
        for loop in body.loops.values()
        if not any(other < loop for other in body.loops.values())
    ]
    working = [kinds for kinds in inner if {Kind.STORE, Kind.CALL, Kind.ROL} & set(kinds)]
    assert working
    assert not [kinds for kinds in working if Kind.FENCE in kinds]
