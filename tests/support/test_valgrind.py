"""The timing oracle must itself see the leaks that are there, and no others."""

import hashlib

import pytest

from tests.support import valgrind
from tests.support.build import build_assembly
from tests.support.driver import results
from tests.support.policies import SHAPES_BUILDS, SHAPES_KINDS, SHAPES_POLICY, build_shapes, read_policy
from tests.support.system import system_library

SHAPES = read_policy(SHAPES_POLICY)
VISIBLE = {name: {kind} - {None, "secret-latency"} for name, kind in SHAPES_KINDS.items()}


@pytest.mark.parametrize(("compiler", "level"), SHAPES_BUILDS)
def test_memcheck_sees_each_shape(compiler, level):
    leaks = valgrind.memcheck(build_shapes(compiler, level).path, SHAPES)
    assert {name: set(found.values()) for name, found in leaks.items()} == VISIBLE


def test_traces_differ_for_each_leaky_shape():
    traces = valgrind.traces(build_shapes().path, SHAPES, secrets=range(6))
    for name, kinds in VISIBLE.items():
        assert kinds <= set(valgrind.differing(traces[name]).values())
        assert valgrind.indistinguishable(traces[name], "address") == (not kinds)
    assert valgrind.indistinguishable(traces["substitute_nibble"], "cache-line")
    assert not valgrind.indistinguishable(traces["substitute"], "cache-line")
    assert valgrind.indistinguishable(traces["substitute"], "total-time")
    assert not valgrind.indistinguishable(traces["toy_encrypt"], "total-time")


def test_a_load_whose_result_is_unused_is_traced():
    built = build_assembly(".globl f\nf: movzx edi, dil\nload: mov al, [rsi+rdi]\nmov eax, 0\nret")
    policy = {"f": {"args": ["index", "table"], "secret": ["index"], "size": {"table": 256}}}
    assert valgrind.differing(valgrind.traces(built.path, policy)["f"]) == {built.symbols["load"]: "secret-address"}


def test_results_are_those_of_the_real_function():
    table = {"args": ["out", "text", "n"], "secret": ["*text"], "size": {"out": 32, "text": "n"}}
    found = results(system_library("libsodium.so.23"), {"crypto_hash_sha256": table})["crypto_hash_sha256"]
    assert len({result.buffers["text"] for result in found}) == 20
    assert all(result.buffers["out"] == hashlib.sha256(result.buffers["text"]).digest() for result in found)


def test_a_size_that_is_too_small_shows():
    table = {**SHAPES["toy_set_key"], "size": {"toy": 32, "key": 8}}
    assert results(build_shapes().path, {"toy_set_key": table})["toy_set_key"][2].overran == ("toy",)
