"""Where calls through function pointers go."""

import pytest

from tests.lifter.snippets import lift_one

TARGETS = "@a: mov eax, 1; ret; @b: mov eax, 2; ret"


def dispatch(before, data="@cell: .quad @a"):
    lifted = lift_one(f"{before}; jmp [rip+@cell]; {TARGETS}; .data; {data}")
    return lifted, lifted.callees("f")[-1]


def test_a_cell_holds_what_the_loader_and_the_code_put_there():
    lifted, callees = dispatch("lea rax, [rip+@b]; mov [rip+@cell], rax")
    assert (callees.functions, callees.boundary) == (lifted.addresses("f_a", "f_b"), False)


def test_dispatch_through_a_chosen_implementation():
    lifted = lift_one(f"""lea rax, [rip+@fast]; mov [rip+@chosen], rax; mov rax, [rip+@chosen]; jmp [rax+8]
        {TARGETS}; @other: ret; .data; @chosen: .quad @slow; @slow: .quad @other, @a; @fast: .quad @other, @b""")
    (callees,) = lifted.callees("f")
    assert (callees.functions, callees.boundary) == (lifted.addresses("f_a", "f_b"), False)


WRITTEN_BY_OTHERS = {
    "set_from_an_argument": "mov [rip+@cell], rdi",
    "address_passed_to_an_import": "lea rdi, [rip+@cell]; call free",
    "address_stored_outside": "lea rax, [rip+@cell]; mov [rdi], rax",
    "indexed_store": "lea rax, [rip+@cell]; mov [rax+rsi*8], rdi",
    "vector_store": "movups [rip+@cell], xmm0",
    "address_returned": "call 1f; mov [rax], rdi; jmp 2f; 1: lea rax, [rip+@cell]; ret; 2:",
    "address_returned_second": "call 1f; mov [rdx], rdi; jmp 2f; 1: lea rdx, [rip+@cell]; ret; 2:",
    "address_in_a_private_register": "lea r10, [rip+@cell]; call 1f; jmp 2f; 1: mov [r10], rdi; ret; 2:",
}


@pytest.mark.parametrize("name", WRITTEN_BY_OTHERS)
def test_a_cell_that_others_may_write_is_a_boundary_with_own_candidates(name):
    lifted, callees = dispatch(WRITTEN_BY_OTHERS[name], "@cell: .quad @a, 0")
    assert (callees.functions, callees.boundary) == (lifted.addresses("f_a"), True)
    assert lifted.library.may_change(lifted.at["f_cell"], 8)
    assert lifted.unknown("f") is None


def test_a_field_escapes_with_its_structure_though_an_array_lies_between():
    code = "lea rdi, [rip+@whole]; call free; lea rax, [rip+@array]; movzx eax, byte ptr [rax+rbx]"
    _, callees = dispatch(code, "@whole: .quad 0; @array: .quad 0; @cell: .quad @a")
    assert callees.boundary


def test_an_exported_cell_is_a_boundary():
    _, callees = dispatch("nop", ".globl @hook; .size @hook, 8; @hook: @cell: .quad @a")
    assert callees.boundary


def test_a_callback_is_a_boundary_and_not_unknown():
    lifted = lift_one("call rdi; jmp [rbx]")
    assert [callees.boundary for callees in lifted.callees("f")] == [True, True]
    assert lifted.unknown("f") is None


def test_an_ifunc_leads_to_what_its_resolver_returns():
    lifted = lift_one(f"""call @pick; ret; .type @pick, %gnu_indirect_function
        @pick: lea rax, [rip+@a]; lea rcx, [rip+@b]; test edi, edi; cmovz rax, rcx; ret; {TARGETS}""")
    (callees,) = lifted.callees("f")
    assert (callees.functions, callees.boundary) == (lifted.addresses("f_a", "f_b"), False)
