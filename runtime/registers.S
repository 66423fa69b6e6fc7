/* Everything that touches the vector registers. */
#include "macros.h"

/* Clears every scratch register but the results that r11 names. */
internal clear_registers
    test r11b, RESULT_RAX
    jnz 1f
    zero eax
1:  test r11b, RESULT_RDX
    jnz 1f
    zero edx
1:  mov rsi, rax

    /* The MMX registers are the x87 stack, whose top says how many entries below a result are free. */
    fnstsw ax
    shr eax, 11
    and eax, 7
    jnz 2f
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    pxor mm\n, mm\n
    .endr
    emms
    jmp 4f
2:  mov ecx, eax
3:  fldz
    dec eax
    jnz 3b
3:  fstp st(0)
    dec ecx
    jnz 3b
4:  mov rax, rsi

    movzx ecx, byte ptr [rip + vector_level]
    cmp ecx, VECTORS_AVX512F
    jb 3f
    je 1f
    .irp n, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31
    vpxord xmm\n, xmm\n, xmm\n
    .endr
    jmp 2f
1:  .irp n, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31
    vpxord zmm\n, zmm\n, zmm\n
    .endr
2:  .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    kxorw k\n, k\n, k\n
    .endr

3:  cmp ecx, VECTORS_SSE
    je 2f
    test r11b, RESULT_WIDE
    jz 1f
    .irp n, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    vpxor xmm\n, xmm\n, xmm\n
    .endr
    jmp 4f
1:  vzeroupper
2:  .irp n, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    pxor xmm\n, xmm\n
    .endr
    movq xmm1, xmm1 /* the ABI returns nothing in its upper half */
    test r11b, RESULT_XMM1
    jnz 3f
    pxor xmm1, xmm1
3:  test r11b, RESULT_XMM0
    jnz 4f
    pxor xmm0, xmm0
4:  zero ecx, esi, edi, r8d, r9d, r10d, r11d
    lfence /* a wrong path through the branches above would have skipped some */
    ret
end_of clear_registers

/* Whether rsi bytes at rdi, whole pages, are all zero. It takes the same time wherever they are not. */
internal is_zero
    .irp n, 2, 3, 4, 5
    pxor xmm\n, xmm\n
    .endr
    add rsi, rdi
1:  .irp line, 0, 64, 128, 192
    .irp n, 2, 3, 4, 5
    por xmm\n, [rdi + \line + 16 * (\n - 2)]
    .endr
    .endr
    add rdi, 256
    cmp rdi, rsi
    jb 1b
    .irp n, 3, 4, 5
    por xmm2, xmm\n
    pxor xmm\n, xmm\n
    .endr
    pcmpeqb xmm2, xmm3
    pmovmskb eax, xmm2
    pxor xmm2, xmm2
    inc eax
    shr eax, 16
    ret
end_of is_zero

.macro each_argument instruction, register, store
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    .if \store
    \instruction [rsp + 64 * \n], \register\n
    .else
    \instruction \register\n, [rsp + 64 * \n]
    .endif
    .endr
.endm

/* Calls rdi, which may call the C library, and keeps the vector arguments at their full width. */
internal keeping_vectors
    sub rsp, 520
    .cfi_adjust_cfa_offset 520
    cmp byte ptr [rip + vector_level], VECTORS_AVX
    jb 1f
    je 2f
    each_argument vmovups, zmm, 1
    call rdi
    each_argument vmovups, zmm, 0
    jmp 3f
1:  each_argument movups, xmm, 1
    call rdi
    each_argument movups, xmm, 0
    jmp 3f
2:  each_argument vmovups, ymm, 1
    call rdi
    each_argument vmovups, ymm, 0
3:  add rsp, 520
    .cfi_adjust_cfa_offset -520
    ret
end_of keeping_vectors
