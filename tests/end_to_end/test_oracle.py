"""The wrong-path oracle itself, on code that was protected by hand."""

import pytest

from tests.support.build import build_assembly
from tests.support.gadgets import leaks_after_a_branch, leaks_on_entry
from tests.support.wrong_path.emulator import WINDOW

BOUNDS_BYPASS = """
.globl victim
victim:
    {entry}
    xor r10d, r10d
    mov r11, -1
    cmp rdx, rsi
    jae done
    {checked}
    movzx eax, byte ptr [rdi + 8 * rdx]
    {loaded}
leak:
    movzx eax, byte ptr [rcx + rax]
done:
    ret
"""


def bounds_bypass(entry="lfence", checked="", loaded=""):
    return build_assembly(BOUNDS_BYPASS.format(entry=entry, checked=checked, loaded=loaded))


@pytest.mark.parametrize(
    ("checked", "loaded", "leaks"),
    [
        pytest.param("", "", True, id="nothing"),
        pytest.param("lfence", "", False, id="fence before the load"),
        pytest.param("", "lfence", False, id="fence after the load"),
        pytest.param("sfence", "", True, id="another kind of fence"),
        pytest.param("cmovae r10, r11", "or rax, r10", False, id="masked value"),
        pytest.param("cmovae r10, r11; or rdi, r10; or rdx, r10", "", False, id="masked address, which faults"),
        pytest.param("", "or rax, r10", True, id="flag never updated"),
        pytest.param("cmovb r11, rdi", "add rax, [r11]", True, id="a fault does not end the path"),
        pytest.param(f".fill {WINDOW - 2}, 1, 0x90", "", True, id="just inside the window"),
        pytest.param(f".fill {WINDOW - 1}, 1, 0x90", "", False, id="just outside the window"),
    ],
)
def test_a_mispredicted_bound(checked, loaded, leaks):
    built = bounds_bypass(checked=checked, loaded=loaded)
    assert leaks_after_a_branch(built.path) == ({built.symbols["leak"]} if leaks else set())


def test_only_a_fence_on_entry_stops_a_caller_on_a_wrong_path():
    masked = {"checked": "cmovae r10, r11", "loaded": "or rax, r10"}
    unfenced = bounds_bypass(entry="", **masked)
    assert unfenced.symbols["leak"] in leaks_on_entry(unfenced.path)
    assert not leaks_on_entry(bounds_bypass(**masked).path)


def test_a_wrong_path_store_is_undone():
    built = build_assembly("""
    .globl victim
    victim:
        mov rax, [r8]
        cmp rsi, 4
        je 1f
        mov [r9], rax
        lfence
    1:  movzx eax, byte ptr [r9]
        movzx eax, byte ptr [rcx + rax]
        ret
    """)
    assert not leaks_after_a_branch(built.path)


def test_a_sample_that_leaks_on_its_right_path_is_refused():
    built = build_assembly(".globl victim; victim: movzx eax, byte ptr [r8]; mov al, [rcx + rax]; ret")
    with pytest.raises(AssertionError, match="without any speculation"):
        leaks_after_a_branch(built.path)
