"""A value loaded on a wrong path is followed through instructions whose effects are easy to get wrong."""

import pytest

from tests.end_to_end.gadget_checks import assert_every_mode_repairs
from tests.support.build import build_assembly
from tests.support.gadgets import leaks_after_a_branch

# Each carrier gets the address of the word in r10 and zero in rax, and leaves something of the word in al.
GADGET = """
.globl victim
.type victim, @function
victim:
    mov r11, rcx
    lea r10, [rdi + 8 * rdx]
    xor eax, eax
    cmp rdx, rsi
    jae done
    {carrier}
    movzx eax, al
    movzx eax, byte ptr [r11 + rax]
done:
    ret
"""
CARRIERS = {
    "high byte": "mov rdx, r10; mov ah, [rdx]; mov al, 0; shr eax, 8",
    "byte swap": "mov eax, [r10]; mov ax, 0; bswap eax",
    "shift by zero keeps flags": "test byte ptr [r10], 1; mov ecx, 0; shl rsi, cl; setz al",
    "rotate keeps the zero flag": "test byte ptr [r10], 1; rol rsi, 1; setz al",
    "rotate through carry": "bt dword ptr [r10], 0; rcl eax, 1",
    "complemented carry": "bt dword ptr [r10], 0; cmc; adc eax, eax",
    "flags through the stack": "test byte ptr [r10], 1; pushfq; cmp eax, eax; popfq; setz al",
    "flags through ah": "test byte ptr [r10], 1; lahf; shr eax, 8",
    "flags into a callee": "test byte ptr [r10], 1; call 1f; jmp 2f; 1: setz al; ret; 2:",
    "flags out of a callee": "call 1f; setz al; jmp 2f; 1: test byte ptr [r10], 1; ret; 2:",
    "bit scan of zero keeps its destination": "mov rax, [r10]; sub rsi, 4; bsf rax, rsi",
    "conditional move not made": "mov rax, [r10]; cmp rsi, 4; cmovne rax, rsi",
    "bit offset leaves the operand": "shl rdx, 6; bt qword ptr [rdi], rdx; setc al",
    "high half of a product": "mov eax, 0xffffffff; mul dword ptr [r10]; mov eax, edx",
    "sign extension": "mov eax, [r10]; shl eax, 31; cdq; mov eax, edx",
    "double shift": "mov rdx, [r10]; shld rax, rdx, 8",
    "exchange with a slot": "mov rdx, [r10]; mov [rsp - 8], rax; xchg [rsp - 8], rdx; mov rax, [rsp - 8]",
    "exchange and add": "mov rdx, [r10]; mov [rsp - 8], rdx; lock xadd [rsp - 8], rax",
    "failed compare and exchange": "mov rdx, [r10]; mov [rsp - 8], rdx; lock cmpxchg [rsp - 8], rsi",
    "table translation": "push rbx; mov rbx, r10; xlatb; pop rbx",
    "string load": "mov rsi, r10; lodsb",
    "string compare": "mov rdi, r10; mov al, 0x40; scasb; setb al",
    "string move": "mov [rsp - 8], rax; mov rsi, r10; lea rdi, [rsp - 8]; movsb; mov al, [rsp - 8]",
    "repeated move": "push rax; push rax; mov rsi, r10; lea rdi, [rsp + 7]; mov ecx, 2; rep movsb; pop rax; pop rax",
    "pop into memory": "push rax; push qword ptr [r10]; pop qword ptr [rsp]; pop rax",
    "load across two slots": "push qword ptr [r10]; push rax; mov eax, [rsp + 6]; shr eax, 16; add rsp, 16",
    "store over half a slot": "push qword ptr [r10]; mov [rsp], eax; pop rax; shr rax, 32",
    "slot by a second name": "push rax; lea rdx, [rsp + rsi - 4]; mov rcx, [r10]; mov [rdx], rcx; pop rax",
    "callee changes a stack argument": "push rax; call 1f; pop rax; jmp 2f; 1: push [r10]; pop [rsp + 8]; ret; 2:",
    "left behind by a callee": "call 1f; mov rax, [rsp - 16]; jmp 2f; 1: push [r10]; pop rdx; ret; 2:",
    "unsaved rbx from a callee": "push rbx; call 1f; mov eax, ebx; pop rbx; jmp 2f; 1: mov rbx, [r10]; ret; 2:",
    "scalar move keeps the high half": "movhps xmm0, [r10]; xorps xmm1, xmm1; movsd xmm0, xmm1; pextrw eax, xmm0, 4",
    "conversion keeps the high half": "movhps xmm0, [r10]; cvtsi2sd xmm0, rsi; pextrw eax, xmm0, 4",
    "vector spill": "movhps xmm0, [r10]; movups [rsp - 24], xmm0; mov al, [rsp - 16]",
    "vector compare": "movq xmm0, [r10]; psllw xmm0, 7; pmovmskb eax, xmm0",
    "masked vector store": (
        "push rax; push rax; mov rdi, rsp; movq xmm0, [r10]; pcmpeqb xmm1, xmm1; maskmovdqu xmm0, xmm1; "
        "pop rax; pop rdx"
    ),
    "floating-point compare": "movd xmm0, [r10]; bts eax, 30; movd xmm1, eax; comiss xmm0, xmm1; seta al",
    "x87 stack": "fild dword ptr [r10]; fldz; fxch; push rax; fistp dword ptr [rsp]; fstp st(0); pop rax",
    "x87 status word": "fld dword ptr [r10]; fld1; fcompp; fnstsw ax; shr eax, 8",
    "AES round": "movq xmm1, [r10]; pxor xmm0, xmm0; aesenc xmm0, xmm1; movd eax, xmm0",
    "checksum": "crc32 eax, byte ptr [r10]",
}


@pytest.mark.parametrize("name", CARRIERS)
def test_carrier(name, subtests, tmp_path):
    library = build_assembly(GADGET.format(carrier=CARRIERS[name])).path
    leaks = leaks_after_a_branch(library)
    assert leaks
    assert_every_mode_repairs(library, leaks, subtests, tmp_path)
